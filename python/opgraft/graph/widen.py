"""Turns a model's 16-bit floats into fp32."""

import copy

import numpy as np
import onnx_ir as ir

from opgraft.graph.nodes import all_nodes

HALVES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)


def widen(model: ir.Model) -> None:
    values = [x for graph in model.graphs() for x in (*graph.inputs, *graph.initializers.values())]
    for node in all_nodes(model):
        values += node.outputs
        for name, attribute in list(node.attributes.items()):
            if attribute.type == ir.AttributeType.TENSOR and attribute.value.dtype in HALVES:
                node.attributes[name] = ir.AttrTensor(name, _widened(attribute.value))
            elif name in ("to", "dtype") and attribute.value in HALVES:
                node.attributes[name] = ir.AttrInt64(name, int(ir.DataType.FLOAT))
    for value in values:
        if value.dtype in HALVES:
            value.type = copy.deepcopy(value.type)  # A clone shares it with its original.
            value.dtype = ir.DataType.FLOAT
        if value.const_value is not None and value.const_value.dtype in HALVES:
            value.const_value = _widened(value.const_value)


def _widened(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    return ir.tensor(tensor.numpy().astype(np.float32), name=tensor.name)
