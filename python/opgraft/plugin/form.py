"""The form of a plugin: the number and types of its tensors. Each form becomes a separate op."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import torch

from opgraft._core import Error

# A type's code in an op's name, and its C++ type.
ELEMENTS = {
    torch.float32: ("f32", "float"),
    torch.float16: ("f16", "opgraft::half"),
    torch.bfloat16: ("bf16", "opgraft::bfloat16"),
    torch.float64: ("f64", "double"),
    torch.int8: ("i8", "int8_t"),
    torch.uint8: ("u8", "uint8_t"),
    torch.int32: ("i32", "int32_t"),
    torch.int64: ("i64", "int64_t"),
    torch.bool: ("b", "bool"),
}
_ANY_OF_DTYPES = "t"
CPP_TYPES = {_ANY_OF_DTYPES: "T", **dict(ELEMENTS.values())}
_MAX_TENSORS = 32


class Form(NamedTuple):
    """Type codes of the inputs and outputs. By default: any inputs and one output, of one type."""

    inputs: tuple[str, ...] = ()
    outputs: tuple[str, ...] = (_ANY_OF_DTYPES,)

    @property
    def suffix(self) -> str:
        """The suffix of the op's name, such as "_t_i64_to_t"."""
        return "_".join(["", *self.inputs, "to", *self.outputs]) if self.inputs else ""

    @classmethod
    def from_suffix(cls, suffix: str) -> "Form | None":
        codes = f"((?:_(?:{'|'.join(CPP_TYPES)}))+)"
        if match := re.fullmatch(f"{codes}_to{codes}", suffix):
            return cls(*(tuple(group.split("_")[1:]) for group in match.groups()))
        return None if suffix else cls()


def form_of(
    inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor], dtypes: Sequence[torch.dtype]
) -> Form:
    for role, tensors in (("inputs", inputs), ("outputs", outputs)):
        if not isinstance(tensors, list | tuple) or not all(map(torch.is_tensor, tensors)):
            raise Error(f"{role} must be a list of tensors, got {tensors!r:.80}")
        if not 1 <= len(tensors) <= _MAX_TENSORS:
            raise Error(f"{role} must hold 1 to {_MAX_TENSORS} tensors, got {len(tensors)}")
        if wrong := [tensor.dtype for tensor in tensors if tensor.dtype not in ELEMENTS]:
            raise Error(f"{role} must have types that TensorRT or ONNX has, got {wrong[0]}")
    variable = next((tensor.dtype for tensor in inputs if tensor.dtype in dtypes), None)
    if variable is None:
        wanted = " or ".join(map(str, dtypes))
        raise Error(f"an input must be {wanted}, got {inputs[0].dtype}; dtypes= lists the types")

    def codes(tensors: Sequence[torch.Tensor]) -> tuple[str, ...]:
        found = (tensor.dtype for tensor in tensors)
        return tuple(_ANY_OF_DTYPES if each == variable else ELEMENTS[each][0] for each in found)

    form = Form(codes(inputs), codes(outputs))
    is_default = set(form.inputs) == {_ANY_OF_DTYPES} and form.outputs == Form().outputs
    return Form() if is_default else form
