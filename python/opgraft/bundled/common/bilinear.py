"""Bilinear interpolation taps in PyTorch, for the references of the ops that gather."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor


def taps(y: Tensor, x: Tensor, height: Any, width: Any) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Yields the four nearest pixels: each one's flat index, weight, and whether it is inside."""
    is_near = (y > -1) & (y < height) & (x > -1) & (x < width)
    y, x = torch.where(is_near, y, -2), torch.where(is_near, x, -2)
    top, left = y.floor(), x.floor()
    for down, across in itertools.product((0, 1), repeat=2):
        row, column = top.long() + down, left.long() + across
        is_inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
        vertical = y - top if down else 1 - (y - top)
        horizontal = x - left if across else 1 - (x - left)
        yield row * width + column, vertical * horizontal, is_inside


def at_least_fp32(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
