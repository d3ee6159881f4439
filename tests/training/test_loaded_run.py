"""A `Run` loads once, stays loaded, and notices what changes."""

import builtins
import io
import pickle
import shutil
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from copy import deepcopy
from functools import cache
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
import yaml
from torch.utils._python_dispatch import TorchDispatchMode
from torch_geometric import EdgeIndex
from torch_geometric.data import Data, HeteroData, TemporalData
from torch_geometric.datasets import KarateClub

import heddle
from heddle.predict.predictor import Predictor
from tests.helpers import tensors_in
from tests.shop import write_shop

SMALL, LARGE = 1500, 12_000
FORECAST = {"forecast": {"of": "bought", "aggregate": "any"}, "horizon": 20}
QUESTIONS = {
    "node": {"node": "customer", "column": "kind"},
    "timed node": {"node": "customer", "column": "kind"},
    "forecast": {"node": "customer", **FORECAST},
    "link": {"edge": "bought"},
    "link forecast": {"edge": "bought", "horizon": 20, "repeats": True},
}
QUICK = {"tracking": "none", "trainer": {"max_steps": 1, "evaluate": False}}
QUICK |= {"model.hidden_channels": 8, "sampler.batch_size": 256}
QUICK |= {"model.history_width": None}  # So that graphs of all sizes get the same columns.


def write_graph(folder, question="node", others=0):
    """Forty customers, and `others` who share no product with them."""
    random, count = np.random.default_rng(0), 40 + others
    buyer = np.arange(count).repeat(4)
    product = np.random.default_rng(1).integers(10, size=len(buyer)) + 10 * (buyer >= 40)
    customers = {"id": [f"c{i}" for i in range(count)], "age": np.arange(count) % 37}
    customers |= {"kind": np.where(np.arange(count) % 3, "a", "b"), "day": np.arange(count) % 50}
    orders = {"customer": [f"c{i}" for i in buyer], "product": [f"p{i}" for i in product]}
    orders["day"] = random.integers(100, size=len(buyer))
    customer = {"file": "customers.csv", "id": "id", "features": {"age": "numeric"}}
    ends = {"src": {"type": "customer", "column": "customer"}}
    ends |= {"dst": {"type": "product", "column": "product"}}
    spec = {
        "nodes": {"customer": customer | ({"time": "day"} if question == "timed node" else {})},
        "edges": {"bought": {"file": "orders*.csv", **ends}},
        "predict": QUESTIONS[question],
    }
    if question not in ("node", "link"):
        spec["edges"]["bought"]["time"] = "day"
    frames = {"customers.csv": pd.DataFrame(customers), "orders.csv": pd.DataFrame(orders)}
    return write_shop(folder, frames, spec)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    @cache
    def folder_of(question, others):
        folder = tmp_path_factory.mktemp("graph")
        return heddle.train(write_graph(folder, question, others), run_dir=folder / "run", **QUICK)

    return lambda *key: heddle.Run(folder_of(*key).run_dir)


class TorchWork(TorchDispatchMode):
    """Counts the elements that operators read and write. A view and a lookup's table are free."""

    elements = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        out, name = op(*args, **kwargs or {}), op.overloadpacket.__name__
        looks_up = name in ("index", "index_select", "searchsorted", "index_put_", "segment_reduce")
        if not op.is_view:
            touched = [args[looks_up:], [] if name == "index_put_" else out]
            self.elements += sum(tensor.numel() for tensor in tensors_in(touched))
        return out


def work_of(questions):
    """The work of the first in torch, and of the second elsewhere. tracemalloc sees NumPy."""
    calls, arrow = [0], pa.default_memory_pool()

    def count(*_):
        calls[0] += 1

    with TorchWork() as in_torch:
        questions[0]()
    before = arrow.total_bytes_allocated()
    tracemalloc.start()
    sys.setprofile(count)
    try:
        questions[1]()
    finally:
        sys.setprofile(None)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    in_arrow = arrow.total_bytes_allocated() - before
    return {"torch": in_torch.elements, "calls": calls[0], "arrow": in_arrow, "numpy": peak}


@contextmanager
def files_opened():
    """Their names. What the system says of its memory is no file of ours."""
    names, spy = set(), mock.Mock(wraps=open)
    with mock.patch.object(builtins, "open", spy), mock.patch.object(io, "open", spy):
        yield names
    paths = (str(call.args[0]) for call in spy.call_args_list)
    names.update(Path(path).name for path in paths if not path.startswith(("/proc/", "/sys/")))


def asking(run, *ids):
    return [lambda one=one: run.predict(ids=[one]) for one in ids]


@pytest.mark.slow
@pytest.mark.parametrize("question", QUESTIONS)
def test_a_second_question_does_no_work_that_grows_with_the_graph(trained, question):
    found = []
    for others in (SMALL, LARGE):
        run = trained(question, others)
        run.predict(ids=["c1"])
        found.append([work_of(asking(run, *ids)) for ids in (("c1", "c1"), ("c2", "c3"))])
    # One byte for each added customer would show. A binary search takes three steps more.
    slack = {"torch": 2000, "calls": 200, "arrow": 2000, "numpy": 8000}
    for small, large in zip(*found, strict=True):
        assert all(large[unit] - small[unit] < slack[unit] for unit in slack), (small, large)


def test_the_count_of_work_sees_a_question_about_all_nodes(trained):
    run = trained("node", LARGE)
    everyone = work_of([run.predict] * 2)
    run.predict(ids=["c1"])
    one = work_of(asking(run, "c1", "c1"))
    assert all(everyone[unit] > one[unit] + LARGE for unit in ("torch", "arrow", "numpy"))


@pytest.mark.parametrize("question", QUESTIONS)
def test_a_second_question_opens_no_file_and_gets_its_rows_of_the_whole(trained, question):
    run = trained(question, SMALL)
    whole = trained(question, SMALL).predict().to_pandas()
    with files_opened() as opened:
        run.predict(ids=["c1"])
    assert {"best.pt", "graph.yaml", "orders.csv"} <= opened
    for one in ("c1", "c2", "c100"):
        with files_opened() as opened:
            found = run.predict(ids=[one]).to_pandas()
        assert not opened
        rows = whole[whole.iloc[:, 0] == one].reset_index(drop=True)
        assert len(rows)
        pd.testing.assert_frame_equal(found, rows, atol=1e-5, check_dtype=False)


def new_checkpoint(folder):
    other = heddle.train(folder, run_dir=folder / "other", seed=1, **QUICK)
    shutil.copy(other.run_dir / "checkpoints" / "best.pt", folder / "run" / "checkpoints")


def edited_table(folder):
    path = folder / "customers.csv"
    path.write_text(path.read_text().replace("c1,1,", "c1,9,"))  # Of the same size.


def edited_spec(folder):
    spec = yaml.safe_load((folder / "graph.yaml").read_text())
    spec["edges"]["bought"]["where"] = {"day": {"above": 15}}
    (folder / "graph.yaml").write_text(yaml.safe_dump(spec))


def new_file(folder):
    (folder / "orders2.csv").write_text("customer,product,day\n" + "c1,p0,5\nc1,p9,6\n" * 3)


@pytest.mark.parametrize("change", [new_checkpoint, edited_table, edited_spec, new_file])
def test_a_change_on_disk_is_noticed(tmp_path, change):
    returned = heddle.train(write_graph(tmp_path), run_dir=tmp_path / "run", **QUICK)
    runs = returned, heddle.Run(tmp_path / "run")
    before = [run.predict(ids=["c1"]) for run in runs]
    change(tmp_path)
    fresh = heddle.Run(tmp_path / "run").predict(ids=["c1"])
    for run, old in zip(runs, before, strict=True):
        assert run.predict(ids=["c1"]).equals(fresh) and not old.equals(fresh)


@pytest.fixture
def loads():
    with mock.patch.object(Predictor, "_load", autospec=True, side_effect=Predictor._load) as spy:
        yield spy


def test_a_pyg_graph_stays_loaded_until_it_changes(tmp_path, loads):
    data = KarateClub()[0]
    run = heddle.train(data, run_dir=tmp_path, **QUICK)
    seen = [run.predict()]
    assert run.predict().equals(seen[0]) and len(run.predict(data, ids=[3])) == 1
    assert loads.call_count == 1

    def replaced():
        data.edge_index = data.edge_index[:, ::2].clone()

    def through_numpy():
        data.x.numpy()[:] += 1

    for change, ids in (
        (lambda: data.x.mul_(2), range(34)),
        (replaced, range(34)),
        (lambda: setattr(data, "x", data.x.numpy() * 2), range(34)),
        (lambda: data.x.fill(0.5), range(34)),
        (lambda: setattr(data, "x", torch.eye(34) * 5), range(34)),
        (through_numpy, None),
    ):
        change()
        found = run.predict(ids=ids)
        assert found.equals(heddle.Run(tmp_path).predict(deepcopy(data)))
        assert not found.equals(seen[-1])
        seen.append(found)


def in_inference_mode():
    with torch.inference_mode():
        return torch.ones(2, 3)


@pytest.mark.parametrize(
    "make",
    [
        lambda: EdgeIndex(torch.ones(2, 3, dtype=torch.int64)),
        lambda: torch.ones(3, 2, dtype=torch.bfloat16).T,
        lambda: torch.ones(2, 3).to_sparse(),
        lambda: np.ones((2, 3)),
        in_inference_mode,
    ],
)
@pytest.mark.parametrize("kind", [Data, HeteroData, TemporalData])
def test_any_attribute_of_a_pyg_graph_shows_its_changes(kind, make):
    data, value = kind(), make()
    store = data["user"] if kind is HeteroData else data
    store.values_of_any_kind, store.nothing, store.names = value, torch.ones(0), ["a"]
    reader = heddle.load_graph(data)
    before = reader.version(), reader.digest()
    assert before == (reader.version(), reader.digest())
    with torch.inference_mode(make is in_inference_mode):
        value *= 2
    assert before[0] != reader.version()
    is_dense_tensor = getattr(value, "layout", None) == torch.strided
    assert (before[1] != reader.digest()) == is_dense_tensor


def test_frames_are_copied_and_stay_loaded_beside_files_that_change(tmp_path, loads):
    spec = yaml.safe_load(write_graph(tmp_path).read_text())
    frame = spec["nodes"]["customer"]["file"] = pd.read_csv(tmp_path / "customers.csv")
    spec["edges"]["bought"]["file"] = str(tmp_path / "orders*.csv")
    run = heddle.train(spec, run_dir=tmp_path / "run", **QUICK)
    frame.loc[1, "age"] = 30
    first = run.predict(ids=["c1"])
    assert run.predict(ids=["c1"]).equals(first) and loads.call_count == 1
    new_file(tmp_path)
    second = run.predict(ids=["c1"])
    assert not second.equals(first) and not run.predict(spec, ids=["c1"]).equals(second)


def test_a_run_can_be_pickled_and_shared_by_threads(trained, loads):
    run, ids = trained("node", SMALL), [f"c{i}" for i in range(16)]
    with ThreadPoolExecutor(4) as pool:
        found = pa.concat_tables(pool.map(lambda one: run.predict(ids=[one]), ids))
    assert loads.call_count == 1
    stored = pickle.dumps(run)
    assert len(stored) < 2000
    expected = pickle.loads(stored).predict(ids=ids)
    pd.testing.assert_frame_equal(found.to_pandas(), expected.to_pandas(), atol=1e-5)
