from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from opgraft.op import Op

if TYPE_CHECKING:
    import onnx_ir as ir
    from torch import Tensor

    from opgraft.graph.builder import Builder
    from opgraft.mappings import CallMappings, NodeMapping


class GridSample(Op):
    def __call__(
        self,
        input: Tensor,
        grid: Tensor,
        mode: str = "bilinear",
        padding_mode: str = "zeros",
        align_corners: bool | None = None,
    ) -> Any:
        """As `F.grid_sample`. Bicubic also takes 5-D inputs."""
        return super().__call__(
            input, grid, mode=mode, padding_mode=padding_mode, align_corners=bool(align_corners)
        )

    @staticmethod
    def reference(x: Tensor, grid: Tensor, **attributes: Any) -> Tensor:
        from opgraft.bundled.grid_sample_reference import grid_sample

        return grid_sample(x, grid, **attributes)

    def node_mappings(self) -> Sequence[NodeMapping]:
        from opgraft.bundled.grid_sample_nodes import MAPPINGS

        return MAPPINGS

    def call_mappings(self) -> CallMappings:
        from opgraft.bundled.torch_calls import GRID_SAMPLE

        return GRID_SAMPLE

    def lower(
        self, graph: Builder, inputs: Sequence[ir.Value | None], attributes: Mapping[str, Any]
    ) -> Sequence[ir.Value]:
        from opgraft.bundled.grid_sample_lowering import lower

        return [lower(graph, inputs, attributes)]
