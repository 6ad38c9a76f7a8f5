"""The report of `diagnose` and of `opgraft doctor`."""

import collections
import dataclasses
from typing import Any, Literal

from opgraft.base.text import printable
from opgraft.graph.origins import SourceLine

Remedy = Literal["prepare", "rewrite", "bundled op", "legacy exporter", "graft", "fallback", "edit"]
_HEADINGS = {
    "unexportable": "does not export",
    "replaced": "needs replacing",
    "refused": "refused",
    "misread": "silently wrong",
    "limit": "over a limit",
    "risk": "at risk",
}


@dataclasses.dataclass(frozen=True)
class Problem:
    effect: str
    """One of "unexportable", "replaced", "refused", "misread", "limit" and "risk"."""
    op: str
    """An ATen operator or the type of an ONNX node. Empty if the model as a whole is at fault."""
    node: str
    source: SourceLine | None
    cause: str
    fix: str
    remedy: Remedy
    blocks: bool
    """False for a risk, and for what opgraft removes unasked on this model's way to an engine."""
    evidence: str = ""


@dataclasses.dataclass(frozen=True)
class Report:
    target: str
    problems: list[Problem]
    notes: list[str]
    missing_plugins: int = 0
    """The custom nodes that would not load, if those are reported apart from the problems."""

    @property
    def blockers(self) -> list[Problem]:
        return [each for each in self.problems if each.blocks]

    @property
    def passed(self) -> bool:
        return not (self.blockers or self.missing_plugins)

    def to_dict(self) -> dict[str, Any]:
        problems = [
            {**dataclasses.asdict(each), "source": each.source and each.source._asdict()}
            for each in self.problems
        ]
        return {
            "target": self.target,
            "passed": self.passed,
            "problems": problems,
            "notes": self.notes,
        }

    def __str__(self) -> str:
        """Nodes that differ in their name alone share an entry. What blocks comes first."""
        alike = collections.defaultdict(list)
        for each in sorted(self.problems, key=lambda x: (not x.blocks, x.effect == "risk")):
            alike[dataclasses.replace(each, node="")].append(each.node)
        lines = [self._summary(list(alike))]
        for problem, nodes in alike.items():
            lines += ["", *_entry(problem, [name for name in nodes if name])]
        lines += [""] * bool(alike and self.notes) + [f"{note}." for note in self.notes]
        return "\n".join(map(printable, lines))

    def _summary(self, entries: list[Problem]) -> str:
        blocking = sum(each.blocks for each in entries)
        risks = sum(each.effect == "risk" for each in entries)
        counts = {"that opgraft removes": len(entries) - blocking - risks, "at risk": risks}
        parts = [f"{blocking + self.missing_plugins or 'nothing'} in the way"]
        parts += [f"{count} {what}" for what, count in counts.items() if count]
        return f"{self.target}: {', '.join(parts)}."


def _entry(problem: Problem, nodes: list[str]) -> list[str]:
    shown = ", ".join(map(repr, nodes[:3])) + f" and {len(nodes) - 3} more" * (len(nodes) > 3)
    subject = " ".join(filter(None, [problem.op or "the model", shown]))
    details = {"at": problem.source, "fix": problem.fix, "from": problem.evidence}
    return [
        f"{subject}: {_HEADINGS[problem.effect]}: {problem.cause}",
        *(f"  {name + ':':5} {text}" for name, text in details.items() if text),
    ]
