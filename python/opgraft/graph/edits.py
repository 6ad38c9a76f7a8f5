"""Graph edits that the passes share. They all preserve existing names."""

import contextlib
import gc
import itertools
from collections.abc import Iterable, Iterator, Sequence

import onnx_ir as ir

from opgraft.graph.inference import Inference
from opgraft.graph.nodes import all_nodes, inputs_and_captures, is_overridable


@contextlib.contextmanager
def gc_paused() -> Iterator[None]:
    """Pauses the garbage collector, which would scan a growing graph repeatedly to no effect."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Editor:
    def __init__(self, model: ir.Model) -> None:
        self._model = model
        self._numbers = itertools.count()
        nodes = list(all_nodes(model))
        self._taken = {node.name for node in nodes}
        self._taken |= {value.name for node in nodes for value in node.outputs}
        for graph in model.graphs():
            self._taken |= {value.name for value in graph.inputs} | set(graph.initializers)

    def fresh_name(self, stem: str | None) -> str:
        return next(name for n in self._numbers if (name := f"{stem}_{n}") not in self._taken)

    def free_name(self, name: str) -> str:
        """Returns `name` itself, unless the model has it already."""
        name = self.fresh_name(name) if name in self._taken else name
        self._taken.add(name)
        return name

    def replace(self, node: ir.Node, nodes: Sequence[ir.Node], outputs: Sequence[ir.Value]) -> None:
        """Replaces `node` with `nodes`, and removes the nodes and weights that become unused.

        `outputs` has a value for each of the node's outputs, or for each that is not omitted.
        """
        graph, inputs = node.graph, inputs_and_captures(node)
        assert graph is not None
        stem = node.name or next(filter(None, (value.name for value in node.outputs)), node.op_type)
        for new in nodes:
            new.name = new.name or self.fresh_name(stem)
            for value in new.outputs:
                value.name = self.fresh_name(stem)
        replaced = [x for x in node.outputs if x.name != "" or len(outputs) == len(node.outputs)]
        pairs = {old: x for old, x in zip(replaced, outputs, strict=True) if old.name != ""}
        for old, value in pairs.items():
            value.metadata_props.update(old.metadata_props)
            value.doc_string = old.doc_string
        ir.convenience.replace_nodes_and_values(
            graph, node, [node], nodes, [*pairs], [*pairs.values()]
        )
        self._remove_unused(inputs)

    def _remove_unused(self, values: Iterable[ir.Value]) -> None:
        pending = list(values)
        while pending:
            value = pending.pop()
            graph, producer = value.graph, value.producer()
            if graph is None or _is_needed(value) or is_overridable(self._model, value):
                continue
            if value.is_initializer():
                graph.initializers.pop(value.name or "")
                if value.is_graph_input():
                    graph.inputs.remove(value)
            elif producer is not None and not any(map(_is_needed, producer.outputs)):
                pending += inputs_and_captures(producer)
                graph.remove(producer, safe=True)


def _is_needed(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()


def remove_unused_opsets(model: ir.Model) -> None:
    """Unlike onnx-ir's pass, this keeps the imports that only the model's functions use."""
    used = {"", *(node.domain for node in all_nodes(model)), *(key[0] for key in model.functions)}
    if used & model.opset_imports.keys():  # A model without any import does not load.
        for domain in model.opset_imports.keys() - used:
            del model.opset_imports[domain]


def discard(nodes: Iterable[ir.Node]) -> None:
    """Detaches nodes that were built but never inserted from their inputs."""
    for node in nodes:
        for index in range(len(node.inputs)):
            node.replace_input_with(index, None)


def inherit(new: ir.Node, old: ir.Node, inference: Inference) -> None:
    """Copies the old node's name and metadata to the new one, and records inferred types."""
    new.name, old.name, new.doc_string = old.name, None, old.doc_string
    new.metadata_props.update(old.metadata_props)
    # The function body depends on these, and other tools cannot infer them.
    for value in filter(None, (*new.inputs, *new.outputs)):
        if value.type is None and (dtype := inference[value].dtype):
            value.dtype = dtype
        if value.shape is None and value.type is not None:
            value.shape = inference[value].shape()
