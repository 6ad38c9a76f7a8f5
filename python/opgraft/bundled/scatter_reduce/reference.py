"""scatter_reduce and segment_csr in plain PyTorch."""

import torch
from torch import Tensor

from opgraft.pytorch.rewrites.rule import padded, widened


def scatter_reduce(
    x: Tensor,
    index: Tensor,
    src: Tensor,
    *,
    dim: int,
    reduce: str,
    include_self: bool,
    wrap_negative: bool,
) -> Tensor:
    extent, index = x.shape[dim], index.long()
    if wrap_negative:
        index = torch.where(index < 0, index + extent, index)
    # Terms with an index out of range go to an extra position, which is dropped.
    index = torch.where((index >= 0) & (index < extent), index, extent)
    # On the CPU, PyTorch misreads an expanded index if src is narrower than x.
    index = index.expand_as(src).contiguous()
    y = padded(widened(x), dim, 0, 1).scatter_reduce(
        dim, index, widened(src), reduce, include_self=include_self
    )
    return y.narrow(dim, 0, extent).to(x.dtype)


def segment_csr(src: Tensor, indptr: Tensor, *, reduce: str) -> Tensor:
    """`indptr` must be sorted along its last axis."""
    dim = indptr.dim() - 1
    rows = torch.arange(src.shape[dim], device=src.device).expand(src.shape[: dim + 1])
    index = torch.searchsorted(indptr.long().contiguous(), rows.contiguous(), right=True) - 1
    index = index.reshape(*index.shape, *[1] * (src.dim() - 1 - dim))
    terms = widened(src)
    zeros = terms.new_zeros(*src.shape[:dim], max(indptr.shape[dim] - 1, 0), *src.shape[dim + 1 :])

    def reduced(terms: Tensor, reduce: str) -> Tensor:
        return scatter_reduce(
            zeros, index, terms, dim=dim, reduce=reduce, include_self=False, wrap_negative=False
        )

    if reduce in ("min", "max"):
        if src.is_floating_point():
            terms = terms.masked_fill(terms.isnan(), torch.inf if reduce == "min" else -torch.inf)
        return reduced(terms, f"a{reduce}").to(src.dtype)
    y = reduced(terms, "sum")
    if reduce == "mean":
        counts = reduced(torch.ones_like(terms), "sum").clamp(min=1)
        y = y.div(counts, rounding_mode=None if src.is_floating_point() else "trunc")
    return y.to(src.dtype)
