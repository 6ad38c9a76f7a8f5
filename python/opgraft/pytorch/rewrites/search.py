"""`searchsorted` and `bucketize`, as an unrolled binary search."""

from typing import Any

import torch

from opgraft.pytorch.rewrites.rule import bits_of, padded, taken, unrolled

aten = torch.ops.aten


def _searchsorted(
    sequence: torch.Tensor,
    values: Any,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: torch.Tensor | None = None,
) -> torch.Tensor:
    """It probes the same elements as PyTorch does, so it agrees on NaN and on unsorted rows too."""
    dtype, length = torch.result_type(sequence, values), sequence.shape[-1]
    if not isinstance(values, torch.Tensor):
        values = torch.full((), values, dtype=dtype, device=sequence.device)
    if sorter is not None:
        sequence = sequence.gather(-1, sorter)
    # A search that has ended may probe one past the end.
    sequence, values = padded(sequence.to(dtype), -1, 0, 1), values.to(dtype)
    start = torch.zeros_like(values, dtype=torch.int64)
    end = start + length
    for _ in range(bits_of(length)):
        middle = (start + end) // 2
        probe = taken(sequence, 0, middle) if sequence.dim() == 1 else sequence.gather(-1, middle)
        goes_left = probe > values if right or side == "right" else probe >= values
        start = torch.where(goes_left, start, torch.minimum(middle + 1, end))
        end = torch.where(goes_left, middle, end)
    return start.int() if out_int32 else start


def _bucketize(values: Any, boundaries: torch.Tensor, **options: bool) -> torch.Tensor:
    return _searchsorted(boundaries, values, **options)  # type: ignore[arg-type]


REWRITES = [
    unrolled(
        [aten.searchsorted.Tensor, aten.searchsorted.Scalar], _searchsorted, "a binary search"
    ),
    unrolled([aten.bucketize.Tensor, aten.bucketize.Scalar], _bucketize, "a binary search"),
]
