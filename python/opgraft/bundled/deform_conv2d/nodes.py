"""The nodes that deform_conv2d can replace. Weight and offset groups follow from the shapes."""

from collections.abc import Sequence

import onnx_ir as ir

from opgraft.base.mappings import (
    FASTER_THAN_ONNX_RUNTIME,
    THIRD_PARTY,
    Inexact,
    NodeMapping,
    NodeMatch,
    take,
)
from opgraft.bundled.common.node_reading import (
    NVIDIA_DOMAINS,
    OPEN_MMLAB_DOMAINS,
    attribute,
    typed_inputs,
)
from opgraft.bundled.deform_conv2d import deform_conv2d
from opgraft.graph.builder import Builder
from opgraft.graph.inference import Inference

IMPRECISE_PLUGIN = take("TensorRT runs it on a plugin that computes positions in fp16")


def _standard(node: ir.Node, graph: Builder, inference: Inference) -> NodeMatch:
    x, weight, offset = typed_inputs(node, inference, 3)
    if (rank := inference[x].rank or inference[weight].rank) != 4:
        raise Inexact(f"the op takes 4 axes, got {rank or 'an unknown number'}")
    outputs = graph.call(
        deform_conv2d,
        [x, offset, weight, *node.inputs[3:]],
        stride=attribute(node, "strides", [1, 1]),
        padding=attribute(node, "pads", [0, 0]),
        dilation=attribute(node, "dilations", [1, 1]),
    )
    return NodeMatch(
        outputs, {"tensorrt": IMPRECISE_PLUGIN, "onnxruntime": FASTER_THAN_ONNX_RUNTIME}
    )


def _custom(
    node: ir.Node, graph: Builder, inputs: Sequence[ir.Value | None], padding: list[int]
) -> NodeMatch:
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
    return _custom(node, graph, [x, offset, weight, bias, mask], attribute(node, "padding", [0, 0]))


def _plain(node: ir.Node, graph: Builder, inference: Inference) -> NodeMatch:
    padding = attribute(node, "padding", [0, 0])
    if len(padding) == 4:  # Top, bottom, left, right.
        padding = padding[::2] + padding[1::2]
    return _custom(node, graph, typed_inputs(node, inference, 3), padding)


MAPPINGS = [
    NodeMapping([""], "DeformConv", _standard),
    NodeMapping(OPEN_MMLAB_DOMAINS, "MMCVModulatedDeformConv2d", _modulated),
    NodeMapping(OPEN_MMLAB_DOMAINS, "MMCVDeformConv2d", _plain),
    NodeMapping(NVIDIA_DOMAINS, "ModulatedDeformConv2d", _modulated),
]
