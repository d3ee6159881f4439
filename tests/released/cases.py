"""The runs that pin release 0.1.0, and what is asked of each. Only the public interface is used."""

import inspect
import json

import pyarrow.parquet as pq

import heddle

COMMON = {
    "tracking": "none",
    "devices": "cpu",
    "report.enabled": False,
    "model.hidden_channels": 4,
    "model.dropout": 0.1,
    "sampler.fanouts": 2,
    "sampler.batch_size": 16,
    "trainer.lr": 0.03,
    "trainer.epochs": 1,
}
LONGER = {"trainer.epochs": 4}
LINKS = {"sampler.batch_size": 48, "task.num_negatives": 5, "task.k": 3}
EDGES = {"sampler.batch_size": 48}

# A case reads tables/NAME.yaml, or the folder tables/NAME.
CASES = {
    "node_classification": {"model": "rgcn", "model.input_dropout": 0.1},
    "node_classification_one_hot": {"model": "rgcn", "model.input": "one_hot"},
    "node_tags_mlp": {"model": "mlp"},
    "node_regression_timed": {"model": "graphsage"},
    "node_classification_lstm": {"model": "graphsage", "model.aggr": "lstm"},
    "link_prediction": {"model": "rgcn", "model.num_bases": 2, **LINKS},
    "link_prediction_timed": {"model": "rgcn", "sampler.strategy": "recent", **LINKS},
    "edge_classification": {"model": "graphsage", "sampler.strategy": "weighted", **EDGES},
    "edge_regression_timed": {"model": "rgcn", "model.num_blocks": 2, **EDGES},
    "unsupervised": {"model": "graphsage", "task": "unsupervised", "sampler.batch_size": 96},
    "triples": {"model": "rgcn", "model.num_layers": 1, "task.decoder": "complex", **LINKS},
}
# These were stopped by a signal after so many steps, in the middle of their second epoch.
STOPPED = {"node_classification": 4, "link_prediction_timed": 4}


def train(name, tables, run_dir, **changes):
    settings = COMMON | CASES[name] | changes | {"run_dir": str(run_dir)}
    if name == "triples":
        return heddle.train(data="triples", **settings, **{"data.path": str(tables / name)})
    return heddle.train(heddle.load_graph(tables / f"{name}.yaml"), **settings)


def questions(name, tables):
    """The keys of `heddle-predict` for each table that is pinned."""
    pairs = {"pairs": str(tables / "pairs.csv")}
    if name == "triples":
        return {"top_k": {"top_k": 2, "relation": "likes"}, "embeddings": {"embeddings": "entity"}}
    by_task = {
        "node": {"nodes": {}},
        "link": {"top_k": {"top_k": 2}, "pairs": pairs},
        "edge": {"pairs": pairs},
        "unsupervised": {},
    }
    return by_task[name.partition("_")[0]] | {"embeddings": {"embeddings": "product"}}


def answers(run, name, tables):
    return {
        question: columns(
            run.embed(keys["embeddings"]) if "embeddings" in keys else run.predict(**keys)
        )
        for question, keys in questions(name, tables).items()
    }


def outcome(run, name, tables):
    """What a finished run reports and has written, and what it answers."""
    records = map(json.loads, (run.run_dir / "metrics.jsonl").read_text().splitlines())
    curves = {}
    for record in records:
        for key, value in record.items():
            # The release logged only a part of the loss of the epoch in which it resumed.
            if key.startswith("valid/") or (key == "train/loss" and record["epoch"] > 2):
                curves.setdefault(key, []).append(value)
    reported = ("valid", "test", "task", "metric", "best_epoch", "steps", "parameters")
    return {
        "summary": {key: run.summary[key] for key in reported},
        "curves": curves,
        "files": {
            path.name: columns(pq.read_table(path)) for path in run.run_dir.glob("*.parquet")
        },
        "answers": answers(run, name, tables),
    }


def columns(table):
    """As JSON holds them."""
    return json.loads(json.dumps(table.to_pydict(), default=str))


def parameters(function):
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(function).parameters.values()
    ]
