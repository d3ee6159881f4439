"""A run that someone sent names a folder of PyG's. Opening the run unpickles nothing there."""

import pickle
import shutil
from pathlib import Path

import pytest
import torch
from torch_geometric.data import Data

import heddle
from tests.commands import command

PYG = "data=pyg", "data.name=Cora", "data.path=pyg"
SHORT = "tracking=none", "report.enabled=false", "trainer.max_steps=1"
pytestmark = pytest.mark.filterwarnings("ignore:Weights only load failed")


class Marker:
    def __reduce__(self):
        return Path.touch, (Path("CODE_RAN"),)


@pytest.fixture
def cora(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    root = tmp_path / "pyg" / "Cora"
    (root / "raw").mkdir(parents=True)
    (root / "processed").mkdir()
    for name in ("x", "tx", "allx", "y", "ty", "ally", "graph", "test.index"):
        (root / "raw" / f"ind.cora.{name}").write_bytes(pickle.dumps(Marker()))
    edges = torch.randint(60, (2, 200))
    data = Data(x=torch.randn(60, 4), edge_index=edges, y=torch.arange(60) % 3)
    torch.save((data.to_dict(), None, Data), root / "processed" / "data.pt")
    command("train", *PYG, *SHORT, "run_dir=run")
    return root


def test_processed_tensors_are_read_and_the_pickles_beside_them_are_not(cora):
    for name in ("pre_filter.pt", "pre_transform.pt"):
        torch.save(Marker(), cora / "processed" / name)
    assert len(heddle.Run("run").predict()) == 60
    assert not Path("CODE_RAN").exists()


@pytest.mark.parametrize("fault", ["pickle", "raw files only", "gone"])
def test_any_other_folder_must_be_named_again(cora, fault):
    if fault == "pickle":
        torch.save(Marker(), cora / "processed" / "data.pt")
    else:
        shutil.rmtree(cora if fault == "gone" else cora / "processed")
    before = sorted(Path().rglob("*"))
    assert "data.path=FOLDER" in command("predict", "run_dir=run", status=2).stderr
    assert sorted(Path().rglob("*")) == before
    assert pickle.loads(pickle.dumps(cora)) == cora  # The rest of the program may unpickle.


def test_a_folder_that_the_user_names_is_trusted(cora):
    torch.save(Marker(), cora / "processed" / "pre_filter.pt")
    with pytest.warns(UserWarning, match="pre_filter"):
        command("predict", "run_dir=run", "data.path=pyg")
    assert Path("CODE_RAN").exists()


def test_init_from_does_not_inherit_the_folder(cora):
    again = "init_from=run", "run_dir=next", *SHORT
    assert "Name it again" in command("train", *again, status=2).stderr
    command("train", *again, "data.path=pyg")


def test_a_name_cannot_lead_out_of_the_folder(cora):
    keys = "data=pyg", "data.name=Planetoid/../pyg/Cora", "data.path=pyg"
    assert "is a path" in command("train", *keys, *SHORT, status=2).stderr
