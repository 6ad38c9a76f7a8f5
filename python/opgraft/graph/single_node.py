"""Builds an ONNX model with a single node of an op, without an exporter."""

from collections.abc import Mapping, Sequence
from typing import Any

import onnx_ir as ir

from opgraft import _core
from opgraft.base.op import Op
from opgraft.graph.needs import record_needs
from opgraft.graph.nodes import make_node, node_form


def single_node_model(
    op: Op, dtypes: Sequence[int], shapes: Sequence[Sequence[int]], attributes: Mapping[str, Any]
) -> ir.Model:
    """Returns a model whose extents are all dynamic.

    For a size input, `shapes` holds its values, and it becomes a constant.
    """
    inputs, constants, described = [], [], []
    for index, (dtype, shape) in enumerate(zip(dtypes, shapes, strict=True)):
        name = f"input{index}"
        if op.is_size_input(index):
            constants.append(
                ir.val(name, const_value=ir.tensor(list(shape), dtype=ir.DataType.INT64, name=name))
            )
            inputs.append(constants[-1])
        else:
            inputs.append(
                ir.val(name, ir.DataType(dtype), [f"{name}_{axis}" for axis in range(len(shape))])
            )
        described.append((dtype, list(shape)))

    node = make_node(op, inputs, node_form(op, dtypes, attributes))
    inferred = _core.Node(op.schema, dict(attributes)).infer(described).outputs
    for value, argument, (dtype, steps, _) in zip(
        node.outputs, op.schema.outputs, inferred, strict=True
    ):
        value.name, value.dtype, value.shape = (
            argument.name,
            ir.DataType(dtype),
            ir.Shape([None] * len(steps)),
        )
    graph = ir.Graph(
        [value for value in inputs if value not in constants],
        node.outputs,
        nodes=[node],
        initializers=constants,
        opset_imports={op.name.domain: 1, "": 20},
        name=op.name.versioned,
    )
    model = ir.Model(graph, ir_version=10)
    record_needs(model)
    return model
