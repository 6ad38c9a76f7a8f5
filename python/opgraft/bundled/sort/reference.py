"""sort, topk and unique in plain PyTorch."""

from collections.abc import Sequence

import torch
from torch import Tensor


def sort(x: Tensor, *, dim: int, descending: bool) -> tuple[Tensor, Tensor]:
    # On CUDA, torch.sort orders NaNs by their bits.
    keys = x.masked_fill(x.isnan(), torch.nan) if x.is_floating_point() else x
    indices = keys.argsort(dim=dim, descending=descending, stable=True)
    return x.gather(dim, indices), indices


def topk(x: Tensor, k: Sequence[int], *, dim: int, largest: bool) -> tuple[Tensor, Tensor]:
    values, indices = sort(x, dim=dim, descending=largest)
    return values.narrow(dim, 0, k[0]), indices.narrow(dim, 0, k[0])


def unique(x: Tensor, *, padded: bool) -> tuple[Tensor, ...]:
    """`torch.unique` with a `dim` has no defined order for NaN, so this sorts by itself."""
    length = x.shape[0]
    rows = x.detach().unsqueeze(-1).flatten(1)
    order = torch.arange(length, device=x.device)
    for column in reversed(range(rows.shape[1])):
        order = order[sort(rows[order, column], dim=0, descending=False)[1]]
    starts_run = torch.ones_like(order, dtype=torch.bool)
    starts_run[1:] = (rows[order[1:]] != rows[order[:-1]]).any(1)
    inverse = torch.empty_like(order).scatter(0, order, starts_run.cumsum(0) - 1)
    first = order[starts_run]
    count = first.shape[0]
    values, counts = x[first], inverse.bincount()
    if padded:
        values, counts, first = (
            torch.cat([each, each.new_zeros(length - count, *each.shape[1:])])
            for each in (values, counts, first)
        )
    return values, inverse, counts, first, order.new_tensor(count, dtype=torch.int32)
