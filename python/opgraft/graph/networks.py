"""Applies the mappings for networks whose nodes cannot be replaced one at a time."""

from collections.abc import Sequence

import onnx_ir as ir

from opgraft._core import Error
from opgraft.base.graft_policy import Decision, Policy
from opgraft.base.mappings import THIRD_PARTY, leave, take
from opgraft.base.op import Op, find
from opgraft.graph.nodes import name_of, node_name


def graft_networks(
    model: ir.Model, ops: Sequence[Op], policy: Policy
) -> tuple[ir.Model, list[Decision], set[str]]:
    """Returns the model or a rewritten copy, the decisions, and the ops that may have new nodes."""
    decisions, used = [], set()
    offered = [(op, each) for op in ops for each in op.network_mappings()]
    for op, mapping in offered:
        nodes = [
            node
            for node in model.graph
            if node.op_type in mapping.op_types and node.domain in mapping.domains
        ]
        # As for single nodes, a function or a loaded op of the same name comes first.
        if not nodes or any(
            x.op_identifier() in model.functions or find(name_of(x)) for x in nodes
        ):
            continue
        if (advice := policy.decide(op, THIRD_PARTY)).take:
            try:
                note = mapping.convert(copy := model.clone())
            except Error as error:
                advice = leave(str(error))
            else:
                model, advice = copy, take("; ".join(filter(None, [advice.why, note])))
                used |= {str(each.name) for each in mapping.ops}
        decisions += [
            Decision(node_name(node), name_of(node).qualified, str(op.name), *advice)
            for node in nodes
        ]
    return model, decisions, used
