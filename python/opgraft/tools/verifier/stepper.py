"""Runs a model node by node, and keeps only the values that later nodes need."""

import collections
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import onnx_ir as ir

from opgraft._core import Error
from opgraft.graph.nodes import inputs_and_captures, label
from opgraft.runtimes.node_runner import NodeRunner, widened


class Step(NamedTuple):
    node: ir.Node
    inputs: dict[ir.Value, Any]
    outputs: dict[str, Any]


def steps(model: ir.Model, feeds: Mapping[str, Any], *runners: NodeRunner) -> Iterator[Step]:
    """Runs the nodes in order, each on the first of `runners` that can run it, and yields each."""
    graph = model.graph
    live = {value: feeds[value.name or ""] for value in graph.inputs if value.name in feeds}
    uses = collections.Counter(value for node in graph for value in inputs_and_captures(node))
    for node in graph:
        inputs = {}
        for value in inputs_and_captures(node):
            if value not in live and value.const_value is None:
                raise Error(f"{label(node)} reads {value.name!r} before any node has made it")
            inputs[value] = live[value] if value in live else _weights(value)
            uses[value] -= 1
            if not uses[value]:
                live.pop(value, None)
        named = [value for value in node.outputs if value.name]
        outputs = dict(zip(named, _run(node, inputs, runners), strict=True))
        live |= {value: array for value, array in outputs.items() if uses[value]}
        yield Step(node, inputs, {value.name or "": array for value, array in outputs.items()})


def _weights(value: ir.Value) -> Any:
    assert value.const_value is not None
    array = value.const_value.numpy()
    if isinstance(value.const_value, ir.ExternalTensor):
        array = array.copy()
        value.const_value.release()
    return array


def _run(node: ir.Node, inputs: Mapping[ir.Value, Any], runners: tuple[NodeRunner, ...]) -> Any:
    try:
        return runners[0].run(node, inputs)
    except Error as error:
        if runners[1:]:
            return _run(node, inputs, runners[1:])
        raise Error(f"{label(node)} ({node.op_type}) does not run: {error}") from error


class Baseline:
    """The values of a model in fp32 and standard ONNX, computed on demand."""

    def __init__(self, model: ir.Model, feeds: Mapping[str, Any], wanted: Collection[str]) -> None:
        """A custom node that has no standard form runs its kernel in the baseline too."""
        wide = {name: widened(array) for name, array in feeds.items()}
        self._steps = steps(model, wide, NodeRunner(model, as_reference=True), NodeRunner(model))
        self._made = {value.name for node in model.graph for value in node.outputs}
        self._wanted = wanted
        self._ready: dict[str, Any] = {}

    def take(self, name: str) -> Any:
        """Returns a wanted value, only once. Returns None if no node of the model produces it."""
        if name not in self._made:
            return None
        self._made.remove(name)
        while name not in self._ready:
            outputs = next(self._steps).outputs
            self._ready |= {key: array for key, array in outputs.items() if key in self._wanted}
        return self._ready.pop(name)
