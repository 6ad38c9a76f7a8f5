"""Follows the contents of short tensors, such as shapes, through the nodes that rearrange them."""

import operator
from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

# An item is a number, the name of a dimension, or None.
Contents = list[Any]
LONGEST = 64

_ARITHMETIC = {"Add": operator.add, "Sub": operator.sub, "Mul": operator.mul}


def is_known(items: Contents | None) -> bool:
    return items is not None and all(isinstance(item, int | float) for item in items)


def follow(node: ir.Node, inputs: Sequence[Contents | None]) -> Contents | None:
    """For a standard node whose output has at most one axis, as have the inputs with contents."""
    if not inputs or (first := inputs[0]) is None:
        return None
    if node.op_type in ("Identity", "Reshape", "Squeeze", "Unsqueeze"):
        return first
    if node.op_type == "Cast":
        return _cast(first, node.attributes.get_int("to"))
    if any(each is None for each, value in zip(inputs, node.inputs, strict=True) if value):
        return None
    rest = [each or [] for each in inputs[1:]]
    if node.op_type == "Concat":
        return [item for part in (first, *rest) for item in part]
    if not rest or not all(map(is_known, rest)):
        return None
    if node.op_type == "Gather" and all(-len(first) <= index < len(first) for index in rest[0]):
        return [first[index] for index in rest[0]]
    if node.op_type == "Slice" and all(step == [1] for step in rest[3:] if step):
        return first[rest[0][0] : rest[1][0]] if len(rest[0]) == len(rest[1]) == 1 else None
    if node.op_type in _ARITHMETIC and len(rest[0]) in (1, len(first)):
        others = rest[0] * (len(first) if len(rest[0]) == 1 else 1)
        return [_arithmetic(node.op_type, *pair) for pair in zip(first, others, strict=True)]
    return None


def _cast(items: Contents, to: int | None) -> Contents | None:
    if to == ir.DataType.INT64:
        return [None if isinstance(item, float) else item for item in items]
    if to == ir.DataType.FLOAT:  # Contents are never wider than float32.
        return [item if isinstance(item, float) else None for item in items]
    return None


def _arithmetic(op_type: str, a: Any, b: Any) -> int | None:
    if not (isinstance(a, int) and isinstance(b, int)):
        return None
    result: int = _ARITHMETIC[op_type](a, b)
    return result if abs(result) < 2**31 else None  # Or it might have wrapped around.
