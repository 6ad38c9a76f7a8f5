"""What was in the way of an export, and what was done about it."""

import dataclasses
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Literal, NamedTuple, get_args

import torch

from opgraft._core import Error

Means = Literal["rewrite", "bundled op", "fallback", "legacy exporter"]
_MAX_LISTED = 8


@dataclasses.dataclass(frozen=True)
class Removal:
    source: str
    """The operator or the node that was in the way."""
    where: str
    """The model's file and line, or a node's name. Empty if neither is known."""
    means: Means
    detail: str
    library: Path | None = None
    """The library that a fallback is in. The file needs it, and it needs libtorch."""
    is_unrolled: bool = False
    """Whether the rewrite holds only up to the `max` of a dynamic axis."""

    def __str__(self) -> str:
        return f"{_located(self.source, self.where)}: {self.means}, {self.detail}"


class Obstacle(NamedTuple):
    call: str | None
    """The tag of the captured call that caused it, if that is known."""
    source: str
    where: str
    why: str
    is_fatal: bool = True
    """False if the file is right, and only the target refuses it."""

    def __str__(self) -> str:
        return f"{_located(self.source, self.where)}: {self.why}"

    def noting(self, remark: str) -> "Obstacle":
        return self._replace(why=f"{self.why}, and {remark}")


class ExportError(Error, torch.onnx.OnnxExporterError):
    """Callers may catch it as either kind."""


def _located(source: str, where: str) -> str:
    return f"{source} at {where}" if where else source


def listed(items: Iterable[Removal | Obstacle]) -> str:
    lines: Sequence[str] = list(dict.fromkeys(map(str, items)))
    more = len(lines) - _MAX_LISTED
    return "; ".join([*lines[:_MAX_LISTED], *[f"and {more} more"] * (more > 0)])


def summary_of(removals: Sequence[Removal]) -> str:
    """Lists the removals, the costliest first."""
    order = get_args(Means)
    ranked = sorted(removals, key=lambda each: -order.index(each.means))
    notes = [f"removed what was in the way: {listed(ranked)}"] if removals else []
    for library in {each.library for each in removals if each.library}:
        notes.append(f"the fallbacks are in {library}, which needs libtorch {torch.__version__}")
    return "; ".join(notes)
