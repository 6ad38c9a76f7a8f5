"""Renders a report as one self-contained HTML page, without scripts."""

import html
import math
from collections.abc import Iterable, Sequence
from importlib import resources
from string import Template
from typing import Protocol

from opgraft.base.text import printable
from opgraft.tools.verifier.row import HEADERS, Row

_WIDTH, _HEIGHT, _LEFT, _MARGIN = 1000, 320, 80, 24
# The exponents that the axis spans. Its two ends also stand for zero and for infinity.
_LOWEST, _HIGHEST = -10, 2


class Renderable(Protocol):
    """What the page shows of a `Report`."""

    title: str
    checks: list[Row]
    steps: list[Row]
    kernels: list[str]
    first_divergence: Row | None

    @property
    def passed(self) -> bool: ...

    def conclusion(self) -> list[str]: ...


def render(report: Renderable) -> str:
    template = Template((resources.files(__package__) / "page.html").read_text())
    return template.substitute(
        title=_text(report.title),
        status="passed" if report.passed else "failed",
        conclusion=_paragraphs(report.conclusion()),
        plot=_plot(report.steps, report.first_divergence),
        checks=_table(report.checks),
        kernels=_paragraphs(report.kernels),
        count=len(report.steps),
        steps=_table(report.steps),
    )


def _text(text: str) -> str:
    return html.escape(printable(text))


def _paragraphs(lines: Iterable[str]) -> str:
    return "".join(f"<p>{_text(line)}</p>" for line in lines)


def _table(rows: Iterable[Row]) -> str:
    lines = ["<table><tr>" + "".join(f"<th>{header}" for header in HEADERS)]
    for row in rows:
        lines.append(f'<tr class="{row.status}">' + "".join(f"<td>{_text(x)}" for x in row.cells()))
    return "\n".join([*lines, "</table>"])


def _height(error: float) -> float:
    exponent = min(max(math.log10(error or 1e-300), _LOWEST), _HIGHEST)
    return _MARGIN + (_HEIGHT - 2 * _MARGIN) * (_HIGHEST - exponent) / (_HIGHEST - _LOWEST)


def _plot(steps: Sequence[Row], first: Row | None) -> str:
    parts = [f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="Error at each step">']
    for exponent in range(_LOWEST, _HIGHEST + 1, 2):
        y = _height(10.0**exponent)
        label = {_LOWEST: "exact", _HIGHEST: "not finite"}.get(exponent, f"1e{exponent}")
        parts.append(f'<line x1="{_LEFT - 8}" x2="{_WIDTH}" y1="{y:.1f}" y2="{y:.1f}"/>')
        parts.append(f'<text x="{_LEFT - 14}" y="{y + 4:.1f}" text-anchor="end">{label}</text>')
    spacing = (_WIDTH - _LEFT - _MARGIN) / max(len(steps) - 1, 1)
    bounds = []
    for index, row in enumerate(steps):
        if row.error is None:
            continue
        x, y = _LEFT + index * spacing, _height(row.error)
        place = f'cx="{x:.1f}" cy="{y:.1f}"'
        hint = f"<title>{_text(f'{row.name} ({row.kind}): {row.error:.1e}')}</title>"
        parts.append(f'<circle class="{row.status}" {place} r="3">{hint}</circle>')
        bounds += [f"{x:.1f},{_height(row.bound):.1f}"] if row.bound else []
        if row is first:
            anchor = "start" if x < _WIDTH / 2 else "end"
            parts.append(f'<circle class="first" {place} r="8"/>')
            where = f'x="{x:.1f}" y="{y - 13:.1f}" text-anchor="{anchor}"'
            parts.append(f"<text {where}>{_text(row.name[:70])}</text>")
    parts.append(f'<polyline points="{" ".join(bounds)}"/>')
    parts.append(f'<text x="{_LEFT}" y="{_HEIGHT - 4}">first</text>')
    parts.append(f'<text x="{_WIDTH - _MARGIN}" y="{_HEIGHT - 4}" text-anchor="end">last</text>')
    return "\n".join([*parts, "</svg>"])
