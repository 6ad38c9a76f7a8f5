from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from opgraft.op import Op

if TYPE_CHECKING:
    import onnx_ir as ir
    from torch import Tensor

    from opgraft.graph.builder import Builder
    from opgraft.mappings import CallMappings, NodeMapping


class Silu(Op):
    def __call__(self, input: Tensor) -> Any:
        """As `F.silu`."""
        return super().__call__(input)

    @staticmethod
    def reference(x: Tensor) -> Tensor:
        import torch

        return torch.nn.functional.silu(x)

    def node_mappings(self) -> Sequence[NodeMapping]:
        from opgraft.bundled.silu_nodes import MAPPINGS

        return MAPPINGS

    def call_mappings(self) -> CallMappings:
        from opgraft.bundled.torch_calls import SILU

        return SILU

    def lower(
        self, graph: Builder, inputs: Sequence[ir.Value | None], attributes: Mapping[str, Any]
    ) -> Sequence[ir.Value]:
        x = graph.widened(inputs[0])
        return [graph.narrowed(graph.Mul(x, graph.Sigmoid(x)), like=inputs[0])]
