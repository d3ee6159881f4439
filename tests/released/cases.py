"""The runs that pin the releases, and what is asked of each. Only the public interface is used."""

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

PATHS = {"model": "paths", "model.num_layers": 2, "trainer.lr_decay": False}
SEARCH = {"model": "auto", "trainer.budget_minutes": 600}
HISTORY = {"model.history": True, "model.ages": True}
FORECASTS = {"model.embedding_channels": 4, "trainer.average": 0.5}

# A case reads tables/NAME.yaml, or the folder tables/triples. This release wrote format 1.
FIRST = {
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
# This one wrote format 2, and format 3 for sharded tables.
SECOND = {
    "node_forecast": {"model": "rgcn", **FORECASTS},
    "node_forecast_stopped": {"model": "graphsage", **FORECASTS},
    "node_forecast_sum": {"model": "rgcn", "model.label_input": True, **FORECASTS},
    "link_forecast": {"model": "rgcn", **FORECASTS, **LINKS},
    "link_forecast_paths": PATHS | LINKS,
    "link_prediction_paths": PATHS | LINKS,
    "link_prediction_history_timed": {"model": "rgcn", **HISTORY, **LINKS},
    # Its scalers were fitted on customers who came after the training edges, too.
    "edge_regression_late_nodes_timed": {"model": "rgcn", **EDGES},
    # So were these, and the ids of their stores are DECIMAL, which they spell as 30.00.
    "edge_regression_late_nodes_decimal_timed": {"model": "rgcn", **EDGES},
    "edge_regression_late_nodes_decimal_timed_search_stopped": SEARCH | EDGES,
    "edge_classification_paths": PATHS | EDGES,
    "edge_regression_hgt_timed": {"model": "hgt", "model.heads": 2, **HISTORY, **EDGES},
    "triples_paths": PATHS | LINKS,
    "node_classification_rgat": {"model": "rgat", "model.heads": 2},
    "node_classification_label_input": {"model": "rgcn", "model.label_input": True},
    "node_regression_plain_timed": {"model": "rgcn"},
    "node_classification_search": SEARCH,
    "node_classification_search_stopped": SEARCH,
    "node_classification_sharded": {"model": "rgcn", "devices.tables": "sharded"},
}
RELEASES = {"c01e6f3": FIRST, "50f2915": SECOND}
CASES = FIRST | SECOND
# These were stopped by a signal after so many steps, in the middle of an epoch.
STOPPED = {
    "node_classification": 4,
    "link_prediction_timed": 4,
    "node_forecast_stopped": 13,
    "node_classification_search_stopped": 17,  # In its second candidate, so it has no model yet.
    "edge_regression_late_nodes_decimal_timed_search_stopped": 17,
}
# Resuming these finds no better model, so only their curves show that they went on.
NOT_BETTERED = "link_forecast_paths", "link_prediction_paths", "node_regression_plain_timed"
WITH_MODEL = [name for name in CASES if not name.endswith("search_stopped")]
NEW_ORDERS = [
    {"customer": "c98", "product": "p85", "day": "2020-04-27", "quantity": 2},
    {"customer": "c107", "product": "p62", "day": "2020-04-30", "quantity": 5},
]


def data_path(name, tables):
    return tables / ("triples" if name.startswith("triples") else f"{name}.yaml")


def train(name, tables, run_dir, **changes):
    settings = COMMON | CASES[name] | changes | {"run_dir": str(run_dir)}
    if name.startswith("triples"):
        return heddle.train(data="triples", **settings, **{"data.path": str(tables / "triples")})
    return heddle.train(heddle.load_graph(data_path(name, tables)), **settings)


def questions(name, tables):
    """The keys of `heddle-predict` for each table that is pinned."""
    pairs = {"pairs": str(tables / "pairs.csv")}
    by_task = {
        "node": {"nodes": {}},
        "link": {"top_k": {"top_k": 2}, "pairs": pairs},
        "edge": {"pairs": pairs},
        "unsupervised": {},
        "triples": {"top_k": {"top_k": 2, "relation": "likes"}},
    }
    asked = by_task[name.partition("_")[0]]
    if name.startswith("node_forecast"):
        asked |= {"earlier": {"at": "2020-03-10"}}
    if name.endswith("paths"):
        return asked
    return asked | {"embeddings": {"embeddings": "entity" if name == "triples" else "product"}}


def answers(run, name, tables):
    found = {
        question: run.embed(keys["embeddings"]) if "embeddings" in keys else run.predict(**keys)
        for question, keys in questions(name, tables).items()
    }
    if name in SECOND:
        ids = [order["customer"] for order in NEW_ORDERS]
        about = {"pairs": str(tables / "pairs.csv")} if name.startswith("edge") else {"ids": ids}
        found["reasons"] = run.explain(**about, top=3)
        if not name.startswith("triples"):
            found["one_id"] = run.predict(**about if "pairs" in about else {"ids": ids[:1]})
            found["new_rows"] = run.predict(**about, rows={"bought": NEW_ORDERS})
    return {question: columns(table) for question, table in found.items()}


def outcome(run, name, tables):
    """What a finished run reports and has written, and what it answers."""
    records = map(json.loads, (run.run_dir / "metrics.jsonl").read_text().splitlines())
    curves = {}
    for record in records:
        for key, value in record.items():
            # The first release logged only a part of the loss of the epoch in which it resumed.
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
