"""Runs an export on ONNX Runtime, and finds the calls that it lacks or computes wrongly."""

import bisect
import operator
import re
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch.overrides import TorchFunctionMode

from opgraft._core import Error
from opgraft.base.accuracy import MODEL_BOUNDS, relative_error
from opgraft.base.findings import Finding
from opgraft.base.text import error_summary
from opgraft.graph.files import save_model
from opgraft.graph.nodes import all_nodes, is_random
from opgraft.pytorch.arguments import as_tuple, tensors_in
from opgraft.pytorch.arrays import from_numpy
from opgraft.pytorch.calling import Example
from opgraft.pytorch.model_state import state_kept
from opgraft.pytorch.outputs import output_arrays
from opgraft.pytorch.removal.calls import Call, draws_random_numbers, name_of
from opgraft.pytorch.removal.report import Obstacle
from opgraft.pytorch.removal.translation import Translation
from opgraft.runtimes.ort import MODEL_FILE
from opgraft.runtimes.source_model import SourceModel
from opgraft.runtimes.trt.compare import compare_outputs, default_tolerance, output_choices

_SELECTIONS = ("aten::sort", "aten::topk")  # Runtimes may order their ties differently.
_UNINITIALISED = (
    torch.empty,
    torch.empty_like,
    torch.empty_permuted,
    torch.empty_strided,
    torch.Tensor.new_empty,
    torch.Tensor.new_empty_strided,
)
_ELEMENT_SLACK = 10  # One element's error may be this many times the bound of a model's.


def run(model: ir.Model, example: Example) -> dict[str, np.ndarray]:
    """Raises an `Error` if ONNX Runtime cannot load or run the model."""
    with tempfile.TemporaryDirectory(prefix="opgraft-") as folder:
        save_model(model, path := Path(folder, MODEL_FILE))
        return SourceModel(model, path).run(_inputs(model, example))


def runs(model: ir.Model, example: Example) -> bool:
    try:
        run(model, example)
    except Error:
        return False
    return True


def _inputs(model: ir.Model, example: Example) -> dict[str, np.ndarray]:
    names = [value.name or "" for value in model.graph.inputs]
    return dict(zip(names, output_arrays(example.tensors()), strict=True))


class _ZerosForEmpty(TorchFunctionMode):
    """The exporter writes zeros for uninitialised memory, which a model may return in part."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func in _UNINITIALISED:
            result.untyped_storage().fill_(0)
        return result


def expected_results(model: Any, example: Example) -> list[np.ndarray] | None:
    """Returns None if the model can be traced but not run here."""
    module = model if isinstance(model, torch.nn.Module) else model.module()
    try:
        with state_kept(module), _ZerosForEmpty():
            return output_arrays(example.run(module))
    except Exception:  # The model is the user's code.
        return None


def compare(
    model: ir.Model,
    example: Example,
    expected: Sequence[np.ndarray],
    allows_ties: bool = True,
    has_random_calls: bool = False,
) -> tuple[Finding, Finding]:
    """Compares strictly, to see whether to look for a cause, and loosely, to accept the export.

    If only single elements are far off, neither passes, and the loose one does not fail.
    """
    found, choices = run(model, example), output_choices(model) if allows_ties else ()
    if len(found) != len(expected) or not found:
        raise Error(f"it has {len(found)} outputs, and PyTorch {len(expected)}")
    if has_random_calls or any(is_random(node, {}) for node in all_nodes(model)):
        found = {name: np.zeros_like(array) for name, array in found.items()}
        expected = list(map(np.zeros_like, expected))  # So only the shapes are compared.
    bound = max(MODEL_BOUNDS.get(x.dtype.name, 0) for x in expected) / 10
    strict = compare_outputs(found, expected, bound)
    loose = compare_outputs(found, expected, default_tolerance(model, None), choices)
    if loose.status == "passed" and (error := max(map(_element_error, found.values(), expected))):
        detail = f"an element has a relative error of {error:.1e}"
        strict = loose = Finding(loose.subject, loose.check, "not run", detail)
    return strict, loose


def refused_by_runtime(translation: Translation, example: Example, error: Error) -> Obstacle:
    """ONNX Runtime names the first node that it refuses, in one of several ways, or not at all."""
    why = f"ONNX Runtime refuses it ({error_summary(error)})"
    words = set(re.findall(r"[\w./]+", str(error)))
    for node in all_nodes(translation.program.model):
        if node.name in words:
            return translation.obstacle_at(node, why)
    if node_found := _first_refused(translation.program.model, example):
        return translation.obstacle_at(node_found, why)
    return Obstacle(None, "the model", "", why)


def _first_refused(model: ir.Model, example: Example) -> ir.Node | None:
    """Bisects for the shortest beginning of the graph that does not run."""

    def fails(last: int) -> bool:
        part = model.clone()
        nodes = list(part.graph)
        part.graph.outputs[:] = nodes[last].outputs[:1]
        part.graph.remove(nodes[last + 1 :], safe=True)
        return not runs(part, example)

    index = bisect.bisect_left(range(len(model.graph)), True, key=fails)
    return model.graph[index] if index < len(model.graph) else None


def wrong_calls(translation: Translation, example: Example) -> Iterator[Obstacle]:
    """Runs each call in PyTorch on the inputs that it had in ONNX Runtime, so no error adds up.

    The translation must not be optimised, so that each call's result has the call's name.
    """
    model, exported = translation.program.model, translation.program.exported_program
    calls = {call.name: call for call in exported.graph.nodes}
    made = [x for node in model.graph for x in node.outputs if not x.is_graph_output()]
    named = [x for x in made if (x.name or "").split("__")[0] in calls]
    model.graph.outputs.extend(x for x in named if isinstance(x.type, ir.TensorType))
    arrays = run(model, example)
    arrays |= _inputs(model, example)
    weights = model.graph.initializers
    for spec in exported.graph_signature.input_specs:
        if (weight := weights.get(spec.target)) and weight.const_value is not None:
            arrays[spec.arg.name] = weight.const_value.numpy()

    for call in (each for each in calls.values() if _is_comparable(each)):
        try:
            args, kwargs = torch.fx.map_arg((call.args, call.kwargs), lambda x: _value(x, arrays))
            kwargs = {**kwargs, **({"device": "cpu"} if "device" in kwargs else {})}
            results = as_tuple(call.target(*args, **kwargs))
        except Exception:  # An input is not at hand, or the operator has no kernel for the CPU.
            continue
        for name, result in _results_in_use(call, results):
            is_tie = name_of(call) in _SELECTIONS and not result.is_floating_point()
            if name in arrays and not is_tie and (error := _error(arrays[name], result)):
                why = f"the exporter's form of it differs from PyTorch, by a relative {error:.1e}"
                yield translation.obstacle(call, why)


def _is_comparable(call: Call) -> bool:
    return (
        isinstance(call.target, torch._ops.OpOverload)
        and not draws_random_numbers(call)
        and "empty" not in name_of(call)
        and bool(tensors_in(call.meta.get("val")))
    )


def _results_in_use(call: Call, results: Sequence[Any]) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(call.meta["val"], torch.Tensor):
        yield call.name, results[0]
    for user in (x for x in call.users if x.target is operator.getitem and x.users):
        yield user.name, results[user.args[1]]  # type: ignore[index]
        yield f"{call.name}__{user.args[1]}", results[user.args[1]]  # type: ignore[index]


def _value(call: Call, arrays: dict[str, np.ndarray]) -> Any:
    name, traced = call.name, call.meta["val"]
    if name not in arrays and call.target is operator.getitem:
        name = f"{call.all_input_nodes[0].name}__{call.args[1]}"
    if not isinstance(traced, torch.Tensor):
        return arrays[name].item()
    tensor = from_numpy(arrays[name].copy())
    return torch.view_as_complex(tensor) if traced.is_complex() else tensor


def _error(found: np.ndarray, result: torch.Tensor) -> float:
    """Returns the relative error, or 0 if rounding explains it."""
    [wanted] = output_arrays(result)
    error = relative_error(found, wanted) if found.shape == wanted.shape else np.inf
    is_large = error > MODEL_BOUNDS.get(wanted.dtype.name, 0) / 10
    return error if is_large else _element_error(found, wanted)


def _element_error(found: np.ndarray, wanted: np.ndarray) -> float:
    """As `_error`, of the worst element: a few huge values hide all others from the L2 error.

    The median size is added to each element's own, since a small one may be what a sum has left.
    """
    if wanted.dtype.name not in MODEL_BOUNDS or found.shape != wanted.shape:
        return 0
    is_finite = np.isfinite(wanted) & np.isfinite(found)
    actual, exact = (x[is_finite].astype(np.float64) for x in (found, wanted))
    if not (sizes := np.abs(exact)).any():
        return 0
    error = float(np.max(np.abs(actual - exact) / (sizes + np.median(sizes[sizes > 0]))))
    return error if error > MODEL_BOUNDS[wanted.dtype.name] * _ELEMENT_SLACK else 0
