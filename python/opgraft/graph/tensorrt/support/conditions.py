"""The tests that the tables' rows apply to a node. Each is false where it cannot tell."""

import math
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from opgraft import _core
from opgraft.graph.inference import constant_of
from opgraft.graph.tensorrt.support.row import Condition
from opgraft.graph.tensorrt.support.site import Site

Type = ir.DataType
SHAPE_OPERANDS = {
    "ConstantOfShape": (0,), "Expand": (1,), "OneHot": (1,), "Pad": (1,), "Range": (0, 1, 2),
    "Reshape": (1,), "Resize": (2, 3), "Slice": (1, 2, 4), "Tile": (1,), "TopK": (1,),
    "Upsample": (1,),
}  # fmt: skip
"""The inputs whose elements decide the shape of a node's output."""
_SHAPE_ARITHMETIC = {
    "Add", "Cast", "Concat", "Div", "Gather", "Identity", "Max", "Min", "Mul", "ReduceMax",
    "ReduceMin", "ReduceProd", "ReduceSum", "Reshape", "Slice", "Squeeze", "Sub", "Unsqueeze",
}  # fmt: skip


def type_name(dtype: Type) -> str:
    return str(_core.DTYPES.get(dtype, dtype.name.lower()))


def always(_: Site) -> bool:
    return True


def both(first: Condition, second: Condition) -> Condition:
    return lambda site: first(site) and second(site)


def attribute_is(name: str, *values: Any) -> Condition:
    return lambda site: site.attributes.get(name) in values and f"{name}={site.attributes[name]!r}"


def attribute_is_not(name: str, *values: Any) -> Condition:
    """An absent attribute is taken to have one of the values."""
    return lambda site: (
        site.attributes.get(name, values[0]) not in values and f"{name}={site.attributes[name]!r}"
    )


def lacks_attribute(name: str) -> Condition:
    return lambda site: name not in site.attributes


def has_input(index: int) -> Condition:
    return lambda site: site.input(index) is not None


def lacks_input(index: int) -> Condition:
    return lambda site: site.input(index) is None


def input_is_not_stored(index: int) -> Condition:
    return lambda site: site.input(index) is not None and not site.is_stored(index)


def input_is_not_known(index: int) -> Condition:
    def condition(site: Site) -> bool:
        value = site.input(index)
        is_fed = value is not None and value.is_graph_input() and not value.is_initializer()
        return is_fed or (value is not None and site.values(index) is None)

    return condition


def input_is_nonzero(index: int) -> Condition:
    return lambda site: (values := site.values(index)) is not None and values.astype(float).any()


def type_is(*dtypes: Type, index: int = 0) -> Condition:
    return lambda site: (dtype := site.dtype(index)) in dtypes and dtype and type_name(dtype)


def rank_is_not(*ranks: int, index: int = 0) -> Condition:
    return lambda site: site.rank(index) not in (None, *ranks) and str(site.rank(index))


def is_floating(site: Site) -> bool:
    return (dtype := site.dtype()) is not None and dtype.is_floating_point()


def is_dynamic(site: Site) -> bool:
    return not all(isinstance(extent, int) for extent in site.dims() or ())


def is_dilated(site: Site) -> bool:
    return any(step != 1 for step in site.attributes.get("dilations", ()))


def has_more_outputs(site: Site) -> bool:
    return any(value.name for value in site.node.outputs[1:])


def has_attribute_after(opset: int) -> Condition:
    """An attribute that the operator gained after this opset, with a value that matters."""

    def condition(site: Site) -> str | None:
        op_type = site.node.op_type
        if site.opset <= opset or not onnx.defs.has(op_type, opset, ""):
            return None
        old, own = (onnx.defs.get_schema(op_type, each, "") for each in (opset, site.opset))
        for name, value in site.attributes.items():
            if name in own.attributes and name not in old.attributes:
                default = own.attributes[name].default_value
                if not default.name or ir.serde.deserialize_attribute(default).value != value:
                    return f"{name}={value!r}"
        return None

    return condition


def resized_axes(site: Site) -> list[int]:
    """The axes that a Resize is known to change, counted from the end: -1 is the last."""
    before, after = site.dims(), site.output_dims()
    if before is None or after is None or len(before) != len(after):
        return []
    pairs = enumerate(zip(before, after, strict=True), -len(before))
    changed = {axis for axis, (a, b) in pairs if type(a) is type(b) is int and a != b}
    scales = site.values(2 if site.opset >= 11 else 1)
    if scales is not None and "axes" not in site.attributes:
        changed |= {axis for axis, x in enumerate(scales, -len(scales)) if x != 1}
    return sorted(changed)


def resizes_before_last(count: int, mode: str) -> Condition:
    return lambda site: (
        site.attributes.get("mode") == mode and min(resized_axes(site), default=0) < -count
    )


def rounds_scaled_extent(site: Site) -> bool:
    """True also for a scale with a fraction on an extent that is not fixed."""
    scales = site.values(2) if site.opset >= 11 else None
    if scales is None or site.attributes.get("coordinate_transformation_mode") == "align_corners":
        return False
    axes = site.attributes.get("axes", range(len(scales)))
    return any((site.extent(axis) or 1) * x % 1 for axis, x in zip(axes, scales, strict=False))


def has_more_indices_than_data(site: Site) -> bool:
    extents = ((site.extent(axis, 1), site.extent(axis, 0)) for axis in range(site.rank() or 0))
    return any(a is not None and b is not None and a > b for a, b in extents)


def slices_some_axes_unnamed(site: Site) -> bool:
    count, rank = site.extent(0, 1), site.rank()
    return site.input(3) is None and None not in (count, rank) and count != rank


def reduces_no_axis(site: Site) -> bool:
    has_no_axes = site.input(1) is None or site.extent(0, 1) == 0
    return has_no_axes and bool(site.attributes.get("noop_with_empty_axes"))


def splits_unevenly(site: Site) -> bool:
    """True also for an extent that is not fixed."""
    parts, extent = site.attributes.get("num_outputs"), site.extent(site.attributes.get("axis", 0))
    return bool(parts) and (extent is None or extent % len(site.node.outputs) != 0)


def has_window_in_padding(site: Site) -> bool:
    """Whether rounding up gives a pooling a last window that starts beyond its input.

    A Slice after the node is how `prepare` drops that window.
    """
    given = site.attributes
    readers = [reader.op_type for reader in site.node.outputs[0].consumers()]
    if not given.get("ceil_mode") or readers == ["Slice"]:
        return False
    count = len(kernel := given.get("kernel_shape", ()))
    strides, pads = given.get("strides", [1] * count), given.get("pads", [0] * 2 * count)
    for axis, (size, stride) in enumerate(zip(kernel, strides, strict=False)):
        before, after = pads[axis], pads[count + axis]
        # Every remainder of the stride stands for an extent that is not fixed.
        extent = site.extent(2 + axis)
        for length in range(size, size + stride) if extent is None else [extent]:
            last = math.ceil((length + before + after - size) / stride) * stride
            if last >= length + before:
                return True
    return False


def scans_until_condition(site: Site) -> bool:
    """Whether a Loop has scan outputs, and no trip count or a condition that may end it early."""
    node, body = site.node, site.attributes["body"]
    if len(node.outputs) <= len(node.inputs) - 2:
        return False
    condition = body.outputs[0]
    while (source := condition.producer()) and source.op_type == "Identity":
        condition = source.inputs[0]
    conditions = [x for x in (site.input(1), condition) if x not in (None, body.inputs[1])]
    is_always_true = all(x is not None and x.numpy().all() for x in map(constant_of, conditions))
    return site.input(0) is None or not is_always_true


def branches_differ_in_rank(site: Site) -> bool:
    branches = (site.attributes[name].outputs for name in ("then_branch", "else_branch"))
    ranks = [{site.inference[x].rank for x in pair} for pair in zip(*branches, strict=False)]
    return site.values(0) is None and any(len(pair - {None}) == 2 for pair in ranks)


def activations_differ_by_direction(site: Site) -> bool:
    names = list(site.attributes.get("activations", ()))
    is_two_way = site.attributes.get("direction") == "bidirectional"
    return is_two_way and names[: len(names) // 2] != names[len(names) // 2 :]


def einsum_terms(site: Site) -> list[str]:
    return str(site.attributes.get("equation", "")).replace(" ", "").split("->")[0].split(",")


def einsum_has_diagonal(site: Site) -> bool:
    terms = (term.replace("...", "") for term in einsum_terms(site))
    return any(len(set(term)) < len(term) for term in terms)


def einsum_broadcasts(site: Site) -> bool:
    extents: dict[str, set[int | None]] = {}
    for index, term in enumerate(einsum_terms(site)):
        for axis, letter in enumerate("" if "." in term else term):
            extents.setdefault(letter, set()).add(site.extent(axis, index))
    return any(len(each - {None}) > 1 for each in extents.values())


def has_uneven_pads(site: Site) -> bool:
    pads = list(site.attributes.get("pads", ()))
    return pads[: len(pads) // 2] != pads[len(pads) // 2 :]


def float_input_in_shape(site: Site) -> str | None:
    """Names an input of floats that an output's extent is computed from, by arithmetic alone.

    TensorRT would evaluate all of that on the host, as shapes.
    """
    indices = SHAPE_OPERANDS[site.node.op_type]
    if site.node.op_type == "Resize" and site.opset < 11:
        indices = (1,)
    inputs = [x for x in site.inference.model.graph.inputs if not x.is_initializer()]
    pending, seen = [site.input(index) for index in indices], set()
    while pending:
        if (value := pending.pop()) is None or value in seen:
            continue
        seen.add(value)
        dtype, producer = site.inference[value].dtype, value.producer()
        if producer is not None and producer.op_type in _SHAPE_ARITHMETIC:
            pending += producer.inputs
        elif value in inputs and dtype is not None and dtype.is_floating_point():
            return f"input {value.name!r}"
    return None


def has_odd_volume(site: Site) -> bool:
    return not is_dynamic(site) and math.prod(site.dims() or [0]) % 2 == 1


def largest_rank(site: Site) -> int:
    return max((site.inference[value].rank or 0 for value in site.node.outputs), default=0)


def largest_volume(site: Site) -> int:
    shapes = (site.inference[value].dims or () for value in site.node.outputs)
    return max((math.prod(n for n in dims if isinstance(n, int)) for dims in shapes), default=0)


def top_k(site: Site) -> int | None:
    values = site.values(1) if site.opset >= 10 else np.array([site.attributes.get("k", 0)])
    return None if values is None or values.size != 1 else int(values[0])


def nms_candidates(site: Site) -> int | None:
    """The number of pairs of a box and a class in one image."""
    classes, boxes = site.extent(1, 1), site.extent(2, 1)
    return None if classes is None or boxes is None else classes * boxes


def has_dynamic_weight_shape(site: Site) -> bool:
    """Only a model's input counts. Elsewhere the parser may know an extent that we do not."""
    weight = site.input(1)
    is_input = weight is not None and weight.is_graph_input()
    return is_input and not all(isinstance(each, int) for each in site.dims(1) or ())


def grows_carried_value(site: Site) -> bool:
    """Whether a Loop's body appends to a value that it carries to the next step."""
    body = site.node.attributes["body"].as_graph()
    for before, after in zip(body.inputs[2:], body.outputs[1:], strict=False):
        node = after.producer()
        if node and node.op_type == "Concat" and len(node.inputs) > 1 and before in node.inputs:
            return True
    return False
