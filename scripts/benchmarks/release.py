"""This tree beside a released one: the same numbers for a seed, and no slower.

python scripts/benchmarks/release.py [--revision 50f2915] [--only numbers|times]

It fails if a number differs by more than rounding.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from peers import SIDES, machine, run_side, table

from heddle.runtime.files import cache_root
from heddle.runtime.threads import core_budget

HERE = Path(__file__).resolve().parents[2]
TIMED = {"rgcn": "MAG R-GCN step", "graphsage": "MAG GraphSAGE step", None: "one id"}
ROUNDING = 1e-4


def unpack(revision: str, folder: Path) -> Path:
    archive = folder.with_suffix(".tar")
    subprocess.run(["git", "archive", "-o", str(archive), revision], cwd=HERE, check=True)
    folder.mkdir()
    subprocess.run(["tar", "-xf", str(archive)], cwd=folder, check=True)
    return folder


def difference(old: list[Any], new: list[Any]) -> float:
    """The largest: relative for values above 1, and infinite where only one side has a value."""
    if [value is None for value in old] != [value is None for value in new]:
        return np.inf
    pairs = [(a, b) for a, b in zip(old, new, strict=True) if a is not None]
    return float(np.max([abs(a - b) / max(abs(a), 1) for a, b in pairs], initial=0))


def short_runs(tree: Path, folder: Path) -> dict[str, Any]:
    found = run_side("heddle", "short_runs.py", folder, tree=tree)
    if not tree.samefile(found["tree"]):
        sys.exit(f"Heddle was imported from {found['tree']}, and not from {tree}.")
    return found["cases"]


def numbers(trees: dict[str, Path], scratch: Path) -> tuple[str, bool]:
    """The table, and whether all agree. A metric that the release lacks is not compared."""
    old, new = (short_runs(tree, scratch / f"runs-{n}") for n, tree in enumerate(trees.values()))
    rows, gaps = [], []
    for case, was in old.items():
        losses, metrics = was["losses"], was["metrics"]
        gaps += [
            difference(losses, new[case]["losses"]),
            difference(list(metrics.values()), list(map(new[case]["metrics"].get, metrics))),
        ]
        rows.append([case, len(losses), f"{gaps[-2]:.1e}", len(metrics), f"{gaps[-1]:.1e}"])
    header = "case|losses|largest difference|metrics|largest difference"
    return table(header, rows), all(gap <= ROUNDING for gap in gaps)


def times(trees: dict[str, Path], scratch: Path, scale: float, turns: int) -> str:
    folders = {name: scratch / f"timed-{number}" for number, name in enumerate(trees)}

    def timed(name: str, model: str | None) -> float:
        """A MAG step of this model, or else one prediction."""
        step = trees[name] / SIDES.resolve().relative_to(HERE) / "heddle_side.py"
        script, arguments = (step, [model, "step"]) if model else ("one_id_release.py", [])
        return run_side("heddle", script, folders[name], *arguments, tree=trees[name])["ms"]

    for folder in folders.values():
        folder.mkdir()
        meta = {"name": "mag", "scale": scale, "task": "auto"}
        (folder / "meta.json").write_text(json.dumps(meta))
    rows = []
    for model, title in TIMED.items():
        results: dict[str, list[float]] = {name: [] for name in trees}
        for turn in range(1 + turns):
            for name in reversed(trees) if turn % 2 else trees:
                results[name].append(timed(name, model))
        # The first turn builds the graph and compiles the kernels, so it does not count.
        old, new = (ms[1:] for ms in results.values())
        cells = [f"{statistics.median(ms):.2f} ({min(ms):.2f}-{max(ms):.2f})" for ms in (old, new)]
        rows.append([title, *cells, f"{statistics.median(new) / statistics.median(old):.2f}"])
    return table(f"ms (range of {turns} turns)|{'|'.join(trees)}|ratio", rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--revision", default="50f2915")
    parser.add_argument("--only", choices=["numbers", "times"])
    parser.add_argument("--scale", type=float, default=1.0, help="of the timed graph")
    parser.add_argument("--turns", type=int, default=4, help="of each tree, for each model")
    arguments = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = str(core_budget())
    print(f"{machine()}.\n")
    agree = True
    with tempfile.TemporaryDirectory(dir=cache_root()) as folder:
        scratch, revision = Path(folder), arguments.revision
        trees = {revision: unpack(revision, scratch / "release"), "this tree": HERE}
        if arguments.only != "times":
            text, agree = numbers(trees, scratch)
            print(text, flush=True)
        if arguments.only != "numbers":
            print(times(trees, scratch, arguments.scale, arguments.turns))
    if not agree:
        sys.exit(f"Some numbers differ by more than {ROUNDING}.")


if __name__ == "__main__":
    main()
