"""Runs one node of a model at a time, on ONNX Runtime's CPU provider."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

import onnxruntime
from opgraft._core import Error
from opgraft.base.op import find
from opgraft.graph import round_trip, stand_ins
from opgraft.graph.bodies import standard_opset, stored_body
from opgraft.graph.lower import lower
from opgraft.graph.nodes import all_nodes, inputs_and_captures, is_custom, name_of, subgraphs
from opgraft.graph.widen import HALVES, widen
from opgraft.runtimes import ort

_MAX_SESSIONS = 512
_OPSET_FOR_BODIES = 20
_MAX_LIST_LENGTH = 16


class NodeRunner:
    """Runs single nodes, and caches their sessions.

    With `as_reference`, custom nodes run as standard ONNX, and 16-bit floats as fp32.
    """

    def __init__(self, model: ir.Model, as_reference: bool = False) -> None:
        self._model = model
        self._as_reference = as_reference
        self._sessions: dict[bytes, onnxruntime.InferenceSession | None] = {}

    def run(self, node: ir.Node, values: Mapping[ir.Value, Any]) -> list[Any]:
        """Returns the node's outputs. `values` holds its inputs and what its subgraphs capture."""
        given = [values[value] for value in inputs_and_captures(node)]
        if self._as_reference:
            return self._run(self._model_of(node, given), given, is_wide=True)
        try:
            return self._run(self._model_of(node, given), given, is_wide=False)
        except Error:
            # ONNX Runtime lacks most kernels for bf16; accelerators compute in fp32 and round.
            narrow = [each for each in map(_dtype_of, given) if each in HALVES]
            if not narrow or is_custom(node):
                raise
        results = self._run(self._model_of(node, given), given, is_wide=True)
        target = ir.DataType(node.attributes.get_int("to") or narrow[0]).numpy()
        with np.errstate(over="ignore"):
            return [x.astype(target) if _is_fp32(x) else x for x in results]

    def _run(self, model: ir.Model, given: list[Any], is_wide: bool) -> list[Any]:
        if self._as_reference and any(map(is_custom, all_nodes(model))):
            lower(model)
        if is_wide:
            widen(model)
            given = list(map(widened, given))
        key = round_trip.to_proto(model).SerializeToString(deterministic=True)
        if (session := self._sessions.get(key)) is None:
            if len(self._sessions) >= _MAX_SESSIONS:
                self._sessions.clear()
            session = self._sessions[key] = ort.session_from_bytes(key)
        names = [value.name or "" for value in model.graph.inputs]
        return ort.run(session, dict(zip(names, given, strict=True)))

    def _model_of(self, node: ir.Node, given: list[Any]) -> ir.Model:
        """Builds a model of this node with generic names, so that equal nodes share a session."""
        originals = inputs_and_captures(node)
        inputs = {
            value: _placeholder(f"opgraft.input{index}", value, each)
            for index, (value, each) in enumerate(zip(originals, given, strict=True))
        }
        op = find(name_of(node)) if is_custom(node) else None
        left_out = op.attributes_that_skip_writes if op else ()
        attributes = [
            _copied(x, inputs) for x in node.attributes.values() if x.name not in left_out
        ]
        outputs = [
            ir.Value(name=f"opgraft.output{index}" if value.name != "" else "")
            for index, value in enumerate(node.outputs)
        ]
        sources = [None if value is None else inputs[value] for value in node.inputs]
        copy = ir.Node(node.domain, node.op_type, sources, attributes, outputs=outputs, name="node")
        # Without an import, ONNX Runtime takes the newest version of a domain that it knows.
        imports = ({node.domain: 1} if is_custom(node) else {}) | self._model.opset_imports
        graph = ir.Graph(
            list(inputs.values()),
            [value for value in outputs if value.name],
            nodes=[copy],
            opset_imports=imports,
            name="node",
        )
        model = ir.Model(graph, ir_version=10)
        if is_custom(node) or subgraphs(node):
            pairs = zip(*(_with_inner_nodes(each) for each in (node, copy)), strict=True)
            for original, copied in pairs:
                if (body := stored_body(self._model, original)) is not None:
                    copied.metadata_props.update(original.metadata_props)
                    model.functions[body.identifier()] = body.clone()
        if self._as_reference and is_custom(node) and not model.functions:
            graph.opset_imports[""] = max(standard_opset(model), _OPSET_FOR_BODIES)
        return model


def _with_inner_nodes(node: ir.Node) -> list[ir.Node]:
    inner = (x for graph in subgraphs(node) for x in ir.traversal.RecursiveGraphIterator(graph))
    return [node, *inner]


def _copied(attribute: ir.Attr, inputs: Mapping[ir.Value, ir.Value]) -> ir.Attr:
    if attribute.type != ir.AttributeType.GRAPH:
        return attribute
    graph = attribute.as_graph().clone(allow_outer_scope_values=True)
    for node in ir.traversal.RecursiveGraphIterator(graph):
        for index, value in enumerate(node.inputs):
            if value is not None and value in inputs:
                node.replace_input_with(index, inputs[value])
    return ir.AttrGraph(attribute.name, graph)


def _dtype_of(given: Any) -> ir.DataType | None:
    first = next(iter(given), None) if isinstance(given, list) else given
    is_array = isinstance(first, np.ndarray | np.generic)
    return ir.DataType.from_numpy(np.asarray(first).dtype) if is_array else None


def _is_fp32(result: Any) -> bool:
    return isinstance(result, np.ndarray) and result.dtype == np.float32


def _placeholder(name: str, value: ir.Value, given: Any) -> ir.Value:
    if stand_ins.is_stand_in(getattr(value.type, "denotation", None)):
        return ir.Value(name=name, type=value.type)
    producer, stated = value.producer(), value.dtype
    if producer is not None and producer.op_type == "SequenceEmpty":
        stated = ir.DataType(producer.attributes.get_int("dtype") or ir.DataType.FLOAT)
    element = ir.TensorType(_dtype_of(given) or stated or ir.DataType.FLOAT)
    held = ir.SequenceType(element) if isinstance(given, list) else element
    is_optional = producer is not None and producer.op_type == "Optional"
    if given is None or is_optional or isinstance(value.type, ir.OptionalType):
        return ir.Value(name=name, type=ir.OptionalType(held))
    if isinstance(given, list):
        return ir.Value(name=name, type=held)
    if isinstance(given, dict):
        raise Error(f"{value.name!r} is a map whose type the model does not declare")
    # Short vectors keep their length, since ONNX's inference for Resize treats sizes of unknown
    # length as empty.
    is_short_list = given.ndim == 1 and given.size <= _MAX_LIST_LENGTH
    shape = ir.Shape(given.shape if is_short_list else [None] * given.ndim)
    return ir.Value(name=name, type=element, shape=shape)


def widened(given: Any) -> Any:
    if isinstance(given, list):
        return list(map(widened, given))
    return given.astype(np.float32) if _dtype_of(given) in HALVES else given
