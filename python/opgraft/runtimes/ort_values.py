"""Passes arrays to and from ONNX Runtime in the types that NumPy itself lacks.

These are bfloat16, the 8-bit floats, and the types of fewer than 8 bits. For the last, an array
has one element in each byte, and ONNX Runtime packs them.
"""

import ctypes
import math
import re
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

import onnxruntime
from opgraft._core import Error

_EXTENDED_TYPES = re.compile(r"bfloat16|float[468]_?e|int[24]", re.IGNORECASE)


def is_extended(type_name: str) -> bool:
    """Whether a type, as NumPy or ONNX Runtime names it, is one of these."""
    return bool(_EXTENDED_TYPES.search(type_name))


def as_input(given: Any) -> Any:
    """Returns an input in a form that `InferenceSession.run` takes."""
    if not isinstance(given, np.ndarray | np.generic):
        return given
    array = np.require(given, requirements="C")
    if array.dtype.kind == "S":
        return np.char.decode(array, errors="replace").astype(object)
    return as_ort_value(array) if is_extended(array.dtype.name) else array


def as_ort_value(given: Any) -> onnxruntime.OrtValue:
    if isinstance(given, onnxruntime.OrtValue):
        return given
    if not isinstance(given, np.ndarray) or given.dtype.kind in "OU":
        raise Error(_mixing_message("inputs", "tensors of numbers"))
    dtype = ir.DataType.from_numpy(given.dtype)
    if dtype.bitwidth >= 8:
        return onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(given, int(dtype))
    value = onnxruntime.OrtValue.ortvalue_from_shape_and_type(list(given.shape), int(dtype))
    packed = ir.tensor(given).tobytes()
    ctypes.memmove(value.data_ptr(), packed, len(packed))
    return value


def to_numpy(value: onnxruntime.OrtValue) -> np.ndarray | None:
    if not value.has_value():
        return None
    if not value.is_tensor():
        raise Error(_mixing_message("outputs", "tensors"))
    if not is_extended(value.data_type()):
        return np.array(value.numpy())
    dtype, shape = ir.DataType(value.element_type()), value.shape()
    size = math.ceil(math.prod(shape) * dtype.bitwidth / 8)
    data = ctypes.string_at(value.data_ptr(), size) if size else b""
    proto = onnx.TensorProto(data_type=dtype, dims=shape, raw_data=data)
    return ir.serde.deserialize_tensor(proto).numpy().copy()


def _mixing_message(ports: str, kind: str) -> str:
    return (
        "ONNX Runtime's Python interface returns bfloat16, 8-bit floats and narrower types only "
        f"if all {ports} are {kind}"
    )
