"""Compares an ONNX model with its original: as a whole, and node by node to find the divergence."""

import collections
import dataclasses
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from opgraft._core import Error
from opgraft.base.accuracy import KERNEL_BOUNDS, MODEL_BOUNDS, relative_error
from opgraft.base.library import load
from opgraft.base.op import find
from opgraft.base.paths import StrPath
from opgraft.graph.diagnosis import require_loadable
from opgraft.graph.files import load_model
from opgraft.graph.functions import inline, own_functions
from opgraft.graph.graft import graft_model
from opgraft.graph.model_inputs import arrays_for, describe_arrays
from opgraft.graph.nodes import is_custom, name_of, node_name
from opgraft.runtimes.node_runner import NodeRunner
from opgraft.tools.verifier.report import Report
from opgraft.tools.verifier.row import Row, measured
from opgraft.tools.verifier.stepper import Baseline, Step, steps
from opgraft.tools.verifier.whole_run import run_whole


def verify_model(
    path: StrPath,
    inputs: Mapping[str, Any] | Sequence[Any] | None = None,
    *,
    original: StrPath | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    tolerance: float | None = None,
    libraries: Sequence[StrPath] = (),
    expected: Sequence[np.ndarray] | None = None,
) -> Report:
    """Compares a model with a baseline that runs in fp32 and standard ONNX.

    The baseline is `original` if that is given, else the model itself.

    Without `inputs`, random ones are used, with `shapes` for the dynamic ones. `expected` lists
    outputs from another source that the model must also match. `tolerance` bounds the relative
    error.
    """
    if tolerance is not None and not tolerance >= 0:
        raise Error(f"the tolerance must be 0 or more, got {tolerance}")
    for library in libraries:
        load(library)
    model = _flattened(load_model(path))
    source = model if original is None else _runnable(_flattened(load_model(original)))
    for each in (model, source):
        require_loadable(each)
    for role in ("inputs", "outputs"):
        ours, theirs = (_names(getattr(each.graph, role)) for each in (model, source))
        if set(ours) != set(theirs):
            raise Error(f"the original has the {role} {theirs}, but {path} has {ours}")

    feeds = arrays_for(model, inputs, shapes or {})
    walk = _NodeByNodeComparison(model, source, feeds, tolerance)
    try:
        outputs, kernels = run_whole(Path(path), model, feeds)
    except Error as error:
        outputs, kernels = walk.outputs, [f"The model ran node by node only: {error}"]
    checks = []
    for index, value in enumerate(model.graph.outputs):
        name = value.name or ""
        if walk.expected.get(name) is not None:
            # In a whole run the CPU provider keeps 16-bit values in fp32, which hides overflows.
            runs = (outputs[name], walk.outputs[name])
            rows = (walk.compared(name, "output", each, walk.expected[name]) for each in runs)
            checks.append(max(rows, key=lambda row: row.error or 0))
        if expected is not None:
            checks.append(walk.compared(name, "output, as given", outputs[name], expected[index]))
    checks += walk.kernel_checks()
    against = "its standard form" if original is None else str(original)
    title = f"{path} against {against} in fp32, on {describe_arrays(feeds)}"
    first = next((row for row in walk.rows if row.status == "failed"), None)
    return Report(title, checks, walk.rows, kernels, first)


def _names(values: Sequence[ir.Value]) -> list[str | None]:
    return [value.name for value in values if not value.is_initializer()]


def _flattened(model: ir.Model) -> ir.Model:
    if own := {function.identifier() for function in own_functions(model)}:
        inline(model, lambda function: function.identifier() in own)
    return model


def _runnable(original: ir.Model) -> ir.Model:
    """Grafts third-party custom nodes, which have no kernel here, so that the original can run."""
    return graft_model(original, only_custom=True)[0]


def _error(found: Any, wanted: Any) -> float:
    if isinstance(found, list) and isinstance(wanted, list) and len(found) == len(wanted):
        return max(map(_error, found, wanted), default=0.0)
    if isinstance(found, np.ndarray) and isinstance(wanted, np.ndarray):
        if found.dtype.kind in "OSU":
            return 0.0 if np.array_equal(found, wanted) else math.inf
        return relative_error(found, wanted)
    return 0.0 if found is None and wanted is None else math.inf


def _difference(found: Any, wanted: Any) -> str:
    if not (isinstance(found, np.ndarray) and isinstance(wanted, np.ndarray)):
        return ""
    if found.shape != wanted.shape:
        return f"its shape is {list(found.shape)}, not {list(wanted.shape)}"
    if (
        found.dtype.kind not in "fV"
        or not (lost := np.isfinite(wanted) & ~np.isfinite(found)).any()
    ):
        return ""
    largest = float(np.abs(wanted[lost]).max())
    is_overflow = found.dtype == np.float16 and largest > float(np.finfo(np.float16).max)
    cause = "overflow float16" if is_overflow else "are not finite"
    return f"{lost.sum()} of its {found.size} values {cause}; in fp32 they reach {largest:.3g}"


class _NodeByNodeComparison:
    """Steps through both models side by side, matching their values by name."""

    def __init__(
        self, model: ir.Model, source: ir.Model, feeds: Mapping[str, Any], tolerance: float | None
    ) -> None:
        self.rows: list[Row] = []
        self.outputs: dict[str, Any] = {}
        self.expected: dict[str, Any] = {}
        self._tolerance = tolerance
        self._bound = MODEL_BOUNDS["float32"]
        self._kernels: dict[str, list[Row]] = collections.defaultdict(list)
        self._reference = NodeRunner(model, as_reference=True)
        names = {value.name or "" for node in model.graph for value in node.outputs}
        baseline = Baseline(source, feeds, names)
        final = {value.name or "" for value in model.graph.outputs}
        self.outputs |= {name: array for name, array in feeds.items() if name in final}
        for step in steps(model, feeds, NodeRunner(model)):
            wanted = {name: baseline.take(name) for name in step.outputs}
            self._note(step, wanted)
            for name in final.intersection(step.outputs):
                self.outputs[name], self.expected[name] = step.outputs[name], wanted[name]

    def compared(self, name: str, kind: str, found: Any, wanted: Any) -> Row:
        bound = self._bound if self._tolerance is None else self._tolerance
        return measured(name, kind, _error(found, wanted), bound, _difference(found, wanted))

    def kernel_checks(self) -> list[Row]:
        """Returns a row for each op, from its node with the largest error."""
        checks = []
        for op, rows in self._kernels.items():
            worst = max(rows, key=lambda row: (row.status == "failed", row.error or 0))
            detail = f"the worst of {len(rows)} is {worst.name}"
            detail = worst.detail if worst.status == "not run" else detail
            checks.append(dataclasses.replace(worst, name=op, kind="kernel", detail=detail))
        return checks

    def _note(self, step: Step, wanted: Mapping[str, Any]) -> None:
        # Errors propagate, so the least precise type so far sets the bound.
        for array in (*step.inputs.values(), *step.outputs.values()):
            if isinstance(array, np.ndarray):
                self._bound = max(self._bound, MODEL_BOUNDS.get(array.dtype.name, 0))
        name, kind = node_name(step.node), name_of(step.node).qualified
        rows = [
            self.compared(name, kind, array, wanted[key])
            for key, array in step.outputs.items()
            if wanted[key] is not None
        ]
        if is_custom(step.node) and find(name_of(step.node)):
            self._kernels[kind].append(alone := self._kernel_alone(step, name, kind))
            rows = [alone] if alone.status == "failed" else rows
        if rows and step.node.op_type != "Constant":
            self.rows.append(max(rows, key=lambda row: row.error or 0))

    def _kernel_alone(self, step: Step, name: str, kind: str) -> Row:
        """Compares a kernel with its reference on the same inputs, to exclude earlier errors."""
        arrays = [x for x in step.inputs.values() if x.dtype.kind in "fV"]
        if not all(np.isfinite(array).all() for array in arrays):
            return Row(name, kind, "not run", detail=f"{name} gets inputs that are not finite")
        try:
            wanted = self._reference.run(step.node, step.inputs)
        except Error:
            return Row(name, kind, "not run", detail="it has no function body to compare with")
        rows = [
            measured(
                name,
                kind,
                _error(found, exact),
                max(KERNEL_BOUNDS.get(found.dtype.name, 0), self._tolerance or 0),
                _difference(found, exact) or "its kernel differs from its reference",
            )
            for found, exact in zip(step.outputs.values(), wanted, strict=True)
        ]
        return max(rows, key=lambda row: (row.status == "failed", row.error))
