"""The report's drawings, as inline SVG in which users' names are plain text."""

import io
import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection
from typing import Any

INK, ACCENT, FAINT = "#1f2933", "#2563eb", "#dbeafe"
GREY, ALERT = "#9aa5b1", "#c2410c"
MAX_TYPES = 12
_STYLE: Any = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "text.usetex": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
}


def _svg(size: tuple[float, float], draw: Callable[[Any], None]) -> str:
    import matplotlib
    from matplotlib.figure import Figure

    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # The browser draws the text.
        figure, text = Figure(size, layout="constrained"), io.StringIO()
        draw(figure)
        figure.savefig(
            text, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type"))
        )
    return text.getvalue()[text.getvalue().index("<svg") :]


def learning_curves(records: list[dict[str, Any]], metric: str, best_epoch: float) -> str:
    names = [n for n in ("train/loss", f"valid/{metric}") if any(n in r for r in records)]

    def draw(figure: Any) -> None:
        for axes, name in zip(figure.subplots(1, 2), names, strict=False):
            points = [(record["epoch"], record[name]) for record in records if name in record]
            axes.plot(*zip(*points, strict=True), color=ACCENT, marker=".")
            axes.axvline(best_epoch, color=INK, linestyle=":", linewidth=1)
            axes.set(xlabel="epoch", title=name)
        figure.axes[1].set_visible(len(names) > 1)

    return _svg((9, 2.6), draw)


def calibration(bins: list[list[float]], kind: str) -> str:
    """Each bin's mean outcome against its mean prediction."""
    predicted, observed, _ = zip(*bins, strict=True)
    names = {
        **dict.fromkeys(("regression", "total"), ("mean prediction", "mean label")),
        "multiclass": ("confidence", "share that is right"),
    }.get(kind, ("predicted probability", "share that is positive"))

    def draw(figure: Any) -> None:
        axes = figure.add_subplot(xlabel=names[0], ylabel=names[1])
        ends = min(*predicted, *observed), max(*predicted, *observed)
        axes.plot(ends, ends, color=INK, linestyle=":", linewidth=1)
        axes.plot(predicted, observed, color=ACCENT, marker="o", markersize=4)

    return _svg((4.3, 2.6), draw)


def precision_recall(found: dict[str, Any]) -> str:
    """With a point where the threshold lies."""
    recall, precision = zip(*found["curve"], strict=True)

    def draw(figure: Any) -> None:
        axes = figure.add_subplot(xlabel="recall", ylabel="precision", xlim=(0, 1))
        axes.set_ylim(0, min(1.03, 1.3 * max(*precision, found["precision"])))
        axes.plot([*recall, 0], [*precision, precision[-1]], color=ACCENT)
        axes.axhline(found["chance"], color=INK, linestyle=":", linewidth=1, label="at random")
        point = {"color": ALERT, "clip_on": False, "zorder": 3, "gid": "threshold"}
        axes.plot(found["recall"], found["precision"], "o", label="the threshold", **point)
        axes.legend(frameon=False)

    return _svg((4.3, 2.6), draw)


def over_time(rows: list[tuple[str, dict[str, Any]]], metric: str, weak: Collection[str]) -> str:
    """Each row is a period's name, and the metric of the model and of what it is set beside."""

    def draw(figure: Any) -> None:
        axes = figure.add_subplot(ylabel=metric, xlim=(-0.5, len(rows) - 0.5))
        for (line, colour), order in zip(
            zip(rows[0][1], (ACCENT, GREY), strict=False), (3, 2), strict=False
        ):
            values = [math.nan if found[line] is None else found[line] for _, found in rows]
            axes.plot(values, color=colour, marker="o", markersize=4, label=line, zorder=order)
        if marked := [
            (at, found["model"]) for at, (name, found) in enumerate(rows) if name in weak
        ]:
            axes.plot(*zip(*marked, strict=True), "o", color=ALERT, label="much worse", zorder=4)
        starts = [name.partition(" to ")[0].replace(" ", "\n") for name, _ in rows]
        ticks = range(0, len(rows), math.ceil(len(rows) / 8))
        axes.set_xticks(ticks, [starts[at] for at in ticks])
        low, high = axes.get_ylim()
        room = max(0.1 * (high - low), (0.2 * abs(high) - (high - low)) / 2)
        axes.set_ylim(low - room, high + room)  # So that a small change looks small.
        if len(axes.lines) > 1:
            figure.legend(loc="outside upper right", ncols=3, frameon=False)

    return _svg((9, 2.6), draw)


def schema_drawing(types: dict[str, int], relations: list[tuple[str, str, str, int]]) -> str:
    """The largest types on a ring, with one arrow for all relations between two of them."""
    shown = sorted(sorted(types, key=types.__getitem__, reverse=True)[:MAX_TYPES])
    turn = {name: 2 * math.pi * i / len(shown) + math.pi for i, name in enumerate(shown)}
    place = {name: (math.cos(a) * (len(shown) > 1), math.sin(a)) for name, a in turn.items()}
    between: dict[tuple[str, str], list[tuple[str, int]]] = defaultdict(list)
    for src, name, dst, count in relations:
        if src in place and dst in place:
            between[src, dst].append((name, count))

    def draw(figure: Any) -> None:
        axes = figure.add_subplot(xlim=(-1.5, 1.5), ylim=(-1.35, 1.35))
        axes.axis("off")
        boxes = {}
        for name, at in place.items():
            loop = (
                f"\n\u21bb {_label(between[name, name], ', ')}" if (name, name) in between else ""
            )
            style = {"boxstyle": "round,pad=0.6", "facecolor": FAINT, "edgecolor": ACCENT}
            text = f"{_short(name)}\n{types[name]:,} nodes{loop}"
            boxes[name] = axes.text(*at, text, ha="center", va="center", bbox=style)
        for (src, dst), names in between.items():
            if src == dst:
                continue
            ends = {"patchA": boxes[src].get_bbox_patch(), "patchB": boxes[dst].get_bbox_patch()}
            arrow = {"arrowstyle": "-|>", "color": INK, **ends}
            axes.annotate("", place[dst], place[src], arrowprops=arrow)
            # Off the middle, so that the labels of two opposite arrows do not meet.
            along = 0.36 if (dst, src) in between else 0.5
            x, y = (a + along * (b - a) for a, b in zip(place[src], place[dst], strict=True))
            backing = {"facecolor": "white", "edgecolor": "none", "pad": 2}
            axes.text(x, y, _label(names, "\n"), ha="center", va="center", size=8, bbox=backing)

    return _svg((9, 1.3 if len(shown) < 3 else 3 + len(shown) / 5), draw)


def _label(relations: list[tuple[str, int]], separator: str) -> str:
    name = _short(relations[0][0]) if len(relations) == 1 else f"{len(relations):,} relations"
    return f"{name}{separator}{sum(count for _, count in relations):,} edges"


def _short(name: str) -> str:
    name = "".join(c if c.isprintable() else " " for c in name)
    return name if len(name) <= 28 else "\u2026" + name[-27:]
