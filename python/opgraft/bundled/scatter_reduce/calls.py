"""The PyTorch calls that scatter_reduce can replace. Parameters have PyTorch's names."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opgraft.base.mappings import CallMatch, Inexact
from opgraft.bundled.common.call_reading import check_numbers
from opgraft.bundled.scatter_reduce import scatter_reduce, torch_scatter_calls
from opgraft.bundled.scatter_reduce.advice import FOR_MEANS, FOR_SCATTERS
from opgraft.pytorch.tracing_state import is_traced

Converter = Callable[..., CallMatch]


def _check(x: Tensor, dim: Any, index: Tensor, others: dict[str, Any]) -> None:
    check_numbers(x)
    if others:
        raise Inexact(f"the op takes no {next(iter(others))}")
    if not isinstance(dim, int) or not -x.dim() <= dim < x.dim():
        raise Inexact(f"its dim must be one of {x.dim()} axes, got {dim!r}")
    if index.dtype not in (torch.int32, torch.int64):
        raise Inexact(f"its index must be int32 or int64, got {index.dtype}")


def _scatter_reduce(
    input: Tensor,
    dim: int,
    index: Tensor,
    src: Tensor,
    reduce: str,
    *,
    include_self: bool = True,
    **others: Any,
) -> CallMatch:
    _check(input, dim, index, others)
    return CallMatch(
        lambda: scatter_reduce(input, dim, index, src, reduce, include_self=include_self),
        FOR_MEANS if reduce == "mean" else FOR_SCATTERS,
    )


def _scatter_add(input: Tensor, dim: int, index: Tensor, src: Tensor, **others: Any) -> CallMatch:
    return _scatter_reduce(input, dim, index, src, "sum", **others)


def _index_reduce(
    input: Tensor,
    dim: int,
    index: Tensor,
    source: Tensor,
    reduce: str,
    *,
    include_self: bool = True,
    alpha: Any = 1,
    **others: Any,
) -> CallMatch:
    _check(input, dim, index, others)
    if source.dim() != input.dim() or index.dim() > 1:
        raise Inexact("its source must have the input's rank, and its index one axis")
    axes = [axis for axis in range(input.dim()) if axis != dim % input.dim()]
    # The op would broadcast a single index, and take a narrower source.
    given = [source.shape[axis] for axis in (*axes, dim)]
    wanted = [*(input.shape[axis] for axis in axes), index.numel()]
    if not is_traced() and given != wanted:
        raise Inexact("its source must have the input's extents, and a row for each index")

    def run() -> Any:
        along = index.reshape([1 if axis in axes else -1 for axis in range(input.dim())])
        terms = source if alpha == 1 else source * alpha
        options = {"dim": dim, "reduce": reduce, "include_self": bool(include_self)}
        return torch.ops.opgraft.scatter_reduce(input, along, terms, **options)

    return CallMatch(run, FOR_MEANS if reduce == "mean" else FOR_SCATTERS)


def _index_add(input: Tensor, dim: int, index: Tensor, source: Tensor, **others: Any) -> CallMatch:
    return _index_reduce(input, dim, index, source, "sum", **others)


def _in_place(convert: Converter, input: Tensor, *args: Any, **kwargs: Any) -> CallMatch:
    match = convert(input, *args, **kwargs)
    return CallMatch(lambda: input.copy_(match.run()), match.advice)


_CONVERTERS: dict[str, Converter] = {
    "scatter_reduce": _scatter_reduce,
    "scatter_add": _scatter_add,
    "index_reduce": _index_reduce,
    "index_add": _index_add,
}
MAPPINGS = {
    "scatter_reduce": {
        **{getattr(home, name): x for name, x in _CONVERTERS.items() for home in (torch, Tensor)},
        **{
            getattr(Tensor, f"{name}_"): functools.partial(_in_place, x)
            for name, x in _CONVERTERS.items()
        },
        **torch_scatter_calls.SCATTERS,
    },
    "segment_csr": torch_scatter_calls.SEGMENTS,
}
