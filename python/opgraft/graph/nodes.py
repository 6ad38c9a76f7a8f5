"""Writes and reads the ONNX node of an op. docs/formats.md describes the format."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx.defs
import onnx_ir as ir

from opgraft import _core
from opgraft.base.op import Op, OpName

SIZE_INPUTS = "tensorrt_plugin_shape_input_indices"
OMITTED_INPUTS = "omitted_inputs"
TENSORRT8_TYPES = "tensorrt8_types"
PLUGIN_DOMAIN = "trt.plugins"
# Domains that only TensorRT reads. It looks a plugin up by plugin_namespace, not by domain.
TENSORRT_DOMAINS = (PLUGIN_DOMAIN, "trt", "TRT")
STANDARD_DOMAINS = ("", "ai.onnx", "ai.onnx.ml", "ai.onnx.preview", "ai.onnx.preview.training")

_ORT_DOMAINS = ("com.microsoft", "com.ms.internal")
# ONNX Runtime registers these in the default domain, although they are not part of ONNX.
_ORT_NODES = {
    "Affine", "Crop", "DynamicSlice", "ImageScaler", "MemcpyFromHost", "MemcpyToHost",
    "ParametricSoftplus", "Scale", "ScaledTanh", "SimplifiedLayerNormalization",
}  # fmt: skip
_RANDOM = {
    "Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform",
    "RandomUniformLike",
}  # fmt: skip


@dataclasses.dataclass
class NodeForm:
    """What an exporter has to write for one call."""

    attributes: dict[str, Any]
    num_inputs: int
    placeholders: dict[int, np.ndarray]
    """Constants that replace omitted inputs, since not every runtime accepts an empty input."""


def node_form(op: Op, dtypes: Sequence[int | None], attributes: Mapping[str, Any]) -> NodeForm:
    """Returns the attributes and placeholders of the node for one call.

    `dtypes` has an entry for each input: None if it is omitted, 0 if its type is unknown.
    """
    schema = op.schema
    num_inputs = max(index for index, dtype in enumerate(dtypes) if dtype is not None) + 1
    omitted = [index for index in range(num_inputs) if dtypes[index] is None]
    node = _core.Node(schema, {**attributes, **({OMITTED_INPUTS: omitted} if omitted else {})})
    signature = schema.signatures[
        node.match_signature([d if d is None else (d, []) for d in dtypes])
    ]

    written = {
        name: np.frombuffer(value[1], ir.DataType(value[0]).numpy())
        if isinstance(value, tuple)
        else value
        for name, value in node.portable_values.items()
    }
    written |= {"plugin_namespace": schema.domain, "plugin_version": str(schema.version)}
    if sizes := [i for i, argument in enumerate(schema.inputs[:num_inputs]) if argument.is_size]:
        written[SIZE_INPUTS] = sizes
    placeholders = {index: np.zeros(1, ir.DataType(signature[index]).numpy()) for index in omitted}
    return NodeForm(written, num_inputs, placeholders)


def make_node(op: Op, inputs: Sequence[ir.Value | None], form: NodeForm) -> ir.Node:
    """Creates the op's node. `inputs` must already include the form's placeholders."""
    return ir.node(
        op.name.name,
        inputs[: form.num_inputs],
        {
            name: ir.tensor(value) if isinstance(value, np.ndarray) else value
            for name, value in form.attributes.items()
        },
        domain=op.name.domain,
        num_outputs=len(op.schema.outputs),
        version=1 if op.name.domain else None,
    )


def all_nodes(model: ir.Model) -> Iterator[ir.Node]:
    """Yields every node, including those in subgraphs and functions."""
    for graph in [model.graph, *(function.graph for function in model.functions.values())]:
        yield from ir.traversal.RecursiveGraphIterator(graph)


def domain_of(node: ir.Node) -> str:
    """Returns the node's domain, with "ai.onnx" normalised to the empty string."""
    return "" if node.domain == "ai.onnx" else node.domain


def is_custom(node: ir.Node) -> bool:
    domain = domain_of(node)
    is_standard = domain in STANDARD_DOMAINS and onnx.defs.has(node.op_type, domain)
    return "plugin_version" in node.attributes or not is_standard


def is_onnx_runtimes_own(node: ir.Node) -> bool:
    """Whether the node is one of the non-standard ones that ONNX Runtime has built in."""
    return node.domain.startswith(_ORT_DOMAINS) if domain_of(node) else node.op_type in _ORT_NODES


def name_of(node: ir.Node) -> OpName:
    """Returns the name of the node's op. The version is 0 if plugin_version is malformed."""
    stated = node.attributes.get("plugin_version")
    version = "1" if stated is None else stated.value
    is_number = isinstance(version, str) and version.isascii() and version.isdigit()
    return OpName(node.domain, node.op_type, int(version) if is_number else 0)


def plugin_name_of(node: ir.Node) -> OpName:
    """The plugin that TensorRT would look for."""
    name, stated = name_of(node), node.attributes.get("plugin_namespace")
    if stated is not None:
        return name._replace(domain=str(stated.value))
    return name._replace(domain="") if name.domain in TENSORRT_DOMAINS else name


def read_node(op: Op, node: ir.Node) -> _core.Node:
    """Parses the node's attributes, and raises if one is invalid."""
    values = {}
    for field in op.schema.fields:
        if (attribute := node.attributes.get(field.name)) is not None:
            value = attribute.value
            if attribute.type == ir.AttributeType.TENSOR:
                value = (int(value.dtype), value.tobytes())
            values[field.name] = value
    return _core.Node(op.schema, values)


def given_inputs(node: ir.Node, read: _core.Node) -> list[ir.Value | None]:
    """Returns the node's inputs, with None for each placeholder of an omitted input."""
    omitted = read.values.get(OMITTED_INPUTS, ())
    return [None if index in omitted else value for index, value in enumerate(node.inputs)]


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    attributes = (each for each in node.attributes.values() if not each.is_ref())
    graphs: list[ir.Graph] = []
    for each in attributes:
        if each.type == ir.AttributeType.GRAPH:
            graphs.append(each.as_graph())
        elif each.type == ir.AttributeType.GRAPHS:
            graphs += each.as_graphs()
    return graphs


def is_overridable(model: ir.Model, value: ir.Value) -> bool:
    """Whether the caller can feed this value. Before IR 4, every initializer was an input."""
    return value.is_graph_input() and (model.ir_version >= 4 or not value.is_initializer())


def inputs_and_captures(node: ir.Node) -> list[ir.Value]:
    """Each value that the node reads, once, also through its subgraphs."""
    values = [value for value in node.inputs if value is not None]
    for graph in subgraphs(node):
        read = (value for inner in graph for value in inputs_and_captures(inner))
        values += [value for value in read if value.graph is not graph]
    return list(dict.fromkeys(values))


def node_name(node: ir.Node) -> str:
    return node.name or (node.outputs[0].name if node.outputs else None) or ""


def label(node: ir.Node) -> str:
    return f"node {node_name(node)!r}"


def is_random(node: ir.Node, inputs: Mapping[ir.Value, Any]) -> bool:
    """`inputs` holds the values that are known, which may say whether a Dropout is active."""
    if node.op_type != "Dropout" or len(node.inputs) < 3 or (is_training := node.inputs[2]) is None:
        return node.op_type in _RANDOM
    if is_training in inputs:
        return bool(inputs[is_training])
    stored = ir.convenience.get_const_tensor(is_training)
    return stored is None or bool(stored.numpy())
