"""Compare `heddle.loader` and `RGCNConv` with PyG's on pyg-lib: first the batches, then the times.

python scripts/benchmarks/loaders.py [--only check|MAG|small] [--graphs FOLDER]
"""

import argparse
import sys
import tempfile
from pathlib import Path

import torch
from peers import machine, run_side, table
from steps import Workload, exported

from heddle.runtime.files import cache_root

SIZES = {"MAG": (1, 1024), "small": (0.002, 64)}  # The scale of the graph, and a batch's seeds.


def check(folder: Path) -> None:
    for library in ("heddle", "pyg"):
        run_side(library, "loader_side.py", folder, library, "check")
    ours, theirs = (torch.load(folder / f"{library}.pt") for library in ("heddle", "pyg"))
    torch.testing.assert_close(ours["batches"], theirs["batches"], rtol=0, atol=0)
    print(f"{len(ours['batches'])} batches are the same as PyG's, in every attribute.")
    for name, often in ours["draws"].items():
        gap = float((often - theirs["draws"][name]).abs().max())
        print(f"{name}: an edge's mean number in a batch differs by at most {gap:.3f}")
        if gap > 0.1:  # About four standard errors of the most variable edge.
            sys.exit("The draws have another distribution.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", choices=["check", *SIZES])
    parser.add_argument("--graphs", type=Path, help="keeps the exported graphs for another run")
    arguments = parser.parse_args()
    rows = []
    with tempfile.TemporaryDirectory(dir=cache_root()) as temporary:
        for name in arguments.only or ["check", *SIZES]:
            if name == "check":
                check(Path(temporary))
                continue
            scale, batch_size = SIZES[name]
            folder = exported(arguments.graphs or Path(temporary), Workload("mag"), scale)
            ours, theirs = (
                run_side(library, "loader_side.py", folder, library, "time", batch_size)["measures"]
                for library in ("heddle", "pyg")
            )
            for measure, own in ours.items():
                other = theirs[measure]
                cells = f"{own['ms']:,.1f}", f"{other['ms']:,.1f}", f"{other['ms'] / own['ms']:.1f}"
                edges = f"{own['edges']:,.0f} / {other['edges']:,.0f}"
                rows.append([f"{name}: {measure}", *cells, edges])
    print(machine(), table("median ms|Heddle|PyG|ratio|edges", rows), sep="\n\n")


if __name__ == "__main__":
    main()
