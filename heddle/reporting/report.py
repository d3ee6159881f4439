"""`report.html`: one page that opens offline. The template escapes all text."""

import json
import math
from pathlib import Path
from typing import Any

from heddle.files import atomic_write
from heddle.reporting import plots


def write_report(folder: Path, summary: dict[str, Any], analysis: dict[str, Any]) -> None:
    import jinja2

    pages = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True, trim_blocks=True
    )
    pages.filters |= {"number": _number, "count_of": "{:,}".format}
    records = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    page = pages.get_template("report.html.jinja").render(
        name=folder.resolve().name,
        summary=summary,
        verdict=_verdict(analysis),
        curves=plots.learning_curves(records, summary["metric"], summary["best_epoch"]),
        drawing=plots.schema_drawing(**analysis["schema"]),
        **analysis,
    )
    with atomic_write(folder / "report.html") as scratch:
        scratch.write_text(page, encoding="utf-8")


def _number(value: Any, sign: str = "") -> str:
    if not isinstance(value, int | float) or math.isnan(value):
        return "\u2013"
    return f"{value:{sign},.0f}" if abs(value) >= 1000 else f"{value:{sign}.3f}"


def _verdict(analysis: dict[str, Any]) -> str | None:
    interval = analysis.get("intervals", {}).get("gain")
    if interval is None:
        return None
    metric, sign = analysis["metric"], -1 if analysis["lower_is_better"] else 1
    value = analysis["model"][metric]
    low, high = sorted(sign * end for end in interval)
    verdict = (
        "The edges help"
        if low > 0
        else "The edges hurt"
        if high < 0
        else "The edges make no clear difference"
    )
    change = _number(value - analysis["no_edges"][metric], "+")
    ends = " to ".join(_number(end, "+") for end in interval)
    text = f"{verdict}: with them, {metric} changes by {change} (95% interval {ends})."
    rivals = {f"the {analysis['baseline_name'].lower()} baseline": analysis["baseline"]}
    rivals["an MLP trained without the graph"] = analysis.get("mlp") or {}
    for name, rival in rivals.items():
        if sign * rival.get(metric, math.nan) >= sign * value:
            text += f" The model does not beat {name}."
    return text
