"""Reductions by an index: into scattered positions, and of consecutive segments."""

from __future__ import annotations

import types
from typing import TYPE_CHECKING, Any

import wrapt

from opgraft._core import Error
from opgraft.bundled.common.op import BundledOp, loaded_torch

if TYPE_CHECKING:
    import numpy as np
    from torch import Tensor
else:
    np = wrapt.lazy_import("numpy")


class ScatterReduce(BundledOp):
    example_shapes = ((5, 4), (7, 4), (7, 4))
    value_ranges = types.MappingProxyType({"index": (-2, 6)})

    def __call__(
        self,
        input: Tensor,
        dim: int,
        index: Tensor,
        src: Tensor,
        reduce: str,
        *,
        include_self: bool = True,
        wrap_negative: bool = False,
    ) -> Any:
        """Like `torch.scatter_reduce`, except that an index out of range is skipped.

        With `wrap_negative`, a negative index counts from the end.
        """
        x, index, src = (each if each.dim() else each[None] for each in (input, index, src))
        if index.dim() != src.dim():
            raise Error(f"{self.name}: index must have src's rank {src.dim()}, got {index.dim()}")
        for axis in range(index.dim()):
            if _is_surely(index.shape[axis] > src.shape[axis]):
                raise Error(
                    f"{self.name}: index must be no larger than src, "
                    f"got {list(index.shape)} and {list(src.shape)}"
                )
            if not _is_surely(index.shape[axis] == src.shape[axis]):
                src = src.narrow(axis, 0, index.shape[axis])
            # The op broadcasts, so an expanded index need not be copied.
            if _is_surely(index.stride(axis) == 0):
                index = index[(slice(None),) * axis + (slice(1),)]
        options = {"include_self": bool(include_self), "wrap_negative": wrap_negative}
        reduce = {"max": "amax", "min": "amin"}.get(reduce, reduce)
        y = super().__call__(x, index, src, dim=dim, reduce=reduce, **options)
        return y if input.dim() else y[0]


class SegmentCsr(BundledOp):
    example_shapes = ((9, 4), (5,))

    def __call__(
        self, src: Tensor, indptr: Tensor, out: Tensor | None = None, reduce: str = "sum"
    ) -> Any:
        """Like `torch_scatter.segment_csr`."""
        if 1 < indptr.dim() <= src.dim():
            indptr = indptr.expand(*src.shape[: indptr.dim() - 1], -1)
        y = super().__call__(src, indptr, reduce="sum" if reduce == "add" else reduce)
        if out is None:
            return y
        if not isinstance(out, loaded_torch().Tensor):
            raise Error(f"{self.name}: out must be a tensor, got {out!r}")
        if (out.dtype, out.shape) != (y.dtype, y.shape):
            raise Error(
                f"{self.name}: out must be {y.dtype} {list(y.shape)}, "
                f"got {out.dtype} {list(out.shape)}"
            )
        return out.copy_(y)

    def refine_example(self, arrays: list[np.ndarray]) -> None:
        src, indptr = arrays
        random = np.random.default_rng(0)
        indptr[:] = np.sort(random.integers(src.shape[indptr.ndim - 1] + 1, size=indptr.shape))
        if src.dtype.kind == "i":
            src[:] = random.integers(-50, 50, src.shape)


def _is_surely(condition: Any) -> bool:
    """Whether a condition on sizes holds. A symbolic one must hold for all sizes."""
    torch = loaded_torch()
    if torch.compiler.is_compiling() or isinstance(condition, torch.SymBool):
        return bool(torch.fx.experimental.symbolic_shapes.statically_known_true(condition))
    return condition is True  # While TorchScript traces, it is a tensor.


scatter_reduce = ScatterReduce.declare("scatter_reduce")
segment_csr = SegmentCsr.declare("segment_csr")
