"""How much the top reasons move a score, against random ones, and what an explanation costs.

python scripts/benchmarks/explanations.py DATA [--cases 100] [--runs FOLDER]

It trains the bundled graph and F1's dnf with the default settings, and explains test cases. DATA is
that of forecasts.py. Runs that are already in FOLDER are used again.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
from forecasts import write_graph
from peers import machine, table

import heddle
from heddle.predict.explain.changes import Change, Cut, NodeCell
from heddle.predict.explain.effects import Effects
from heddle.predict.explain.inputs import Inputs
from heddle.predict.explain.search import strongest
from heddle.predict.explain.table import cases_of
from heddle.tasks.base import PredictionRequest

TOP, DRAWS = 3, 10


def trained(name: str, data: Path, folder: Path) -> heddle.Run:
    if (folder / name / "summary.json").is_file():
        return heddle.Run(folder / name)
    graph = heddle.load_graph(write_graph(data, "dnf", folder)) if name == "f1" else None
    return heddle.train(graph, run_dir=str(folder / name), report={"enabled": False})


def questions(run: heddle.Run, count: int) -> list[PredictionRequest]:
    rows = pq.read_table(run.run_dir / "predictions.parquet").to_pylist()
    rows = [row for row in rows if row["split"] == "test"]
    chosen = np.random.default_rng(0).choice(len(rows), count, replace=False)
    return [PredictionRequest([rows[at]["id"]], rows[at].get("time")) for at in chosen]


def candidates(inputs: Inputs, only_own: bool) -> list[Change]:
    """All that the prediction sees, or only the node's own columns, history and drawn edges."""
    view = inputs.view
    edges, nodes = np.arange(len(view.edges.src)), np.arange(len(view.nodes))
    if only_own:
        edges, nodes = np.unique(view.numbers[-2]), view.seeds
    cells = [NodeCell(node, own) for node in nodes.tolist() for own in inputs.of_node(node)]
    return [*map(Cut, edges[:, None]), *cells, *inputs.statistics()]


def moves(run: heddle.Run, question: PredictionRequest, random: np.random.Generator) -> np.ndarray:
    """In probability and in log-odds: without the top reasons, and without each sort of random."""
    task, embed = run._predictor(None, ())._unlabelled(question)
    effects = Effects(next(cases_of(task, embed, question)))
    inputs = Inputs(effects.case, effects.view)
    variants = [[one for trial in strongest(effects, inputs, 10)[:TOP] for one in trial.variant]]
    for pool in (candidates(inputs, False), candidates(inputs, True)):
        draws = (random.permutation(len(pool))[:TOP] for _ in range(DRAWS))
        variants += [[pool[at] for at in drawn] for drawn in draws]
    odds = effects(variants)
    chances = 1 / (1 + np.exp(-effects.score)) - 1 / (1 + np.exp(odds - effects.score))
    both = np.abs([chances, odds])
    return np.column_stack([both[:, 0], both[:, 1:].reshape(2, 2, DRAWS).mean(2)])


def milliseconds(run: heddle.Run, asked: list[PredictionRequest]) -> tuple[float, float]:
    """Process time of one prediction and of one explanation, each of an id not asked before.

    They go without `at`, since reading a date would be most of a prediction's cost.
    """
    first, *ids = dict.fromkeys(question.ids[0] for question in asked)
    run.explain([first])
    run.predict(ids=[first])
    spent = np.zeros(2)
    methods: list[Callable[..., object]] = [run.predict, run.explain]
    for name in ids:
        for at, method in enumerate(methods):
            started = time.process_time()
            method(ids=[name])
            spent[at] += time.process_time() - started
    return tuple(1000 * spent / len(ids))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--cases", type=int, default=100)
    parser.add_argument("--runs", type=Path)
    arguments, rows, costs = parser.parse_args(), [], []
    with tempfile.TemporaryDirectory() as scratch:
        for name in ("wordnet", "f1"):
            run = trained(name, arguments.data, arguments.runs or Path(scratch))
            asked, random = questions(run, arguments.cases), np.random.default_rng(0)
            one, why = milliseconds(run, asked)
            costs.append([name, f"{one:.1f}", f"{why:.0f}", f"{why / one:.0f}"])
            means = np.mean([moves(run, question, random) for question in asked], axis=0)
            for unit, (top, *others) in zip(("probability", "log-odds"), means, strict=True):
                ratios = (f"{other:.3g} ({top / other:.1f}x)" for other in others)
                rows.append([name, unit, f"{top:.3g}", *ratios])
    header = f"graph|mean change in|top {TOP}|{TOP} of all it sees|{TOP} of the node's own"
    cost = table("graph|prediction, ms|explanation, ms|ratio", costs)
    print(machine(), table(header, rows), cost, sep="\n\n")


if __name__ == "__main__":
    main()
