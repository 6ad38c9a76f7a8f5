"""Plugin fields, made as TensorRT's ONNX parser makes them from a node's attributes."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from opgraft import _core
from opgraft._core import Error

# PluginFieldType, by NumPy's names.
FIELD_TYPES = {
    "float16": 0,
    "float32": 1,
    "float64": 2,
    "int8": 3,
    "int16": 4,
    "int32": 5,
    "bfloat16": 9,
    "int64": 10,
}
CHAR, UNKNOWN = 6, 8


def make_field(name: str, value: Any) -> _core.Field:
    """Makes a field. Python numbers become 32-bit; arrays and bytes keep their type."""
    if isinstance(value, bytes):
        return _core.Field(name, UNKNOWN, len(value), value)
    if isinstance(value, str):
        text = value.encode() + b"\0"
        return _core.Field(name, CHAR, len(text), text)
    array = np.asarray(value)
    if not isinstance(value, np.ndarray | np.generic) and array.dtype.kind in "fib":
        fits = array.dtype.kind != "i" or np.array_equal(array.astype(np.int32), array)
        array = array.astype(np.float32 if array.dtype.kind == "f" else np.int32) if fits else array
    if array.dtype.name not in FIELD_TYPES:
        raise Error(
            f"the field {name} must be a string, a number or a list of numbers, got {value!r}"
        )
    return _core.Field(name, FIELD_TYPES[array.dtype.name], array.size, array.tobytes())


def make_fields(creator: _core.Creator, attributes: Mapping[str, Any]) -> list[_core.Field]:
    """Makes the fields that the creator declares, and ignores the rest as the parser does."""
    names = [field.name for field in creator.declared_fields]
    return [make_field(name, attributes[name]) for name in names if name in attributes]
