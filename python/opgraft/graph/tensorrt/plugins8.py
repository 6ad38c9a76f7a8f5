"""Rewrites each op's node into the form that its TensorRT 8 plugin takes. See docs/formats.md."""

import functools
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from opgraft import _core
from opgraft._core import Error
from opgraft.base.op import Op, find
from opgraft.graph.bodies import standard_opset
from opgraft.graph.builder import INT32, INT64, Builder
from opgraft.graph.edits import Editor
from opgraft.graph.inference import Inference, ValueInfo, constant_of, counters_of
from opgraft.graph.nodes import (
    PLUGIN_DOMAIN,
    SIZE_INPUTS,
    TENSORRT8_TYPES,
    all_nodes,
    given_inputs,
    is_custom,
    name_of,
    read_node,
)
from opgraft.graph.tensorrt.rewriting import rewrite
from opgraft.graph.tensorrt.types8 import NARROWED, Type, type_sources
from opgraft.graph.tensorrt.version import Version

_PLUGIN_TYPES = (Type.FLOAT, Type.FLOAT16, Type.INT8, Type.INT32, Type.INT64)
_FOLLOWS_NETWORK = 0


def convert_plugin_nodes(model: ir.Model, version: Version) -> None:
    editor = Editor(model)
    for node in filter(is_custom, all_nodes(model)):
        if op := find(name_of(node)):
            # The replacement may read an output that the model has left out.
            node.resize_outputs(max(len(node.outputs), len(op.schema.outputs)))
            for value in node.outputs:
                value.name = value.name or editor.fresh_name(node.op_type)
            model.opset_imports[PLUGIN_DOMAIN] = 1
    # In an all-fp32 model, the builder's FP16 flag decides the precision of the plugin's data.
    rule = functools.partial(_convert, has_fp16=Type.FLOAT16 in type_sources(model))
    rewrite(model, version, standard_opset(model), rule)


def plugin_signature(op: Op, read: _core.Node, dtypes: Sequence[int | None]) -> list[int]:
    """The types of the inputs and then the outputs, in 32 bits where the op has such a signature.

    `dtypes` has None for an omitted input, and 0 for an unknown type.
    """

    def match(changes: dict[int, int]) -> int:
        return read.match_signature([x if x is None else (changes.get(x, x), []) for x in dtypes])

    try:
        signature = match({int(wide): int(narrow) for wide, narrow in NARROWED.items()})
    except Error:
        signature = match({Type.DOUBLE: Type.FLOAT})
    row = op.schema.signatures[signature]
    inputs = [
        int(Type.FLOAT)
        if dtype is None or op.is_size_input(index)
        else row[op.argument_index(index)]
        for index, dtype in enumerate(dtypes)
    ]
    types = [*inputs, *row[len(op.schema.inputs) :]]
    if lacking := [dtype for dtype in types if dtype not in _PLUGIN_TYPES]:
        raise Error(f"its plugins cannot have tensors of {_core.dtype_name(lacking[0])}")
    return types


def _convert(
    node: ir.Node, graph: Builder, inference: Inference, has_fp16: bool
) -> list[ir.Value] | None:
    op = find(name_of(node)) if is_custom(node) else None
    if op is None:
        return None
    inference.infer(node)  # Otherwise an invalid node would fail only in the builder.
    read = read_node(op, node)
    given = given_inputs(node, read)
    while given[-1] is None:
        given.pop()
    dtypes = [None if x is None else int(inference[x].dtype or 0) for x in given]
    types = plugin_signature(op, read, dtypes)

    inputs = [
        _encoded(graph, op, index, value, inference[value], types[index])
        for index, value in enumerate(given)
    ]
    states_floats = has_fp16 and 0 not in dtypes
    stated = [
        dtype if states_floats or not Type(dtype).is_floating_point() else _FOLLOWS_NETWORK
        for dtype in types
    ]
    outputs = graph.call(op, [x and ir.Value() for x in given], **read.values)
    plugin = graph.nodes[-1]
    for index, value in enumerate(inputs):
        plugin.replace_input_with(index, value)
    plugin.name, node.name, plugin.domain = node.name, None, PLUGIN_DOMAIN
    plugin.attributes.pop(SIZE_INPUTS, None)
    plugin.attributes[TENSORRT8_TYPES] = ir.AttrInt64s(TENSORRT8_TYPES, stated)

    facts = [inference[value] for value in node.outputs]
    outputs = list(map(functools.partial(_decoded, graph), outputs, facts, types[len(given) :]))
    rows: dict[int, ir.Value] = {}  # Shared, since TensorRT waits for the GPU at each NonZero.
    for index, counter in _counters(op, node, inference).items():
        if counter not in rows:
            rows[counter] = _first_rows(graph, outputs[index], outputs[counter])
        outputs[index] = graph.Gather(outputs[index], rows[counter])
    return outputs


def _counters(op: Op, node: ir.Node, inference: Inference) -> dict[int, int]:
    if (shapes := inference.shape_rule(op, node)) is not None:
        return counters_of(shapes)
    may_count = any(each.rank in (0, None) for each in op.schema.outputs)
    if may_count and len(op.schema.outputs) > 1:
        raise Error("the ranks of its inputs must be known")
    return {}


def _encoded(
    graph: Builder, op: Op, index: int, value: ir.Value | None, fact: ValueInfo, dtype: int
) -> ir.Value:
    if op.is_size_input(index):
        graph.require_opset(9)
        sizes = graph.constant([0]) if value is None else graph.Cast(value, to=INT64)
        sizes = graph.Reshape(sizes, [-1]) if fact.rank == 0 else sizes
        return graph.ConstantOfShape(graph.Concat([0], sizes, axis=0))
    if value is None:
        return graph.constant(np.zeros(1, np.float32))
    if dtype == Type.INT32 and (fixed := constant_of(value)) is not None:
        # The builder does not fold a Cast, which would cost a kernel launch in each run.
        limits = np.iinfo(np.int32)
        return graph.constant(np.array(fixed.numpy().clip(limits.min, limits.max), np.int32))
    if dtype != Type.INT64:
        return graph.Cast(value, to=dtype) if fact.dtype in NARROWED else value
    graph.require_opset(11)
    low = graph.unsqueezed(graph.Cast(value, to=INT32), [-1])
    high = graph.Where(graph.Less(low, np.int32(0)), np.int32(-1), np.int32(0))
    return graph.Concat(low, high, axis=-1)


def _decoded(graph: Builder, value: ir.Value, fact: ValueInfo, dtype: int) -> ir.Value:
    if dtype == Type.INT64:
        axis = -1 if fact.rank is None else fact.rank
        return graph.Cast(graph.Gather(value, 0, axis=axis), to=INT64)
    return graph.Cast(value, to=int(fact.dtype)) if fact.dtype in NARROWED else value


def _first_rows(graph: Builder, padded: ir.Value, count: ir.Value) -> ir.Value:
    """Lists the first `count` rows, using NonZero: in TensorRT 8, no other layer can turn a
    plugin's result into an extent.
    """
    graph.require_opset(11)
    rows = graph.Range(0, graph.Gather(graph.Shape(padded), 0), 1)
    is_kept = graph.Less(rows, graph.Cast(count, to=INT64))
    return graph.squeezed(graph.NonZero(is_kept), [0])
