"""Follows a value back through nodes that keep its elements and their order."""

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from opgraft.graph.builder import Builder
from opgraft.graph.inference import Inference
from opgraft.graph.patterns import producer

_RESHAPES = ("Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")
_WIDE = (ir.DataType.FLOAT, ir.DataType.DOUBLE)
TO_THE_END = 2**31 - 1  # A Slice with an end of at least this goes to the end of the axis.


class Views:
    """A cast counts as a view if it rounds no more than `dtype`, the type of the op's data."""

    def __init__(self, inference: Inference, dtype: ir.DataType | None) -> None:
        self.inference, self.dtype = inference, dtype

    def dims(self, value: ir.Value | None) -> list[Any]:
        return self.inference[value].dims or []

    def chain(self, value: ir.Value) -> list[ir.Value]:
        """Returns the value, and then each earlier one that it is a view of."""
        values = [value]
        while (node := values[-1].producer()) and node.inputs and self._is_view(node):
            values += filter(None, node.inputs[:1])
        return values

    def origin(self, value: ir.Value, *op_types: str) -> ir.Node | None:
        """Returns the node that computes the value's elements, if it has one of these types."""
        return producer(self.chain(value)[-1], *op_types)

    def in_shape_origin(self, value: ir.Value, *op_types: str) -> ir.Node | None:
        """The same, if the node's result also has the value's shape."""
        node = self.origin(value, *op_types)
        return node if node and self.dims(node.outputs[0]) == self.dims(value) else None

    def rows(
        self, graph: Builder, value: ir.Value, outer: Sequence[Any], inner: Sequence[int]
    ) -> ir.Value | None:
        """Returns the earliest view of type `dtype` whose first axes are `outer`, with the other
        axes reshaped to `inner`."""
        for each in reversed(self.chain(value)):
            dims = self.dims(each)
            if self.inference[each].dtype == self.dtype and dims[: len(outer)] == list(outer):
                return (
                    each
                    if dims == [*outer, *inner]
                    else graph.Reshape(each, [0] * len(outer) + list(inner))
                )
        return None

    def slices(self, node: ir.Node) -> dict[int, range] | None:
        """Returns what a Slice takes of each axis that it shortens, or None if that is unknown."""
        dims = self.dims(node.inputs[0])
        given = [self.inference[x].contents if x else [] for x in (*node.inputs[1:], None, None)]
        if len(given) < 4 or any(x is None or any(type(n) is not int for n in x) for x in given):
            return None
        starts, ends, axes, steps = (each or [] for each in given[:4])
        taken = {}
        for start, end, axis, step in zip(
            starts, ends, axes or range(len(starts)), steps or [1] * len(starts), strict=True
        ):
            if (start, step) == (0, 1) and end >= TO_THE_END:
                continue
            if not dims or not isinstance(extent := dims[axis], int):
                return None
            if (part := range(extent)[start:end:step]) != range(extent):
                taken[axis % len(dims)] = part
        return taken

    def _is_view(self, node: ir.Node) -> bool:
        [source, *_], result = node.inputs, node.outputs[0]
        if source is None or source.graph is not result.graph:
            return False
        if producer(result, "Cast"):
            return {self.inference[x].dtype for x in (source, result)} <= {self.dtype, *_WIDE}
        if producer(result, "Slice"):
            return self.slices(node) == {}
        if producer(result, "Expand"):
            return bool(self.dims(source)) and self.dims(source) == self.dims(result)
        return producer(result, *_RESHAPES) is not None
