"""Finds the faults that keep an ONNX model from loading in any runtime.

ONNX's own checker is too strict for this: it refuses unsorted nodes, unknown shapes and TensorRT's
plugins, which runtimes accept.
"""

import graphlib
import math

import onnx
import onnx_ir as ir

from opgraft._core import Error

_TYPES = set(ir.DataType) - {ir.DataType.UNDEFINED}


def require_well_formed(model: onnx.ModelProto) -> None:
    if undefined := _outer_names(model.graph):
        raise Error(f"nothing defines the value {min(undefined)!r}")


def _outer_names(graph: onnx.GraphProto) -> set[str]:
    """Checks a graph, and returns the names that it uses but does not define."""
    for tensor in graph.initializer:
        _check_tensor(tensor)
    producers: dict[str, int] = {}
    reads = []
    for index, node in enumerate(graph.node):
        # Protobuf gives bytes for a string that is not UTF-8.
        if not all(isinstance(x, str) for x in (node.op_type, node.domain, *node.input)):
            raise Error(f"node {index} has a name that is not UTF-8")
        for name in filter(None, node.output):
            if name in producers:
                raise Error(f"two nodes write the value {name!r}")
            producers[name] = index
        reads.append(set(filter(None, node.input)))
        for attribute in node.attribute:
            if not attribute.type and not attribute.ref_attr_name:
                raise Error(f"the attribute {attribute.name!r} of {node.op_type} has no type")
            if attribute.HasField("t"):
                _check_tensor(attribute.t)
            for inner in (*[attribute.g] * attribute.HasField("g"), *attribute.graphs):
                reads[-1] |= _outer_names(inner)
    order = {i: [producers[x] for x in names if x in producers] for i, names in enumerate(reads)}
    try:
        graphlib.TopologicalSorter(order).prepare()
    except graphlib.CycleError as error:
        node = graph.node[error.args[1][0]]
        raise Error(f"node {node.name or node.op_type!r} is part of a cycle") from error
    defined = {x.name for x in graph.input} | {x.name for x in graph.initializer}
    defined |= {x.values.name for x in graph.sparse_initializer} | producers.keys()
    return {x.name for x in graph.output}.union(*reads) - defined


def _check_tensor(tensor: onnx.TensorProto) -> None:
    if tensor.data_type not in _TYPES:
        raise Error(f"the tensor {tensor.name!r} has the unknown type {tensor.data_type}")
    is_inline = tensor.data_location != tensor.EXTERNAL and tensor.HasField("raw_data")
    if not is_inline or tensor.data_type == tensor.STRING:
        return
    needed = (math.prod(tensor.dims) * ir.DataType(tensor.data_type).bitwidth + 7) // 8
    if (found := len(tensor.raw_data)) < needed:
        raise Error(f"the tensor {tensor.name!r} needs {needed} bytes, and has {found}")
