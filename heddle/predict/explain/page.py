"""Explanations as one page that opens offline. The template escapes all text."""

import re
import textwrap
from pathlib import Path

from heddle.predict.explain.drawing import WIDTH, drawing_of
from heddle.predict.explain.reasons import Explanation, Reason

MINOR = 0.1  # A reason with less of the largest effect gets no sentence.
START = '<!doctype html>\n<html lang="en">\n<meta name="generator" content="heddle-predict">\n'


def write_page(path: Path, explanations: list[Explanation]) -> None:
    import jinja2

    pages = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True, trim_blocks=True
    )
    pages.filters |= {"drawing": drawing_of, "sentences": _sentences}
    pages.filters |= {"number": _number, "score": _score, "short": _short}
    page = pages.get_template("page.html.jinja").render(explanations=explanations, width=WIDTH)
    path.write_bytes((START + page).encode())


def _number(value: float, sign: str = "") -> str:
    text = f"{value:{sign},.0f}" if abs(value) >= 100 else f"{value:{sign}#.3g}"
    return text.replace("-", "\u2212", value < 0)


def _short(value: str | None) -> str:
    """A cell that is a long fraction or a timestamp, without the digits that say nothing."""
    if re.fullmatch(r"-?\d{1,5}\.\d{9,}(e-?\d+)?", value := value or ""):
        return f"{float(value):.6g}"
    return re.sub(r"^([\d-]{10})(?: 00:00:00|( [\d:]{8}))\.0+$", r"\1\2", value)


def _score(score: float, explanation: Explanation) -> str:
    if explanation.label is None:
        return _number(score)
    return "over 99.9%" if score > 0.999 else "under 0.1%" if score < 0.001 else f"{score:.1%}"


def _what(reason: Reason) -> str:
    """A noun phrase, without the value."""
    if reason.kind == "path":
        return f"the path from {reason.src} to {reason.dst}"
    edge = f"the edge \u201c{reason.relation}\u201d from {reason.src} to {reason.dst}"
    if reason.kind == "edge":
        return edge
    if reason.is_history:
        whose = f"the {reason.relation} history of {reason.src} with {reason.dst}"
        return f"\u201c{reason.column}\u201d " + (
            f"in {whose}" if reason.dst else f"for {reason.src}"
        )
    return f"\u201c{reason.column}\u201d of {edge if reason.dst else reason.src}"


def _prediction(explanation: Explanation, score: str) -> str:
    """What the model says, as a verb phrase."""
    node, target, column = explanation.node, explanation.target, explanation.column
    if relation := explanation.relation:
        return f"scores the link \u201c{relation}\u201d from {node} to {target} at {score}"
    subject = f"{node} and {target}" if target else node
    if explanation.label is None:
        return f"predicts {f'{column} = ' if column else ''}{score} for {subject}"
    label = f"{column} = {explanation.label}" if column else f"\u201c{explanation.label}\u201d"
    return f"puts the probability of {label} for {subject} at {score}"


def _sentences(explanation: Explanation) -> list[str]:
    """The prediction, and then its strongest reason in each direction."""
    score = _score(explanation.score, explanation)
    when = f"As of {explanation.time}, the" if explanation.time else "The"
    found = [f"{when} model {_prediction(explanation, score)}."]
    for raises in dict.fromkeys(reason.effect > 0 for reason in explanation.reasons):
        reason = next(reason for reason in explanation.reasons if (reason.effect > 0) == raises)
        text = f"What {'raises' if raises else 'lowers'} it most is {_what(reason)}"
        if gist := _short(reason.gist):
            gist = f"above all {gist}" if reason.words else gist
            gist += f", {reason.note}" if reason.usual else ""
            text += f" ({textwrap.shorten(gist, 90, placeholder='…')})"
        without = _score(explanation.score_without(reason), explanation)
        is_minor = abs(reason.effect) < MINOR * abs(explanation.reasons[0].effect)
        if (without == score or is_minor) and len(found) > 1:
            break
        still = "still " * (without == score)
        instead = f"With a typical {reason.typical}" if reason.typical else "Without that"
        found.append(f"{text}. {instead}, it would {still}be {without}.")
    return found
