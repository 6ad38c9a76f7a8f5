"""Puts bundled ops in place of the sorts and scatters that one version of TensorRT gets wrong."""

from typing import NamedTuple

import onnx_ir as ir

from opgraft.graph.functions import inline, own_functions
from opgraft.graph.graft import graft_nodes
from opgraft.graph.nodes import all_nodes, label, node_name
from opgraft.graph.tensorrt.blockers import ROWS, Blocker, survey
from opgraft.graph.tensorrt.target import Target

_TYPES = {"Unique", *(x for row in ROWS if row.has_bundled_op for x in row.operators.split())}


class Grafted(NamedTuple):
    node: ir.Node
    """The old node, which has left the graph."""
    label: str
    detail: str


def graft_blockers(model: ir.Model, target: Target) -> list[Grafted]:
    """Changes the model in place. A node that the target computes correctly stays."""
    if target.is_rtx or not any(node.op_type in _TYPES for node in all_nodes(model)):
        return []
    blockers = _blockers(model, target)
    own = own_functions(model)
    if any(node in blockers for function in own for node in function.all_nodes()):
        inline(model, own.__contains__)  # The node's form may depend on the call.
        blockers = _blockers(model, target)
    if not blockers:
        return []
    names = {node: (node_name(node), label(node)) for node in blockers}
    ops = {each.where: each.op for each in graft_nodes(model, blockers) if each.grafted}
    return [
        Grafted(node, text, f"as {ops[name]}, since {blockers[node].cause}")
        for node, (name, text) in names.items()
        if name in ops
    ]


def _blockers(model: ir.Model, target: Target) -> dict[ir.Node, Blocker]:
    return {each.node: each for each in survey(model, target) if each.has_bundled_op}
