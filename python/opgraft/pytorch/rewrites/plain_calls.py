"""Common calls that the exporter gets wrong, or refuses, for some of their arguments."""

import functools
import math
from collections.abc import Sequence

import torch
from torch.nn import functional

from opgraft.pytorch.rewrites.rule import Rewrite, Size, positions
from opgraft.pytorch.rewrites.windows import Sizes, per_axis

aten = torch.ops.aten


def _roll(x: torch.Tensor, shifts: Sizes, dims: Sequence[int] = ()) -> torch.Tensor:
    if not dims:
        return _roll(x.flatten(), shifts, [0]).reshape(x.shape)
    for shift, axis in zip(shifts, dims, strict=True):
        length = torch.sym_max(x.shape[axis], 1)
        index = positions(x.shape[axis], x) - shift % length
        x = x.index_select(axis, torch.where(index < 0, index + length, index))
    return x


def _remainder(x: torch.Tensor, divisor: Size) -> torch.Tensor:
    dtype = torch.result_type(x, 1.0 if isinstance(divisor, torch.SymFloat | float) else 1)
    return x.to(dtype) % torch.full((), divisor, dtype=dtype, device=x.device)


def _has_a_dynamic_number(call: torch.fx.Node) -> bool:
    return any(not torch.is_tensor(each.meta["val"]) for each in call.all_input_nodes)


def _pool_with_divisor(
    rank: int,
    x: torch.Tensor,
    kernel: Sizes,
    stride: Sizes,
    padding: Sizes,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor: int,
) -> torch.Tensor:
    """It pads with zeros until every window is whole, so that each mean is of the same count."""
    kernel, stride, padding = (per_axis(y, rank) for y in (kernel, stride or kernel, padding))
    pads: list[Size] = []
    for k, s, p in zip(kernel, stride, padding, strict=True):
        # No window starts in the padding at the end.
        pads = [p, min(p + s - 1, k - 1) if ceil_mode else p, *pads]
    pool = getattr(aten, f"avg_pool{rank}d").default
    means: torch.Tensor = pool(torch.constant_pad_nd(x, pads), kernel, stride)
    return means * (math.prod(kernel) / divisor)


def _has_a_divisor(call: torch.fx.Node) -> bool:
    return any(call.args[6:])


REWRITES = [
    Rewrite([aten.roll.default], _roll, "a gather", matches=_has_a_dynamic_number),
    Rewrite(
        [aten.remainder.Scalar], _remainder, "a remainder of tensors", matches=_has_a_dynamic_number
    ),
    # The exporter takes the logarithm of a sigmoid that has underflowed.
    Rewrite([aten.log_sigmoid.default], lambda x: -functional.softplus(-x), "a softplus"),
    *(
        Rewrite(
            [operator.default],
            functools.partial(_pool_with_divisor, rank),
            "a scaled mean",
            matches=_has_a_divisor,
        )
        for rank, operator in [(2, aten.avg_pool2d), (3, aten.avg_pool3d)]
    ),
]
