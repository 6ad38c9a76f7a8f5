"""What the fusion does to constant weights: it merges convolutions, and folds scales and norms."""

from collections.abc import Collection, Sequence

import numpy as np
import onnx_ir as ir

from opgraft.base.mappings import Inexact
from opgraft.bundled.common.folding import inference_norm_after, layer_arrays, with_norm
from opgraft.bundled.deform_conv2d.channels import Channel
from opgraft.graph.builder import Builder
from opgraft.graph.inference import Inference
from opgraft.graph.patterns import producer


def merged_convolution(
    graph: Builder, inference: Inference, channels: Sequence[Channel], users: Collection[ir.Node]
) -> ir.Value | None:
    """Adds one Conv that makes just these channels, if their sources are alike Convs on one input.

    Their results must reach nothing but `users`, or the old Convs would stay as well.
    """
    weights, forms = {}, []
    for source in dict.fromkeys(each.source for each in channels):
        conv = producer(source, "Conv")
        if conv is None or conv.attributes.get_int("group", 1) != 1 or _escapes(source, users):
            return None
        if (arrays := layer_arrays(conv.inputs[1:], inference)) is None:
            return None
        weights[source] = arrays
        attributes = {name: each.value for name, each in conv.attributes.items()}
        forms.append((conv.inputs[0], attributes, arrays[0].shape[1:]))
    if any(form != forms[0] for form in forms):
        return None
    rows = [np.stack([weights[x.source][part][x.number] for x in channels]) for part in (0, 1)]
    return graph.Conv(forms[0][0], *rows, **forms[0][1])


def _escapes(source: ir.Value, users: Collection[ir.Node]) -> bool:
    pending, seen = [source], set[ir.Node]()
    while pending:
        value = pending.pop()
        nodes = {each for each in value.consumers() if each.op_type != "Shape"} - seen
        if value.is_graph_output() or any(each not in users for each in nodes):
            return True
        seen |= nodes
        pending += [x for each in nodes if each.op_type != "deform_conv2d" for x in each.outputs]
    return False


def norm_after(
    node: ir.Node, weight: ir.Value | None, bias: ir.Value | None, inference: Inference
) -> ir.Node | None:
    """Returns the BatchNormalization that follows the node, if it can be folded into it."""
    if (norm := inference_norm_after(node.outputs[0])) is None:
        return None
    arrays = layer_arrays([weight, bias, *norm.inputs[1:]], inference)
    # Folding would round 16-bit weights a second time.
    return norm if arrays and arrays[0].dtype == np.float32 else None


def folded(
    graph: Builder,
    inference: Inference,
    weight: ir.Value | None,
    bias: ir.Value | None,
    mask_scale: float,
    norm: ir.Node | None,
) -> tuple[ir.Value | None, ir.Value | None]:
    """Returns the weight and the bias, with a factor of the mask and a norm folded into them."""
    if norm is None and mask_scale == 1:
        return weight, bias
    if (
        arrays := layer_arrays([weight, bias, *norm.inputs[1:]] if norm else [weight], inference)
    ) is None:
        raise Inexact("its mask has a factor, and its weight is no constant to fold that into")
    filters = arrays[0].astype(np.float64)
    if norm is not None:
        filters, shift = with_norm(arrays, norm)
        bias = graph.constant(shift.astype(arrays[0].dtype))
    return graph.constant((filters * mask_scale).astype(arrays[0].dtype)), bias
