"""Resizes in every mode of F.interpolate and of ONNX's Resize."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from opgraft._core import Error
from opgraft.bundled.common.op import BundledOp, loaded_torch

if TYPE_CHECKING:
    from torch import Tensor

# If the output's height plus width is at most this, PyTorch's nearest mode ignores the scale factor
# of an axis whose size stays the same or doubles.
SMALL_IMAGE = 128


class Interpolate(BundledOp):
    def __call__(
        self,
        input: Tensor,
        size: Any = None,
        scale_factor: float | Sequence[float] | None = None,
        mode: str = "nearest",
        align_corners: bool | None = None,
        recompute_scale_factor: bool | None = None,
        antialias: bool = False,
    ) -> Any:
        """Like `F.interpolate`. `torch.ops.opgraft.interpolate` also has Resize's attributes."""
        if align_corners is not None and mode in ("nearest", "nearest-exact", "area"):
            raise Error(f"{self.name}: align_corners must be None in mode {mode}")
        axes = input.dim() - 2
        extents, factors = _per_axis(size, axes), _per_axis(scale_factor, axes)
        is_fixed = extents is None or _is_fixed(extents)
        return super().__call__(
            input,
            None if is_fixed else extents,
            size=extents if is_fixed else None,
            scale_factor=None if factors is None else [float(factor) for factor in factors],
            mode=mode,
            align_corners=bool(align_corners),
            recompute_scale_factor=bool(recompute_scale_factor),
            antialias=bool(antialias),
        )


def _per_axis(value: Any, axes: int) -> list[Any] | None:
    if value is None:
        return None
    return list(value) if isinstance(value, list | tuple) else [value] * axes


def _is_fixed(extents: Sequence[Any]) -> bool:
    """Whether the extents are plain integers. An attribute cannot hold symbols or traced values."""
    # To Dynamo, a symbol looks like an int.
    return not loaded_torch().compiler.is_dynamo_compiling() and all(
        isinstance(extent, numbers.Integral) for extent in extents
    )


interpolate = Interpolate.declare("interpolate")
