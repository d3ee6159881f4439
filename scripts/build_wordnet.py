"""Build the bundled graph's tables from WordNet 3.0, as Debian's `wordnet-base` installs it.

    python scripts/build_wordnet.py [--source /usr/share/wordnet] [--output FOLDER]

The format of the source is in the manual pages wndb(5) and lexnames(5).
"""

import argparse
import csv
import gzip
import io
from collections.abc import Iterable, Sequence
from pathlib import Path

FIRST_VERB_FILE = 29
VERB_FILES = (
    "body", "change", "cognition", "communication", "competition", "consumption", "contact",
    "creation", "emotion", "motion", "perception", "possession", "social", "stative", "weather",
)  # fmt: skip
# Hyponyms (~) are left out: they are the reverse of hypernyms, and Heddle adds reverses itself.
# A pointer between words is an edge between their synsets, so an edge can occur several times.
POINTERS = {
    "@": "hypernym",
    "!": "antonym",
    "*": "entails",
    ">": "causes",
    "^": "also_see",
    "$": "verb_group",
    "+": "derivation",
    ";c": "topic",
    ";r": "region",
    ";u": "usage",
}
KINDS = {"v": "verb", "n": "noun", "a": "adjective", "s": "adjective"}


def write_table(path: Path, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([header, *rows])
    path.write_bytes(gzip.compress(text.getvalue().encode(), mtime=0))


def build(source: Path, output: Path) -> None:
    lines = (source / "data.verb").read_text().splitlines()
    verbs, lemmas = [], []
    pointers: dict[str, list[tuple[str, str, str]]] = {kind: [] for kind in KINDS.values()}
    for line in lines:
        if line.startswith(" "):
            continue
        entry, _, gloss = line.partition(" | ")
        offset, file, _, word_count, *rest = entry.split()
        verb, words = f"{offset}-v", int(word_count, 16)
        verbs.append((verb, gloss.strip(), VERB_FILES[int(file) - FIRST_VERB_FILE]))
        lemmas += [(lemma.lower(), verb) for lemma in rest[: 2 * words : 2]]
        count, *fields = rest[2 * words :]
        for at in range(0, 4 * int(count), 4):
            symbol, target, kind = fields[at : at + 3]
            if symbol != "~":
                pointers[KINDS[kind]].append((verb, POINTERS[symbol], f"{target}-{KINDS[kind][0]}"))

    output.mkdir(parents=True, exist_ok=True)
    write_table(output / "verbs.csv.gz", ("id", "definition", "lexicographer_file"), verbs)
    write_table(output / "lemmas.csv.gz", ("lemma", "verb"), lemmas)
    for kind, rows in pointers.items():
        header = ("verb", "pointer", "target")
        write_table(output / f"{kind}_pointers.csv.gz", header, rows)
    notice = [line.strip().partition(" ")[2].strip() for line in lines if line.startswith(" ")]
    (output / "LICENSE").write_text("\n".join(notice) + "\n")


if __name__ == "__main__":
    bundled = Path(__file__).parents[1] / "heddle" / "datasets" / "wordnet"
    parser = argparse.ArgumentParser(description="Build the bundled WordNet tables.")
    parser.add_argument("--source", type=Path, default=Path("/usr/share/wordnet"))
    parser.add_argument("--output", type=Path, default=bundled)
    arguments = parser.parse_args()
    build(arguments.source, arguments.output)
