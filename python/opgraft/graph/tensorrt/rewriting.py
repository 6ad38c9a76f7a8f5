"""The node-by-node rewrite loop that the passes for TensorRT 8 share."""

from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir

from opgraft._core import Error
from opgraft.graph.builder import Builder
from opgraft.graph.edits import Editor, discard
from opgraft.graph.inference import Inference
from opgraft.graph.nodes import label
from opgraft.graph.tensorrt.version import Version

# Builds a node's replacement and returns its outputs, or None to keep the node. It raises an Error
# for a node that cannot be converted.
Rule = Callable[[ir.Node, Builder, Inference], Sequence[ir.Value] | None]
_MAX_LISTED = 5


def rewrite(model: ir.Model, version: Version, opset: int, rule: Rule) -> None:
    """Applies the rule to every node, and raises one error for all that it refuses."""
    inference, editor = Inference(model), Editor(model)
    problems = []
    for node in inference.walk(model.graph):
        graph = Builder(opset)
        try:
            outputs = rule(node, graph, inference)
        except Error as error:
            problems.append(f"{label(node)} ({node.op_type}): {error}")
            outputs = None
        if outputs is None:
            discard(graph.nodes)
            continue
        facts = [inference[value] for value in node.outputs]
        editor.replace(node, graph.nodes, outputs)
        for value, fact in zip(outputs, facts, strict=True):
            inference.learn(value, fact)
    refuse(version, problems)


def refuse(version: Version, problems: Sequence[str]) -> None:
    if problems:
        more = len(problems) - _MAX_LISTED
        listed = [*problems[:_MAX_LISTED], *([f"and {more} more"] if more > 0 else [])]
        raise Error(f"{version} cannot take {'; '.join(listed)}")


def known_dtype(value: ir.Value | None, inference: Inference) -> ir.DataType:
    if (dtype := inference[value].dtype) is None:
        raise Error("the types of its inputs must be known")
    return dtype


def known_rank(value: ir.Value | None, inference: Inference) -> int:
    if (rank := inference[value].rank) is None:
        raise Error("the rank of its input must be known")
    return rank


def copy_node(
    node: ir.Node, graph: Builder, inputs: Sequence[Any], **attributes: Any
) -> Sequence[ir.Value]:
    """Adds a node of the same type and name, with only these inputs and attributes."""
    outputs = graph.node(node.op_type, inputs, attributes, len(node.outputs))
    graph.nodes[-1].name, node.name = node.name, None
    return outputs


def input_at(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None
