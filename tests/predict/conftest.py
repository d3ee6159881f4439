from tests.data.conftest import database, postgres_server

__all__ = ["database", "postgres_server"]
