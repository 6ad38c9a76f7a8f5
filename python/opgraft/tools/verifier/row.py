"""One line of a report: a check, a node or a case."""

import dataclasses

from opgraft.base.findings import Status


@dataclasses.dataclass(frozen=True)
class Row:
    name: str
    kind: str
    """A node's type, or the runtime of an op's case."""
    status: Status
    error: float | None = None
    """The relative L2 error. It is infinite if the shapes or the non-finite values differ."""
    bound: float | None = None
    detail: str = ""

    def cells(self) -> list[str]:
        numbers = ("" if each is None else f"{each:.1e}" for each in (self.error, self.bound))
        return [self.name, self.kind, self.status, *numbers, self.detail]


def measured(name: str, kind: str, error: float, bound: float, detail: str = "") -> Row:
    return Row(name, kind, "passed" if error <= bound else "failed", error, bound, detail)


HEADERS = ("", "kind", "status", "error", "bound", "")
