from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from opgraft.op import Op

if TYPE_CHECKING:
    import numpy as np
    import onnx_ir as ir
    from torch import Tensor

    from opgraft.graph.builder import Builder
    from opgraft.mappings import CallMappings, NodeMapping


class _Suppression(Op):
    rtx_lacks = "NonMaxSuppression"

    def refine_example(self, arrays: list[np.ndarray]) -> None:
        boxes = arrays[0]
        boxes[..., 2:4] = boxes[..., :2] + 1.5 + boxes[..., 2:4] / 2


class Nms(_Suppression):
    example_shapes = ((9, 4), (9,))

    def __call__(self, boxes: Tensor, scores: Tensor, iou_threshold: float = 0.5) -> Any:
        """As `torchvision.ops.nms`. `torch.ops.opgraft.nms` also gives the count."""
        return super().__call__(boxes, scores, iou_threshold=iou_threshold)[0]

    @staticmethod
    def reference(boxes: Tensor, scores: Tensor, **attributes: Any) -> tuple[Tensor, ...]:
        from opgraft.bundled.nms_reference import nms

        return nms(boxes, scores, **attributes)

    def lower(
        self, graph: Builder, inputs: Sequence[ir.Value | None], attributes: Mapping[str, Any]
    ) -> Sequence[ir.Value]:
        from opgraft.bundled.nms_lowering import lower_nms

        return lower_nms(graph, inputs, attributes)

    def node_mappings(self) -> Sequence[NodeMapping]:
        from opgraft.bundled.nms_nodes import NMS

        return NMS

    def call_mappings(self) -> CallMappings:
        from opgraft.bundled.torchvision_calls import calls_of

        return calls_of(self)


class DetectionNms(_Suppression):
    example_shapes = ((2, 9, 4), (2, 9, 3))

    @staticmethod
    def reference(boxes: Tensor, scores: Tensor, **attributes: Any) -> tuple[Tensor, ...]:
        from opgraft.bundled.nms_reference import detection_nms

        return detection_nms(boxes, scores, **attributes)

    def lower(
        self, graph: Builder, inputs: Sequence[ir.Value | None], attributes: Mapping[str, Any]
    ) -> Sequence[ir.Value]:
        from opgraft.bundled.nms_lowering import lower_detection_nms

        return lower_detection_nms(graph, inputs, attributes)

    def node_mappings(self) -> Sequence[NodeMapping]:
        from opgraft.bundled.nms_nodes import DETECTION_NMS

        return DETECTION_NMS
