"""Makes an export of a padded twin return its unused rows too, and their counts."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from opgraft._core import Error
from opgraft.graph.bodies import standard_opset
from opgraft.graph.builder import INT32, Builder
from opgraft.graph.edits import Editor
from opgraft.graph.nodes import all_nodes, label
from opgraft.graph.patterns import producer

_VIEWS = ("Cast", "Reshape", "Squeeze", "Transpose")


class Padding(NamedTuple):
    """Where an output is padded, and the position of its count among the outputs."""

    axis: int
    count_at: int


def keep_padding(model: ir.Model) -> list[Padding | None]:
    """Returns an item for each of the model's own outputs.

    The twin's last step for each result is `Gather(padded, NonZero(is_used))`, which goes.
    """
    graph, editor, g = model.graph, Editor(model), Builder(standard_opset(model))
    named: dict[ir.Value, str | None] = {}
    counted: dict[ir.Value, list[str]] = {}
    paddings: list[Padding | None] = [None] * len(graph.outputs)
    for index, output in enumerate(list(graph.outputs)):
        gather = producer(_source(output, "Identity"), "Gather")
        found = gather and producer(_source(gather.inputs[1], *_VIEWS), "NonZero")
        if gather and found and (padded := gather.inputs[0]) and (is_used := found.inputs[0]):
            graph.outputs[index] = whole = g.Identity(padded)
            whole.type, whole.shape, named[whole] = output.type, padded.shape, output.name
            counted.setdefault(is_used, []).append(output.name or "")
            count_at = len(paddings) + list(counted).index(is_used)
            paddings[index] = Padding(gather.attributes.get_int("axis", 0), count_at)
            output.name = editor.fresh_name(output.name)
    taken = {value.name for value in (*graph.inputs, *graph.outputs)} | set(named.values())
    for index, (is_used, outputs) in enumerate(counted.items()):
        count = g.ReduceSum(g.Cast(is_used, to=INT32))
        count.dtype, count.shape = ir.DataType.INT32, ir.Shape([1])
        count.doc_string = f"The number of used rows in {', '.join(outputs)}"
        named[count] = name = "count" if len(counted) == 1 else f"count_{index}"
        if name in taken:
            raise Error(f"fixed_size adds the output {name!r}, but the model has that name")
        graph.outputs.append(count)

    for value in (x for node in graph for x in node.outputs if x.name in named.values()):
        value.name = editor.fresh_name(value.name)
    for node in g.nodes:
        node.name = editor.fresh_name("padded")
        node.outputs[0].name = named.get(node.outputs[0], node.name)
    graph.extend(g.nodes)
    passes.RemoveUnusedNodesPass()(model)
    for node in all_nodes(model):
        if node.op_type == "NonZero":
            raise Error(f"fixed_size cannot remove {label(node)}, a NonZero")
    return paddings


def used_rows(
    outputs: Sequence[np.ndarray], paddings: Sequence[Padding | None]
) -> list[np.ndarray]:
    """Returns the model's own outputs, as it gives them without padding."""
    return [
        x if each is None else x.take(range(outputs[each.count_at].item()), each.axis)
        for x, each in zip(outputs, paddings, strict=False)
    ]


def _source(value: ir.Value | None, *op_types: str) -> ir.Value | None:
    while node := producer(value, *op_types):
        value = node.inputs[0]
    return value
