"""Turn the ACM data of HeCo (Wang et al. 2021) into tables with a graph.yaml.

python scripts/acm_to_tables.py SOURCE OUTPUT
"""

import shutil
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import csv
from scipy import sparse

SPEC = """nodes:
  paper:
    file: papers.csv
    id: paper
    features:
      keywords: tags
edges:
  written_by:
    file: pa.txt
    header: false
    src: {type: paper, column: 0}
    dst: {type: author, column: 1}
  about:
    file: ps.txt
    header: false
    src: {type: paper, column: 0}
    dst: {type: subject, column: 1}
predict: {node: paper, column: area, type: category, split: fold}
"""


def convert(source: Path, output: Path) -> None:
    output.mkdir(parents=True, exist_ok=True)
    area = np.load(source / "labels.npy")
    fold = np.full(len(area), "", object)
    for name in ("train", "val", "test"):  # The split with 60 labels a class.
        fold[np.load(source / f"{name}_60.npy")] = name
    words = sparse.load_npz(source / "p_feat.npz").tolil().rows
    keywords = ["|".join(f"w{word}" for word in row) for row in words]
    columns = {"paper": range(len(area)), "keywords": keywords, "area": area, "fold": fold}
    csv.write_csv(pa.table(columns), output / "papers.csv")
    for name in ("pa.txt", "ps.txt"):
        shutil.copyfile(source / name, output / name)
    (output / "graph.yaml").write_text(SPEC)


if __name__ == "__main__":
    convert(*map(Path, sys.argv[1:3]))
