from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from opgraft.op import Op

if TYPE_CHECKING:
    import numpy as np
    import onnx_ir as ir
    from torch import Tensor

    from opgraft.graph.builder import Builder
    from opgraft.mappings import FunctionMapping, NodeMapping


class MsDeformAttn(Op):
    example_shapes = ((2, 24, 2, 8), (2, 2), (2,), (2, 3, 2, 2, 2, 2), (2, 3, 2, 2, 2))

    def refine_example(self, arrays: list[np.ndarray]) -> None:
        value, shapes, starts, locations, _ = arrays
        share = value.shape[1] // max(len(starts), 1)
        height = max(int(share**0.5), 1)
        shapes[:] = height, share // height
        starts[:] = [share * level for level in range(len(starts))]
        locations[...] = 0.5 + 0.6 * locations

    @staticmethod
    def reference(*inputs: Tensor, **attributes: Any) -> Tensor:
        from opgraft.bundled.ms_deform_attn_reference import ms_deform_attn

        return ms_deform_attn(*inputs, **attributes)

    def lower(
        self, graph: Builder, inputs: Sequence[ir.Value | None], attributes: Mapping[str, Any]
    ) -> Sequence[ir.Value]:
        from opgraft.bundled.ms_deform_attn_lowering import lower

        return [lower(graph, inputs, attributes["points"])]

    def node_mappings(self) -> Sequence[NodeMapping]:
        from opgraft.bundled.ms_deform_attn_nodes import MAPPINGS

        return MAPPINGS

    def function_mappings(self) -> Sequence[FunctionMapping]:
        from opgraft.bundled.ms_deform_attn_calls import MAPPING

        return [MAPPING]
