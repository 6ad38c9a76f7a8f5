"""The nodes that the three kinds of RoIAlign can replace."""

from typing import Any

import onnx_ir as ir

from opgraft.base.mappings import (
    THIRD_PARTY,
    Inexact,
    NodeMapping,
    NodeMatch,
    take_for_speed,
)
from opgraft.bundled.common.cpu_speed import onnxruntime_advice
from opgraft.bundled.common.extent_checks import require_extent
from opgraft.bundled.roi_align import multilevel_roi_align, roi_align, roi_align_rotated
from opgraft.graph.builder import Builder
from opgraft.graph.inference import Inference
from opgraft.graph.node_reading import (
    NVIDIA_DOMAINS,
    OPEN_MMLAB_DOMAINS,
    attribute,
    numbered,
    typed_inputs,
)
from opgraft.graph.nodes import is_custom

SLOWER_PLUGIN = take_for_speed("TensorRT runs it on ROIAlign_TRT, measured to be slower")
# With fewer, ONNX Runtime's CPU kernel can be faster. docs/grafting-for-speed.md has the figures.
_MIN_CHANNELS = 8


def _sizes(node: ir.Node, default: int, ratio: int = 0) -> dict[str, Any]:
    return {
        "output_size": [attribute(node, f"output_{side}", default) for side in ("height", "width")],
        "sampling_ratio": attribute(node, "sampling_ratio", ratio),
    }


def _named(node: ir.Node, name: str, default: str, meanings: dict[str, Any]) -> Any:
    if (value := attribute(node, name, default)) not in meanings:
        raise Inexact(f"its {name} must be {' or '.join(meanings)}, got {value!r:.60}")
    return meanings[value]


def _checked_indices(g: Builder, x: ir.Value, images: ir.Value) -> ir.Value:
    """Returns the indices as floats, through a Gather that fails on one outside the batch.

    ONNX Runtime's RoiAlign fails there too, whereas the op would give zeros.
    """
    count = g.Gather(g.Shape(x), [0])
    # Gather would count a negative index from the end.
    positions = g.Where(g.Less(images, 0), count, images)
    return g.Add(g.widened(images), g.Gather(g.ConstantOfShape(count), positions))


def _with_indices(
    node: ir.Node, g: Builder, inference: Inference, **attributes: Any
) -> list[ir.Value]:
    x, corners, images = typed_inputs(node, inference, 3)
    corners = require_extent(g, inference, corners, 1, 4, rank=2)
    if (ratio := attribute(node, "sampling_ratio", 0)) < 0:
        raise Inexact(f"its sampling_ratio must be at least 0, got {ratio}")
    column = g.widened(images) if is_custom(node) else _checked_indices(g, x, images)
    rois = g.Concat(g.unsqueezed(column, [1]), g.widened(corners), axis=1)
    scale = attribute(node, "spatial_scale", 1.0)
    return g.call(roi_align, [x, rois], spatial_scale=scale, **_sizes(node, 1), **attributes)


def _standard(node: ir.Node, g: Builder, inference: Inference) -> NodeMatch:
    default = "half_pixel" if g.opset >= 16 else "output_half_pixel"
    alignments = {"half_pixel": True, "output_half_pixel": False}
    aligned = _named(node, "coordinate_transformation_mode", default, alignments)
    mode = _named(node, "mode", "avg", {"avg": "avg", "max": "max_onnx"})
    outputs = _with_indices(node, g, inference, aligned=aligned, mode=mode)
    advice = onnxruntime_advice(node, inference, _slow_form(node, inference, mode))
    return NodeMatch(outputs, {"tensorrt": SLOWER_PLUGIN, "onnxruntime": advice})


def _slow_form(node: ir.Node, inference: Inference, mode: str) -> str | None:
    if mode != "avg":
        return "the mode max"
    dims = inference[node.inputs[0]].dims or []
    channels = dims[1] if len(dims) > 1 else None
    return "few channels" if isinstance(channels, int) and channels < _MIN_CHANNELS else None


def _nvidia(node: ir.Node, g: Builder, inference: Inference) -> NodeMatch:
    aligned = bool(attribute(node, "coordinate_transformation_mode", 1))
    mode = numbered("mode", attribute(node, "mode", 1), ("max_onnx", "avg"))
    return NodeMatch(_with_indices(node, g, inference, aligned=aligned, mode=mode), THIRD_PARTY)


def _mmcv(node: ir.Node) -> dict[str, Any]:
    scale, aligned = attribute(node, "spatial_scale", 1.0), bool(attribute(node, "aligned", 1))
    return {"spatial_scale": scale, "aligned": aligned, **_sizes(node, 7)}


def _upright(node: ir.Node, g: Builder, inference: Inference) -> NodeMatch:
    mode = _named(node, "mode", "avg", {"avg": "avg", "max": "max"})
    inputs = typed_inputs(node, inference, 2)
    return NodeMatch(g.call(roi_align, inputs, mode=mode, **_mmcv(node)), THIRD_PARTY)


def _rotated(node: ir.Node, g: Builder, inference: Inference) -> NodeMatch:
    inputs, clockwise = typed_inputs(node, inference, 2), bool(attribute(node, "clockwise", 0))
    return NodeMatch(
        g.call(roi_align_rotated, inputs, clockwise=clockwise, **_mmcv(node)), THIRD_PARTY
    )


def _multilevel(node: ir.Node, g: Builder, inference: Inference) -> NodeMatch:
    outputs = g.call(
        multilevel_roi_align,
        typed_inputs(node, inference, max(len(node.inputs), 2)),
        mode=numbered("pool_mode", attribute(node, "pool_mode", 0), ("max", "avg")),
        aligned=bool(attribute(node, "aligned", 0)),
        featmap_strides=attribute(node, "featmap_strides", []),
        finest_scale=float(attribute(node, "finest_scale", 56)),
        roi_scale_factor=attribute(node, "roi_scale_factor", -1.0),
        **_sizes(node, 7, ratio=2),
    )
    return NodeMatch(outputs, THIRD_PARTY)


MAPPINGS = {
    "roi_align": [
        NodeMapping([""], "RoiAlign", _standard),
        NodeMapping(NVIDIA_DOMAINS, "ROIAlign_TRT", _nvidia),
        NodeMapping(OPEN_MMLAB_DOMAINS, "MMCVRoiAlign", _upright),
    ],
    "roi_align_rotated": [NodeMapping(OPEN_MMLAB_DOMAINS, "MMCVRoIAlignRotated", _rotated)],
    "multilevel_roi_align": [
        NodeMapping(OPEN_MMLAB_DOMAINS, "MMCVMultiLevelRoiAlign", _multilevel)
    ],
}
