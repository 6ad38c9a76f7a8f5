"""`F.fold`, max pooling with indices, adaptive max pooling and unpooling, by index arithmetic."""

import functools
import math
from collections.abc import Sequence

import torch

from opgraft.pytorch.rewrites.rule import Rewrite, Size, padded, positions, taken, widened

aten = torch.ops.aten
Sizes = Sequence[Size]


def per_axis(values: Sizes | int, rank: int) -> list[Size]:
    values = [values] if isinstance(values, int) else list(values)
    return values * rank if len(values) == 1 else values


def overlap_add(
    x: torch.Tensor, axis: int, length: Size, dilation: int, padding: int, stride: int
) -> torch.Tensor:
    """Sums blocks that overlap. The axes (offset in a block, block) become one of `length`.

    Each output gathers its terms, since TensorRT has no scatter that adds.
    """
    kernel, blocks = x.shape[axis], x.shape[axis + 1]
    place = (positions(length, x) + padding).unsqueeze(-1)
    if dilation == 1:
        offset = place % stride + positions((kernel + stride - 1) // stride, x) * stride
    else:
        offset = positions(kernel, x)
    start = place - offset * dilation
    block = start // stride
    is_term = (offset < kernel) & (start >= 0) & (block * stride == start) & (block < blocks)
    with_zero = padded(x.flatten(axis, axis + 1), axis, 1, 0)
    terms = taken(with_zero, axis, torch.where(is_term, offset * blocks + block + 1, 0))
    return terms.sum(axis + 1)


def _fold(
    x: torch.Tensor, size: Sizes, kernel: Sizes, dilation: Sizes, padding: Sizes, stride: Sizes
) -> torch.Tensor:
    settings = list(zip(*(per_axis(y, 2) for y in (size, dilation, padding, stride)), strict=True))
    kernel, axis = per_axis(kernel, 2), x.dim() - 1
    blocks = [
        (n + 2 * p - d * (k - 1) - 1) // s + 1
        for (n, d, p, s), k in zip(settings, kernel, strict=True)
    ]
    channels = x.shape[-2] // math.prod(kernel)
    y = widened(x).reshape(*x.shape[:-2], channels, *kernel, *blocks).transpose(-3, -2)
    y = overlap_add(y, axis, *settings[0])
    return overlap_add(y, axis + 1, *settings[1]).to(x.dtype)


def _maxima(x: torch.Tensor, windows: Sequence[torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
    """Pools the last axes one by one. A window's row lists its positions, and may repeat some.

    As in PyTorch, the last NaN wins, or else the first maximum.
    """
    is_wide_enough = x.is_floating_point() or x.dtype == torch.int64
    values, indices, stride = widened(x) if is_wide_enough else x.int(), None, 1
    for axis, window in zip(range(x.dim() - 1, -1, -1), reversed(windows), strict=False):
        candidates, length = taken(values, axis, window), x.shape[axis]
        places = window.reshape(*window.shape, *[1] * (x.dim() - 1 - axis))
        is_best = candidates == candidates.amax(axis + 1, keepdim=True)
        chosen = torch.where(is_best, places, length).amin(axis + 1)
        if x.is_floating_point():
            last_nan = torch.where(candidates.isnan(), places, -1).amax(axis + 1)
            chosen = torch.where(last_nan >= 0, last_nan, chosen)
        values = values.gather(axis, chosen)
        indices = chosen if indices is None else chosen * stride + indices.gather(axis, chosen)
        stride = stride * length
    assert indices is not None
    return values.to(x.dtype), indices


def _adaptive_max_pool(rank: int, x: torch.Tensor, size: Sizes) -> tuple[torch.Tensor, ...]:
    windows = []
    for length, count in zip(x.shape[-rank:], per_axis(size, rank), strict=True):
        index, divisor = positions(count, x).unsqueeze(-1), torch.sym_max(count, 1)
        first, last = index * length // divisor, ((index + 1) * length - 1) // divisor
        is_even = isinstance(length, int) and isinstance(divisor, int) and length % divisor == 0
        widest = length // divisor if is_even else length // divisor + 2
        windows.append(torch.minimum(first + positions(widest, x), last))
    return _maxima(x, windows)


def _max_pool(
    rank: int,
    x: torch.Tensor,
    kernel_size: Sizes,
    stride: Sizes = (),
    padding: Sizes | int = 0,
    dilation: Sizes | int = 1,
    ceil_mode: bool = False,
) -> tuple[torch.Tensor, ...]:
    windows = []
    settings = (per_axis(y, rank) for y in (kernel_size, stride or kernel_size, padding, dilation))
    for length, k, s, p, d in zip(x.shape[-rank:], *settings, strict=True):
        count = (length + 2 * p - d * (k - 1) - 1 + (s - 1 if ceil_mode else 0)) // s + 1
        if ceil_mode:  # No window starts in the padding at the end.
            count = torch.sym_min(count, (length + p + s - 1) // s)
        start = (positions(count, x) * s - p).unsqueeze(-1)
        # A position in the padding repeats the window's first or last one in the image.
        first, last = start % d, start + (length - 1 - start) // d * d
        windows.append(torch.minimum(torch.maximum(start + positions(k, x) * d, first), last))
    return _maxima(x, windows)


def _unpool(
    x: torch.Tensor, indices: torch.Tensor, size: Sizes, *_stride_and_padding: Sizes
) -> torch.Tensor:
    planes = x.shape[: -len(size)]
    flat = [each.flatten(len(planes)) for each in (indices, x)]
    return x.new_zeros([*planes, math.prod(size)]).scatter(-1, *flat).reshape(*planes, *size)


def _uses_indices(call: torch.fx.Node) -> bool:
    return any(user.args[1:] == (1,) and user.users for user in call.users)


_WINDOWS = "a search in gathered windows"
REWRITES = [
    Rewrite([aten.col2im.default], _fold, "gathers and sums", nodes=["Col2Im"]),
    Rewrite([aten.max_unpool2d.default, aten.max_unpool3d.default], _unpool, "a scatter"),
    *(
        Rewrite([operator.default], functools.partial(_adaptive_max_pool, rank), _WINDOWS)
        for rank, operator in enumerate(
            [aten.adaptive_max_pool1d, aten.adaptive_max_pool2d, aten.adaptive_max_pool3d], 1
        )
    ),
    *(
        Rewrite(
            [getattr(aten, f"max_pool{rank}d_with_indices").default],
            functools.partial(_max_pool, rank),
            _WINDOWS,
            nodes=["MaxPool"],
            matches=_uses_indices,
        )
        for rank in (1, 2, 3)
    ),
]
