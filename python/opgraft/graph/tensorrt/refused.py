"""Rewrites forms of standard nodes that every TensorRT refuses, as other standard nodes."""

import onnx_ir as ir

from opgraft.graph.bodies import standard_opset
from opgraft.graph.builder import Builder
from opgraft.graph.edits import Editor
from opgraft.graph.functions import inline, own_functions
from opgraft.graph.inference import Inference
from opgraft.graph.int32_biases import dequantize_biases
from opgraft.graph.nodes import all_nodes, is_custom

_SEARCHES = ("ArgMax", "ArgMin")


def rewrite_refused_forms(model: ir.Model) -> None:
    """Functions with such nodes are inlined, since a node's form may depend on the call."""
    own, kinds = own_functions(model), (*_SEARCHES, "DequantizeLinear")
    if any(node.op_type in kinds for function in own for node in function.all_nodes()):
        inline(model, own.__contains__)
    dequantize_biases(model)
    search_vectors_as_matrices(model)


def search_vectors_as_matrices(model: ir.Model) -> list[ir.Node]:
    """Adds an axis to the input of each ArgMax and ArgMin of a vector. Returns the old nodes.

    The parser makes a TopK layer of them, which needs two axes.
    """
    if not any(node.op_type in _SEARCHES for node in all_nodes(model)):
        return []
    inference, editor = Inference(model), Editor(model)
    nodes = [
        node
        for node in inference.walk(model.graph)
        if node.op_type in _SEARCHES and not is_custom(node) and inference[node.inputs[0]].rank == 1
    ]
    for node in nodes:
        g = Builder(standard_opset(model))
        attributes = {name: each.value for name, each in node.attributes.items()} | {"axis": 1}
        [index] = g.node(node.op_type, [g.unsqueezed(node.inputs[0], [0])], attributes)
        result = g.squeezed(index, [0])
        editor.replace(node, g.nodes, [result])
    return nodes
