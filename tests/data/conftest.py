import pytest

from tests.databases import KINDS, new_database, running_postgres


@pytest.fixture(scope="session")
def postgres_server():
    with running_postgres() as url:
        yield url


@pytest.fixture(params=KINDS)
def database(request, tmp_path):
    """An empty database of each kind."""
    return new_database(request.param, tmp_path, request)
