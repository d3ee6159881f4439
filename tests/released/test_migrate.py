"""The migration's record of settings."""

import zipfile
from operator import attrgetter

import yaml

from heddle.engine import migrate
from heddle.runtime.options import from_dict, walk
from heddle.settings import Settings
from tests.released.test_released import HERE


def config_of(name):
    with zipfile.ZipFile(HERE / "runs" / f"{name}.zip") as archive:
        return yaml.safe_load(archive.read("config.yaml"))


def holds(config, key):
    group, _, rest = key.partition(".")
    return group in config and (not rest or holds(config[group], rest))


def test_each_new_setting_has_a_value_for_older_runs():
    first_release = config_of("triples")
    added = {key for key, _ in walk(Settings) if not holds(first_release, key)}
    assert added == migrate.ADDED_SETTINGS.keys(), "Add the new setting to ADDED_SETTINGS."


def test_only_a_missing_setting_takes_the_recorded_value(monkeypatch):
    monkeypatch.setitem(migrate.ADDED_SETTINGS, "trainer.average", 0.25)
    configs = map(config_of, ("triples", "node_forecast"))
    loaded = [from_dict(Settings, migrate.settings(config)) for config in configs]
    assert list(map(attrgetter("trainer.average"), loaded)) == [0.25, 0.5]
