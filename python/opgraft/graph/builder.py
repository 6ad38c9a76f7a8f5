"""A concise way to build ONNX nodes: `graph.Mul(x, graph.Sigmoid(x))`."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx.defs
import onnx_ir as ir

from opgraft._core import Error
from opgraft.base.op import Op
from opgraft.graph.nodes import make_node, node_form

# For `Cast(..., to=)`.
FLOAT, DOUBLE = int(ir.DataType.FLOAT), int(ir.DataType.DOUBLE)
INT32, INT64 = int(ir.DataType.INT32), int(ir.DataType.INT64)
# Callers may use all that this opset has. For anything newer, they call `require_opset`.
_USUAL_OPSET = 11


class OpsetTooOld(Error):
    def __init__(self, needed: int, given: int) -> None:
        super().__init__(f"its standard form needs opset {needed}, but the model has {given}")
        self.needed = needed


@functools.cache
def _exists(op_type: str, num_inputs: int, opset: int) -> bool:
    if not onnx.defs.has(op_type, opset):
        return False
    schema = onnx.defs.get_schema(op_type, opset)
    return bool(schema.min_input <= num_inputs <= schema.max_input)


class Builder:
    """Collects new ONNX nodes in `nodes`. Each ONNX op type is available as a method.

    Python numbers and lists become constants of float32 or int64; arrays keep their type.
    """

    def __init__(self, opset: int) -> None:
        self.opset = opset
        self.nodes: list[ir.Node] = []

    def __getattr__(self, op_type: str) -> Callable[..., ir.Value]:
        if not op_type[0].isupper():
            raise AttributeError(op_type)
        return functools.partial(self._add, op_type)

    def _add(self, op_type: str, *inputs: Any, **attributes: Any) -> ir.Value:
        return self.node(op_type, inputs, attributes)[0]

    def node(
        self, op_type: str, inputs: Sequence[Any], attributes: Mapping[str, Any], outputs: int = 1
    ) -> Sequence[ir.Value]:
        if self.opset < _USUAL_OPSET and not _exists(op_type, len(inputs), self.opset):
            raise OpsetTooOld(_USUAL_OPSET, self.opset)
        values = [
            each if each is None or isinstance(each, ir.Value) else self.constant(each)
            for each in inputs
        ]
        plain = {
            name: int(value) if isinstance(value, bool) else value
            for name, value in attributes.items()
        }
        self.nodes.append(ir.node(op_type, values, plain, num_outputs=outputs))
        return self.nodes[-1].outputs

    def call(
        self, op: Op, inputs: Sequence[ir.Value | None], /, **attributes: Any
    ) -> list[ir.Value]:
        """Adds the node of one of opgraft's ops, and returns its outputs."""
        form = node_form(op, [None if x is None else int(x.dtype or 0) for x in inputs], attributes)
        filled = {index: self.constant(array) for index, array in form.placeholders.items()}
        self.nodes.append(make_node(op, [filled.get(i, x) for i, x in enumerate(inputs)], form))
        return list(self.nodes[-1].outputs)

    def constant(self, value: Any) -> ir.Value:
        array = np.asarray(value)
        if array.dtype == np.float64 and not isinstance(value, np.ndarray | np.generic):
            array = array.astype(np.float32)
        return self._add("Constant", value=ir.tensor(array))

    def reshaped(self, value: ir.Value | None, *extents: Any) -> ir.Value:
        """Reshapes to the concatenated 1-D `extents`. Needs opset 14, where 0 can mean zero."""
        return self.Reshape(value, self.Concat(*extents, axis=0), allowzero=1)

    def unsqueezed(self, value: ir.Value | None, axes: list[int]) -> ir.Value:
        """Adds an Unsqueeze in the form that this opset needs."""
        return self.Unsqueeze(value, axes) if self.opset >= 13 else self.Unsqueeze(value, axes=axes)

    def squeezed(self, value: ir.Value | None, axes: list[int]) -> ir.Value:
        return self.Squeeze(value, axes) if self.opset >= 13 else self.Squeeze(value, axes=axes)

    def reduced(
        self, kind: str, value: ir.Value, axes: list[int], keepdims: bool = False
    ) -> ir.Value:
        """Adds a reduction, such as of the kind "Max", in the form that this opset needs."""
        if self.opset >= (13 if kind == "Sum" else 18):
            return self._add(f"Reduce{kind}", value, axes, keepdims=keepdims)
        return self._add(f"Reduce{kind}", value, axes=axes, keepdims=keepdims)

    def extents(self, value: ir.Value | None, *axes: int) -> ir.Value:
        """Returns the extents of these axes, as a 1-D tensor."""
        return self.Gather(self.Shape(value), list(axes))

    def positions(self, value: ir.Value, axis: int) -> ir.Value:
        """Returns 0, 1, 2 and so on, up to the extent of the axis."""
        return self.Range(0, self.Gather(self.Shape(value), axis), 1)

    def top_k(self, value: ir.Value, count: ir.Value, axis: int) -> Sequence[ir.Value]:
        return self.node("TopK", [value, count], {"axis": axis}, outputs=2)

    def require_opset(self, opset: int) -> None:
        if self.opset < opset:
            raise OpsetTooOld(opset, self.opset)

    @staticmethod
    def rank(*values: ir.Value | None) -> int | None:
        """Returns the rank of the first value whose rank is known."""
        shapes = (value.shape for value in values if value is not None)
        return next((shape.rank() for shape in shapes if shape is not None), None)

    def widened(self, value: ir.Value | None) -> ir.Value:
        """Casts to float32, which the kernels compute in."""
        if value is not None and value.dtype == ir.DataType.FLOAT:
            return value
        return self.Cast(value, to=FLOAT)

    def narrowed(self, value: ir.Value, like: ir.Value | None) -> ir.Value:
        """Casts back to the type of `like`, which undoes `widened(like)`."""
        dtype = None if like is None else like.dtype
        if dtype is not None:
            return value if dtype == ir.DataType.FLOAT else self.Cast(value, to=int(dtype))
        self.require_opset(15)
        return self.CastLike(value, like)
