"""What a rewrite is, and the helpers that the rewrites share."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch

from opgraft.base.mappings import Inexact

Stage = Literal["captured", "decomposed"]
Size = Any  # An int or a `torch.SymInt`. Python code that branches on one would freeze it.


@dataclasses.dataclass(frozen=True)
class Rewrite:
    """Computes the calls of some ATen operators with others, which export as standard ONNX."""

    operators: Sequence[torch._ops.OpOverload]
    function: Callable[..., Any]
    """Takes the operator's arguments."""
    into: str
    """What a call becomes, for the report."""
    check: Callable[..., None] | None = None
    """Takes the traced arguments, and raises `Inexact` for a call that `function` cannot take."""
    nodes: Sequence[str] = ()
    """The ONNX nodes that the exporter would write, if only TensorRT needs the rewrite."""
    matches: Callable[[torch.fx.Node], bool] | None = None
    """Picks the calls that are in the way, if not all are."""
    stages: Sequence[Stage] = ("captured", "decomposed")
    """The programs that it applies to. In a decomposed one, nothing writes to a view."""
    is_unrolled: bool = False
    """Whether it holds only up to the `max` of a dynamic axis."""


unrolled = functools.partial(Rewrite, is_unrolled=True)


def upper_bound(size: Size) -> float:
    """Returns the most that a size can be, which may be infinite."""
    if isinstance(size, int):
        return size
    upper = size.node.shape_env.bound_sympy(size.node.expr).upper
    return int(upper) if upper.is_Integer else math.inf


def bits_of(size: Size) -> int:
    """Returns the number of halvings that take any value of the size to 0."""
    bound = upper_bound(size)
    return 40 if bound == math.inf else int(bound).bit_length()  # No axis has 2^40 elements.


def require_real(*tensors: torch.Tensor) -> None:
    if any(x.is_complex() for x in tensors):
        raise Inexact("the rewrite takes real numbers only")


def widened(x: torch.Tensor) -> torch.Tensor:
    """PyTorch's kernels accumulate 16-bit numbers in 32 bits."""
    return x.float() if x.dtype in (torch.float16, torch.bfloat16) else x


def positions(size: Size, like: torch.Tensor) -> torch.Tensor:
    return torch.arange(size, device=like.device)


def taken(x: torch.Tensor, axis: int, indices: torch.Tensor) -> torch.Tensor:
    """Replaces an axis with the axes of `indices`, as `numpy.take` does."""
    axis %= x.dim()
    shape = [*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]]
    return x.index_select(axis, indices.flatten()).reshape(shape)


def padded(x: torch.Tensor, axis: int, before: Size, after: Size) -> torch.Tensor:
    """Adds zeros at the ends of one axis."""
    return torch.constant_pad_nd(x, [0, 0] * (x.dim() - 1 - axis % x.dim()) + [before, after])
