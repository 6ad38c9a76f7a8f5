"""Helpers for the bundled ops' mappings of PyTorch calls."""

import numbers
import warnings
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opgraft.base.mappings import FASTER_THAN_ONNX_RUNTIME, FASTER_THAN_PYTORCH, Advice, Inexact
from opgraft.pytorch.fake import example_value

_FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_INTEGERS = (torch.int32, torch.int64)


def check_floats(x: Tensor, ranks: range | None = None) -> None:
    if x.dtype not in _FLOATS or x.layout != torch.strided or x.is_nested:
        raise Inexact(f"the op takes dense fp32, fp16 and bf16, got {x.dtype}")
    if ranks is not None and x.dim() not in ranks:
        raise Inexact(f"the op takes {ranks[0]} to {ranks[-1]} axes, got {x.dim()}")


def check_numbers(x: Tensor) -> None:
    """For the ops that take integers too."""
    if x.dtype not in (*_FLOATS, *_INTEGERS) or x.layout != torch.strided or x.is_nested:
        raise Inexact(f"the op takes dense fp32, fp16, bf16, int32 and int64, got {x.dtype}")


def traced_size(size: Any) -> int | None:
    """Returns a size's value in the example, without a guard, or None if it depends on data."""
    if isinstance(size, int | torch.SymInt):
        return example_value(size)
    if isinstance(size, Tensor) and not torch.jit.is_tracing():
        return None
    with warnings.catch_warnings():  # TorchScript would warn that the trace keeps the number.
        warnings.simplefilter("ignore", torch.jit.TracerWarning)
        return int(size)


def check_not_empty(extents: Iterable[Any]) -> None:
    """PyTorch refuses most empty axes, and the ops do not. Symbolic extents are not examined."""
    for extent in extents:
        if isinstance(extent, numbers.Integral) and extent < 1:
            raise Inexact("it has an empty axis, which PyTorch may refuse")


def fits_none(_: Iterable[str]) -> bool:
    """For the mapping of a known function, which matches none of the model's own."""
    return False


class BreakEven(NamedTuple):
    """The size of an eager call from which an op is faster, counting the time to redirect it.

    benchmarks/break_even.py times calls on both sides of these for CUDA, and benchmarks/grafting.py
    for the CPU.
    """

    cpu: int
    cuda: int

    def is_above(self, size: Any, x: Tensor) -> bool:
        return bool(size < (self.cuda if x.is_cuda else self.cpu))


def faster(tensorrt: Advice) -> dict[str, Advice]:
    """Returns advice to graft for PyTorch and ONNX Runtime, and the given advice for TensorRT."""
    return {
        "pytorch": FASTER_THAN_PYTORCH,
        "onnxruntime": FASTER_THAN_ONNX_RUNTIME,
        "tensorrt": tensorrt,
    }
