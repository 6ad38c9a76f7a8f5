"""Compares an ONNX model with its original: as a whole, and node by node to find the divergence."""

import contextlib
import dataclasses
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from opgraft._core import Error
from opgraft.base.library import load
from opgraft.base.paths import StrPath, existing_file
from opgraft.graph.diagnosis import require_loadable
from opgraft.graph.files import load_model, save_model
from opgraft.graph.functions import inline, own_functions
from opgraft.graph.graft import graft_model
from opgraft.graph.lower import lower
from opgraft.graph.model_inputs import arrays_for, describe_arrays, input_types
from opgraft.graph.nodes import is_custom
from opgraft.runtimes.trt.compare import output_choices
from opgraft.tools.verifier.differences import reordered_like
from opgraft.tools.verifier.kernel_checks import nested_nodes, severity
from opgraft.tools.verifier.model_report import OWN_BASELINE, ModelReport
from opgraft.tools.verifier.node_by_node import NodeByNodeComparison
from opgraft.tools.verifier.report import Report
from opgraft.tools.verifier.row import Row
from opgraft.tools.verifier.stepper import as_text
from opgraft.tools.verifier.whole_run import run_whole

_REORDERED = "the whole run has its values in another order, as near-ties in a selection can cause"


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

    The baseline is `original` if that is given, else the model with each kernel replaced by its
    standard form. The model passes only if the whole file runs, and if something was compared with
    a baseline that computes it in another way.

    Without `inputs`, random ones are used, with `shapes` for the dynamic ones. `expected` lists
    outputs from another source that the model must also match. `tolerance` bounds the relative
    error.
    """
    if tolerance is not None and not tolerance >= 0:
        raise Error(f"the tolerance must be 0 or more, got {tolerance}")
    for library in libraries:
        load(library)
    model = _flattened(load_model(path))
    if original is not None and existing_file(original).samefile(path):
        original = None
    source = model if original is None else _runnable(_flattened(load_model(original)))
    for each in (model, source):
        require_loadable(each)
    for role in ("inputs", "outputs"):
        ours, theirs = (_names(each, role) for each in (model, source))
        if set(ours) != set(theirs):
            raise Error(f"the original has the {role} {theirs}, but {path} has {ours}")

    if expected is not None and len(expected) != len(model.graph.outputs):
        raise Error(f"{path} has {len(model.graph.outputs)} outputs, got {len(expected)} expected")

    feeds = _feeds(model, inputs, shapes or {})
    checks: list[Row] = []
    whole_error = None
    try:
        outputs, kernels = run_whole(Path(path), model, feeds)
    except Error as error:
        outputs, kernels, whole_error = {}, [], error
        checks.append(Row("the whole model", "run", "failed", detail=str(error)))
    walk = NodeByNodeComparison(model, source, tolerance)
    try:
        walk.run(feeds)
    except Error as error:
        if whole_error:
            raise
        kernels.append(f"Only whole runs were compared, since {error}")
        walk.skip_remaining_nodes("the model does not run node by node")
        walk.expected = _whole_baseline(Path(path), original, feeds)

    is_own_baseline = original is None and not (walk.kernels.may_have_run or walk.is_rounded)
    choices = output_choices(model)
    for index, name in enumerate(value.name or "" for value in model.graph.outputs):
        # In a whole run the CPU provider keeps 16-bit values in fp32, which hides overflows.
        runs = [each[name] for each in (outputs, walk.outputs) if name in each]
        row = _output_row(walk, name, runs, is_own_baseline)
        if row.status == "failed" and name in choices and len(runs) == 2:
            # A whole run fuses nodes and so rounds otherwise, which can reorder near-ties.
            whole = reordered_like(runs[0], walk.expected[name], row.bound or 0)
            again = _output_row(walk, name, [whole, runs[1]], is_own_baseline)
            if again.status != "failed":
                row = dataclasses.replace(again, detail=again.detail or _REORDERED)
        if expected is None or row.status != "not run":
            checks.append(row)
        if expected is not None:
            checks.append(walk.compared(name, "output, as given", runs[0], expected[index], name))
    checks += walk.kernels.rows()
    against = "its standard form" if original is None else str(original)
    arrays = {name: x for name, x in feeds.items() if isinstance(x, np.ndarray)}
    described = describe_arrays(arrays) if len(arrays) == len(feeds) else ", ".join(feeds)
    first = next((row for row in walk.rows if row.status == "failed"), None)
    title = f"{path} against {against} in fp32, on {described}"
    return ModelReport(title, checks, walk.rows, kernels, first)


def _output_row(
    walk: NodeByNodeComparison, name: str, runs: list[Any], is_own_baseline: bool
) -> Row:
    """An output can fail against a baseline that repeats the model's computation, but not pass."""
    reason = walk.shared_with_baseline(name) or (OWN_BASELINE if is_own_baseline else None)
    if name not in walk.expected:
        return Row(name, "output", "not run", detail=reason or "the model has no standard form")
    rows = (walk.compared(name, "output", each, walk.expected[name], name) for each in runs)
    row = max(rows, key=severity)
    if reason and row.status != "failed":
        return dataclasses.replace(row, status="not run", error=None, bound=None, detail=reason)
    return row


def _whole_baseline(
    path: Path, original: StrPath | None, feeds: Mapping[str, Any]
) -> dict[str, Any]:
    """Returns the outputs of the baseline run as a whole, or none if there is no such baseline."""
    file = Path(original or path)
    baseline = _flattened(load_model(file))
    if any(map(is_custom, nested_nodes(baseline.graph))):
        with contextlib.suppress(Error), tempfile.TemporaryDirectory(prefix="opgraft-") as folder:
            lower(baseline := _runnable(baseline))
            save_model(baseline, lowered := Path(folder, "model.onnx"))
            return run_whole(lowered, baseline, feeds)[0]
    return {} if original is None else run_whole(file, baseline, feeds)[0]


def _feeds(model: ir.Model, inputs: Any, shapes: Mapping[str, Sequence[int]]) -> dict[str, Any]:
    """Like `arrays_for`, and passes sequences, maps and empty optionals on as they are."""
    names = list(input_types(model))
    if isinstance(inputs, list | tuple) and len(inputs) == len(names):
        inputs = dict(zip(names, inputs, strict=True))
    others = {}
    if isinstance(inputs, Mapping):
        declared = (x for x in model.graph.inputs if not isinstance(x.type, ir.TensorType))
        others = {x.name or "": inputs[x.name] for x in declared if x.name in inputs}
    if others:
        inputs = {name: each for name, each in inputs.items() if name not in others}
        tensors = (x for x in model.graph.inputs if x.name in names and x.name not in others)
        copies = [ir.Value(name=x.name, type=x.type) for x in tensors]
        model = ir.Model(ir.Graph(copies, [], nodes=[]), ir_version=model.ir_version)
    arrays = arrays_for(model, inputs, shapes)
    return {k: as_text(x) if x.dtype.kind in "OSU" else x for k, x in arrays.items()} | others


def _names(model: ir.Model, role: str) -> list[str | None]:
    """An input with a default value does not count, but an output that is an initializer does."""
    return [*input_types(model)] if role == "inputs" else [x.name for x in model.graph.outputs]


def _flattened(model: ir.Model) -> ir.Model:
    """Inlines the model's own functions, so that the kernels in them are compared too."""
    if own := {function.identifier() for function in own_functions(model)}:
        inline(model, lambda function: function.identifier() in own)
    try:
        model.graph.sort()  # ONNX Runtime takes the nodes in any order.
    except ValueError as error:
        raise Error("the model's nodes form a cycle") from error
    return model


def _runnable(original: ir.Model) -> ir.Model:
    """Grafts third-party custom nodes, which have no kernel here, so that the original can run."""
    return graft_model(original, only_custom=True)[0]
