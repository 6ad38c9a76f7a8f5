"""Converts between ONNX's messages and the form that the passes work on, and loses nothing.

In that form the nodes are sorted, the default domain is "", and sparse tensors read as dense ones.
"""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

import onnx
import onnx_ir as ir

from opgraft._core import Error
from opgraft.graph import stand_ins
from opgraft.graph.nodes import all_nodes, label
from opgraft.graph.sparse import SparseTensor

_HAD_TRAINING_INFO = "opgraft.had_training_info"


def from_proto(proto: onnx.ModelProto) -> ir.Model:
    """Converts any model that ONNX Runtime runs. The message is changed along the way."""
    stand_ins.insert(proto)
    for owner in (proto, *proto.functions):
        for opset in owner.opset_import:
            if opset.domain == "ai.onnx":
                opset.domain = ""
    model = ir.serde.deserialize_model(proto)
    _replace_tensors(model, _as_sparse)
    for graph in (model.graph, *(function.graph for function in model.functions.values())):
        _sort(graph)
    if proto.training_info:
        model.metadata_props[_HAD_TRAINING_INFO] = "1"
    return model


def to_proto(model: ir.Model) -> onnx.ModelProto:
    """Returns a message for a runtime to load. Sparse weights are dense in it."""
    proto = ir.serde.serialize_model(model)
    stand_ins.restore(proto)
    return proto


@contextlib.contextmanager
def written_whole(model: ir.Model, path: Path) -> Iterator[None]:
    """Goes around the `ir.save` that writes `path`, and adds what onnx-ir cannot write."""
    if _HAD_TRAINING_INFO in model.metadata_props:
        raise Error("the model has training_info, which cannot be kept; remove it first")
    has_sparse = _replace_tensors(model, _as_stand_in)
    try:
        yield
    finally:
        if has_sparse:
            _replace_tensors(model, _as_sparse)
    if has_sparse or any(map(stand_ins.is_stand_in, _possible_stand_ins(model))):
        proto = onnx.ModelProto.FromString(path.read_bytes())
        stand_ins.restore(proto)
        path.write_bytes(proto.SerializeToString())


def _as_sparse(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    if not stand_ins.is_stand_in(tensor.doc_string):
        return tensor
    return SparseTensor(stand_ins.decoded(onnx.SparseTensorProto, tensor.doc_string or ""))


def _as_stand_in(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    if not isinstance(tensor, SparseTensor):
        return tensor
    return ir.serde.deserialize_tensor(stand_ins.of_sparse(tensor.proto))


def _graphs(model: ir.Model) -> Iterator[ir.Graph]:
    yield from model.graphs()
    for function in model.functions.values():
        yield function.graph
        yield from function.subgraphs()


def _replace_tensors(
    model: ir.Model, replacement: Callable[[ir.TensorProtocol], ir.TensorProtocol]
) -> bool:
    """Replaces the tensors of initializers and Constant nodes. Returns whether any has changed."""
    has_changed = False
    for graph in _graphs(model):
        for value in graph.initializers.values():
            if (old := value.const_value) is not None and (new := replacement(old)) is not old:
                value.const_value, has_changed = new, True
                if isinstance(new, SparseTensor) and not value.is_graph_input():
                    value.shape = new.shape
        for node in graph:
            attribute = node.attributes.get("value") if node.op_type == "Constant" else None
            old = (
                attribute.value if attribute and attribute.type == ir.AttributeType.TENSOR else None
            )
            if old is not None and (new := replacement(old)) is not old:
                node.attributes["value"], has_changed = ir.AttrTensor("value", new), True
    return has_changed


def _possible_stand_ins(model: ir.Model) -> Iterator[object]:
    values = [value for graph in _graphs(model) for value in graph.inputs]
    for node in all_nodes(model):
        values += node.outputs
        yield from (attribute.value for attribute in node.attributes.values())
    for function in model.functions.values():
        yield from (attribute.value for attribute in function.attributes.values())
    yield from (getattr(value.type, "denotation", None) for value in values)


def _sort(graph: ir.Graph) -> None:
    """Puts each node after those that it reads from. ONNX Runtime accepts any order."""
    seen: set[ir.Node | None] = {None}
    is_sorted = True
    for node in ir.traversal.RecursiveGraphIterator(graph):
        for value in filter(None, node.inputs):
            if value.graph is None:
                raise Error(f"{label(node)} reads {value.name!r}, which the model does not define")
        is_sorted = is_sorted and all(x.producer() in seen for x in filter(None, node.inputs))
        seen.add(node)
    if not is_sorted:
        try:
            graph.sort()
        except ValueError as error:
            raise Error(f"the nodes of graph {graph.name!r} form a cycle") from error
