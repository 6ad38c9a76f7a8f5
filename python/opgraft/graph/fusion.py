"""Grows an op's node over the nodes around it, using the fused ops' own patterns.

A runtime cannot fuse across a custom node. So the arithmetic that prepares its inputs runs as
separate kernels, whose results are written and read again, unless the op takes that work in.
"""

import collections
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol, runtime_checkable

import onnx_ir as ir

from opgraft._core import Error
from opgraft.base.graft_policy import Decision, Policy
from opgraft.base.mappings import Advice, Inexact, leave
from opgraft.base.op import Op, OpName, loaded_ops
from opgraft.graph.bodies import standard_opset
from opgraft.graph.builder import Builder
from opgraft.graph.edits import Editor, discard, inherit
from opgraft.graph.inference import Inference, ValueInfo
from opgraft.graph.nodes import inputs_and_captures, is_custom, name_of, node_name


@dataclasses.dataclass
class FusionMatch:
    outputs: Sequence[ir.Value]
    """They replace the outputs of `last`."""
    advice: Mapping[str, Advice]
    """Maps each target to its advice."""
    last: ir.Node | None = None
    """The last consumer that is taken in. By default it is the op's own node."""


class Fusion(NamedTuple):
    grows: Op
    """The op whose nodes the pattern starts from."""
    convert: Callable[[ir.Node, Builder, Inference], FusionMatch | None]
    """Builds the replacement. It returns None if the pattern is absent, and raises `Inexact` for a
    near miss. Producers need no check for other users: they are removed only if they have none.
    """
    needs_graft: bool = True
    """If not, every export applies it. That suits an op that models call by themselves."""


@runtime_checkable
class _HasFusions(Protocol):
    def fusions(self) -> Sequence[Fusion]: ...


def fusions_of(op: Op) -> Sequence[Fusion]:
    return op.fusions() if isinstance(op, _HasFusions) else ()


def fused_ops() -> list[Op]:
    return [op for op in loaded_ops() if fusions_of(op)]


def with_grown_ops(names: Sequence[str] | None) -> list[str] | None:
    """Adds to the names of ops those that they grow from, which have to be grafted first."""
    if names is None:
        return None
    words = [names] if isinstance(names, str) else list(names)
    chosen = [op for op in fused_ops() if {op.name.name, op.name.qualified} & set(words)]
    return words + [each.grows.name.qualified for op in chosen for each in fusions_of(op)]


def fuse(model: ir.Model, policy: Policy | None) -> list[Decision]:
    """Changes the model in place. The caller renews the function bodies.

    Without a policy, it applies just the fusions that need no graft.
    """
    patterns: dict[OpName, list[tuple[Op, Fusion]]] = collections.defaultdict(list)
    for op in fused_ops():
        for fusion in fusions_of(op):
            if policy is not None or not fusion.needs_graft:
                patterns[fusion.grows.name].append((op, fusion))
    nodes = ir.traversal.RecursiveGraphIterator(model.graph)
    pending = collections.deque(x for x in nodes if is_custom(x) and name_of(x) in patterns)
    if not pending:
        return []
    inference, editor = Inference(model), Editor(model)
    _tell_image_sizes_apart(model, inference)
    list(inference.walk(model.graph))

    decisions = []
    while pending:
        if (node := pending.popleft()).graph is None:
            continue  # Another fusion has taken it in.
        for op, fusion in patterns[name_of(node)]:
            graph = Builder(standard_opset(model))
            try:
                if match := fusion.convert(node, graph, inference):
                    _require_no_other_users(node, match.last or node, graph.nodes)
                    for new in graph.nodes:
                        inference.infer(new)
                advice = None if match is None else _decide(policy, op, match)
            except Error as error:
                match, advice = None, leave(str(error))
            if advice is not None:
                source = str(fusion.grows.name)
                decisions.append(Decision(node_name(node), source, str(op.name), *advice))
            if match is None or advice is None or not advice.take:
                discard(graph.nodes)
                continue
            for new in filter(is_custom, graph.nodes):
                model.opset_imports.setdefault(new.domain, 1)
                inherit(new, node, inference)
                pending.append(new)  # It may grow further.
            facts = [inference[value] for value in match.outputs]
            editor.replace(match.last or node, graph.nodes, match.outputs)
            for value, fact in zip(match.outputs, facts, strict=True):
                inference.learn(value, fact)
            break
    return decisions


def _tell_image_sizes_apart(model: ir.Model, inference: Inference) -> None:
    """Exports often call every input's axes "height" and "width", although their sizes differ."""
    seen: set[int | str] = set()
    for index, value in enumerate(model.graph.inputs):
        dims = list(inference[value].dims or ())
        for axis, dim in enumerate(dims):
            if len(dims) >= 4 and axis >= 2 and isinstance(dim, str) and dim in seen:
                dims[axis] = f"input_{index}_axis_{axis}"
                inference.learn(value, ValueInfo(value.dtype, dims))
            seen.add(dim)


def _decide(policy: Policy | None, op: Op, match: FusionMatch) -> Advice:
    return match.advice["tensorrt"] if policy is None else policy.decide(op, match.advice)


def _require_no_other_users(node: ir.Node, last: ir.Node, new: Sequence[ir.Node]) -> None:
    """Raises unless replacing `last` leaves `node` unused. Otherwise its work would run twice."""
    pending, seen = [node], {node, last}
    while pending and node is not last:
        current = pending.pop()
        is_read = any(x in current.outputs for each in new for x in inputs_and_captures(each))
        is_output = any(value.is_graph_output() for value in current.outputs)
        if is_read or is_output or current.graph is not last.graph:
            raise Inexact("a value that the fused op would not write has other users")
        users = {user for value in current.outputs for user in value.consumers()} - seen
        seen |= users
        pending += users
