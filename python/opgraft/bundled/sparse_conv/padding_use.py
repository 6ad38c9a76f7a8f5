"""Finds out whether anything reads a sparse tensor's padding: its rows from the count on."""

import onnx_ir as ir

from opgraft.base.op import OpName
from opgraft.bundled import sparse_conv as ops
from opgraft.graph.nodes import is_custom, name_of
from opgraft.graph.patterns import producer

# Each row of these nodes' results depends only on the same row of their inputs.
_ROW_WISE = ("BatchNormalization", "Relu", "LeakyRelu", "Sigmoid", "Add", "Mul", "Cast", "Identity")

# For each op, the inputs that it reads only up to a count, and the input that has that count.
_COUNTED: dict[OpName, dict[int, int]] = {
    ops.sparse_neighbours.name: {0: 1, 2: 3},
    ops.sparse_output_sites.name: {0: 1},
    ops.sparse_conv.name: {2: 3, 5: 3},
    ops.sparse_to_dense.name: {0: 2, 1: 2},
}


def is_padding_unread(value: ir.Value, count: ir.Value | None) -> bool:
    pending, seen, count = [value], {value}, _origin(count)
    while pending:
        if (current := pending.pop()).is_graph_output():
            return False
        for user, index in current.uses():
            if _is_row_wise(user, index):
                pending += set(user.outputs) - seen
                seen |= set(user.outputs)
            elif user.op_type != "Shape" and _origin(_count_that_limits(user, index)) is not count:
                return False
    return True


def _origin(count: ir.Value | None) -> ir.Value | None:
    """Looks through `where(other < 0, other, count)`, by which an overflow is passed on."""
    while (where := producer(count, "Where")) and (less := producer(where.inputs[0], "Less")):
        zero = None if less.inputs[1] is None else ir.convenience.get_const_tensor(less.inputs[1])
        if less.inputs[0] is not where.inputs[1] or zero is None or zero.numpy().any():
            break
        count = where.inputs[2]
    return count


def _is_row_wise(node: ir.Node, index: int) -> bool:
    if is_custom(node):
        return False
    if node.op_type == "BatchNormalization":
        return len(node.outputs) == 1 and not node.attributes.get_int("training_mode")
    if node.op_type == "Concat":
        return node.attributes.get_int("axis") in (1, -1)
    if node.op_type in ("Gemm", "MatMul"):
        return index == 0 and not node.attributes.get_int("transA")
    return node.op_type in _ROW_WISE


def _count_that_limits(node: ir.Node, index: int) -> ir.Value | None:
    if not is_custom(node):
        return None
    if name_of(node) == ops.sparse_conv.name and index == 0:
        # It reads the rows that its map names, and those are below the count of the map's input.
        source = None if node.inputs[2] is None else node.inputs[2].producer()
        maps = (ops.sparse_neighbours.name, ops.sparse_output_sites.name)
        return source.inputs[1] if source and name_of(source) in maps else None
    position = _COUNTED.get(name_of(node), {}).get(index)
    return None if position is None else node.inputs[position]
