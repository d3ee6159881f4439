"""A table of runs: mean and deviation over seeds, ranked by validation."""

import json
import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import yaml

from heddle.runtime.errors import HeddleError
from heddle.runtime.terminal import printable

FAILURE, SEARCH_STATE = "failure.txt", "search.json"
_INCIDENTAL = ("seed", "run_dir", "resume", "tracking.", "report.", "data.cache_dir")


def find_runs(paths: list[Path]) -> list[Path]:
    """Run folders, and the runs inside folders of them."""

    def is_run(folder: Path) -> bool:
        return (folder / "config.yaml").is_file() or (folder / FAILURE).is_file()

    runs = []
    for path in paths:
        inside = [path] if is_run(path) else sorted(filter(is_run, path.glob("*")))
        if not inside:
            raise HeddleError(f"{path} is neither a run folder nor a folder of them.")
        runs += inside
    return list(dict.fromkeys(runs))


def compare(runs: list[Path], complete: Callable[[dict[str, Any]], dict[str, Any]]) -> str:
    """`complete` adds to a run's stored settings those that its release lacked."""
    groups: dict[tuple[tuple[str, str], ...], list[dict[str, Any]]] = defaultdict(list)
    in_order: dict[frozenset[tuple[str, str]], tuple[tuple[str, str], ...]] = {}
    remarks = []
    for run in runs:
        if (run / FAILURE).is_file():
            reason = (run / FAILURE).read_text("utf-8", "replace").partition("\n")[0]
            remarks.append(f"Failed: {run}: {reason}")
            continue
        try:
            summary = json.loads((run / "summary.json").read_text())
            config = dict(_flatten(complete(_settings_of(run))))
        except (OSError, ValueError, yaml.YAMLError):
            remarks.append(f"Unfinished: {run}")
            continue
        settings = tuple((k, v) for k, v in config.items() if not k.startswith(_INCIDENTAL))
        groups[in_order.setdefault(frozenset(settings), settings)].append(summary)
    shared = set.intersection(*map(set, groups)) if groups else set()
    ranked = sorted(groups.items(), key=lambda item: _standing(item[1]))
    rows = [["settings", "runs", "metric", "valid", "test"]]
    for settings, summaries in ranked:
        differing = [
            f"{key.removesuffix('.kind')}={value}"
            for key, value in settings
            if (key, value) not in shared
        ]
        spreads = [_spread(_values(summaries, split)) for split in ("valid", "test")]
        name = " ".join(differing) or "(all alike)"
        rows.append([name, str(len(summaries)), summaries[0]["metric"], *spreads])
    rows = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    return "\n".join(lines * bool(groups) + list(map(printable, remarks)))


def _settings_of(run: Path) -> Any:
    """Runs of `model=auto` belong together, whichever candidate won in each."""
    if (state := run / SEARCH_STATE).is_file():
        return json.loads(state.read_text("utf-8"))["settings"]
    return yaml.safe_load((run / "config.yaml").read_text("utf-8"))


def _flatten(tree: Any, prefix: str = "") -> Iterator[tuple[str, str]]:
    if not isinstance(tree, dict):
        yield (
            prefix.removesuffix("."),
            json.dumps(tree, separators=(",", ":"), ensure_ascii=False).strip('"'),
        )
        return
    for key, value in tree.items():
        yield from _flatten(value, f"{prefix}{key}.")


def objective(summary: dict[str, Any]) -> float:
    """The validation metric, turned so that higher is better."""
    value = summary["valid"].get(summary["metric"])
    return -math.inf if value is None else -value if summary["lower_is_better"] else value


def _standing(summaries: list[dict[str, Any]]) -> tuple[str, float]:
    return summaries[0]["metric"], -sum(map(objective, summaries)) / len(summaries)


def _values(summaries: list[dict[str, Any]], split: str) -> list[float]:
    values = (summary[split].get(summary["metric"]) for summary in summaries)
    return [value for value in values if value is not None]


def _spread(values: list[float]) -> str:
    if not values:
        return "-"
    deviation = f" +- {statistics.stdev(values):.4f}" if len(values) > 1 else ""
    return f"{statistics.mean(values):.4f}{deviation}"
