"""Maxima, minima, lengths and selections that the exporter lacks, though it has their parts."""

import functools
from collections.abc import Callable, Sequence

import torch

from opgraft.pytorch.rewrites.rule import Rewrite, widened

aten = torch.ops.aten
Function = Callable[..., torch.Tensor]


def _reduced(
    reduce: Function, x: torch.Tensor, dim: Sequence[int] = (), keepdim: bool = False
) -> torch.Tensor:
    if x.dim() == 0:
        return x.clone()
    wide, axes = widened(x), list(dim or range(x.dim()))
    result = reduce(wide, axes, keepdim)
    if x.is_floating_point():  # ONNX Runtime's reductions skip NaN.
        result = result + torch.where(wide.isnan(), wide, 0.0).sum(axes, keepdim)
    return result.to(x.dtype)


def _lacks_axes(call: torch.fx.Node) -> bool:
    return not (call.args[1] if call.args[1:] else call.kwargs.get("dim"))


def _aminmax(
    x: torch.Tensor, *, dim: int | None = None, keepdim: bool = False
) -> tuple[torch.Tensor, ...]:
    axes = [] if dim is None else [dim]
    return tuple(_reduced(each, x, axes, keepdim) for each in (torch.amin, torch.amax))


def _ignoring_nan(pick: Function, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    a, b = (x.to(torch.result_type(a, b)) for x in (a, b))
    if not a.is_floating_point():
        return pick(a, b)
    return torch.where(a.isnan(), b, torch.where(b.isnan(), a, pick(a, b)))


def _hypot(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """Scaled, so that the squares neither overflow nor vanish. An infinity beats a NaN."""
    dtype = torch.result_type(a, b)
    a, b = (widened(x.to(dtype)).abs() for x in (a, b))
    large, small = torch.where(a > b, a, b), torch.where(a > b, b, a)
    ratio = small / torch.where(large == 0, 1.0, large)
    length = large * (1 + ratio * ratio).sqrt()
    return torch.where((a == torch.inf) | (b == torch.inf), torch.inf, length).to(dtype)


def _masked_select(x: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    return x.flatten()[mask.flatten()]


_BY_AXES = "a reduction over named axes"
REWRITES = [
    *(
        Rewrite([x.default], functools.partial(_reduced, x), _BY_AXES, matches=_lacks_axes)
        for x in (aten.amax, aten.amin)
    ),
    Rewrite([aten.aminmax.default], _aminmax, "two reductions"),
    Rewrite([aten.fmax.default], functools.partial(_ignoring_nan, torch.maximum), "a maximum"),
    Rewrite([aten.fmin.default], functools.partial(_ignoring_nan, torch.minimum), "a minimum"),
    Rewrite([aten.hypot.default], _hypot, "a scaled square root"),
    Rewrite([aten.masked_select.default], _masked_select, "indexing by the mask"),
]
