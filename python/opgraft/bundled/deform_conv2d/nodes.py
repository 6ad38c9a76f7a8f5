"""The nodes that deform_conv2d can replace. Weight and offset groups follow from the shapes."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from opgraft.base.mappings import (
    THIRD_PARTY,
    Inexact,
    NodeMapping,
    NodeMatch,
    take,
)
from opgraft.bundled.common.cpu_speed import onnxruntime_advice
from opgraft.bundled.common.extent_checks import require_extent
from opgraft.bundled.deform_conv2d import deform_conv2d
from opgraft.graph.builder import Builder
from opgraft.graph.data_propagation import is_known
from opgraft.graph.inference import Inference
from opgraft.graph.node_reading import (
    NVIDIA_DOMAINS,
    OPEN_MMLAB_DOMAINS,
    attribute,
    typed_inputs,
)

IMPRECISE_PLUGIN = take("TensorRT runs it on a plugin that computes positions in fp16")
# As mmcv and as NVIDIA name the numbers of groups and of offset groups.
_GROUP_ATTRIBUTES = (
    ("groups", "group"),
    ("deform_groups", "deformable_groups", "deformable_group"),
)
# With fewer, ONNX Runtime's CPU kernel is as fast. docs/grafting-for-speed.md has the figures.
_MIN_OFFSET_GROUP_CHANNELS = 16
_MIN_OUTPUT_PIXELS = 64


def _with_groups(
    graph: Builder,
    inference: Inference,
    x: ir.Value,
    offset: ir.Value,
    weight: ir.Value,
    groups: int,
    offset_groups: int,
) -> tuple[ir.Value, ir.Value]:
    """Returns `x` and `offset`, checked against the numbers of groups that the node states."""
    if min(groups, offset_groups) < 1:
        raise Inexact(f"its numbers of groups must be positive, got {groups} and {offset_groups}")

    def times_weight_extents(factor: int, *axes: int) -> int | ir.Value:
        dims = inference[weight].dims or []
        if len(dims) == 4 and all(isinstance(dims[axis], int) for axis in axes):
            return factor * int(math.prod(dims[axis] for axis in axes))
        extents = (graph.Gather(graph.Shape(weight), [axis]) for axis in axes)
        return functools.reduce(graph.Mul, extents, graph.constant([factor]))

    return (
        require_extent(graph, inference, x, 1, times_weight_extents(groups, 1), rank=4),
        require_extent(
            graph, inference, offset, 1, times_weight_extents(2 * offset_groups, 2, 3), rank=4
        ),
    )


def _standard(node: ir.Node, graph: Builder, inference: Inference) -> NodeMatch:
    x, weight, offset = typed_inputs(node, inference, 3)
    if (rank := inference[x].rank or inference[weight].rank) != 4:
        raise Inexact(f"the op takes 4 axes, got {rank or 'an unknown number'}")
    for name, length in {"strides": 2, "dilations": 2, "pads": 4, "kernel_shape": 2}.items():
        if len(stated := attribute(node, name, [0] * length)) != length:
            raise Inexact(f"its {name} must have {length} numbers, got {stated}")
    groups, offset_groups = (attribute(node, name, 1) for name in ("group", "offset_group"))
    x, offset = _with_groups(graph, inference, x, offset, weight, groups, offset_groups)
    for axis, extent in enumerate(attribute(node, "kernel_shape", []), start=2):
        weight = require_extent(graph, inference, weight, axis, extent, rank=4)
    outputs = graph.call(
        deform_conv2d,
        [x, offset, weight, *node.inputs[3:]],
        stride=attribute(node, "strides", [1, 1]),
        padding=attribute(node, "pads", [0, 0]),
        dilation=attribute(node, "dilations", [1, 1]),
    )
    advice = onnxruntime_advice(node, inference, _slow_form(node, inference, groups, offset_groups))
    return NodeMatch(outputs, {"tensorrt": IMPRECISE_PLUGIN, "onnxruntime": advice})


def _slow_form(node: ir.Node, inference: Inference, groups: int, offset_groups: int) -> str | None:
    """The CPU kernel samples with vectors along the channels, and multiplies along the pixels."""
    weight, offset = (inference[x].dims or [] for x in node.inputs[1:3])
    if len(weight) == 4 and is_known(weight):
        _, channels, *kernel = weight
        if channels * groups // offset_groups < _MIN_OFFSET_GROUP_CHANNELS:
            return "few channels in an offset group"
        if kernel == [1, 1]:
            return "a 1x1 kernel"
    pixels = [*offset[:1], *offset[2:]]
    if pixels and is_known(pixels) and math.prod(pixels) < _MIN_OUTPUT_PIXELS:
        return "few pixels"
    return None


def _first_stated(node: ir.Node, names: Sequence[str]) -> int:
    """Returns the first of these attributes that the node has, or 0."""
    return next(filter(None, (attribute(node, name, 0) for name in names)), 0)


def _custom(
    node: ir.Node,
    graph: Builder,
    inference: Inference,
    inputs: Sequence[Any],
    padding: list[int],
) -> NodeMatch:
    groups, offset_groups = (_first_stated(node, names) for names in _GROUP_ATTRIBUTES)
    if groups and offset_groups:
        x, offset, weight, *rest = inputs
        x, offset = _with_groups(graph, inference, x, offset, weight, groups, offset_groups)
        inputs = [x, offset, weight, *rest]
    sizes = {name: attribute(node, name, [1, 1]) for name in ("stride", "dilation")}
    outputs = graph.call(deform_conv2d, inputs, padding=padding, **sizes)
    uneven = [name for name, pair in {**sizes, "padding": padding}.items() if len(set(pair)) > 1]
    if not uneven:
        return NodeMatch(outputs, THIRD_PARTY)
    caveat = f"its {uneven[0]} is read height first, as exporters mean it; the old plugin differs"
    return NodeMatch(
        outputs, {target: take(f"{x.why}; {caveat}") for target, x in THIRD_PARTY.items()}
    )


def _modulated(node: ir.Node, graph: Builder, inference: Inference) -> NodeMatch:
    x, offset, mask, weight = typed_inputs(node, inference, 4, optional=1)
    bias = node.inputs[4] if node.inputs[4:] else None
    return _custom(
        node, graph, inference, [x, offset, weight, bias, mask], attribute(node, "padding", [0, 0])
    )


def _plain(node: ir.Node, graph: Builder, inference: Inference) -> NodeMatch:
    padding = attribute(node, "padding", [0, 0])
    if len(padding) == 4:  # Top, bottom, left, right.
        padding = padding[::2] + padding[1::2]
    return _custom(node, graph, inference, typed_inputs(node, inference, 3), padding)


MAPPINGS = {
    "deform_conv2d": [
        NodeMapping([""], "DeformConv", _standard),
        NodeMapping(OPEN_MMLAB_DOMAINS, "MMCVModulatedDeformConv2d", _modulated),
        NodeMapping(OPEN_MMLAB_DOMAINS, "MMCVDeformConv2d", _plain),
        NodeMapping(NVIDIA_DOMAINS, "ModulatedDeformConv2d", _modulated),
        NodeMapping(NVIDIA_DOMAINS, "ModulatedDeformableConv2dTRT", _modulated),
        NodeMapping(NVIDIA_DOMAINS, "ModulatedDeformableConv2dTRT2", _modulated),
    ],
}
