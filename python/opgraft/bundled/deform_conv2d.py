from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from opgraft.bundled.sizes import Sizes, per_axis
from opgraft.op import Op

if TYPE_CHECKING:
    import onnx_ir as ir
    from torch import Tensor

    from opgraft.graph.builder import Builder
    from opgraft.mappings import CallMappings, NodeMapping


class DeformConv2d(Op):
    example_shapes = ((2, 16, 8, 8), (2, 36, 6, 6), (16, 16, 3, 3), (16,), (2, 18, 6, 6))

    def __call__(
        self,
        input: Tensor,
        offset: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Sizes = 1,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        mask: Tensor | None = None,
        *,
        allow_tf32: bool = False,
    ) -> Any:
        """As `torchvision.ops.deform_conv2d`. Four paddings are top, left, bottom and right."""
        return super().__call__(
            input,
            offset,
            weight,
            bias,
            mask,
            stride=per_axis(stride, 2, 1),
            padding=per_axis(padding, 2, 0),
            dilation=per_axis(dilation, 2, 1),
            allow_tf32=allow_tf32,
        )

    @staticmethod
    def reference(*inputs: Any, **attributes: Any) -> Tensor:
        from opgraft.bundled.deform_conv2d_reference import deform_conv2d

        return deform_conv2d(*inputs, **attributes)

    def lower(
        self, graph: Builder, inputs: Sequence[ir.Value | None], attributes: Mapping[str, Any]
    ) -> Sequence[ir.Value]:
        from opgraft.bundled.deform_conv2d_lowering import lower

        return [lower(graph, inputs, attributes)]

    def node_mappings(self) -> Sequence[NodeMapping]:
        from opgraft.bundled.deform_conv2d_nodes import MAPPINGS

        return MAPPINGS

    def call_mappings(self) -> CallMappings:
        from opgraft.bundled.torchvision_calls import calls_of

        return calls_of(self)
