"""What a lowering must know of its inputs, if its standard form depends on that."""

import onnx_ir as ir

from opgraft._core import Error


def type_of(value: ir.Value | None) -> ir.DataType:
    if value is None or value.dtype is None:
        raise Error("it has a standard form only for inputs of a known type")
    return value.dtype


def has_floats(value: ir.Value | None) -> bool:
    return type_of(value).is_floating_point()


def rank_of(value: ir.Value | None) -> int:
    if value is None or value.shape is None:
        raise Error("it has a standard form only for inputs of a known rank")
    return value.shape.rank()
