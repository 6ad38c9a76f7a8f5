"""Keeps the checks on shapes that a replaced node made and that the op does not make."""

import onnx_ir as ir

from opgraft.base.mappings import Inexact
from opgraft.graph.builder import Builder
from opgraft.graph.inference import Inference


def require_extent(
    graph: Builder,
    inference: Inference,
    value: ir.Value,
    axis: int,
    extent: int | ir.Value,
    rank: int | None = None,
) -> ir.Value:
    """Returns `value`, such that the model fails to run unless that axis has that extent.

    An extent that is known to be right costs nothing. One that is known to be wrong raises, so the
    node stays. Otherwise a Reshape to the value's own shape checks it, which copies no data.
    `extent` is a number or a tensor of one element. `rank` is used if the value's is not known.
    """
    dims = inference[value].dims
    rank = rank if dims is None else len(dims)
    if rank is None:
        assert axis == -1, "other axes need a rank"
        leading = graph.Slice(graph.Shape(value), [0], [-1])
        last = [extent] if isinstance(extent, int) else extent
        return graph.Reshape(value, graph.Concat(leading, last, axis=0))
    if axis not in range(-rank, rank):
        raise Inexact(f"its input {value.name!r} has only {rank} axes")
    axis %= rank
    # In a Reshape, 0 keeps an extent.
    before, after = [0] * axis, [0] * (rank - axis - 1)
    if not isinstance(extent, int):
        # Not a Concat: ONNX Runtime would replace its one computed part by -1, which fits anything.
        return graph.Reshape(value, graph.Mul(extent, [*before, 1, *after]))
    if dims is None or not isinstance(dims[axis], int):
        return graph.Reshape(value, [*before, extent, *after])
    if dims[axis] != extent:
        raise Inexact(f"axis {axis} of its input {value.name!r} must be {extent}, got {dims[axis]}")
    return value
