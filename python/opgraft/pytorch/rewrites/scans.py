"""Cumulative products, maxima and minima, as Hillis-Steele scans of log2(n) steps."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from opgraft.pytorch.rewrites.rule import (
    bits_of,
    positions,
    require_real,
    unrolled,
    widened,
)

aten = torch.ops.aten


def _steps(x: torch.Tensor, axis: int) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Yields each element's partner for a step, and a mask of the elements that have one."""
    index = positions(x.shape[axis], x)
    shape = [x.shape[axis], *[1] * (x.dim() - 1 - axis % x.dim())]
    for step in range(min(bits_of(x.shape[axis] - 1), 31)):
        yield (index - 2**step).clamp(min=0), (index >= 2**step).reshape(shape)


def _products(x: torch.Tensor, axis: int) -> torch.Tensor:
    for partner, has_partner in _steps(x, axis):
        x = torch.where(has_partner, x.index_select(axis, partner) * x, x)
    return x


def _cumprod(x: torch.Tensor, dim: int, *, dtype: torch.dtype | None = None) -> torch.Tensor:
    x = x.to(dtype or (x.dtype if x.is_floating_point() else torch.int64))
    if x.dim() == 0:
        return x.clone()
    if not x.is_floating_point():
        return _products(x.long(), dim).to(x.dtype)
    # A scan also multiplies ranges in the middle, which may overflow after an earlier zero. So
    # zeros, infinities and NaN get a scan of their own, in which all other numbers are 1 or -1.
    wide = widened(x)
    kinds = _products(torch.where(wide.abs() < torch.inf, wide.sign(), wide), dim)
    return torch.where(kinds.abs() == 1, _products(wide, dim), kinds).to(x.dtype)


def _running_best(
    is_as_good: Callable[..., torch.Tensor], x: torch.Tensor, dim: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """As in PyTorch, NaN beats every number, and the later of two equals wins."""
    if x.dim() == 0:
        return x.clone(), torch.zeros_like(x, dtype=torch.int64)
    shape = [x.shape[dim], *[1] * (x.dim() - 1 - dim % x.dim())]
    indices = positions(x.shape[dim], x).reshape(shape).expand(x.shape)
    best = widened(x) if x.is_floating_point() else x.long()
    for partner, _ in _steps(x, dim):  # The first element is a harmless partner for any other.
        earlier = best.index_select(dim, partner)
        stays = is_as_good(best, earlier)
        stays = stays | best.isnan() if x.is_floating_point() else stays
        best = torch.where(stays, best, earlier)
        indices = torch.where(stays, indices, indices.index_select(dim, partner))
    return best.to(x.dtype, copy=True), indices.clone()


def _check(x: torch.Tensor, *_: Any, dtype: torch.dtype | None = None) -> None:
    require_real(x, torch.empty(0, dtype=dtype))


REWRITES = [
    unrolled([aten.cumprod.default], _cumprod, "a scan of products", _check),
    unrolled([aten.cummax.default], functools.partial(_running_best, torch.ge), "a scan of maxima"),
    unrolled([aten.cummin.default], functools.partial(_running_best, torch.le), "a scan of minima"),
]
