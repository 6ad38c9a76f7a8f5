"""`scatter_reduce` with "mean", which the exporter writes as a scatter that overwrites."""

import torch

from opgraft.pytorch.rewrites.rule import Rewrite, widened

aten = torch.ops.aten


def _mean(
    x: torch.Tensor,
    dim: int,
    index: torch.Tensor,
    src: torch.Tensor,
    reduce: str,
    *,
    include_self: bool = True,
) -> torch.Tensor:
    wide = widened(x)
    terms = widened(src)[tuple(slice(extent) for extent in index.shape)]
    zeros = torch.zeros_like(wide)
    sums = (wide if include_self else zeros).scatter_add(dim, index, terms)
    counts = zeros.scatter_add(dim, index, torch.ones_like(terms))
    divisor = counts + 1 if include_self else counts.clamp(min=1)
    means = sums.div(divisor, rounding_mode=None if x.is_floating_point() else "floor")
    return torch.where(counts > 0, means, wide).to(x.dtype)


REWRITES = [
    Rewrite(
        [aten.scatter_reduce.two],
        _mean,
        "a sum divided by a count",
        matches=lambda call: "mean" in (*call.args[4:], call.kwargs.get("reduce")),
    )
]
