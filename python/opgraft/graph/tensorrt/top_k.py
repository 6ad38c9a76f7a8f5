"""Tells whether the K of a TopK follows dynamic sizes past TensorRT's limit."""

import math

import onnx_ir as ir

from opgraft.graph.inference import Inference, constant_of
from opgraft.graph.patterns import producer

MAX_K = 3840
_SMALLEST_OF = ("Min", "ReduceMin")
_SAME_VALUE = ("Cast", "Identity", "Reshape", "Squeeze", "Unsqueeze")


def grows_past_limit(k: ir.Value | None, extent: object, inference: Inference) -> bool:
    """`extent` is that of the sorted axis. A K that is computed from data does not count, since it
    cannot size a plugin's outputs.
    """
    if k is None or isinstance(next(iter(inference[k].contents or ()), None), int):
        return False
    is_short = isinstance(extent, int) and extent <= MAX_K
    return not is_short and _upper_bound(k, inference) > MAX_K and _follows_shapes(k)


def _upper_bound(value: ir.Value | None, inference: Inference) -> float:
    """Of the value's smallest element. Detectors ask for `min(k, len(scores))`."""
    if known := [each for each in inference[value].contents or () if isinstance(each, int)]:
        return min(known)
    node = producer(value, *_SMALLEST_OF, *_SAME_VALUE)
    if node is None:
        return math.inf
    operands = node.inputs if node.op_type == "Min" else node.inputs[:1]
    return min(_upper_bound(each, inference) for each in operands)


def _follows_shapes(value: ir.Value) -> bool:
    pending, seen = [value], set()
    while pending:
        current = pending.pop()
        if (
            current in seen
            or constant_of(current) is not None
            or producer(current, "Shape", "Size")
        ):
            continue
        seen.add(current)
        node = current.producer()
        if node is None or not node.inputs:
            return False
        pending += filter(None, node.inputs)
    return True
