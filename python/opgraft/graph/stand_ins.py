"""Carries through onnx-ir the parts of a model that it would drop or reject.

These are sparse tensors, map and opaque types, and lists of strings that are not UTF-8. Each is
replaced by a stand-in that onnx-ir accepts and that holds the original message as text.
"""

import base64
from collections.abc import Iterator
from typing import Any

import onnx
from onnx import AttributeProto, TensorProto

_PREFIX = "opgraft.stand_in:"
_PLAIN_TYPES = ("tensor_type", "sparse_tensor_type", None)
_UNREADABLE_ATTRIBUTES = (
    AttributeProto.UNDEFINED,
    AttributeProto.SPARSE_TENSOR,
    AttributeProto.SPARSE_TENSORS,
)


def is_stand_in(text: object) -> bool:
    """Whether a type's denotation, a tensor's doc string or an attribute's value is a stand-in."""
    return isinstance(text, str) and text.startswith(_PREFIX)


def encoded(message: Any) -> str:
    return _PREFIX + base64.b64encode(message.SerializeToString()).decode()


def decoded(kind: Any, text: str) -> Any:
    return kind.FromString(base64.b64decode(text.removeprefix(_PREFIX)))


def of_sparse(sparse: onnx.SparseTensorProto) -> TensorProto:
    """Returns an empty tensor that stands in for a sparse one."""
    name, dtype = sparse.values.name, sparse.values.data_type
    return TensorProto(name=name, data_type=dtype, dims=[0], doc_string=encoded(sparse))


def insert(model: onnx.ModelProto) -> None:
    """Replaces, in place, whatever onnx-ir cannot read."""
    for scope in _scopes(model):
        for value in _declared_values(scope):
            if not _is_readable_type(value.type):
                text = encoded(value.type)
                # To the passes it is a sequence, so they never take it for a tensor.
                value.type.sequence_type.elem_type.tensor_type.elem_type = TensorProto.UNDEFINED
                value.type.denotation = text
        if isinstance(scope, onnx.GraphProto):
            scope.initializer.extend(map(of_sparse, scope.sparse_initializer))
            scope.ClearField("sparse_initializer")
        for node, attribute in _attributes(scope):
            if attribute.ref_attr_name or _is_readable_attribute(attribute):
                continue
            if node and node.op_type == "Constant" and attribute.name == "sparse_value":
                name, value = "value", of_sparse(attribute.sparse_tensor)
                attribute.CopyFrom(onnx.helper.make_attribute(name, value))
            else:
                attribute.CopyFrom(onnx.helper.make_attribute(attribute.name, encoded(attribute)))


def restore(model: onnx.ModelProto) -> None:
    """Undoes `insert`, in place."""
    for scope in _scopes(model):
        for value in _declared_values(scope):
            if is_stand_in(value.type.denotation):
                value.type.CopyFrom(decoded(onnx.TypeProto, value.type.denotation))
        if isinstance(scope, onnx.GraphProto):
            _restore_initializers(scope)
        for _, attribute in _attributes(scope):
            if attribute.s.startswith(_PREFIX.encode()):
                name = attribute.name  # Inlining a function may have changed it.
                attribute.CopyFrom(decoded(AttributeProto, attribute.s.decode()))
                attribute.name = name
            elif is_stand_in(attribute.t.doc_string):
                sparse = decoded(onnx.SparseTensorProto, attribute.t.doc_string)
                attribute.CopyFrom(onnx.helper.make_attribute("sparse_value", sparse))


def _restore_initializers(graph: onnx.GraphProto) -> None:
    names = set()
    for tensor in graph.initializer:
        if is_stand_in(tensor.doc_string):
            graph.sparse_initializer.append(decoded(onnx.SparseTensorProto, tensor.doc_string))
            graph.sparse_initializer[-1].values.name = tensor.name
            names.add(tensor.name)
    # onnx-ir has also declared each of them as a dense tensor.
    for entries in (graph.initializer, graph.value_info) if names else ():
        for index in reversed(range(len(entries))):
            if entries[index].name in names:
                del entries[index]


def _scopes(model: onnx.ModelProto) -> Iterator[Any]:
    """Yields the main graph, the functions and all their subgraphs."""
    pending: list[Any] = [model.graph, *model.functions]
    while pending:
        yield (scope := pending.pop())
        for _, attribute in _attributes(scope):
            pending += [attribute.g] if attribute.HasField("g") else attribute.graphs


def _attributes(scope: Any) -> Iterator[tuple[onnx.NodeProto | None, AttributeProto]]:
    """Yields the attributes of the scope's nodes, and a function's defaults, which have no node."""
    yield from ((node, attribute) for node in scope.node for attribute in node.attribute)
    yield from ((None, attribute) for attribute in getattr(scope, "attribute_proto", ()))


def _declared_values(scope: Any) -> list[onnx.ValueInfoProto]:
    ports = [*scope.input, *scope.output] if isinstance(scope, onnx.GraphProto) else []
    return [*ports, *scope.value_info]


def _is_readable_type(proto: onnx.TypeProto) -> bool:
    kind = proto.WhichOneof("value")
    if kind not in ("sequence_type", "optional_type"):
        return kind in _PLAIN_TYPES
    element = getattr(proto, kind).elem_type
    return element.WhichOneof("value") is not None and _is_readable_type(element)


def _is_readable_attribute(attribute: AttributeProto) -> bool:
    if attribute.type == AttributeProto.STRINGS:
        return all(x.decode(errors="replace").encode() == x for x in attribute.strings)
    if attribute.type in (AttributeProto.TYPE_PROTO, AttributeProto.TYPE_PROTOS):
        return all(map(_is_readable_type, (attribute.tp, *attribute.type_protos)))
    return attribute.type not in _UNREADABLE_ATTRIBUTES
