"""Makes a sparse network's time follow its counts rather than its capacities.

A convolution takes in the norm, the residual and the activation after it, which would run over
every row. And where no node reads the padding, the ops stop writing it.
"""

import functools

import numpy as np
import onnx_ir as ir

from opgraft.base.mappings import everywhere, take_for_speed
from opgraft.base.op import Op
from opgraft.bundled.common.folding import inference_norm_after, layer_arrays, with_norm
from opgraft.bundled.sparse_conv import sparse_conv, sparse_neighbours, sparse_output_sites
from opgraft.bundled.sparse_conv.padding_use import is_padding_unread
from opgraft.graph.builder import Builder
from opgraft.graph.fusion import Fusion, FusionMatch
from opgraft.graph.inference import Inference
from opgraft.graph.nodes import given_inputs, read_node
from opgraft.graph.patterns import only_consumer

_ADVICE = everywhere(take_for_speed("it then works on the rows in use alone"))


def _fuse_convolution(node: ir.Node, graph: Builder, inference: Inference) -> FusionMatch | None:
    read = read_node(sparse_conv, node)
    features, weight, neighbours, count, bias, residual = [*given_inputs(node, read), None, None][
        :6
    ]
    # The nodes that are taken in would have changed the padding too.
    if not is_padding_unread(node.outputs[0], count):
        return None
    last, slope = node, read.values["negative_slope"]
    if slope == 1 and residual is None:
        if (norm := inference_norm_after(node.outputs[0])) and (
            folded := _folded(weight, bias, norm, inference)
        ):
            last, (weight, bias) = norm, map(graph.constant, folded)
        if (add := only_consumer(last.outputs[0], "Add")) and (
            other := _residual(add, last.outputs[0], inference)
        ):
            last, residual = add, other
    if slope == 1 and (activation := only_consumer(last.outputs[0], "Relu", "LeakyRelu")):
        is_leaky = activation.op_type == "LeakyRelu"
        last, slope = activation, activation.attributes.get_float("alpha", 0.01) if is_leaky else 0
    if last is node and not read.values["fill_padding"]:
        return None
    inputs = [features, weight, neighbours, count, bias, residual]
    outputs = graph.call(sparse_conv, inputs, negative_slope=float(slope), fill_padding=False)
    return FusionMatch(outputs, _ADVICE, last)


def _folded(
    weight: ir.Value | None, bias: ir.Value | None, norm: ir.Node, inference: Inference
) -> list[np.ndarray] | None:
    if (arrays := layer_arrays([weight, bias, *norm.inputs[1:]], inference)) is None:
        return None
    with np.errstate(all="ignore"):
        folded = [each.astype(arrays[0].dtype) for each in with_norm(arrays, norm)]
    return folded if all(np.isfinite(each).all() for each in folded) else None


def _residual(add: ir.Node, own: ir.Value, inference: Inference) -> ir.Value | None:
    """Returns the sum's other term, unless the sum broadcasts either of the two."""
    other = next((each for each in add.inputs if each is not own), None)
    if other is None or len(theirs := inference[other].dims or ()) != 2:
        return None
    ours = inference[own].dims or ()
    has_our_shape = list(ours) == list(theirs) and None not in theirs
    return other if has_our_shape else None


def _skip_padding(op: Op, node: ir.Node, graph: Builder, _: Inference) -> FusionMatch | None:
    attributes = read_node(op, node).values
    if len(node.outputs) != len(op.schema.outputs) or not attributes["fill_padding"]:
        return None
    count = node.inputs[3] if op is sparse_neighbours else node.outputs[1]
    if not all(is_padding_unread(each, count) for each in node.outputs if each is not count):
        return None
    outputs = graph.call(op, node.inputs, **{**attributes, "fill_padding": False})
    return FusionMatch(outputs, _ADVICE)


FUSIONS = {
    "sparse_conv": [Fusion(sparse_conv, _fuse_convolution, needs_graft=False)],
    **{
        op.name.name: [Fusion(op, functools.partial(_skip_padding, op), needs_graft=False)]
        for op in (sparse_neighbours, sparse_output_sites)
    },
}
