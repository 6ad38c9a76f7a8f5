"""The results that `check` and `selftest` report."""

import dataclasses
from collections.abc import Iterable
from typing import Literal

Status = Literal["passed", "failed", "not run"]


@dataclasses.dataclass(frozen=True)
class Finding:
    subject: str
    check: str
    status: Status
    detail: str = ""


def any_failed(findings: Iterable[Finding]) -> bool:
    return any(finding.status == "failed" for finding in findings)
