"""A workload."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import torch

from opgraft.op import Op


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    op: Op
    make_inputs: Callable[[torch.dtype, str, int], tuple[torch.Tensor, ...]]
    """Fresh random inputs of a type on a device. The number is added to each spatial extent."""
    peer: Callable[..., torch.Tensor]
    """PyTorch's own op. Like ours, it is called with the inputs and then `arguments`."""
    arguments: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    devices: tuple[str, ...] = ("cpu", "cuda")
