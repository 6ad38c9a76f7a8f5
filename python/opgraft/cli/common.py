"""What the subcommands share."""

import argparse
import collections
import dataclasses
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from tabulate import tabulate

from opgraft.library import Library, load
from opgraft.report import Finding, any_failed


@dataclasses.dataclass
class Result:
    data: Any
    text: str
    failed: bool = False


def add_library_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--library", action="append", default=[], type=Path, metavar="LIB",
        help="an op library or its source; may be repeated",
    )  # fmt: skip


def load_libraries(args: argparse.Namespace) -> list[Library]:
    return [load(path) for path in args.library]


def printable(text: Any) -> str:
    """Names from a model must not reach the terminal as control codes."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", lambda match: ascii(match[0])[1:-1], str(text))


def table(rows: Iterable[Sequence[Any]], headers: Sequence[str] = ()) -> str:
    cells = [[printable(cell) for cell in row] for row in rows]
    return tabulate(cells, headers, "simple" if headers else "plain", disable_numparse=True)


def report(findings: Sequence[Finding], heading: str = "", **more: Any) -> Result:
    """A subject's checks share a row where they ended alike."""
    groups = collections.defaultdict(list)
    for finding in findings:
        groups[finding.subject, finding.status, finding.detail].append(finding.check)
    lines = [heading] if heading else []
    for subject in dict.fromkeys(finding.subject for finding in findings):
        lines.append(printable(subject))
        for (owner, status, detail), checks in groups.items():
            if owner == subject:
                lines.append(printable(f"  {status:8} {', '.join(checks)}" + (f": {detail}" if detail else "")))
    counts = collections.Counter(finding.status for finding in findings)
    lines.append(f"Checks passed: {counts['passed']}; failed: {counts['failed']}; not run: {counts['not run']}")
    data = {**more, "findings": [dataclasses.asdict(finding) for finding in findings]}
    return Result(data, "\n".join(lines), any_failed(findings))
