"""Recognises `zeros[indices[:, 0], indices[:, 1], ...] = features`, as PyTorch exports it."""

from collections.abc import Mapping
from typing import Any

import onnx_ir as ir

from opgraft.graph.builder import INT32, INT64
from opgraft.graph.inference import Inference
from opgraft.graph.patterns import constant_array, producer

_Sources = Mapping[ir.Value, ir.Value]
# The scatter's own rule fixes the shapes, so these can only pass the elements on in their order.
_SHAPING = ("Reshape", "Expand", "Unsqueeze", "Identity")


def read_dense_scatter(
    node: ir.Node, inference: Inference, sources: _Sources
) -> tuple[ir.Value, ir.Value, list[Any]] | None:
    """Returns the features, the indices and the dense shape, or None for any other ScatterND.

    The search for the first two ends at a key of `sources`, and returns its value.
    """
    if len(node.inputs) != 3 or node.attributes.get_string("reduction", "none") != "none":
        return None
    data, index, updates = node.inputs
    shape, features = inference[data].dims, sources.get(_behind(updates, sources, *_SHAPING))
    if shape is None or features is None or not _is_zeros(data, inference):
        return None
    indices = _indices_of(index, len(shape) - 1, inference, sources)
    return None if indices is None else (features, indices, shape)


def _behind(value: Any, stops: _Sources, *op_types: str) -> Any:
    while value not in stops and (node := producer(value, *op_types)):
        value = node.inputs[0]
    return value


def _is_zeros(value: ir.Value | None, inference: Inference) -> bool:
    value = _behind(value, {}, "Expand", "Identity", "Cast")
    if fill := producer(value, "ConstantOfShape"):
        tensor = fill.attributes.get_tensor("value")
        return tensor is None or not tensor.numpy().any()
    array = constant_array(value, inference)
    return array is not None and not array.any()


def _indices_of(
    index: ir.Value | None, columns: int, inference: Inference, sources: _Sources
) -> ir.Value | None:
    """The exporter takes the indices apart by columns, and joins them again."""
    matrices = {index}
    if (joined := producer(index, "Concat")) and joined.attributes.get_int("axis") in (1, -1):
        matrices = set()
        for column, part in enumerate(joined.inputs):
            taken = producer(_behind(part, {}, *_SHAPING), "Gather")
            if taken is None or taken.attributes.get_int("axis") not in (1, -1):
                return None
            if inference[taken.inputs[1]].contents != [column] or len(joined.inputs) != columns:
                return None
            matrices.add(taken.inputs[0])
    if len(matrices) != 1 or (inference[matrix := matrices.pop()].dims or [])[1:] != [columns]:
        return None
    found = sources.get(_behind(matrix, sources, *_SHAPING))
    return found and original_indices(found)


def original_indices(value: ir.Value) -> ir.Value:
    """Looks through copies of a sparse layer's int32 indices, such as `indices.long()`."""
    while (node := producer(value, "Cast", "Identity")) and (source := node.inputs[0]):
        if node.attributes.get_int("to") not in (None, INT32, INT64):
            break
        value = source
    return value
