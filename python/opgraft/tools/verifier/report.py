"""The verifier's report, as text, JSON or HTML."""

import dataclasses
import math
from typing import Any

from opgraft.base.paths import StrPath, atomic_write
from opgraft.base.text import printable, table
from opgraft.tools.verifier.page import render
from opgraft.tools.verifier.row import HEADERS, Row


@dataclasses.dataclass
class Report:
    title: str
    checks: list[Row]
    """The rows that decide the result: a model's outputs and kernels, or an op's runtimes."""
    steps: list[Row]
    """A model's nodes in their order, or an op's cases."""
    kernels: list[str]
    """Lines that say which kernels actually ran."""
    first_divergence: Row | None = None
    replay: str | None = None
    """A command that repeats an op's smallest failing case."""
    never_varied: list[str] = dataclasses.field(default_factory=list)
    """What an op's schema declares, but no compared case has varied."""

    @property
    def passed(self) -> bool:
        statuses = {row.status for row in self.checks}
        return "passed" in statuses and "failed" not in statuses

    def __bool__(self) -> bool:
        return self.passed

    def conclusion(self) -> list[str]:
        lines = [f"Never varied: {'; '.join(self.never_varied)}"] if self.never_varied else []
        lines.append("Passed" if self.passed else "FAILED")
        if row := self.first_divergence:
            what = "Smallest failure" if self.replay else "First node that diverges"
            what += ", without harm to the outputs" if self.passed else ""
            error = "" if row.error is None else f", error {row.error:.1e}"
            lines.append(f"{what}: {row.name} ({row.kind}){error}; {row.detail}".rstrip("; "))
        return lines + ([f"Replay: {self.replay}"] if self.replay else [])

    def __str__(self) -> str:
        rows = table((row.cells() for row in self.checks), HEADERS)
        lines = [printable(self.title), rows, *map(printable, [*self.kernels, *self.conclusion()])]
        return "\n".join(lines)

    def to_dict(self) -> dict[str, Any]:
        """Returns the report as JSON data. JSON has no infinity, so that becomes "inf"."""

        def plain(items: list[tuple[str, Any]]) -> dict[str, Any]:
            return {key: "inf" if value == math.inf else value for key, value in items}

        return {"passed": self.passed, **dataclasses.asdict(self, dict_factory=plain)}

    def save_html(self, path: StrPath) -> None:
        with atomic_write(path) as draft:
            draft.write_text(render(self), encoding="utf-8")
