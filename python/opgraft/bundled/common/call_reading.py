"""Helpers for the bundled ops' mappings of PyTorch calls."""

import torch
from torch import Tensor

from opgraft.base.mappings import FASTER_THAN_ONNX_RUNTIME, FASTER_THAN_PYTORCH, Advice, Inexact

_FLOATS = (torch.float32, torch.float16, torch.bfloat16)


def check_floats(x: Tensor, ranks: range | None = None) -> None:
    if x.dtype not in _FLOATS or x.layout != torch.strided or x.is_nested:
        raise Inexact(f"the op takes dense fp32, fp16 and bf16, got {x.dtype}")
    if ranks is not None and x.dim() not in ranks:
        raise Inexact(f"the op takes {ranks[0]} to {ranks[-1]} axes, got {x.dim()}")


def faster(tensorrt: Advice) -> dict[str, Advice]:
    """Returns advice to graft for PyTorch and ONNX Runtime, and the given advice for TensorRT."""
    return {
        "pytorch": FASTER_THAN_PYTORCH,
        "onnxruntime": FASTER_THAN_ONNX_RUNTIME,
        "tensorrt": tensorrt,
    }
