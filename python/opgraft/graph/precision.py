"""Converts an fp32 model to fp16 or bf16 with casts: strongly typed engines have no such flags.

Convolutions and matrix products are converted, opgraft's among them. So are cheap nodes and other
ops of opgraft, where their data has already been converted. The rest stays in fp32: reductions,
coordinates, inputs and outputs.
"""

import onnx_ir as ir
from onnx_ir.passes import common as passes

from opgraft._core import Error
from opgraft.base.op import Op, find
from opgraft.graph.inference import constant_of
from opgraft.graph.nodes import is_custom, name_of
from opgraft.graph.patterns import producer

_FP32 = ir.DataType.FLOAT
_PRECISIONS = {"fp16": ir.DataType.FLOAT16, "bf16": ir.DataType.BFLOAT16}
_MATRIX_PRODUCTS = {"Conv", "ConvTranspose", "Gemm", "MatMul"}
_CHEAP_NODES = {
    "Add", "Concat", "Expand", "Flatten", "Gather", "Gelu", "HardSwish", "LeakyRelu", "MaxPool",
    "Mul", "Relu", "Reshape", "Sigmoid", "Slice", "Split", "Squeeze", "Sub", "Tanh", "Transpose",
    "Unsqueeze",
}  # fmt: skip
_WITHOUT_BF16 = {"HardSwish"}  # TensorRT's parser refuses these in bf16.


def reduce_precision(model: ir.Model, precision: str) -> None:
    if precision not in _PRECISIONS:
        raise Error(f"the precision must be fp16 or bf16, got {precision!r}")
    narrow = _PRECISIONS[precision]
    passes.ShapeInferencePass(check_type=False, strict_mode=False, data_prop=False)(model)
    for graph in model.graphs():
        computed_narrow: set[ir.Value] = set()
        narrow_copies: dict[ir.Value, ir.Value] = {}
        for node in list(graph):
            inputs, outputs = _to_narrow(node, narrow, computed_narrow)
            for index in inputs:
                value = node.inputs[index]
                assert value is not None
                if value not in narrow_copies:
                    graph.insert_before(node, cast := _cast(value, narrow))
                    narrow_copies[value] = cast.outputs[0]
                node.replace_input_with(index, narrow_copies[value])
            for value in (node.outputs[index] for index in outputs):
                wide = _widen_for_users(graph, node, value, narrow)
                computed_narrow.add(wide)
                narrow_copies[wide] = value
    passes.RemoveUnusedNodesPass()(model)
    passes.NameFixPass()(model)


def _cast(value: ir.Value | None, dtype: ir.DataType) -> ir.Node:
    node = ir.node("Cast", [value], {"to": int(dtype)})
    node.outputs[0].dtype = dtype
    node.outputs[0].shape = None if value is None else value.shape
    return node


def _widen_for_users(
    graph: ir.Graph, node: ir.Node, value: ir.Value, narrow: ir.DataType
) -> ir.Value:
    """Makes a value 16-bit, and gives its users an fp32 cast of it under its original name."""
    cast = _cast(None, _FP32)
    wide = cast.outputs[0]
    wide.shape, wide.name, value.name = value.shape, value.name, f"{value.name}_narrow"
    graph.insert_after(node, cast)
    ir.convenience.replace_all_uses_with(value, wide, replace_graph_outputs=True)
    cast.replace_input_with(0, value)
    value.type = ir.TensorType(narrow)
    return wide


def _adds_bias(node: ir.Node, computed_narrow: set[ir.Value]) -> bool:
    """Whether the node adds a bias to a converted MatMul, as a linear layer is exported.

    A constant with more axes may be a grid of coordinates, so it stays in fp32.
    """
    for wide, bias in (node.inputs, node.inputs[::-1]) if node.op_type == "Add" else ():
        cast = producer(wide, "Cast") if wide in computed_narrow else None
        while copy := producer(bias, "Identity"):  # Exporters share equal weights in this way.
            bias = copy.inputs[0]
        if (
            cast
            and producer(cast.inputs[0], "MatMul")
            and (tensor := constant_of(bias)) is not None
        ):
            return tensor.shape.rank() == 1
    return False


def _to_narrow(
    node: ir.Node, narrow: ir.DataType, computed_narrow: set[ir.Value]
) -> tuple[list[int], list[int]]:
    """The indices of the node's inputs and outputs that change their type."""
    present = {index: value for index, value in enumerate(node.inputs) if value is not None}
    inputs = [index for index, value in present.items() if value.dtype == _FP32]
    outputs = [index for index, value in enumerate(node.outputs) if value.dtype == _FP32]
    if not inputs or any(value.dtype is None for value in (*present.values(), *node.outputs)):
        return [], []
    if not is_custom(node):
        is_allowed = narrow == ir.DataType.FLOAT16 or node.op_type not in _WITHOUT_BF16
        is_follower = is_allowed and node.op_type in _CHEAP_NODES
        follows = is_follower and all(present[index] in computed_narrow for index in inputs)
        is_product = node.op_type in _MATRIX_PRODUCTS or _adds_bias(node, computed_narrow)
        return (inputs, outputs) if follows or is_product else ([], [])

    op = find(name_of(node))
    if op is None:
        return [], []
    allowed = {index for index in inputs if present[index] in computed_narrow}
    allowed |= _operands_of_product(op, {index: present[index] for index in inputs})

    # Picks the signature that converts the most inputs, without touching any other.
    count = len(op.schema.inputs)
    choices = []
    for row in op.schema.signatures:
        wanted = {index: row[op.argument_index(index)] for index in present}
        changed = [index for index in present if wanted[index] != present[index].dtype]
        if changed and all(index in allowed and wanted[index] == narrow for index in changed):
            choices.append((changed, [index for index in outputs if row[count + index] == narrow]))
    return max(choices, key=lambda choice: len(choice[0]), default=([], []))


def _operands_of_product(op: Op, inputs: dict[int, ir.Value]) -> set[int]:
    """The inputs that are converted as a Conv's are, if the op has a matrix called `weight`."""
    indices = {op.schema.inputs[op.argument_index(index)].name: index for index in inputs}
    if "weight" not in indices or len(inputs[indices["weight"]].shape or ()) < 2:
        return set()
    operands = {indices[name] for name in ("weight", "bias") if name in indices}
    if op.name.domain == "opgraft":  # The first input of a user's op might be coordinates.
        operands.add(0)
    return operands & inputs.keys()
