"""`model.label_input`: what a model may read, and what it must not."""

import logging
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

import heddle
from heddle.data.dataset import TRAIN, Labels, NodeTarget, RawGraph, RawNodes
from heddle.data.graph import Edges, Relation
from heddle.data.known_labels import MOST_LABELS
from heddle.dataset.assemble import assemble
from heddle.engine.layerwise import Inference
from heddle.runtime.errors import HeddleError
from heddle.training.setup import build_trainer
from tests.graphs import settings_of
from tests.jobs import MODELS, trainer_for, weights_after

NODES, HORIZON = 30, 3
KINDS = ("multiclass", "binary", "multilabel", "regression")
FORMS = (
    "nodes",
    "listed",
    "timed nodes",
    "timed labels",
    "forecast",
    "forecast without edge times",
)


def small_dataset(form="nodes", kind="multiclass"):
    """Users who know each other, and clubs with no inputs but their ids."""
    random = np.random.default_rng(0)
    rows = NODES if form.endswith("nodes") else 500 if "forecast" in form else 60
    values = {
        "multiclass": random.integers(3, size=rows),
        "binary": random.integers(2, size=rows),
        "multilabel": random.random((rows, 3)) < 0.4,
        "regression": random.normal(size=rows),
    }[kind]
    classes = {"binary": ("a", "b"), "regression": ()}.get(kind, ("a", "b", "c"))
    split = torch.from_numpy(random.choice([1, 1, 1, 1, 2, 3], rows)).to(torch.int8)
    target = NodeTarget("user", Labels(kind, classes, torch.from_numpy(values)), split)
    time = torch.from_numpy(random.integers(20, size=rows)).double()
    if form == "listed":
        target = replace(target, nodes=torch.arange(rows) % NODES)
    elif not form.endswith("nodes"):
        cells = torch.from_numpy(random.permutation(NODES * 20)[:rows])
        horizon = HORIZON if "forecast" in form else None
        target = replace(target, nodes=cells // 20, time=(cells % 20).double(), horizon=horizon)

    def edges(others):
        when = random.integers(20, size=80).astype(float) if form == "forecast" else None
        return Edges(random.integers(NODES, size=80), random.integers(others, size=80), when)

    dense = torch.from_numpy(random.normal(size=(NODES, 2))).float()
    nodes = {
        "club": RawNodes(5, embedding_min_degree=0),
        "user": RawNodes(NODES, dense=dense, time=time if form == "timed nodes" else None),
    }
    relations = {Relation("user", "knows", "user"): edges(NODES)}
    return assemble(RawGraph(nodes, relations | {Relation("user", "in", "club"): edges(5)}, target))


def trainer_on(dataset, **model):
    """With label weights of order one, so that any label in reach shows."""
    model = {"label_input": True, "hidden_channels": 8, "dropout": 0.0} | model
    sampler = {"fanouts": -1, "batch_size": 8}
    trainer = build_trainer(settings_of(model=model, sampler=sampler), dataset)
    torch.nn.init.normal_(trainer.pipeline.model.label_term.weight)
    return trainer


def relabelled(dataset, rows):
    examples = dataset.examples
    labels, values = examples.labels, examples.labels.values.clone()
    if labels.kind == "regression":
        values[rows] += 1
    else:
        values[rows] = (
            ~values[rows] if values.dim() == 2 else (values[rows] + 1) % len(labels.classes)
        )
    return replace(dataset, examples=replace(examples, labels=replace(labels, values=values)))


def outputs(dataset, rows=None, **model):
    trainer = trainer_on(dataset, **model)
    rows = torch.arange(len(dataset.examples.split)) if rows is None else rows
    ((_, found),) = trainer.task.output_spans(Inference(trainer.pipeline), rows)
    return found


def some_items(dataset, count):
    """From the earliest to the latest, so that some could read the labels of others."""
    return torch.linspace(0, len(dataset.examples.rows["train"]) - 1, count).long()


def step_outputs(dataset, items, part=slice(None), **model):
    trainer = trainer_on(dataset, **model)
    request, pipeline = trainer.task.request(items, 0, part), trainer.pipeline
    return pipeline.model(pipeline.batch(request.seeds, 0, request.time, request.exclude))


def label_rows(examples):
    values, train = examples.labels.values, examples.split == TRAIN
    if examples.labels.kind == "regression":
        values = ((values - values[train].mean()) / values[train].std(correction=0))[:, None]
    if values.dim() == 1:
        return torch.eye(len(examples.labels.classes))[values]
    return torch.cat([values.float(), torch.ones(len(values), 1)], dim=1)


@pytest.mark.parametrize(
    ("form", "kind"), [*((form, KINDS[0]) for form in FORMS), *((FORMS[1], k) for k in KINDS[1:])]
)
def test_the_term_is_the_shrunk_mean_of_the_labels_that_are_known(form, kind):
    dataset = small_dataset(form, kind)
    graph, examples, trainer = dataset.graph, dataset.examples, trainer_on(dataset, num_layers=1)
    term, rows = trainer.pipeline.model.label_term, label_rows(examples)
    weight = term.weight.unflatten(0, (-1, rows.shape[1]))
    first = min(at for at, relation in enumerate(graph.relations) if relation.src == "user")
    items, train = some_items(dataset, 5), examples.rows["train"]
    request = trainer.task.request(items, 0)
    readable = examples.split == TRAIN
    readable[train[items]] = False
    if examples.time is None:
        readable &= ~torch.isin(examples.nodes[0], request.seeds)
    expected = torch.zeros(5, weight.shape[2])
    for at, seed in enumerate(request.seeds):
        edges, known, order = graph.edge_list(), examples.split == TRAIN, torch.arange(len(rows))
        seen = edges[2] == seed
        if examples.time is not None:
            now, order = request.time[at], examples.time.argsort()
            known = known & (examples.time + (examples.horizon or 0.5) <= now)
            seen &= True if graph.time is None else graph.time <= now
        for relation in edges[1, seen].unique():
            found = []
            for source in edges[0, seen & (edges[1] == relation)]:
                latest = order[(known & (examples.nodes[0] == source))[order]][-MOST_LABELS:]
                found += latest[readable[latest]].tolist()
            if found:
                expected[at] += rows[found].sum(0) / (len(found) + 1) @ weight[relation - first]
    batch = trainer.pipeline.batch(request.seeds, 0, request.time, request.exclude)
    assert expected.any()
    torch.testing.assert_close(term(batch.blocks[0].labels)[batch.seed_rows], expected)


@pytest.mark.parametrize(
    ("form", "kind"), [*((form, KINDS[0]) for form in FORMS), *((FORMS[0], k) for k in KINDS[1:])]
)
def test_held_out_labels_change_no_prediction_and_training_labels_do(form, kind):
    dataset = small_dataset(form, kind)
    split, before = dataset.examples.split, outputs(dataset)
    assert torch.equal(outputs(relabelled(dataset, split != TRAIN)), before)
    assert not torch.equal(outputs(relabelled(dataset, dataset.examples.rows["train"][:9])), before)


@pytest.mark.parametrize("form", FORMS)
def test_a_step_hides_the_seeds_of_every_rank_at_every_hop(form):
    dataset = small_dataset(form)
    items = some_items(dataset, 8)
    train, whole = dataset.examples.rows["train"], step_outputs(dataset, items, num_layers=3)
    changed = relabelled(dataset, train[items])
    parts = [step_outputs(changed, items, part, num_layers=3) for part in (slice(3), slice(3, 8))]
    torch.testing.assert_close(torch.cat(parts), whole)
    assert not torch.allclose(step_outputs(relabelled(dataset, train), items, num_layers=3), whole)


@pytest.mark.parametrize("form", FORMS[2:])
def test_a_timed_label_counts_from_when_it_is_known(form):
    dataset = small_dataset(form)
    time = dataset.examples.time
    changed = (outputs(relabelled(dataset, time >= 10)) != outputs(dataset)).any(1)
    assert time[changed].min() == 10 + (HORIZON if "forecast" in form else 1)


@pytest.mark.parametrize("form", FORMS[:2])
def test_a_training_node_never_reads_its_own_label(form):
    dataset = small_dataset(form)
    nodes, before = dataset.examples.nodes[0], outputs(dataset)
    for row in dataset.examples.rows["train"][:3]:
        after = outputs(relabelled(dataset, nodes == nodes[row]))
        assert torch.equal(after[row], before[row]) and not torch.equal(after, before)
        torch.testing.assert_close(outputs(dataset, row[None])[0], before[row])
        pipeline = trainer_on(dataset).pipeline
        torch.testing.assert_close(
            pipeline.model(pipeline.batch(nodes[row, None], 0))[0], before[row]
        )


@pytest.mark.parametrize(
    "job", [job for job in MODELS if job.startswith("node") and "mlp" not in job]
)
def test_every_layer_learns_from_labels(job):
    # In a model this narrow, dropout can cut every path from a label to the loss.
    options = {"label_input": True, "residual": True, "norm": True, "dropout": 0.0}
    trainer = trainer_for(job, model=options)
    weights_after(trainer, 4)
    weight, valid = trainer.pipeline.model.label_term.weight, trainer.measure()
    assert weight.any()
    torch.nn.init.normal_(weight)
    assert trainer.measure()["loss"] != valid["loss"]


@pytest.mark.parametrize("job", ["link_prediction", "edge_classification", "unsupervised"])
def test_tasks_without_node_labels_refuse_it(job):
    with pytest.raises(HeddleError, match=rf"model.label_input=true: task={job} "):
        trainer_for(job, model={"label_input": True})


def test_the_mlp_says_that_it_reads_no_labels(caplog):
    trainer = trainer_for("node_classification-mlp", model={"label_input": True})
    assert "model.label_input changes nothing in model=mlp" in caplog.text
    plain = weights_after(trainer_for("node_classification-mlp"))
    torch.testing.assert_close(weights_after(trainer), plain, atol=0, rtol=0)


def people(noise=False, count=600):
    """Only the labels of the others in a person's team tell that person's own."""
    random = np.random.default_rng(0)
    team = np.arange(count) // 6
    label = random.integers(2, size=count)[np.arange(count) if noise else team]
    fold = random.choice(["train", "train", "train", "valid", "test"], count)
    table = {"id": np.arange(count), "team": team, "y": np.array(["a", "b"])[label], "fold": fold}
    return pd.DataFrame(table).astype(str)


def graph_of(table):
    ends = {"src": {"type": "person", "column": "id"}, "dst": {"type": "team", "column": "team"}}
    return heddle.load_graph(
        {
            "nodes": {"person": {"file": table, "id": "id"}},
            "edges": {"member": {"file": table, **ends}},
            "predict": {"node": "person", "column": "y", "split": "fold"},
        }
    )


def train(table, folder, epochs=25, report=False, **more):
    return heddle.train(
        graph_of(table),
        model={"label_input": True, "id_embeddings": False, "hidden_channels": 16, "dropout": 0.0},
        trainer={"epochs": epochs, "patience": None, "metric": "loss"},
        report={"enabled": report, "mlp": report},
        tracking="none",
        run_dir=str(folder),
        **more,
    )


def chances(table):
    return table.to_pandas().set_index("id").probability_b


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return train(people(), tmp_path_factory.mktemp("run"), report=True)


@pytest.mark.slow
def test_labels_are_learned_though_one_batch_holds_them_all(run):
    assert run.summary["test"]["roc_auc"] > 0.95
    assert (run.run_dir / "report.html").is_file()
    assert run.evaluate()["test"] == pytest.approx(run.summary["test"])


def test_noise_labels_stay_at_chance_on_every_split(tmp_path):
    from sklearn.metrics import roc_auc_score

    table = people(noise=True, count=3000)
    found = chances(train(table, tmp_path).predict())[table.id]
    for _, own in table.assign(score=found.to_numpy()).groupby("fold"):
        assert roc_auc_score(own.y == "b", own.score) == pytest.approx(0.5, abs=0.07)


@pytest.mark.slow
def test_newer_data_gets_the_stored_labels_by_id(run, caplog):
    table = people()
    written = pd.read_parquet(run.run_dir / "predictions.parquet").set_index("id").probability_b
    newcomer = pd.DataFrame({"id": ["0 new"], "team": "7", "y": "a", "fold": "train"})
    newer = pd.concat([newcomer, table[:5:-1]]).assign(y="a")  # It lacks the first team.
    with caplog.at_level(logging.WARNING):
        found = chances(run.predict(graph_of(newer)))
    counts = [(part.fold == "train").sum() for part in (table, table[:6])]
    assert f"reads the {counts[0]} training labels stored with the run" in caplog.text
    assert f"{counts[1]} of them are of ids that this data lacks" in caplog.text
    same = table.id[~table.team.isin(["0", "7"])]
    assert np.allclose(found[same], written[same], atol=1e-6)
    assert (found["0 new"] > 0.5) == (table.y[42] == "b")
    some = ["100", "101", "102"]
    assert np.allclose(chances(run.predict(ids=some)), written[some], atol=1e-6)


@pytest.mark.slow
def test_a_resumed_run_predicts_the_same(run, tmp_path):
    train(people(), tmp_path, epochs=10)
    assert train(people(), tmp_path, resume=True).predict().equals(run.predict())
