"""The operators of torch_scatter that these ops can replace, with the parameters of their schemas.

Its `scatter_sum` and `scatter_mean` are written in Python, with PyTorch's `scatter_add_`.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opgraft.base.mappings import CallMatch, Inexact, everywhere, leave, take
from opgraft.bundled.common.call_reading import check_numbers
from opgraft.bundled.scatter_reduce import scatter_reduce, segment_csr

_ADVICE = everywhere(take("torch_scatter's operators do not export")) | {
    "pytorch": leave("torch_scatter's kernel has not been timed against the op")
}


def _match(src: Tensor, out: Tensor | None, run: Callable[[], Any]) -> CallMatch:
    check_numbers(src)
    if out is not None:
        raise Inexact("the op takes no out")
    return CallMatch(run, _ADVICE)


def _broadcast(index: Tensor, src: Tensor, dim: int) -> Tensor:
    """A vector lies along `dim`. Any other index matches the first axes of `src`."""
    index = index[(None,) * dim] if index.dim() == 1 and dim > 0 else index
    return index[(..., *[None] * (src.dim() - index.dim()))].expand_as(src)


def _positions(src: Tensor, index: Tensor, dim: int, best: Tensor) -> Tensor:
    """The first position of each best value in `src`, or the extent of `src` if it has none."""
    length = src.shape[dim]
    positions = _broadcast(torch.arange(length, device=src.device), src, dim)
    # An index may be out of range, and `best` may be empty.
    padded = torch.constant_pad_nd(best, [0, 0] * (src.dim() - 1 - dim) + [0, 1])
    is_best = src == padded.gather(dim, index.clamp(0, best.shape[dim]))
    none = torch.full_like(best, length, dtype=torch.int64)
    return scatter_reduce(none, dim, index, positions.where(is_best, length), "amin")  # type: ignore[no-any-return]


def _scatter(
    reduce: str, src: Tensor, index: Tensor, dim: int, out: Tensor | None, dim_size: Any
) -> CallMatch:
    def run() -> Any:
        axis, shape = dim % src.dim(), list(src.shape)
        shape[axis] = _size_for(index) if dim_size is None else dim_size
        whole = _broadcast(index, src, axis)
        if reduce == "mul":
            return scatter_reduce(src.new_ones(shape), axis, whole, src, "prod")
        if reduce in ("sum", "mean"):
            zeros = src.new_zeros(shape)
            return scatter_reduce(zeros, axis, whole, src, reduce, include_self=False)
        # torch_scatter skips a NaN.
        limit = torch.inf if reduce == "min" else -torch.inf
        terms = src.masked_fill(src.isnan(), limit) if src.is_floating_point() else src
        zeros = src.new_zeros(shape)
        best = scatter_reduce(zeros, axis, whole, terms, f"a{reduce}", include_self=False)
        return best, _positions(src, whole, axis, best)

    return _match(src, out, run)


def _size_for(index: Tensor) -> Any:
    size = torch.cat([index.flatten(), index.new_full([1], -1)]).max() + 1
    if torch.jit.is_tracing():
        return size
    torch._check((number := size.item()) >= 0)
    return number


def _segment_coo(
    reduce: str, src: Tensor, index: Tensor, out: Tensor | None, dim_size: Any
) -> CallMatch:
    if reduce == "mean" and not src.is_floating_point():
        raise Inexact("it rounds the mean of integers towards zero")
    return _scatter(reduce, src, index, index.dim() - 1, out, dim_size)


def _segment_csr(reduce: str, src: Tensor, indptr: Tensor, out: Tensor | None) -> CallMatch:
    def run() -> Any:
        y, dim = segment_csr(src, indptr, reduce=reduce), indptr.dim() - 1
        if reduce in ("sum", "mean"):
            return y
        starts = indptr.expand(*src.shape[:dim], -1)
        zeros = starts.new_zeros(src.shape[: dim + 1])
        index = scatter_reduce(zeros, dim, starts, torch.ones_like(starts), "sum").cumsum(dim) - 1
        return y, _positions(src, _broadcast(index, src, dim), dim, y)

    return _match(src, out, run)


def _operators(form: str, convert: Callable[..., CallMatch], reductions: str) -> dict[str, Any]:
    names = {f"torch_scatter::{form.format(x)}": x for x in reductions.split()}
    return {name: functools.partial(convert, reduce) for name, reduce in names.items()}


SCATTERS = {
    **_operators("scatter_{}", _scatter, "mul min max"),
    **_operators("segment_{}_coo", _segment_coo, "sum mean min max"),
}
SEGMENTS = _operators("segment_{}_csr", _segment_csr, "sum mean min max")
