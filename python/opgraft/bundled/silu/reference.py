"""SiLU in plain PyTorch."""

from torch import Tensor
from torch.nn import functional


def silu(x: Tensor) -> Tensor:
    return functional.silu(x)
