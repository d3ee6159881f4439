"""`report.html`: one page that opens offline. The template escapes all text."""

import json
import math
from pathlib import Path
from typing import Any

from heddle.reporting import plots
from heddle.runtime.files import atomic_write

MAX_SPOTS = 2  # In the headline.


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
        verdict=_verdict(summary, analysis),
        weakness=_weakness(summary, analysis),
        plotted=_results_plots(summary, analysis),
        curves=plots.learning_curves(records, summary["metric"], summary["best_epoch"]),
        reliability=plots.calibration(analysis["calibration"], analysis["kind"])
        if "calibration" in analysis
        else None,
        drawing=plots.schema_drawing(**analysis["schema"]),
        **analysis,
    )
    with atomic_write(folder / "report.html") as scratch:
        scratch.write_text(page, encoding="utf-8")


def _results_plots(summary: dict[str, Any], analysis: dict[str, Any]) -> dict[str, str]:
    found, metric = {}, analysis.get("metric", "")
    if "trade_off" in analysis:
        found["trade_off"] = plots.precision_recall(analysis["trade_off"])
    if len(periods := analysis.get("by_date", ())) > 1:
        weak = [spot["name"] for spot in analysis["weak_periods"]]
        found["by_date"] = plots.over_time([(row[0], row[2]) for row in periods], metric, weak)
    if origins := summary.get("backtest"):
        tests = [*origins, {"origin": origins[-1]["until"], "test": summary["test"]}]
        rows = [(test["origin"], {"model": test["test"].get(metric)}) for test in tests]
        weak = [spot["name"] for spot in summary.get("weak_spots", ()) if "column" not in spot]
        found["backtest"] = plots.over_time(rows, metric, weak)
    return found


def _weakness(summary: dict[str, Any], analysis: dict[str, Any]) -> tuple[str, str] | None:
    """Where the model does much worse than on the whole, in a sentence; and the figures."""
    spots = [(_place(spot), spot) for spot in summary.get("weak_spots", ())]
    for spot in analysis.get("weak_periods", ()):
        spots.append((f"{'from' if ' to ' in spot['name'] else 'on'} {spot['name']}", spot))
    if not spots:
        return None
    whole = analysis["model"]
    spots.sort(
        key=lambda entry: entry[1]["value"] / (abs(whole[entry[1]["metric"]]) or 1),
        reverse=analysis["lower_is_better"],
    )
    shown, more = spots[:MAX_SPOTS], len(spots) - MAX_SPOTS
    places = [where for where, _ in shown] + [f"in {more} more marked below"] * (more > 0)
    figures = [
        (f"On those {spot['share']:.0%} of the {analysis['unit']}" if "share" in spot else "There")
        + f" its {spot['metric']} is {_number(spot['value'])}, against "
        + f"{_number(whole[spot['metric']])} overall."
        for _, spot in shown
    ]
    return f"The model does much worse {', and '.join(places)}.", " ".join(figures)


def _place(spot: dict[str, Any]) -> str:
    if "column" in spot:
        return f"where {spot['column']} is \u201c{spot['name']}\u201d"
    return f"in the backtest from {spot['name']}"


def _number(value: Any, sign: str = "") -> str:
    if not isinstance(value, int | float) or math.isnan(value):
        return "\u2013"
    if abs(value) < 0.0005:  # Amounts in small units must not all read as zero.
        return f"{value:{sign}.1g}" if abs(value) > 1e-12 else "0.000"
    return f"{value:{sign},.0f}" if abs(value) >= 1000 else f"{value:{sign}.3f}"


def _verdict(summary: dict[str, Any], analysis: dict[str, Any]) -> tuple[str, str, str] | None:
    """Who won, as `won`, `lost` or `tied`; that in a sentence; and the figures behind it.

    The first baseline is the one that the model does worst against.
    """
    if "baselines" not in analysis:
        return None
    metric, sign = analysis["metric"], -1 if analysis["lower_is_better"] else 1
    baseline, value = analysis["baselines"][0], analysis["model"][metric]
    if baseline["interval"] is None:
        why = f"{metric} is undefined on the {analysis['split']} rows, whose labels are all alike."
        return "tied", "The model cannot be compared with anything.", why
    name = baseline["name"][0].lower() + baseline["name"][1:]
    name = f"the {name} baseline" if baseline["is_simplest"] else name
    low, high = sorted(sign * end for end in baseline["interval"])
    other, ends = baseline["metrics"][metric], (_number(end, "+") for end in baseline["interval"])
    figures = (
        f"The model's {metric} is {_number(value)} against {_number(other)}, a difference of "
        f"{_number(value - other, '+')} (95% interval {' to '.join(ends)})."
    )
    # These have no results item by item, and so no interval.
    others = {
        "an MLP trained without the graph": (analysis.get("mlp") or {}).get(metric),
        "the same probe on the raw features": summary[analysis["split"]].get(
            f"raw_features_{metric}"
        ),
    }
    unbeaten = [
        key for key, score in others.items() if score is not None and sign * score >= sign * value
    ]
    but = f" does not beat {' or '.join(unbeaten)}."
    if low > 0 and unbeaten:
        return "tied", f"The model beats {name}, but{but}", figures
    figures += f" The model{but}" if unbeaten else ""
    if high < 0:
        return "lost", f"The model loses to {name}.", figures
    if low <= 0:
        return "tied", f"No clear difference between the model and {name}.", figures
    if len(analysis["baselines"]) > 1:
        return "won", f"The model beats every baseline below. The closest is {name}.", figures
    return "won", f"The model beats {name}.", figures
