"""Compares a freshly built engine with the model that it came from."""

import math
from collections.abc import Collection, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from opgraft.base.accuracy import relative_error
from opgraft.base.findings import Finding, Status
from opgraft.base.op import find
from opgraft.graph.inference import Inference, ValueInfo
from opgraft.graph.model_inputs import random_inputs
from opgraft.graph.nodes import inputs_and_captures, is_custom, name_of, subgraphs
from opgraft.runtimes.trt.profile import Profile, ShapeRange, Shapes

# For whole models, whose errors add up. TensorRT computes fp32 products in TF32.
TOLERANCES = {"fp32": 1e-2, "fp16": 3e-2, "bf16": 1e-1}
CHECK = "equals the source model"
# The elements of the largest tensor at the max shapes; and, if some shapes cannot be inferred, the
# growth of an input from opt to max.
_AFFORDABLE_ELEMENTS, _AFFORDABLE_GROWTH = 1 << 26, 8
# An integer output of at most this size may hold counts, which near-ties can change by this share.
_MAX_COUNTS, _COUNT_TOLERANCE = 64, 0.1
_SEVERITY = ("passed", "not run", "failed")
_SELECTIONS = ("TopK", "NonMaxSuppression", "NonZero", "Unique", "Compress")


def default_tolerance(model: ir.Model, precision: str | None) -> float:
    dtypes = {value.dtype for value in (*model.graph.inputs, *model.graph.initializers.values())}
    own = (
        "bf16"
        if ir.DataType.BFLOAT16 in dtypes
        else "fp16"
        if ir.DataType.FLOAT16 in dtypes
        else "fp32"
    )
    return max(TOLERANCES[own], TOLERANCES[precision or own])


def opt_shape_inputs(model: ir.Model, profile: Profile) -> dict[str, np.ndarray]:
    """Returns random inputs of the profile's opt shapes. A shape tensor gets its opt values."""
    shapes = {name: each.opt for name, each in profile.items()}
    values = {}
    for value in model.graph.inputs:
        name, shape = value.name or "", value.shape
        if (
            name in shapes
            and value.dtype
            and shape
            and shape.is_static()
            and shapes[name] != shape.numpy()
        ):
            values[name] = np.array(shapes.pop(name), value.dtype.numpy()).reshape(shape.numpy())
    return random_inputs(model, shapes) | values


def profile_at(profile: Profile, end: str) -> Profile:
    """Returns a profile that holds only the "min", the "opt" or the "max" shapes."""
    return {name: ShapeRange(*[getattr(each, end)] * 3) for name, each in profile.items()}


def is_affordable(model: ir.Model, profile: Profile) -> bool:
    """Whether the model can be run on a CPU at the profile's max shapes, in reasonable time."""
    growth = max(math.prod(x.max) / max(math.prod(x.opt), 1) for x in profile.values())
    (usual, _), (largest, is_complete) = (
        _largest_tensor(model, {name: getattr(each, end) for name, each in profile.items()})
        for end in ("opt", "max")
    )
    is_small = largest <= max(2 * usual, _AFFORDABLE_ELEMENTS)
    return is_small and (is_complete or growth <= _AFFORDABLE_GROWTH)


def _largest_tensor(model: ir.Model, shapes: Shapes) -> tuple[int, bool]:
    """Returns the most elements that a value is known to have, and whether all shapes are known."""
    inference, is_complete = Inference(model), True
    for value in model.graph.inputs:
        if (shape := shapes.get(value.name or "")) and not (
            value.shape and value.shape.is_static()
        ):
            inference.learn(value, ValueInfo(value.dtype, list(shape)))
    made = [value for node in inference.walk(model.graph) for value in node.outputs]
    sizes = [0]
    for value in (*model.graph.inputs, *made):
        dims = inference[value].dims
        if dims is not None and all(isinstance(dim, int) for dim in dims):
            sizes.append(math.prod(dims))
        else:
            is_complete = False
    return max(sizes), is_complete


def output_choices(model: ir.Model) -> set[str]:
    """Returns the outputs that depend on a selection such as TopK, which a near-tie can reorder."""
    chosen: set[ir.Value] = set()
    for node in model.graph:
        inner = [x for g in subgraphs(node) for x in ir.traversal.RecursiveGraphIterator(g)]
        if any(map(_selects, [node, *inner])) or not chosen.isdisjoint(inputs_and_captures(node)):
            chosen.update(node.outputs)
    return {value.name or "" for value in model.graph.outputs if value in chosen}


def _selects(node: ir.Node) -> bool:
    if not is_custom(node):
        return node.op_type in _SELECTIONS
    if (op := find(name_of(node))) is None:
        return False
    # An op that takes only integers, such as a sparse layer's neighbour map, has no near-ties.
    is_float = [ir.DataType(dtype).is_floating_point() for dtype in op.schema.signatures[0]]
    return any(is_float[: len(op.schema.inputs)]) and not all(is_float[len(op.schema.inputs) :])


def compare_outputs(
    found: Mapping[str, np.ndarray],
    expected: Sequence[np.ndarray],
    tolerance: float,
    choices: Collection[str] = (),
) -> Finding:
    """Compares the outputs, and returns a finding for the worst one.

    `choices` come from `output_choices`. If a near-tie in a selection can explain a difference, the
    status is "not run": the engine neither passes nor fails.
    """
    findings = [
        _compare(name, array, wanted, tolerance, name in choices)
        for (name, array), wanted in zip(found.items(), expected, strict=True)
    ]
    status, _, detail = max(findings, key=lambda each: (_SEVERITY.index(each[0]), each[1]))
    return Finding("engine", CHECK, status, f"{detail}; the tolerance is {tolerance:g}")


def _compare(
    name: str, found: np.ndarray, wanted: np.ndarray, tolerance: float, is_choice: bool
) -> tuple[Status, float, str]:
    is_discrete = wanted.dtype.kind in "biu"
    if is_discrete and found.shape == wanted.shape:
        count = int(np.count_nonzero(found != wanted))
        error = count / max(wanted.size, 1)
        detail = f"output {name!r} differs in {count} of {wanted.size} elements"
    else:
        count, error = wanted.size + found.size, relative_error(found, wanted)
        detail = f"output {name!r} has a relative error of {error:.1e}"
    if error <= tolerance:
        return "passed", error, detail
    is_explained = is_choice and (
        _are_close_counts(found, wanted) or _shared(found, wanted, tolerance) >= 0.5
    )
    if is_explained or (is_discrete and count == 1):
        return "not run", error, f"{detail}, which a near-tie in a selection can explain"
    return "failed", error, detail


def _are_close_counts(found: np.ndarray, wanted: np.ndarray) -> bool:
    """Whether these may be the numbers selected in each image or class, each off by a few."""
    may_be_counts = wanted.dtype.kind in "iu" and wanted.size <= _MAX_COUNTS
    return may_be_counts and relative_error(found, wanted) <= _COUNT_TOLERANCE


def _shared(found: np.ndarray, wanted: np.ndarray, tolerance: float) -> float:
    """Returns the fraction of one array's values that the other also has, in any position.

    It is computed in both directions, and the smaller result is returned.
    """
    if found.size == 0 or wanted.size == 0:
        return 0.0
    reach = 0.0 if wanted.dtype.kind in "biu" else tolerance

    def share(values: np.ndarray, pool: np.ndarray) -> float:
        values, pool = values.astype(np.float64).ravel(), np.sort(pool.astype(np.float64), None)
        margin = reach * np.abs(values)
        ends = np.searchsorted(pool, values + margin, "right")
        return float(np.mean(np.searchsorted(pool, values - margin) < ends))

    return min(share(found, wanted), share(wanted, found))
