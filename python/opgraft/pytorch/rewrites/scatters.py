"""`scatter_reduce` with "mean", or with more source than indices: the exporter gets both wrong."""

from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from opgraft.pytorch.rewrites.rule import Rewrite, widened

aten = torch.ops.aten


def _scatter_reduce(
    x: torch.Tensor,
    dim: int,
    index: torch.Tensor,
    src: torch.Tensor,
    reduce: str,
    *,
    include_self: bool = True,
) -> torch.Tensor:
    src = src[tuple(slice(extent) for extent in index.shape)]
    if reduce != "mean":
        return x.scatter_reduce(dim, index, src, reduce, include_self=include_self)
    wide, terms = widened(x), widened(src)
    zeros = torch.zeros_like(wide)
    sums = (wide if include_self else zeros).scatter_add(dim, index, terms)
    counts = zeros.scatter_add(dim, index, torch.ones_like(terms))
    divisor = counts + 1 if include_self else counts.clamp(min=1)
    means = sums.div(divisor, rounding_mode=None if x.is_floating_point() else "floor")
    return torch.where(counts > 0, means, wide).to(x.dtype)


def _is_exported_wrongly(call: torch.fx.Node) -> bool:
    operands: Any = torch.fx.map_arg(call.args[2:4], lambda each: each.meta["val"])
    index, src = operands
    pairs = zip(index.shape, src.shape, strict=False)
    is_shorter = any(not statically_known_true(a == b) for a, b in pairs)
    return is_shorter or "mean" in (*call.args[4:], call.kwargs.get("reduce"))


REWRITES = [
    Rewrite(
        [aten.scatter_reduce.two],
        _scatter_reduce,
        "a scatter of the source that is used, and for a mean a sum divided by a count",
        matches=_is_exported_wrongly,
    )
]
