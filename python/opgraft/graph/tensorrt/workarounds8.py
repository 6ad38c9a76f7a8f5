"""Rewrites nodes that TensorRT 8's parser accepts, but translates into the wrong layers."""

from typing import Any

import numpy as np
import onnx_ir as ir

from opgraft._core import Error
from opgraft.graph.builder import FLOAT, Builder
from opgraft.graph.inference import Inference, constant_of
from opgraft.graph.tensorrt.rewriting import Rule, copy_node, input_at, known_dtype, known_rank

_LARGEST = float(np.finfo(np.float32).max)


def _attributes(node: ir.Node) -> dict[str, Any]:
    return {name: attribute.value for name, attribute in node.attributes.items()}


def _trilu(node: ir.Node, graph: Builder, inference: Inference) -> list[ir.Value]:
    """The parser takes x * 0 for zero, which is NaN in a mask of infinities. It also has the wrong
    default for `upper`, and takes no more than three axes."""
    x, shift = node.inputs[0], input_at(node, 1)
    rank, dtype = known_rank(x, inference), known_dtype(x, inference)
    rows, columns = (graph.Range(0, graph.Gather(graph.Shape(x), rank - i), 1) for i in (2, 1))
    diagonal = graph.Sub(columns, graph.unsqueezed(rows, [1]))
    compare = graph.GreaterOrEqual if node.attributes.get_int("upper", 1) else graph.LessOrEqual
    is_kept = compare(diagonal, 0 if shift is None else shift)
    if dtype == ir.DataType.BOOL:
        return [graph.And(is_kept, x)]
    return [graph.Where(is_kept, x, np.zeros((), dtype.numpy()))]


def _cumulative_sum(node: ir.Node, graph: Builder, inference: Inference) -> list[ir.Value] | None:
    """The parser starts from the first slice times 0, so a slice of zeros is put in front."""
    x, given = node.inputs[0], constant_of(node.inputs[1])
    if given is None:
        raise Error("its axis must be constant")
    if not known_dtype(x, inference).is_floating_point():
        return None
    rank = known_rank(x, inference)
    axis = given.numpy().item() % rank
    padded = graph.Pad(x, [int(index == axis) for index in range(2 * rank)])
    [sums] = copy_node(node, graph, [padded, axis], **_attributes(node))
    return [graph.Slice(sums, [1], [2**31 - 1], [axis])]


def _log_sum_exp(graph: Builder, x: ir.Value, axes: list[int]) -> tuple[ir.Value, ir.Value]:
    """Returns two terms whose sum is the result: a finite maximum, and the rest."""
    top = graph.Min(graph.Max(graph.ReduceMax(x, axes=axes), -_LARGEST), _LARGEST)
    powers = graph.Exp(graph.Sub(x, top))
    total = (
        graph.ReduceSum(powers, axes) if graph.opset >= 13 else graph.ReduceSum(powers, axes=axes)
    )
    return top, graph.Log(total)


def _log_softmax(node: ir.Node, graph: Builder, inference: Inference) -> list[ir.Value]:
    """The parser takes the logarithm of a softmax, which underflows."""
    x, rank = graph.Cast(node.inputs[0], to=FLOAT), known_rank(node.inputs[0], inference)
    if graph.opset >= 13:
        axes = [node.attributes.get_int("axis", -1) % rank]
    else:
        axes = list(range(node.attributes.get_int("axis", 1) % rank, rank))
    top, rest = _log_sum_exp(graph, x, axes)
    dtype = known_dtype(node.inputs[0], inference)
    return [graph.Cast(graph.Sub(graph.Sub(x, top), rest), to=int(dtype))]


def reduce_log_sum_exp(
    node: ir.Node, graph: Builder, inference: Inference, axes: list[int]
) -> list[ir.Value]:
    """The parser does not subtract the maximum first, so it overflows. No axes mean all."""
    x, rank = node.inputs[0], known_rank(node.inputs[0], inference)
    axes = sorted(axis % rank for axis in axes) or list(range(rank))
    y = graph.Add(*_log_sum_exp(graph, graph.Cast(x, to=FLOAT), axes))
    y = y if node.attributes.get_int("keepdims", 1) else graph.squeezed(y, axes)
    return [graph.Cast(y, to=int(known_dtype(x, inference)))]


def _non_max_suppression(node: ir.Node, graph: Builder, _: Inference) -> list[ir.Value] | None:
    """Without a score threshold ONNX keeps every box, but TensorRT's default is 0."""
    if input_at(node, 4) is not None:
        return None
    limit, overlap = input_at(node, 2), input_at(node, 3)
    settings = [[0] if limit is None else limit, [0.0] if overlap is None else overlap, [-_LARGEST]]
    is_centred = node.attributes.get_int("center_point_box", 0)
    return list(copy_node(node, graph, [*node.inputs[:2], *settings], center_point_box=is_centred))


def _loop(node: ir.Node, _: Builder, __: Inference) -> None:
    """The parser gives a scan output the length of the trip count, or 1 if there is none."""
    body = node.attributes["body"].as_graph()
    if len(node.outputs) <= len(node.inputs) - 2:
        return
    condition: ir.Value | None = body.outputs[0]
    while condition and (source := condition.producer()) and source.op_type == "Identity":
        condition = source.inputs[0]
    conditions = [x for x in (input_at(node, 1), condition) if x not in (None, body.inputs[1])]
    is_always_true = all(x is not None and x.numpy().all() for x in map(constant_of, conditions))
    if node.inputs[0] is None or not is_always_true:
        raise Error("a loop with scan outputs needs a trip count, and must not end before it")


def _modulo(node: ir.Node, graph: Builder, inference: Inference) -> list[ir.Value] | None:
    """The parser computes the remainder of integers in fp32."""
    a, b = node.inputs
    if (dtype := known_dtype(a, inference)).is_floating_point():
        return None
    rest, zero = graph.Sub(a, graph.Mul(graph.Div(a, b), b)), np.zeros((), dtype.numpy())
    if node.attributes.get_int("fmod"):
        return [rest]
    has_other_sign = graph.Xor(graph.Less(rest, zero), graph.Less(b, zero))
    is_wrong = graph.And(has_other_sign, graph.Not(graph.Equal(rest, zero)))
    return [graph.Where(is_wrong, graph.Add(rest, b), rest)]


def _pool(node: ir.Node, graph: Builder, _: Inference) -> list[ir.Value] | None:
    """With ceil_mode, TensorRT keeps a last window that starts in the padding, and its average
    also counts the part of a window that lies beyond the padding."""
    attributes, x = _attributes(node), node.inputs[0]
    if not attributes.get("ceil_mode") or attributes.get("auto_pad", "NOTSET") != "NOTSET":
        return None
    count = len(kernel := attributes["kernel_shape"])
    strides, pads = attributes.get("strides", [1] * count), attributes.get("pads", [0] * 2 * count)
    before, after = list(pads[:count]), list(pads[count:])
    may_start_outside = any(p + s > k for p, s, k in zip(after, strides, kernel, strict=True))
    if not may_start_outside and not attributes.get("count_include_pad"):
        return None
    source = x
    if attributes.pop("count_include_pad", 0) and any(pads):
        graph.require_opset(11)
        source = graph.Pad(x, [0, 0, *before, 0, 0, *after])
        del attributes["pads"]
    outputs = copy_node(node, graph, [source], **attributes)
    if not may_start_outside:
        return list(outputs)
    # These many windows start inside the input or the padding before it.
    axes = list(range(2, 2 + count))
    rounding_up = [p + s - 1 for p, s in zip(before, strides, strict=True)]
    ends = graph.Div(graph.Add(graph.Gather(graph.Shape(x), axes), rounding_up), list(strides))
    return [graph.Slice(each, [0] * count, ends, axes) for each in outputs]


WORKAROUNDS: dict[str, Rule] = {
    "AveragePool": _pool,
    "CumSum": _cumulative_sum,
    "LogSoftmax": _log_softmax,
    "Loop": _loop,
    "MaxPool": _pool,
    "Mod": _modulo,
    "NonMaxSuppression": _non_max_suppression,
    "Trilu": _trilu,
}
