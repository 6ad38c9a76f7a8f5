"""Converts between tensors and NumPy arrays, including bfloat16."""

from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np
import torch

from opgraft.base.op import Op
from opgraft.pytorch.arguments import Arguments


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    tensor = tensor.detach().cpu()
    if tensor.dtype == torch.bfloat16:
        return np.asarray(tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16))
    return tensor.numpy()


def from_numpy(array: np.ndarray) -> torch.Tensor:
    if array.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def as_arguments(op: Op, arrays: Sequence[np.ndarray], device: str) -> list[Any]:
    """Converts a node's input arrays to the op's PyTorch arguments."""
    count = sum(not op.is_size_input(index) for index in range(len(arrays)))
    tensors = [from_numpy(array).to(device) for array in arrays[:count]]
    return Arguments(op.schema).join(tensors, [array.tolist() for array in arrays[count:]])
