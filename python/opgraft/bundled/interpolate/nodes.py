"""The nodes that interpolate can replace."""

import math
from typing import Any

import numpy as np
import onnx_ir as ir

from opgraft.base.mappings import (
    FASTER_THAN_ONNX_RUNTIME,
    THIRD_PARTY,
    Advice,
    Inexact,
    NodeMapping,
    NodeMatch,
    take,
)
from opgraft.bundled.interpolate import interpolate
from opgraft.bundled.interpolate.speed import NEEDS_TRANSPOSES, may_feed_convolution, speed_advice
from opgraft.graph.builder import Builder
from opgraft.graph.data_propagation import KnownValues, is_known
from opgraft.graph.inference import Inference, fixed_tensor
from opgraft.graph.node_reading import OPEN_MMLAB_DOMAINS, attribute, typed_inputs
from opgraft.graph.patterns import only_consumer, producer

LACKS_ANTIALIASING = take("TensorRT lacks antialiasing")
_MAX_CHECKED_LENGTH = 1 << 14  # For an axis of unknown length.


def _resize(node: ir.Node, graph: Builder, inference: Inference) -> NodeMatch:
    [x] = typed_inputs(node, inference, 1)
    attributes = _resize_attributes(node, graph.opset)
    if (dims := inference[x].dims) is None:
        raise Inexact("the rank of its input is not known")
    listed = attribute(node, "axes", list(range(len(dims))))
    if not all(axis in range(-len(dims), len(dims)) for axis in listed):
        raise Inexact(f"its axes must be those of its input, got {listed}")
    axes = [axis % len(dims) for axis in listed]
    if len(set(axes)) != len(axes):
        raise Inexact(f"its axes must differ, got {listed}")
    source, are_sizes, items = _target(node, graph.opset, inference)
    if len(items) != len(axes):
        raise Inexact(f"it must have a size or a scale for {len(axes)} axes, got {len(items)}")
    unchanged = dims if are_sizes else [1.0] * len(dims)
    target = [items[axes.index(axis)] if axis in axes else x for axis, x in enumerate(unchanged)]
    resized = [axis for axis, item in enumerate(target) if item != unchanged[axis]]

    # The op resizes all axes after the first two, so the input may need new axes or a transpose.
    kept = [axis for axis in range(len(dims)) if axis not in resized]
    padding = max(0, 2 - len(kept), 3 - len(dims))
    if len(dims) + padding > 5:
        raise Inexact(
            "its sizes for the batch and the channels are known only at run time"
            if are_sizes and not is_known(target[:2])
            else "it resizes more than three axes, or its input has more than five"
        )
    leading = kept[: 2 - padding]
    trailing = [axis for axis in range(len(dims)) if axis not in leading]
    wanted = [target[axis] for axis in trailing]
    sizes = None
    if not are_sizes:
        _check_scales(wanted, [dims[axis] for axis in trailing], attributes, graph.opset)
        attributes["scale_factor"] = wanted
    elif is_known(wanted):
        if min(wanted) < 1:
            raise Inexact(f"its sizes must be positive, got {wanted}")
        attributes["size"] = wanted
    elif set(trailing) <= set(axes):
        sizes = graph.Gather(source, [axes.index(axis) for axis in trailing])
    else:
        joined = graph.Concat(source, graph.Shape(x), axis=0)
        places = [axes.index(axis) if axis in axes else len(axes) + axis for axis in trailing]
        sizes = graph.Gather(joined, places)

    order = leading + trailing
    is_reordered = order != sorted(order)
    y = graph.Transpose(x, perm=order) if is_reordered else x
    y = graph.unsqueezed(y, list(range(padding))) if padding else y
    [y] = graph.call(interpolate, [y, sizes], **attributes)
    y = graph.squeezed(y, list(range(padding))) if padding else y
    y = graph.Transpose(y, perm=np.argsort(order).tolist()) if is_reordered else y
    pairs = [[unchanged[axis], target[axis]] for axis in resized]
    may_enlarge = any(not is_known(pair) or pair[0] < pair[1] for pair in pairs)
    advice = speed_advice(attributes["mode"], len(resized), may_enlarge, may_feed_convolution(node))
    is_between = producer(x, "Transpose") and only_consumer(node.outputs[0], "Transpose")
    if (is_reordered or is_between) and attributes["mode"] != "cubic" and len(resized) < 3:
        advice["onnxruntime"] = NEEDS_TRANSPOSES
    if attributes.get("antialias"):
        advice["onnxruntime"] = FASTER_THAN_ONNX_RUNTIME
    advice["tensorrt"] = _missing_in_tensorrt(attributes, len(resized)) or advice["tensorrt"]
    return NodeMatch([y], advice)


def _resize_attributes(node: ir.Node, opset: int) -> dict[str, Any]:
    mode = attribute(node, "mode", "nearest")
    if mode not in ("nearest", "linear", "cubic"):
        raise Inexact(f"its mode must be nearest, linear or cubic, got {mode!r}")
    is_old = opset < 11
    coordinates = attribute(node, "coordinate_transformation_mode", "half_pixel")
    rounding = "floor" if is_old else attribute(node, "nearest_mode", "round_prefer_floor")
    if (coordinates, mode, rounding) == ("tf_half_pixel_for_nn", "nearest", "floor"):
        coordinates, rounding = "half_pixel", "round_prefer_ceil"
    if coordinates.startswith("tf_") or coordinates == "pytorch":
        raise Inexact(f"the op lacks {coordinates}")
    attributes = {"mode": mode}
    attributes["coordinate_transformation_mode"] = "asymmetric" if is_old else coordinates
    if mode == "nearest":
        return {**attributes, "nearest_mode": rounding}
    flags = {name: bool(attribute(node, name, 0)) for name in ("antialias", "exclude_outside")}
    return {**attributes, **flags, "cubic_coeff_a": attribute(node, "cubic_coeff_a", -0.75)}


def _target(node: ir.Node, opset: int, inference: Inference) -> tuple[ir.Value, bool, KnownValues]:
    """Returns the input that sets the output's size, whether it holds sizes, and its values."""
    scales, sizes = [*node.inputs[1 if opset < 11 else 2 :], None, None][:2]
    are_sizes = sizes is not None and inference[sizes].dims != [0]
    source = sizes if are_sizes else scales
    if source is None:
        raise Inexact("it has neither scales nor sizes")
    if are_sizes and scales is not None and inference[scales].dims != [0]:
        raise Inexact("it must have either scales or sizes, but may have both")
    tensor = fixed_tensor(inference.model, source)
    items = inference[source].contents if tensor is None else tensor.numpy().ravel().tolist()
    if items is None or not (are_sizes or is_known(items)):
        raise Inexact(f"its {'sizes' if are_sizes else 'scales'} are known only at run time")
    if are_sizes and attribute(node, "keep_aspect_ratio_policy", "stretch") != "stretch":
        raise Inexact("the op lacks keep_aspect_ratio_policy")
    return source, are_sizes, items


def _check_scales(
    scales: KnownValues, dims: KnownValues, attributes: dict[str, Any], opset: int
) -> None:
    if not all(0 < scale < math.inf for scale in scales):
        raise Inexact(f"its scales must be positive, got {scales}")
    if scale := _scale_that_may_be_ignored(scales, dims, attributes):
        raise Inexact(
            f"its scale {scale:.7g} can leave a short axis at its length, which ONNX Runtime then "
            "copies and other runtimes resample"
        )
    if opset < 11 and attributes["mode"] == "nearest" and min(scales) < 1:
        raise Inexact("opset 10 does not say which pixel is nearest when shrinking")
    for scale, dim in zip(scales, dims, strict=True):
        lengths = np.array([dim]) if isinstance(dim, int) else np.arange(_MAX_CHECKED_LENGTH)
        rounded = np.floor(lengths.astype(np.float32) * np.float32(scale))
        if len(unsure := lengths[rounded != np.floor(lengths * scale)]):
            raise Inexact(
                f"runtimes differ on the size that its scale {scale:.7g} gives a length of "
                f"{unsure[0]}; graft the PyTorch model, where the scale is still exact"
            )


def _scale_that_may_be_ignored(
    scales: KnownValues, dims: KnownValues, attributes: dict[str, Any]
) -> float | None:
    """ONNX Runtime copies if no length changes. With antialiasing, each axis counts on its own."""
    if attributes["coordinate_transformation_mode"] == "align_corners":
        return None  # The positions follow from the lengths, so resampling copies too.

    def stays(scale: float, dim: Any, shortest: int) -> bool:
        length = dim if isinstance(dim, int) else shortest
        return length >= shortest and math.floor(length * scale) == length

    axes = list(zip(scales, dims, strict=True))
    if not attributes.get("antialias") and not all(stays(*axis, shortest=1) for axis in axes):
        return None
    # Resampling a single pixel gives that pixel.
    return next((scale for scale, dim in axes if scale != 1 and stays(scale, dim, 2)), None)


def _missing_in_tensorrt(attributes: dict[str, Any], num_resized: int) -> Advice | None:
    if attributes.get("antialias"):
        return LACKS_ANTIALIASING
    if attributes["coordinate_transformation_mode"] == "half_pixel_symmetric":
        return take("TensorRT lacks half_pixel_symmetric")
    if attributes["mode"] == "cubic" and num_resized > 2:
        return take("TensorRT lacks cubic on three axes")
    return None


def _bicubic(node: ir.Node, graph: Builder, inference: Inference) -> NodeMatch:
    factors = attribute(node, "scale_factor", [])
    if len(factors) != 2 or not all(isinstance(each, int | float) for each in factors):
        raise Inexact(f"its scale_factor must be two numbers, got {factors}")
    outputs = graph.call(
        interpolate,
        typed_inputs(node, inference, 1),
        # Recovers the decimal value from before the exporter rounded it to float32.
        scale_factor=[float(str(np.float32(factor))) for factor in factors],
        mode="bicubic",
        align_corners=bool(attribute(node, "align_corners", 1)),
    )
    return NodeMatch(outputs, THIRD_PARTY)


MAPPINGS = [
    NodeMapping([""], "Resize", _resize),
    NodeMapping(OPEN_MMLAB_DOMAINS, "TRTBicubicInterpolate", _bicubic),
]
