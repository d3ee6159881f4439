"""The migration's record of settings, and how it reads the tables of a run of format 1."""

import zipfile
from operator import attrgetter

import pytest
import yaml

import heddle
from heddle.dataset.prediction_inputs import read_ids
from heddle.engine import migrate
from heddle.ingest.read_options import ReadOptions
from heddle.runtime.options import from_dict, walk
from heddle.settings import Settings
from tests.released.test_released import HERE
from tests.specs import edge, node, read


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


def read_as_format_1(spec):
    options = ReadOptions(readings={"node_order": "file"})
    return migrate.reader(heddle.load_graph(spec), options.readings).read(options)


@pytest.mark.parametrize(
    ("columns", "times"),
    [
        ([[202403], [5]], [202403, 5]),
        ([[31122024]], [31122024]),
        ([["2024-03-25"], [20240325143000], [202403]], [1711324800, 20240325143, 202403]),
        ([["2024-03-25"], ["2024-03"]], [1711324800, 1709251200]),
    ],
)
def test_format_1_reads_times_by_their_extremes_and_mixes_them(columns, times):
    edges = {
        f"e{number}": edge({"a": ["x"], "b": ["y"], "t": cells}, "a", "b", time="t")
        for number, cells in enumerate(columns)
    }
    raw = read_as_format_1({"edges": edges})
    assert [edges.time.item() for edges in raw.edges.values()] == times


def test_format_1_keeps_the_point_of_ids_and_the_units_of_dates():
    users = node({"id": ["1.0", "2.0", "3.0"], "born": [1994, 2005, 0]}, features={"born": "date"})
    visits = edge({"user": ["1.0"], "shop": "s"}, "user", "shop")
    raw = read_as_format_1({"nodes": {"user": users}, "edges": {"visited": visits}})
    assert raw.nodes["user"].ids.to_pylist() == ["1.0", "2.0", "3.0"]
    assert read_ids(["2.0"], "user", raw.readings).to_pylist() == ["2.0"]
    assert raw.readings["columns"]["nodes.user"]["born"]["unit"] == "unix_s"


def test_only_format_1_splits_nodes_by_position():
    def split_of(reading, ids):
        spec = {
            "nodes": {"user": node({"id": ids, "y": ["p", "q"] * 10})},
            "edges": {"visited": edge({"user": ids, "shop": "s"}, "user", "shop")},
            "predict": {"node": "user", "column": "y"},
        }
        return reading(spec).target.split.tolist()

    some, others = range(20), range(100, 120)
    assert split_of(read_as_format_1, some) == split_of(read_as_format_1, others)
    assert split_of(read, some) != split_of(read, others)


def test_a_new_run_fits_no_scaler_on_nodes_that_come_after_its_training_edges():
    def scale(last_age):
        users = {"id": range(20), "joined": range(20), "age": [20] * 9 + [30] * 8 + [last_age] * 3}
        visits = edge({"user": range(20), "shop": "s", "t": range(20)}, "user", "shop", time="t")
        spec = {
            "nodes": {"user": node(users, time="joined", features={"age": "numeric"})},
            "edges": {"visited": visits},
            "predict": {"edge": "visited", "split": {"by": "time"}},
        }
        return read(spec).encoders["user"][0]["scale"]

    assert scale(0) == scale(99)


@pytest.mark.parametrize("readings", [{"node_order": "file"}, migrate.search({})["readings"]])
def test_an_older_run_reads_its_cells_as_it_did(readings):
    cells = {"a": "5.4E+12", "b": 1, "t": ["2024-07-01 12:00:00 BST"]}
    days = {"a": "x", "b": 1, "t": ["24/08/01", "24/08/02", "24/08/13"]}
    edges = {"e": edge(cells, "a", "b", time="t"), "f": edge(days, "a", "b", time="t")}
    reader = migrate.reader(heddle.load_graph({"edges": edges}), readings)
    raw = reader.read(ReadOptions(readings=readings))
    assert [edges.time[0] for edges in raw.edges.values()] == [1719813600, 998611200]
