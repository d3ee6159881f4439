"""Text columns under a pretrained model: a tiny one that is built here, and one of the hub's."""

import json
import shutil
import sqlite3
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
import yaml
from diskcache.core import MODE_PICKLE

import heddle
from heddle.features.pretrained import load_text_models
from heddle.features.text import model as text_model
from heddle.features.text.cache import text_vectors
from heddle.features.text.model import TextModel
from heddle.predict.run import snapshot
from heddle.runtime.errors import HeddleError
from tests.helpers import unavailable
from tests.specs import edge, node, read, read_again
from tests.tables import train

MINI_LM = "sentence-transformers/all-MiniLM-L6-v2"
WORDS = ["red", "green", "apple", "pear", "ripe", "sour"]
TEXTS = ["red apple", "green pear", None, "red apple", " ", "sour green apple"]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    from sentence_transformers import SentenceTransformer
    from transformers import BertConfig, BertModel, BertTokenizer

    folder = tmp_path_factory.mktemp("models")
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    sizes = {"hidden_size": 8, "num_attention_heads": 2, "intermediate_size": 8}
    torch.manual_seed(0)
    bert = BertModel(BertConfig(vocab_size=len(vocabulary), num_hidden_layers=1, **sizes))
    bert.save_pretrained(folder / "bert")
    BertTokenizer({word: n for n, word in enumerate(vocabulary)}).save_pretrained(folder / "bert")
    model = SentenceTransformer(str(folder / "bert"), device="cpu")
    model.save(str(folder / "tiny"), create_model_card=False)
    return model, folder / "tiny"


@pytest.fixture
def folder(tiny, tmp_path, monkeypatch):
    """A copy of the tiny model, with an empty cache."""
    (tmp_path / "cache").mkdir()
    monkeypatch.setattr("heddle.features.text.cache.cache_root", lambda: tmp_path / "cache")
    return shutil.copytree(tiny[1], tmp_path / "tiny")


@pytest.fixture
def encoded(monkeypatch):
    """The batches that reach a model."""
    batches, encode = [], TextModel.encode
    monkeypatch.setattr(TextModel, "encode", lambda m, t: batches.append(t) or encode(m, t))
    return batches


def spec_of(texts, model, **keys):
    features = {"note": {"type": "text", "model": model and str(model)} | keys}
    rows = {"id": range(len(texts)), "item": range(len(texts)), "user": 0, "note": texts}
    return {
        "nodes": {"item": node(rows, features=features)},
        "edges": {"wrote": edge(rows, "user", "item", features=features)},
    }


def change_json(path, change):
    settings = json.loads(path.read_text())
    change(settings)
    path.write_text(json.dumps(settings))


def test_nodes_and_edges_get_the_models_vectors_and_empty_cells_a_marker(tiny, folder, encoded):
    raw = read(spec_of(TEXTS, folder))
    vectors = tiny[0].encode([TEXTS[row] for row in (0, 1, 5)])
    vectors -= vectors.mean(0)
    vectors /= np.sqrt(np.square(vectors).sum(1).mean())
    expected = np.zeros((6, 9))
    expected[[0, 1, 5, 3], :8], expected[[2, 4], 8] = vectors[[0, 1, 2, 0]], 1
    for found in (raw.nodes["item"], raw.edge_tables["wrote"]):
        np.testing.assert_allclose(found.dense, expected, atol=1e-5)
    assert encoded == [["sour green apple", "green pear", "red apple"]]


def test_a_newer_graph_encodes_only_its_new_texts_with_the_loaded_model(folder, encoded):
    trained = read(spec_of(TEXTS, folder))
    loads = text_model._load.cache_info().misses
    newer = read_again(spec_of([*TEXTS, "ripe pear"], folder), trained)
    assert encoded[1:] == [["ripe pear"]] and text_model._load.cache_info().misses == loads
    assert torch.equal(newer.nodes["item"].dense[:6], trained.nodes["item"].dense)
    empty = read_again(spec_of([None, ""], folder), trained).nodes["item"].dense
    assert empty.tolist() == [[0] * 8 + [1]] * 2


@pytest.mark.parametrize("texts", [[None, None], ["red", "red"]])
def test_a_column_with_no_variety_trains_and_takes_texts_later(folder, texts):
    newer = read_again(spec_of(TEXTS, folder), read(spec_of(texts, folder))).nodes["item"].dense
    assert newer.isfinite().all() and not torch.equal(newer[0], newer[1])


def test_writers_at_once_agree_and_a_damaged_cache_is_rebuilt(folder, tmp_path, monkeypatch):
    random = np.random.default_rng(0)
    monkeypatch.setattr(TextModel, "encode", lambda _, t: random.random((len(t), 4), np.float32))
    model, texts = TextModel.find("tiny", folder, None), pa.array(map(str, range(1000)))
    with ThreadPoolExecutor(4) as pool:  # Each has a connection of its own, as a process would.
        first, *others = pool.map(lambda _: text_vectors(model, texts, ""), range(4))
    assert all(np.array_equal(first, other) for other in others)
    (cache,) = (tmp_path / "cache" / "texts").glob("*/cache.db")
    cache.write_bytes(b"damaged" * 1000)
    assert text_vectors(model, texts, "").shape == (1000, 4)


def test_the_cache_is_private_and_unpickles_nothing(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(TextModel, "encode", lambda _, t: np.ones((len(t), 4), np.float32))
    model, texts = TextModel.find("tiny", folder, None), pa.array(["red"])
    text_vectors(model, texts, "")
    (cache,) = (tmp_path / "cache" / "texts").iterdir()
    assert cache.stat().st_mode & 0o077 == 0
    with closing(sqlite3.connect(cache / "cache.db")) as database, database:
        assert database.execute("UPDATE Cache SET mode = ?", [MODE_PICKLE]).rowcount == 1
    assert text_vectors(model, texts, "").tolist() == [[1] * 4]


def test_a_run_keeps_to_its_model_and_notices_a_changed_folder(folder, tmp_path, encoded):
    rows = pd.DataFrame({"id": range(60), "user": 0, "note": WORDS * 10, "y": list("aabbcc") * 10})
    rows.to_csv(tmp_path / "items.csv")

    def write_spec(model):
        item = {"file": "items.csv", "id": "id"}
        ends = {"src": {"type": "user", "column": "user"}, "dst": {"type": "item", "column": "id"}}
        spec = {
            "nodes": {"item": item | {"features": {"note": {"type": "text", "model": model}}}},
            "edges": {"wrote": {"file": "items.csv"} | ends},
            "predict": {"node": "item", "column": "y"},
        }
        (tmp_path / "graph.yaml").write_text(yaml.safe_dump(spec))
        return tmp_path / "graph.yaml"

    run = train(write_spec("tiny"), tmp_path / "run", epochs=20)
    assert run.summary["test"]["accuracy"] == 1
    asked = run.predict(ids=["new"], rows={"item": [{"id": "new", "user": 0, "note": "Ripe"}]})
    assert asked["prediction"].to_pylist() == ["c"] and encoded[1:] == [["Ripe"]]
    assert "note" in run.explain(["0"])["column"].to_pylist()
    before, copy = run.predict(), shutil.copytree(folder, tmp_path / "copy")
    change_json(folder / "config.json", lambda settings: settings.update(hidden_act="relu"))
    with pytest.raises(HeddleError, match=r"'note'.*have changed since training"):
        run.predict()
    write_spec("copy")
    assert run.predict() == before
    shutil.rmtree(folder), shutil.rmtree(copy)
    with pytest.raises(HeddleError, match=r"its folder .*tiny is gone"):
        heddle.Run(tmp_path / "run").predict()


def test_pairs_bring_their_own_texts(folder, tmp_path):
    rows = {"user": [0, 1, 2, 3, 4] * 12, "item": range(60), "note": WORDS * 10}
    features = {"note": {"type": "text", "model": str(folder)}}
    wrote = edge(rows | {"y": list("aabbcc") * 10}, "user", "item", features=features)
    graph = heddle.load_graph({"edges": {"e": wrote}, "predict": {"edge": "e", "column": "y"}})
    pairs = pd.DataFrame({"user": 0, "item": 0, "note": ["Red", "Sour"]})
    first, second = train(graph, tmp_path / "run", 1).predict(pairs=pairs)["confidence"].to_pylist()
    assert first != second


@pytest.mark.parametrize(("devices", "expected"), [("cpu", "cpu"), ("auto", "cuda")])
def test_texts_are_encoded_where_devices_says(folder, tmp_path, monkeypatch, devices, expected):
    """Only the encoder is told that there is a GPU."""
    asked, load = [], text_model._load
    with_gpu = SimpleNamespace(**vars(torch) | {"cuda": SimpleNamespace(is_available=lambda: True)})
    monkeypatch.setattr(text_model, "torch", with_gpu)
    monkeypatch.setattr(text_model, "_load", lambda m, on: asked.append(on) or load(m, "cpu"))

    def graph(texts):
        rows = {"user": [0, 1, 2, 3, 4] * 12, "item": range(60), "note": texts * 30}
        features = {"note": {"type": "text", "model": str(folder)}}
        wrote = edge(rows | {"y": list("ab") * 30}, "user", "item", features=features)
        return heddle.load_graph({"edges": {"e": wrote}, "predict": {"edge": "e", "column": "y"}})

    train(graph(["red", "green"]), tmp_path / "run", 1, devices=devices)
    run = heddle.Run(tmp_path / "run", graph(["red", "ripe"]), devices={"compute": devices})
    run.predict(pairs=pd.DataFrame({"user": [0], "item": 0, "note": "sour"}))
    assert asked == [expected] * 3  # For training, the newer graph, and the pairs.


def test_a_trained_model_encodes_as_it_did_whatever_the_spec_says(folder):
    for first, then in ((folder, None), (None, folder), (folder, "some/other")):
        trained = read(spec_of(TEXTS, first))
        again = read_again(spec_of(TEXTS, then), trained)
        assert again.encoders == trained.encoders
        assert any("'note': encoded as in training" in note for note in again.notes)


def test_the_hubs_commit_is_recorded_and_asked_for_again(folder, tmp_path, monkeypatch):
    asked, snapshot = [], folder.rename(tmp_path / ("c0" * 20))

    def download(name, revision, **_):
        asked.append(revision)
        return snapshot

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    trained = read(spec_of(TEXTS, "some/model", revision="v1"))
    assert asked[0] == "v1" and trained.encoders["item"][0]["revision"] == snapshot.name
    asked.clear(), text_model._load.cache_clear()
    read_again(spec_of(TEXTS, "some/model"), trained)
    assert asked == []
    read_again(spec_of(["ripe"], "some/model"), trained)
    assert asked == [snapshot.name]


@pytest.mark.parametrize(
    ("file", "change"),
    [
        ("modules.json", lambda modules: modules[1].update(type="own.Pooling")),
        ("modules.json", lambda m: m[1].update(type="sentence_transformers.base.model.torch")),
        ("modules.json", lambda modules: modules[1].update(path="../other")),
        ("config.json", lambda settings: settings.update(auto_map={"AutoModel": "own.Model"})),
        ("config.json", lambda settings: settings.update(attn_implementation="some/kernel")),
        ("sentence_bert_config.json", lambda s: s.update(model_args={"weights_only": False})),
    ],
)
def test_a_model_that_names_code_is_refused(folder, file, change):
    (folder / "own.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    change_json(folder / file, change)
    with pytest.raises(HeddleError, match=rf"its {file} asks for .*runs no code"):
        read(spec_of(TEXTS, folder))
    assert not (folder / "ran").exists()


def test_pickled_weights_are_never_read(folder):
    (folder / "pytorch_model.bin").write_text("no pickle")
    read(spec_of(TEXTS, folder))
    (folder / "model.safetensors").unlink()
    with pytest.raises(HeddleError, match="pickled weights"):
        read(spec_of(TEXTS, folder))


def test_mistakes_name_the_column_and_the_fix(folder, tmp_path, monkeypatch):
    def refused(problem, model, **keys):
        with pytest.raises(HeddleError, match=f"note.*{problem}"):
            read(spec_of(TEXTS, model, **keys))

    refused("there is no folder", tmp_path / "absent")
    refused("not a text model", tmp_path / "cache")
    refused("goes with type text", folder, type="category")
    refused("goes with the `model`", None, revision="v1")
    refused("not a folder", folder, revision="v1")
    (folder / "model.safetensors").write_text("damaged")
    refused("cannot be loaded", folder)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    refused("not on this machine.*Check the network", "some/model")
    monkeypatch.setitem(sys.modules, "sentence_transformers", None)
    refused(r"pip install '\.\[text\]'", "some/model")


def test_a_model_that_the_hub_lacks_is_told_from_a_missing_network(monkeypatch):
    def refuse(*_, **__):
        answer = OSError("404")
        answer.response = SimpleNamespace(status_code=404)
        raise OSError from answer

    monkeypatch.setattr("huggingface_hub.snapshot_download", refuse)
    with pytest.raises(HeddleError, match=r"'some/model'.*offers no such model at revision v9"):
        read(spec_of(TEXTS, "some/model", revision="v9"))


@pytest.mark.slow
def test_a_model_of_the_hub_puts_like_meanings_together():
    from huggingface_hub import hf_hub_download

    try:
        hf_hub_download(MINI_LM, "model.safetensors")
    except OSError:
        unavailable(f"{MINI_LM} cannot be had here")
    raw = read(spec_of(["a small dog", "the puppy", "tax returns", "an income levy"], MINI_LM))
    vectors = raw.nodes["item"].dense
    assert vectors.shape == (4, 384) and len(raw.encoders["item"][0]["revision"]) == 40
    assert (vectors @ vectors.T).fill_diagonal_(-9).argmax(1).tolist() == [1, 0, 3, 2]


def test_the_texts_of_new_rows_are_encoded_and_never_cached(folder, tmp_path, encoded):
    def graph(texts):
        return heddle.load_graph(spec_of(texts, folder))

    settings = {"task": "unsupervised", "run_dir": tmp_path / "run"}
    run = heddle.train(graph(TEXTS), trainer={"max_steps": 1, "evaluate": False}, **settings)
    predictor, row = snapshot(run), {"id": 6, "item": 6, "user": 0, "note": "ripe pear"}
    encoded.clear()
    found = predictor.dataset_with({"item": [row], "wrote": [row]}).features[0].dense
    assert encoded and all(batch == ["ripe pear"] for batch in encoded)
    encoded.clear()
    expected = snapshot(heddle.Run(run.run_dir, graph([*TEXTS, "ripe pear"]))).dataset_with({})
    assert encoded == [["ripe pear"]]
    torch.testing.assert_close(found, expected.features[0].dense)
    encoded.clear()
    load_text_models(expected)
    assert encoded and all(len(batch) == 1 for batch in encoded)


@pytest.mark.slow
def test_texts_are_encoded_where_they_cannot_be_cached(folder, tiny, tmp_path):
    (tmp_path / "cache" / "texts").touch()
    found = text_vectors(TextModel.find("tiny", folder, None), pa.array(WORDS), "note")
    np.testing.assert_allclose(found, tiny[0].encode(WORDS), atol=1e-6)
