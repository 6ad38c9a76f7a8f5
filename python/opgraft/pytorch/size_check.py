"""Compares an export with PyTorch at other sizes than the example's, and explains a difference."""

import dataclasses
import itertools
import math
import re
import time
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from opgraft._core import Error
from opgraft.base.accuracy import MODEL_BOUNDS, relative_error
from opgraft.base.findings import Finding, Status
from opgraft.base.text import error_summary
from opgraft.graph.nodes import all_nodes, is_random, label
from opgraft.pytorch.assumptions import Assumption, first_node_after, frames_of, source_line
from opgraft.pytorch.calling import Example
from opgraft.pytorch.model_state import state_kept
from opgraft.pytorch.outputs import output_arrays
from opgraft.pytorch.size_space import Point, SizeSpace
from opgraft.pytorch.size_trials import breaking_points, resized, usual_trials
from opgraft.runtimes.source_model import SourceModel, is_index_error
from opgraft.runtimes.trt.compare import compare_outputs, default_tolerance, output_choices

CHECK = "equals PyTorch"
_MAX_SECONDS = 60
_MAX_ASSUMPTIONS, _MAX_BREAKING_TRIALS, _MAX_TRIES = 300, 6, 12
_MAX_BLAMED_LINES = 3


@dataclasses.dataclass
class SizeReport:
    findings: list[Finding] = dataclasses.field(default_factory=list)
    """One for each size that was compared, and one for each thing that was not."""
    compared: list[Example] = dataclasses.field(default_factory=list)
    """The calls at other sizes in which the export did not differ."""
    difference: str = ""
    """How the export differs from the model on the example itself, if it does."""

    @property
    def is_weak(self) -> bool:
        """Whether the check was due, but no values could be compared at another size."""
        return any(each.subject.startswith(("other sizes", "any size")) for each in self.findings)

    def warn_of_difference(self) -> None:
        if self.difference:
            warnings.warn(
                f"the export differs from PyTorch on its example: {self.difference}. If the "
                "exporter translates a call wrongly, fallback=True finds and replaces it",
                stacklevel=4,
            )

    def raise_if_failed(self) -> None:
        for each in self.findings:
            if each.status == "failed":
                raise Error(
                    f"the export is wrong at {each.subject}: {each.detail}. Change the model or "
                    "narrow dynamic_shapes; check_sizes=False accepts it"
                )

    def summary(self) -> str:
        passed = [each.subject for each in self.findings if each.status == "passed"]
        notes = [f"equals PyTorch at {' and at '.join(passed)}"] if passed else []
        skipped = (each for each in self.findings if each.status == "not run")
        return "; ".join(notes + [f"not compared at {x.subject}: {x.detail}" for x in skipped])


def not_compared(reason: str, subject: str = "other sizes") -> SizeReport:
    return SizeReport([Finding(subject, CHECK, "not run", reason)])


class SizeCheck:
    """Runs the export on ONNX Runtime's CPU provider, and stops at the first difference."""

    def __init__(
        self,
        model: torch.nn.Module,
        example: Example,
        source: SourceModel,
        space: SizeSpace,
        assumptions: list[Assumption],
        tolerance: float | None = None,
    ) -> None:
        self._model, self._example, self._source, self._space = model, example, source, space
        # Those of the exporter's last attempt come first, and among them those that fix a value.
        ranked = sorted(
            assumptions, key=lambda x: (x.attempt is not space.attempt, not x.condition.is_Equality)
        )
        self._assumptions = [space.restated(each) for each in ranked]
        self._graph: ir.Graph = source.model.graph
        self._choices = output_choices(source.model)
        self._tolerance = default_tolerance(source.model, None) if tolerance is None else tolerance
        self._fine_tolerance = self._tolerance
        self._is_tolerance_given = tolerance is not None
        self._compares_values = True
        self._is_on_gpu = any(x.is_cuda for x in (*example.tensors(), *model.parameters()))
        self._tried: dict[tuple[int, ...], bool] = {}
        self._done: list[Point] = []
        self._refusal = "its range holds no other size that is small enough to try"
        self._report = SizeReport()

    def run(self) -> SizeReport:
        try:
            self._calibrate()
        except Exception as error:  # The model is the user's code.
            if self._space.variables:
                return not_compared(f"the example does not run: {error_summary(error)}")
        if not self._space.variables:
            return SizeReport(difference=self._report.difference)
        deadline = time.monotonic() + _MAX_SECONDS
        for trial in self._trials():
            if time.monotonic() > deadline:
                self._note("further sizes", "not run", f"the check has taken {_MAX_SECONDS} s")
                break
            any(map(self._try, itertools.islice(trial, _MAX_TRIES)))
            if any(each.status == "failed" for each in self._report.findings):
                return self._report
        self._note_gaps()
        return self._report

    def _calibrate(self) -> None:
        """Finds out how well the two agree on the example, where no size can be at fault."""
        # As at other sizes, noise replaces an example of zeros, on which the two may agree by luck.
        call = self._example.with_tensors([resized(x, x.shape) for x in self._example.tensors()])
        found, expected = self._export_results(call), self._model_results(call)
        finding = compare_outputs(found, expected, self._tolerance, self._choices)
        if node := next((x for x in all_nodes(self._source.model) if is_random(x, {})), None):
            self._compares_values = False
            self._note("any size, in values", "not run", f"{label(node)} is random")
        elif finding.status == "failed":
            self._compares_values, self._report.difference = False, finding.detail
            self._note("any size, in values", "not run", f"on the example, {finding.detail}")
        elif not self._is_tolerance_given:
            error = max(map(relative_error, found.values(), expected))
            self._fine_tolerance = min(max(10 * error, MODEL_BOUNDS["float32"]), self._tolerance)

    def _trials(self) -> Iterator[Iterable[Point]]:
        yield from usual_trials(self._space)
        distinct = {each.condition: each for each in self._assumptions}
        limit = len(self._done) + _MAX_BREAKING_TRIALS
        for assumption in itertools.islice(distinct.values(), _MAX_ASSUMPTIONS):
            is_covered = any(self._space.breaks(point, assumption) for point in self._done)
            if not is_covered and len(self._done) < limit:
                yield breaking_points(self._space, assumption)

    def _try(self, point: Point) -> bool:
        """Returns whether the size could be compared."""
        key = tuple(point[symbol] for symbol in self._space.variables)
        if key not in self._tried:
            self._tried[key] = self._compare(point)
            self._done += [point] if self._tried[key] else []
        return self._tried[key]

    def _compare(self, point: Point) -> bool:
        shapes = self._space.shapes(point)
        if any(extent < 0 for shape in shapes for extent in shape):
            return False
        call = self._example.with_tensors(list(map(resized, self._example.tensors(), shapes)))
        inputs = zip(self._graph.inputs, shapes, strict=True)
        subject = ", ".join(f"{value.name} {shape}" for value, shape in inputs)
        # On a GPU, an index out of range would end the CUDA context, so the export runs first.
        found = self._results_or_error(call) if self._is_on_gpu else None
        if isinstance(found, Error) and is_index_error(found):
            self._refusal = f"an index is out of range at {subject}"
            return False
        try:
            expected = self._model_results(call)
        except Exception as error:  # The model is the user's code.
            self._refusal = f"PyTorch refuses {subject}: {error_summary(error)}"
            return False
        found = found or self._results_or_error(call)

        broken = [each for each in self._assumptions if self._space.breaks(point, each)]
        status, detail = self._judge(found, expected, is_suspect=bool(broken))
        if status == "failed":
            detail = ". ".join([detail, *self._blame(detail, broken)])
        else:
            self._report.compared.append(call)
        self._note(subject, status, detail)
        return True

    def _judge(
        self, found: dict[str, np.ndarray] | Error, expected: list[np.ndarray], is_suspect: bool
    ) -> tuple[Status, str]:
        if isinstance(found, Error):
            if self._space.frozen and "invalid dimensions for input" in str(found):
                axes = sorted(self._space.variables[each].label for each in self._space.frozen)
                return "failed", f"the exporter made {', '.join(axes)} static"
            return "failed", f"PyTorch runs, but the export does not: {error_summary(found)}"
        if len(found) != len(expected):
            return "failed", f"it has {len(found)} outputs, and PyTorch {len(expected)}"
        for (name, array), wanted in zip(found.items(), expected, strict=True):
            if array.shape != wanted.shape and name not in self._choices:
                shapes = f"{list(array.shape)}, and in PyTorch {list(wanted.shape)}"
                return "failed", f"output {name!r} has the shape {shapes}"
        if not self._compares_values:
            return "passed", "in its shapes"
        tolerance = self._fine_tolerance if is_suspect else self._tolerance
        finding = compare_outputs(found, expected, tolerance, self._choices)
        return finding.status, finding.detail

    def _blame(self, symptom: str, broken: list[Assumption]) -> list[str]:
        """Names the lines whose assumptions do not hold, and the node that shows the symptom."""
        lines: dict[str, str] = {}
        located = [each for each in broken if each.frames]
        for each in [x for x in located if x.attempt is self._space.attempt] or located:
            if (line := source_line(each.frames[0])) in lines or len(lines) == _MAX_BLAMED_LINES:
                continue
            condition = self._spelled(each)
            node = first_node_after(each, self._graph)
            near = f", near {label(node)} ({node.op_type})" if node else ""
            lines[line] = f"The exporter froze {condition} at {line}{near}"
        nodes = [x for x in all_nodes(self._source.model) if f"Name:'{x.name}'" in symptom]
        outputs = [x for x in self._graph.outputs if f"output {x.name!r}" in symptom]
        shown = [
            f"It shows at {label(node)} ({node.op_type})"
            + "".join(f", from {source_line(frame)}" for frame in frames_of(node)[:1])
            for node in filter(None, [*nodes, *(x.producer() for x in outputs)][:1])
        ]
        return [*lines.values(), *shown]

    def _spelled(self, assumption: Assumption) -> str:
        """Writes a condition in terms of the inputs' axes."""
        condition, variables = assumption.condition, self._space.variables_of(assumption)
        labels = {str(symbol): self._space.variables[x].label for symbol, x in variables.items()}
        is_relation = condition.is_Relational
        text = f"{condition.lhs} {condition.rel_op} {condition.rhs}" if is_relation else condition
        return re.sub(r"\w+", lambda word: labels.get(word[0], word[0]), str(text))

    def _note_gaps(self) -> None:
        if not self._done:
            self._note("other sizes", "not run", self._refusal)
            return
        gaps = []
        for symbol, each in self._space.variables.items():
            seen = [each.example, *(point[symbol] for point in self._done)]
            if min(seen) > each.low:
                gaps.append(f"{each.label} < {min(seen)}")
            if max(seen) < (each.high or math.inf):
                gaps.append(f"{each.label} > {max(seen)}")
        if gaps:
            self._note(", ".join(gaps), "not run", "too large to try, or refused by PyTorch")

    def _model_results(self, call: Example) -> list[np.ndarray]:
        with state_kept(self._model):
            return output_arrays(call.run(self._model))

    def _export_results(self, call: Example) -> dict[str, np.ndarray]:
        names = [value.name or "" for value in self._graph.inputs]
        return self._source.run(dict(zip(names, output_arrays(call.tensors()), strict=True)))

    def _results_or_error(self, call: Example) -> Any:
        try:
            return self._export_results(call)
        except Error as error:
            return error

    def _note(self, subject: str, status: Status, detail: str) -> None:
        self._report.findings.append(Finding(subject, CHECK, status, detail))
