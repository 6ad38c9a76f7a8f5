"""Prepares a model for ONNX Runtime's TensorRT provider, which looks for plugins in one domain."""

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedFunctionsPass

from opgraft.base.op import Op, find
from opgraft.graph.nodes import PLUGIN_DOMAIN, all_nodes, is_custom, name_of
from opgraft.graph.tensorrt.misread import spell_out_portably


def move_to_plugin_domain(model: ir.Model) -> list[Op]:
    """Moves the nodes of ops with CUDA kernels, and returns those ops."""
    moved = {}
    for node in filter(is_custom, all_nodes(model)):
        op = find(name_of(node))
        if op is not None and "cuda" in op.schema.devices and node.graph is not None:
            node.attributes.add(ir.AttrString("plugin_namespace", op.name.domain))
            node.attributes.add(ir.AttrString("plugin_version", str(op.name.version)))
            node.domain = PLUGIN_DOMAIN
            node.graph.opset_imports[PLUGIN_DOMAIN] = model.opset_imports[PLUGIN_DOMAIN] = 1
            moved[op.name] = op
    RemoveUnusedFunctionsPass()(model)
    spell_out_portably(model)
    return list(moved.values())
