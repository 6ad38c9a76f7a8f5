"""The nodes that sort, topk and unique can replace: ONNX's, and those of Autoware."""

import onnx_ir as ir

from opgraft.base.mappings import THIRD_PARTY, Advice, Inexact, NodeMapping, NodeMatch
from opgraft.bundled.common.declared_shapes import forget_extents
from opgraft.bundled.sort import sort, topk, unique
from opgraft.bundled.sort.advice import HAS_KERNEL, LACKS_UNIQUE, for_top_k
from opgraft.graph.builder import Builder
from opgraft.graph.inference import Inference
from opgraft.graph.node_reading import ANY_DOMAIN, attribute, known_rank, known_type, typed_inputs
from opgraft.graph.tensorrt.top_k import grows_past_limit


def _extent_and_k(node: ir.Node, inference: Inference) -> tuple[object, object]:
    """Each is a number, the name of a dynamic size, or None."""
    dims, axis = inference[node.inputs[0]].dims or [], attribute(node, "axis", -1)
    extent = dims[axis] if -len(dims) <= axis < len(dims) else None
    if len(node.inputs) == 1:  # Before opset 10.
        return extent, attribute(node, "k", 0)
    return extent, next(iter(inference[node.inputs[1]].contents or ()), None)


def _is_whole_sort(node: ir.Node, inference: Inference) -> bool:
    extent, k = _extent_and_k(node, inference)
    return k is not None and k == extent


def _advice(node: ir.Node, inference: Inference) -> dict[str, Advice]:
    extent, k = _extent_and_k(node, inference)
    is_integer = not known_type(inference, node.inputs[0]).is_floating_point()
    is_unbounded = len(node.inputs) > 1 and grows_past_limit(node.inputs[1], extent, inference)
    tensorrt = for_top_k(k if isinstance(k, int) else 0, is_integer, is_unbounded)
    return {"tensorrt": tensorrt, "onnxruntime": HAS_KERNEL}


def _whole_sort(node: ir.Node, g: Builder, inference: Inference) -> NodeMatch | None:
    [x] = typed_inputs(node, inference, 1, outputs=2)
    if not _is_whole_sort(node, inference):
        return None
    dim, largest = attribute(node, "axis", -1), bool(attribute(node, "largest", 1))
    return NodeMatch(g.call(sort, [x], dim=dim, descending=largest), _advice(node, inference))


def _top_k(node: ir.Node, g: Builder, inference: Inference) -> NodeMatch | None:
    x, *given = typed_inputs(node, inference, min(len(node.inputs), 2) or 1, outputs=2)
    if _is_whole_sort(node, inference):
        return None
    k = given[0] if given else g.constant([attribute(node, "k", 0)])
    dim, largest = attribute(node, "axis", -1), bool(attribute(node, "largest", 1))
    return NodeMatch(g.call(topk, [x, k], dim=dim, largest=largest), _advice(node, inference))


def _unique(node: ir.Node, g: Builder, inference: Inference) -> NodeMatch:
    [x] = typed_inputs(node, inference, 1, outputs=len(node.outputs))
    if not attribute(node, "sorted", 1):
        raise Inexact("it keeps the order of first occurrence, and the op sorts")
    axis = 0
    if "axis" not in node.attributes:
        x = x if inference[x].rank == 1 else g.Reshape(x, [-1])
    elif (axis := attribute(node, "axis", 0)) != 0:
        axes = list(range(known_rank(inference, x)))
        if axis not in range(-len(axes), len(axes)):
            raise Inexact(f"its axis must be one of {len(axes)}, got {axis}")
        order = [axes.pop(axis), *axes]
        x = g.Transpose(x, perm=order)
    values, inverse, counts, first, _ = g.call(unique, [x])
    if axis != 0:
        values = g.Transpose(values, perm=[order.index(each) for each in sorted(order)])
    outputs = zip([values, first, inverse, counts], node.outputs, strict=False)
    advice = {"tensorrt": LACKS_UNIQUE, "onnxruntime": HAS_KERNEL}
    return NodeMatch([new for new, old in outputs if old.name != ""], advice)


def _autoware_argsort(node: ir.Node, g: Builder, inference: Inference) -> NodeMatch:
    return NodeMatch(g.call(sort, typed_inputs(node, inference, 1))[1:], THIRD_PARTY)


def _autoware_unique(node: ir.Node, g: Builder, inference: Inference) -> NodeMatch:
    [x] = typed_inputs(node, inference, 1, outputs=4)
    if inference[x].rank not in (1, None):
        raise Inexact(f"its input must have one axis, got {inference[x].rank}")
    values, inverse, counts, _, count = g.call(unique, [x])
    forget_extents(node.outputs[0], node.outputs[2])
    # The plugin's count is a scalar, but the exporters declare it with one axis.
    count = g.Cast(count, to=int(ir.DataType.INT64))
    count = g.Reshape(count, [1]) if inference[node.outputs[3]].rank == 1 else count
    return NodeMatch([values, inverse, counts, count], THIRD_PARTY)


MAPPINGS = {
    "sort": [
        NodeMapping([""], "TopK", _whole_sort),
        NodeMapping(["autoware"], "Argsort", _autoware_argsort),
    ],
    "topk": [NodeMapping([""], "TopK", _top_k)],
    "unique": [
        NodeMapping([""], "Unique", _unique),
        NodeMapping(["autoware", *ANY_DOMAIN], "CustomUnique", _autoware_unique),
    ],
}
