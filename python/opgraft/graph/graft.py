"""Replaces standard and third-party ONNX nodes with ops, using the ops' own mappings."""

import collections
from collections.abc import Collection, Sequence

import onnx.defs
import onnx_ir as ir

from opgraft._core import Error
from opgraft.base.graft_policy import Choices, Decision, Policy
from opgraft.base.mappings import Advice, NodeMapping, NodeMatch, leave, only_if_needed
from opgraft.base.op import Op, find, loaded_ops
from opgraft.graph import foreign
from opgraft.graph.bodies import renew_bodies, standard_opset
from opgraft.graph.builder import Builder
from opgraft.graph.constant_folding import is_folded_by_runtimes
from opgraft.graph.edits import Editor, discard, gc_paused, inherit, remove_unused_opsets
from opgraft.graph.functions import inline, own_functions
from opgraft.graph.fusion import fuse, fusions_of, with_grown_ops
from opgraft.graph.inference import Inference
from opgraft.graph.needs import record_needs
from opgraft.graph.networks import graft_networks
from opgraft.graph.node_reading import ANY_DOMAIN
from opgraft.graph.nodes import all_nodes, domain_of, is_custom, name_of, node_name

TARGETS = ("tensorrt", "onnxruntime")
_CONSTANT = "its inputs are constant, so the runtime computes it once while loading"
STANDARD_ONNX = "standard ONNX"
# By domain and type of node. A mapping without an op gives standard nodes only.
_Candidates = list[tuple[Op | None, NodeMapping]]
_Mappings = dict[tuple[str, str], _Candidates]


@gc_paused()
def graft_model(
    model: ir.Model,
    target: str = "tensorrt",
    ops: list[str] | None = None,
    only_custom: bool = False,
    choices: Choices | None = None,
) -> tuple[ir.Model, list[Decision]]:
    """Gives a grafted copy, which shares the weights, and a decision for each candidate node."""
    candidates = [
        op for op in loaded_ops() if op.node_mappings() or op.network_mappings() or fusions_of(op)
    ]
    policy = Policy(target, TARGETS, with_grown_ops(ops), candidates, choices)
    model, of_networks, network_ops = graft_networks(model, candidates, policy)
    offered: _Candidates = [(op, each) for op in candidates for each in op.node_mappings()]
    offered += [(None, each) for each in foreign.MAPPINGS if policy.takes_rewrites]
    whole, single = _mappings_for(model, offered, only_custom)

    def graft_all(copy: ir.Model) -> list[Decision]:
        return [each for kind in (whole, single) if kind for each in _graft(copy, kind, policy)]

    decisions = graft_all(result := model.clone())
    # Inside a function, types and attributes depend on the caller, so it has to be inlined.
    if to_inline := _functions_with_candidates(model, single):
        inline(inlined := model.clone(), lambda function: function.identifier() in to_inline)
        decisions, outside = graft_all(inlined), decisions
        if sum(each.grafted for each in decisions) > sum(each.grafted for each in outside):
            result = inlined
    decisions = of_networks + decisions
    if not only_custom:
        decisions += fuse(result, policy)
    if not any(each.grafted for each in decisions):
        return model, decisions
    renew_bodies(result, {each.op for each in decisions if each.grafted} | network_ops)
    remove_unused_opsets(result)
    record_needs(result)
    return result, decisions


def graft_nodes(model: ir.Model, nodes: Collection[ir.Node]) -> list[Decision]:
    """Grafts just these nodes, in place and whatever the advice. It adds no function bodies."""
    candidates = [op for op in loaded_ops() if op.node_mappings()]
    offered: _Candidates = [(op, each) for op in candidates for each in op.node_mappings()]
    _, single = _mappings_for(model, offered, only_custom=False)
    return _graft(model, single, Policy(TARGETS[0], TARGETS, ["all"], candidates), nodes)


def _mappings_for(
    model: ir.Model, offered: _Candidates, only_custom: bool
) -> tuple[_Mappings, _Mappings]:
    """Returns the mappings for subgraphs, which need their own pass, and those for single nodes."""
    present = {node.op_type for node in all_nodes(model)}
    whole: _Mappings = collections.defaultdict(list)
    single: _Mappings = collections.defaultdict(list)
    for op, mapping in offered:
        if mapping.swallows and mapping.swallows not in present:
            continue
        kind = whole if mapping.swallows else single
        for domain in mapping.domains:
            if not (only_custom and onnx.defs.has(mapping.op_type, domain)):
                kind[domain, mapping.op_type].append((op, mapping))
    return whole, single


def _key(node: ir.Node) -> tuple[str, str]:
    return domain_of(node), node.op_type


def _candidates_for(node: ir.Node, model: ir.Model, mappings: _Mappings) -> _Candidates:
    """A mapping for any domain yields to a function or a loaded op of the node's own name."""
    if found := mappings.get(_key(node)):
        return found
    found = mappings.get((*ANY_DOMAIN, node.op_type), [])
    is_defined = bool(found) and (node.op_identifier() in model.functions or find(name_of(node)))
    return [] if is_defined else found


def _functions_with_candidates(model: ir.Model, mappings: _Mappings) -> set[ir.OperatorIdentifier]:
    callers = collections.defaultdict(list)
    pending = []
    for function in own_functions(model):
        if function.identifier()[:2] in mappings:
            continue
        for node in ir.traversal.RecursiveGraphIterator(function):
            callers[node.op_identifier()].append(function.identifier())
            pending += [function.identifier()] if _candidates_for(node, model, mappings) else []
    found = set()
    while pending:
        if (identifier := pending.pop()) not in found:
            found.add(identifier)
            pending += callers[identifier]
    return found


def _decide(policy: Policy, op: Op | None, match: NodeMatch) -> Advice:
    return match.advice[policy.target] if op is None else policy.decide(op, match.advice)


def _in_declared_types(
    node: ir.Node, outputs: Sequence[ir.Value], graph: Builder, inference: Inference
) -> list[ir.Value]:
    """An exporter declares the types of its Python stand-in, such as int64 for a plugin's int32."""
    results = list(outputs)
    for index, (old, new) in enumerate(zip(node.outputs, outputs, strict=False)):
        declared, found = old.dtype, inference[new].dtype
        if not declared or not found or declared == found:
            continue
        is_same_kind = declared.is_integer() == found.is_integer()
        if is_same_kind or (old.is_graph_output() and found.is_integer()):
            results[index] = graph.Cast(new, to=int(declared))
            inference.infer(graph.nodes[-1])
        else:  # The declaration was copied from an input, and later nodes expect the true type.
            old.type = ir.TensorType(found)
    return results


def _graft(
    model: ir.Model, mappings: _Mappings, policy: Policy, only: Collection[ir.Node] | None = None
) -> list[Decision]:
    inference, editor = Inference(model), Editor(model)
    decisions = []
    constant: set[ir.Node] = set()
    for node in inference.walk(model.graph):
        if is_folded_by_runtimes(node, inference, constant):
            constant.add(node)
        if only is not None and node not in only:
            continue
        source = "::".join(filter(None, _key(node)))
        for op, mapping in _candidates_for(node, model, mappings):
            graph = Builder(standard_opset(model))
            try:
                match = mapping.convert(node, graph, inference)
                for new in graph.nodes:
                    inference.infer(new)
                if match is not None and node in constant:
                    match.advice = only_if_needed(match.advice, _CONSTANT)
                advice = None if match is None else _decide(policy, op, match)
            except Error as error:
                match, advice = None, leave(str(error))
            if advice is not None:
                result = STANDARD_ONNX if op is None else str(op.name)
                decisions.append(Decision(node_name(node), source, result, *advice))
            if match is None or advice is None or not advice.take:
                discard(graph.nodes)
                continue
            if is_custom(node):
                match.outputs = _in_declared_types(node, match.outputs, graph, inference)
            for new in filter(is_custom, graph.nodes):
                model.opset_imports.setdefault(new.domain, 1)
                inherit(new, node, inference)
            facts = [inference[value] for value in match.outputs]
            editor.replace(node, graph.nodes, match.outputs)
            for value, fact in zip(match.outputs, facts, strict=True):
                inference.learn(value, fact)
            break
    return decisions
