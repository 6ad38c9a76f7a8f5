from __future__ import annotations

import numbers
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from opgraft._core import Error
from opgraft.op import Op

if TYPE_CHECKING:
    import onnx_ir as ir
    from torch import Tensor

    from opgraft.graph.builder import Builder
    from opgraft.mappings import CallMappings, NodeMapping

# Up to this height plus width, PyTorch's nearest ignores a factor that gives 1 or 2 times the size.
SMALL_IMAGE = 128


class Interpolate(Op):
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
        """As `F.interpolate`. `torch.ops.opgraft.interpolate` also has Resize's attributes."""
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

    @staticmethod
    def reference(x: Tensor, sizes: Sequence[int] | None = None, **attributes: Any) -> Tensor:
        from opgraft.bundled.interpolate_reference import interpolate

        return interpolate(x, sizes, attributes)

    def node_mappings(self) -> Sequence[NodeMapping]:
        from opgraft.bundled.interpolate_nodes import MAPPINGS

        return MAPPINGS

    def call_mappings(self) -> CallMappings:
        from opgraft.bundled.torch_calls import INTERPOLATE

        return INTERPOLATE

    def lower(
        self, graph: Builder, inputs: Sequence[ir.Value | None], attributes: Mapping[str, Any]
    ) -> Sequence[ir.Value]:
        from opgraft.bundled.interpolate_lowering import Lowering

        x, sizes = inputs
        y = Lowering(graph, graph.widened(x), sizes, graph.rank(x), attributes).build()
        return [graph.narrowed(y, like=x)]


def _per_axis(value: Any, axes: int) -> list[Any] | None:
    if value is None:
        return None
    return list(value) if isinstance(value, list | tuple) else [value] * axes


def _is_fixed(extents: Sequence[Any]) -> bool:
    """Whether an attribute can hold them, as it cannot hold symbols or traced values."""
    import torch

    # To Dynamo, a symbol looks like an int.
    return not torch.compiler.is_dynamo_compiling() and all(
        isinstance(extent, numbers.Integral) for extent in extents
    )
