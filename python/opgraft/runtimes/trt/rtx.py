"""The standard ONNX nodes that TensorRT-RTX cannot build."""

import onnx_ir as ir

from opgraft.graph.nodes import all_nodes

# The parser turns these into plugin layers, on which TensorRT-RTX aborts the process.
PLUGIN_BACKED = ("RoiAlign", "DeformConv")


def unsupported_node(model: ir.Model) -> str | None:
    """Describes the first node that TensorRT-RTX is known to lack, or returns None."""
    for node in all_nodes(model):
        if node.op_type in (*PLUGIN_BACKED, "NonMaxSuppression", "Unique"):
            return node.op_type
        reduction = node.attributes.get("reduction")
        if node.op_type == "ScatterElements" and reduction and reduction.value != "none":
            return "a ScatterElements with a reduction"
    return None
