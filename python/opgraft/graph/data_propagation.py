"""Propagates the values of small tensors, such as shapes, through standard nodes.

This is what ONNX's shape inference calls data propagation.
"""

import operator
from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

# Each item is a number, the name of a dimension, or None if it is unknown.
KnownValues = list[Any]
MAX_LENGTH = 64

_ARITHMETIC = {"Add": operator.add, "Sub": operator.sub, "Mul": operator.mul}
_DIVISIONS = {"Div": operator.floordiv, "Mod": operator.mod}


def is_known(items: KnownValues | None) -> bool:
    return items is not None and all(isinstance(item, int | float) for item in items)


def propagate(node: ir.Node, inputs: Sequence[KnownValues | None]) -> KnownValues | None:
    """Returns the values of a standard node's output, or None if they cannot be inferred.

    The output, and each input with known values, must have at most one axis.
    """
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
    if node.op_type == "ConstantOfShape" and len(first) == 1 and first[0] in range(MAX_LENGTH + 1):
        fill = node.attributes.get_tensor("value")
        return [0.0 if fill is None else fill.numpy().item()] * first[0]
    if node.op_type in (*_ARITHMETIC, *_DIVISIONS, "Equal", "Where"):
        length = max(map(len, (first, *rest)))
        operands = [each * length if len(each) == 1 else each for each in (first, *rest)]
        if all(len(each) == length for each in operands):
            return [_item(node.op_type, *items) for items in zip(*operands, strict=True)]
    if not rest or not all(map(is_known, rest)):
        return None
    if node.op_type == "Gather" and all(-len(first) <= index < len(first) for index in rest[0]):
        return [first[index] for index in rest[0]]
    if node.op_type == "Slice" and all(step == [1] for step in rest[3:] if step):
        return first[rest[0][0] : rest[1][0]] if len(rest[0]) == len(rest[1]) == 1 else None
    return None


def _cast(items: KnownValues, to: int | None) -> KnownValues | None:
    if to == ir.DataType.INT64:
        return [None if isinstance(item, float) else item for item in items]
    if to == ir.DataType.FLOAT:  # Propagated floats are never wider than float32.
        return [item if isinstance(item, float) else None for item in items]
    return None


def _item(op_type: str, *items: Any) -> Any:
    if op_type == "Where":
        return items[1 if items[0] else 2] if len(items) == 3 and items[0] is not None else None
    a, b = items if len(items) == 2 else (None, None)
    if op_type == "Equal" and isinstance(a, str) and b == -1:  # Exporters emit this for `expand`.
        return False
    if not (isinstance(a, int) and isinstance(b, int)):
        return None
    if op_type == "Equal":
        return a == b
    if op_type in _DIVISIONS:  # Only for operands on which floor and truncation agree.
        return _DIVISIONS[op_type](a, b) if a >= 0 and b > 0 else None
    result: int = _ARITHMETIC[op_type](a, b)
    return result if abs(result) < 2**31 else None  # A larger result might overflow in the model.
