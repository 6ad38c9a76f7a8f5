"""The nodes that these ops can replace: ONNX's scatters with a reduction, and Autoware's."""

import numpy as np
import onnx_ir as ir

from opgraft.base.mappings import THIRD_PARTY, Inexact, NodeMapping, NodeMatch
from opgraft.bundled.common.declared_shapes import forget_extents
from opgraft.bundled.scatter_reduce import scatter_reduce, segment_csr
from opgraft.bundled.scatter_reduce.advice import FOR_SCATTERS
from opgraft.graph.builder import Builder
from opgraft.graph.inference import Inference
from opgraft.graph.node_reading import (
    ANY_DOMAIN,
    attribute,
    known_rank,
    required_attribute,
    typed_inputs,
)
from opgraft.graph.patterns import producer

_REDUCTIONS = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin"}


def _reduce_of(node: ir.Node) -> str | None:
    reduction = attribute(node, "reduction", "none")
    if reduction not in ("none", *_REDUCTIONS):
        raise Inexact(f"its reduction must be one of {', '.join(_REDUCTIONS)}, got {reduction!r}")
    return _REDUCTIONS.get(reduction)


def _unexpanded(g: Builder, index: ir.Value, inference: Inference) -> ir.Value:
    """The op broadcasts its index, and then moves whole rows."""
    expand = producer(index, "Expand")
    small = None if expand is None else expand.inputs[0]
    rank, whole_rank = inference[small].rank, inference[index].rank
    if small is None or rank is None or whole_rank is None:
        return index
    return small if rank == whole_rank else g.unsqueezed(small, list(range(whole_rank - rank)))


def _elements(node: ir.Node, g: Builder, inference: Inference) -> NodeMatch | None:
    if (reduce := _reduce_of(node)) is None:
        return None
    x, index, updates = typed_inputs(node, inference, 3)
    extents = zip(inference[index].dims or (), inference[updates].dims or (), strict=False)
    if any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in extents):
        raise Inexact("its indices and its updates differ in shape")
    inputs = [x, _unexpanded(g, index, inference), updates]
    dim = attribute(node, "axis", 0)
    outputs = g.call(scatter_reduce, inputs, dim=dim, reduce=reduce, wrap_negative=True)
    return NodeMatch(outputs, FOR_SCATTERS)


def _flat_index(g: Builder, x: ir.Value, tuples: ir.Value, length: int) -> ir.Value:
    """Numbers the slices of x that the tuples select. One that is out of range gets -1."""
    flat, is_inside = None, None
    for axis in range(length):
        extent, position = g.Gather(g.Shape(x), axis), g.Gather(tuples, axis, axis=-1)
        position = g.Where(g.Less(position, 0), g.Add(position, extent), position)
        fits = g.And(g.Greater(position, -1), g.Less(position, extent))
        flat = position if flat is None else g.Add(g.Mul(flat, extent), position)
        is_inside = fits if is_inside is None else g.And(is_inside, fits)
    return g.Where(is_inside, flat, -1)


def _slices(node: ir.Node, g: Builder, inference: Inference) -> NodeMatch | None:
    """Views the data and the updates as lists of the slices that ScatterND moves."""
    if (reduce := _reduce_of(node)) is None:
        return None
    x, tuples, updates = typed_inputs(node, inference, 3)
    rank, [*_, length] = known_rank(inference, x), inference[tuples].dims or [None]
    if length not in range(1, rank + 1):
        raise Inexact(f"its indices must have a fixed last extent from 1 to {rank}")

    def as_list(value: ir.Value) -> ir.Value:
        if inference[value].rank == 1 + rank - length:
            return value
        of_slice = g.Gather(g.Shape(x), np.arange(length, rank)) if length < rank else None
        return g.Reshape(value, [-1] if of_slice is None else g.Concat([-1], of_slice, axis=0))

    index = tuples if length == 1 else _flat_index(g, x, tuples, length)
    inputs = [as_list(x), g.Reshape(index, [-1] + [1] * (rank - length)), as_list(updates)]
    [y] = g.call(scatter_reduce, inputs, reduce=reduce, wrap_negative=length == 1)
    return NodeMatch([y if length == 1 else g.reshaped(y, g.Shape(x))], FOR_SCATTERS)


def _autoware(node: ir.Node, g: Builder, inference: Inference) -> NodeMatch:
    reduce = required_attribute(node, "reduce", "")
    inputs = typed_inputs(node, inference, 2)
    outputs = g.call(segment_csr, inputs, reduce="sum" if reduce == "add" else reduce)
    forget_extents(*node.outputs)
    return NodeMatch(outputs, THIRD_PARTY)


MAPPINGS = {
    "scatter_reduce": [
        NodeMapping([""], "ScatterElements", _elements),
        NodeMapping([""], "ScatterND", _slices),
    ],
    "segment_csr": [NodeMapping(["autoware", *ANY_DOMAIN], "SegmentCSR", _autoware)],
}
