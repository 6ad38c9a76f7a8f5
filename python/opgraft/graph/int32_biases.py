"""Takes the int32 biases of a quantised model out from under their DequantizeLinear nodes."""

import numpy as np
import onnx_ir as ir

from opgraft.graph.builder import Builder
from opgraft.graph.edits import Editor
from opgraft.graph.inference import constant_of
from opgraft.graph.nodes import is_custom


def dequantize_biases(model: ir.Model) -> list[ir.Node]:
    """Stores each int32 constant under a DequantizeLinear as its result. Returns the old nodes.

    TensorRT takes a bias as floats, and quantises it itself.
    """
    nodes = [x for x in ir.traversal.RecursiveGraphIterator(model.graph) if is_stored_bias(x)]
    editor = Editor(model)
    for node in nodes:
        integers, scale, *zero = (x.numpy() for x in map(constant_of, node.inputs) if x is not None)
        shape = [1] * integers.ndim
        if scale.size > 1:
            shape[node.attributes.get_int("axis", 1)] = -1
        shifted = integers - zero[0].reshape(shape) if zero else integers
        values = shifted.astype(np.float32) * scale.reshape(shape).astype(np.float32)
        graph = Builder(opset=13)
        constant = graph.constant(values.astype(scale.dtype))
        editor.replace(node, graph.nodes, [constant])
    return nodes


def is_stored_bias(node: ir.Node) -> bool:
    if node.op_type != "DequantizeLinear" or is_custom(node):
        return False
    if node.attributes.get_int("block_size") or node.attributes.get_int("output_dtype"):
        return False
    tensors = [constant_of(value) for value in node.inputs if value is not None]
    stored = [each for each in tensors if each is not None]
    if len(stored) < max(len(tensors), 2) or stored[0].dtype != ir.DataType.INT32:
        return False
    shape, axis = stored[0].shape.numpy(), node.attributes.get_int("axis", 1)
    channels = shape[axis] if -len(shape) <= axis < len(shape) else 1
    return {each.size for each in stored[1:]} in ({1}, {channels})
