"""The form of a row in the tables of what TensorRT refuses, misreads and limits."""

import dataclasses
from collections.abc import Callable
from typing import Literal

from opgraft.graph.tensorrt.support.site import Site
from opgraft.graph.tensorrt.support.sources import Source
from opgraft.graph.tensorrt.target import Target

Effect = Literal["refused", "misread", "limit", "risk"]
"""The build fails; the engine silently computes something else; a size passes one of TensorRT's
limits; or the result is wrong for some data only. A risk blocks nothing."""
Condition = Callable[[Site], object]
"""Returns something true if the row applies to the node. It fills the {} in the row's cause."""

PREPARE = "`opgraft engine` and `compile` rewrite it; for other tools, use `opgraft prepare`"
AFTER_8 = (10, 0)
ONLY_RTX = (99, 0)  # As `since`, for a row that holds for no version of the full TensorRT.


@dataclasses.dataclass(frozen=True)
class Row:
    operators: str
    """Separated by spaces. An empty string stands for all."""
    when: Condition
    cause: str
    """The first "it" stands for TensorRT, and a report spells that out."""
    fix: str
    source: Source
    effect: Effect = "refused"
    since: tuple[int, int] = (8, 5)
    until: tuple[int, int] | None = None
    """The first version without it. None if no source tells of one."""
    in_rtx: bool = True
    has_bundled_op: bool = False
    """Whether `prepare` and the exports put a bundled op in the node's place, where one fits."""

    def holds_for(self, target: Target) -> bool:
        if target.is_rtx:
            return self.in_rtx
        return self.since <= target.version and (self.until is None or target.version < self.until)

    def is_confirmed_for(self, target: Target) -> bool:
        """False where the row is assumed to outlast its source."""
        is_documented = self.until is not None and self.until <= self.source.newest
        return target.is_rtx or is_documented or target.version <= self.source.newest
