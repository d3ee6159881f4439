"""Explanations as one page that opens offline. The template escapes all text."""

import textwrap
from pathlib import Path

from heddle.predict.explain.drawing import WIDTH, drawing_of
from heddle.predict.explain.reasons import Explanation, Reason

START = '<!doctype html>\n<html lang="en">\n<meta name="generator" content="heddle-predict">\n'


def write_page(path: Path, explanations: list[Explanation]) -> None:
    import jinja2

    pages = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True, trim_blocks=True
    )
    pages.filters |= {"drawing": drawing_of, "sentences": _sentences}
    pages.filters |= {"number": _number, "score": _score}
    page = pages.get_template("page.html.jinja").render(explanations=explanations, width=WIDTH)
    path.write_bytes((START + page).encode())


def _number(value: float, sign: str = "") -> str:
    text = f"{value:{sign},.0f}" if abs(value) >= 100 else f"{value:{sign}#.3g}"
    return text.replace("-", "\u2212", value < 0)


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
        whose = f"{reason.src} with {reason.dst}" if reason.dst else reason.src
        return f"\u201c{reason.column}\u201d in the {reason.relation} history of {whose}"
    return f"\u201c{reason.column}\u201d of {edge if reason.dst else reason.src}"


def _sentences(own: Explanation) -> list[str]:
    """The prediction, and then its strongest reason in each direction."""
    score, when = _score(own.score, own), f"As of {own.time}, the" if own.time else "The"
    subject = f"{own.node} and {own.target}" if own.target else own.node
    if own.relation:
        said = (
            f"scores the link \u201c{own.relation}\u201d from {own.node} to {own.target} at {score}"
        )
    elif own.label is None:
        said = f"predicts {f'{own.column} = ' if own.column else ''}{score} for {subject}"
    else:
        label = f"{own.column} = {own.label}" if own.column else f"\u201c{own.label}\u201d"
        said = f"puts the probability of {label} for {subject} at {score}"
    found = [f"{when} model {said}."]
    for raises in dict.fromkeys(reason.effect > 0 for reason in own.reasons):
        reason = next(reason for reason in own.reasons if (reason.effect > 0) == raises)
        text = f"What {'raises' if raises else 'lowers'} it most is {_what(reason)}"
        text += f" ({textwrap.shorten(reason.value, 90, placeholder='…')})" if reason.value else ""
        without = _score(own.score_without(reason), own)
        if without == score and len(found) > 1:
            break
        still = "still " * (without == score)
        found.append(f"{text}. Without that, it would {still}be {without}.")
    return found
