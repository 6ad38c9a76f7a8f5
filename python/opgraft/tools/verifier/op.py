"""Compares an op with its reference, across types, devices, runtimes and shapes."""

import dataclasses
import math
import shlex
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from opgraft._core import Error
from opgraft.base.op import Op
from opgraft.base.paths import library_path
from opgraft.base.text import error_summary
from opgraft.pytorch.arrays import as_arguments
from opgraft.pytorch.oracle import deviation, exact_outputs
from opgraft.tools.verifier.cases import RUNTIMES, Case, simpler, sweep
from opgraft.tools.verifier.report import Report
from opgraft.tools.verifier.row import Row, measured
from opgraft.tools.verifier.runtimes import obstacle, run_case

_MAX_SHRINKING_STEPS = 200


def verify_op(
    op: Op,
    *,
    attributes: Mapping[str, Any] | None = None,
    rounds: int = 3,
    seed: int = 0,
    case: str | None = None,
    libraries: Sequence[str] | None = None,
    announce: Callable[[str], None] = lambda command: None,
) -> Report:
    """Runs the op on generated cases, and shrinks the first one that fails.

    `attributes` are held fixed, and the others vary. `case` replays a case from a report.

    `libraries` go into the replay command, which `announce` is given before each case runs.
    """
    if op.reference is None:
        raise Error(f"{op.name} has no reference: attach one with @opgraft.reference")
    if rounds < 1:
        raise Error(f"rounds must be at least 1, got {rounds}")
    given = dict(attributes or {})
    files = _files_of(op) if libraries is None else libraries

    def command(each: Case) -> str:
        words = [word for file in files for word in ("--library", file)]
        name = op.name.spelled
        return shlex.join(["opgraft", "verify", name, *words, "--case", each.to_json()])

    def attempt(each: Case) -> Row:
        announce(command(each))
        return _attempt(op, each)

    calls = [Case.from_json(case)] if case else list(sweep(op, given, rounds, seed))
    results: list[tuple[Case, Row]] = []
    checks, kernels = [], []
    for runtime in [calls[0].runtime] if case else RUNTIMES:
        if reason := obstacle(op, runtime):
            checks.append(Row("all types", runtime, "not run", detail=reason))
            continue
        cases = [dataclasses.replace(call, runtime=runtime) for call in calls]
        results += (found := [(each, attempt(each)) for each in cases])
        checks += _summary(runtime, found)
        count = sum(row.status != "not run" for _, row in found)
        kernels.append(f"{runtime}: the kernel of {op.library_path.name} ran on {count} cases")

    report = Report(f"{op.name} against its reference", checks, [x for _, x in results], kernels)
    if failure := next((pair for pair in results if pair[1].status == "failed"), None):
        for _ in range(0 if case else _MAX_SHRINKING_STEPS):
            tries = ((each, attempt(each)) for each in simpler(op, failure[0], given))
            if (smaller := next((x for x in tries if x[1].status == "failed"), None)) is None:
                break
            failure = smaller
        report.first_divergence, report.replay = failure[1], command(failure[0])
    return report


def _files_of(op: Op) -> list[str]:
    """Returns the files that a replay must load: the library, and the script with the reference."""
    if op.library_path == library_path():
        return []
    code = getattr(op.reference, "__code__", None)
    scripts = [code.co_filename] if code and Path(code.co_filename).is_file() else []
    return [str(op.library_path), *scripts]


def _attempt(op: Op, case: Case) -> Row:
    args = as_arguments(op, case.arrays(op), "cpu")
    try:
        exact = exact_outputs(op, args, case.attributes)
    except Exception as error:  # The reference is the user's code.
        return Row(
            str(case),
            case.runtime,
            "not run",
            detail=f"the reference fails: {error_summary(error)}",
        )
    try:
        outputs = run_case(op, case)
    except RuntimeError as error:
        return Row(str(case), case.runtime, "failed", detail=error_summary(error))
    found = deviation(op, outputs, args, case.attributes, exact)
    detail = ""
    if math.isinf(found.error):
        shapes = [[list(tensor.shape) for tensor in each] for each in (outputs, exact)]
        is_alike = shapes[0] == shapes[1]
        detail = "non-finite values differ" if is_alike else "shapes: {} for {}".format(*shapes)
    return measured(str(case), case.runtime, *found, detail)


def _summary(runtime: str, results: list[tuple[Case, Row]]) -> list[Row]:
    """A row for each signature, with its worst case."""
    summary = []
    for dtypes in dict.fromkeys(", ".join(case.dtypes) for case, _ in results):
        rows = [row for case, row in results if ", ".join(case.dtypes) == dtypes]
        order = ("not run", "passed", "failed")
        worst = max(rows, key=lambda row: (order.index(row.status), row.error or 0))
        counts = {status: sum(row.status == status for row in rows) for status in order[::-1]}
        tally = ", ".join(f"{count} {status}" for status, count in counts.items() if count)
        detail = worst.detail if worst.status == "not run" else tally
        summary.append(Row(dtypes, runtime, worst.status, worst.error, worst.bound, detail))
    return summary
