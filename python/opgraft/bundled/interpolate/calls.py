"""The PyTorch calls that interpolate can replace. Parameters have PyTorch's names."""

import functools
import math
import numbers
from typing import Any

from torch import SymInt, Tensor
from torch.nn import functional

from opgraft.base.mappings import FASTER_THAN_PYTORCH, CallMatch, Inexact, everywhere, leave, take
from opgraft.bundled.common.call_reading import BreakEven, check_floats, check_not_empty, faster
from opgraft.bundled.interpolate import interpolate
from opgraft.bundled.interpolate.lowering import survives_resize
from opgraft.bundled.interpolate.nodes import LACKS_ANTIALIASING
from opgraft.bundled.interpolate.speed import speed_advice

# The ranks of input for which PyTorch has each mode.
_RANKS = {
    "nearest": (3, 4, 5),
    "nearest-exact": (3, 4, 5),
    "area": (3, 4, 5),
    "linear": (3,),
    "bilinear": (4,),
    "bicubic": (4,),
    "trilinear": (5,),
}
# In elements of the result, or of the input where all of it is averaged.
_USUAL_BREAK_EVEN = BreakEven(cpu=1 << 18, cuda=1 << 26)
_BREAK_EVEN = {
    "antialias": BreakEven(cpu=1 << 18, cuda=1 << 25),
    "bilinear": BreakEven(cpu=1 << 18, cuda=1 << 25),
    "trilinear": BreakEven(cpu=1 << 18, cuda=1 << 24),
    "bicubic": BreakEven(cpu=1 << 16, cuda=1 << 22),
}


def _interpolate(
    input: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> CallMatch:
    check_floats(input, range(3, 6))
    if mode not in _RANKS:
        raise Inexact(f"the op lacks the mode {mode}")
    factors = scale_factor if isinstance(scale_factor, list | tuple) else [scale_factor]
    if scale_factor is not None and not all(isinstance(each, int | float) for each in factors):
        raise Inexact("its scale_factor is known only at run time")
    if input.dim() not in _RANKS[mode] or (antialias and mode not in ("bilinear", "bicubic")):
        raise Inexact(f"PyTorch lacks this form of the mode {mode}")
    if align_corners is not None and not isinstance(align_corners, bool):
        raise Inexact("its align_corners is no bool")
    check_not_empty(input.shape[1:])
    if size is not None:
        if recompute_scale_factor:
            raise Inexact("PyTorch refuses recompute_scale_factor with a size")
        _check_sizes(size if isinstance(size, list | tuple) else [size])
    elif scale_factor is not None:
        for axis, extent in enumerate(input.shape[2:]):
            factor = factors[axis] if axis < len(factors) else factors[0] if factors else 0
            if isinstance(extent, int) and not extent * factor >= 1:
                raise Inexact("its result is empty, which PyTorch may refuse")
    advice = speed_advice(mode, input.dim() - 2)
    if antialias:
        advice = faster(LACKS_ANTIALIASING)
    elif mode in ("area", "nearest-exact"):
        advice = everywhere(take(f"ONNX has no equivalent of the mode {mode}"))
    elif scale_factor is not None and not all(survives_resize(float(each)) for each in factors):
        advice = everywhere(take("Resize's float32 scale would change the result"))
    advice["pytorch"] = FASTER_THAN_PYTORCH
    arguments = (size, scale_factor, mode, align_corners, recompute_scale_factor, antialias)

    def is_small() -> bool:
        axes = input.dim() - 2
        if antialias or mode == "area":
            work = input.numel()
        elif size is None:
            work = input.numel() * _product(factors, axes)
        else:
            work = input.shape[0] * input.shape[1] * _product(size, axes)
        kind = "antialias" if antialias else mode
        return _BREAK_EVEN.get(kind, _USUAL_BREAK_EVEN).is_above(work, input)

    return CallMatch(functools.partial(interpolate, input, *arguments), advice, is_small)


def _product(per_axis: Any, axes: int) -> Any:
    """One number stands for all axes. None, which PyTorch will refuse, counts as 0."""
    numbers = per_axis if isinstance(per_axis, list | tuple) else [per_axis]
    return math.prod([0 if x is None else x for x in numbers * (axes if len(numbers) == 1 else 1)])


def _check_sizes(sizes: Any) -> None:
    for each in sizes:
        is_traced = isinstance(each, Tensor) and not each.is_floating_point() and each.dim() == 0
        if isinstance(each, bool) or not (is_traced or isinstance(each, numbers.Integral | SymInt)):
            raise Inexact("its sizes are not integers")
    check_not_empty(sizes)


def _divides(new: Any, old: Any) -> bool:
    """False for an extent that an exporter keeps dynamic."""
    return type(new) is int and type(old) is int and old % new == 0


def _adaptive_average(axes: int, input: Tensor, output_size: Any) -> CallMatch:
    check_floats(input)
    if output_size is None:
        raise Inexact("PyTorch refuses these sizes")
    given = output_size if isinstance(output_size, list | tuple) else [output_size] * axes
    if len(given) != axes or input.dim() - axes not in (1, 2) or (axes == 1 and given[0] is None):
        raise Inexact("PyTorch refuses these sizes")
    size = [
        old if new is None else new for old, new in zip(input.shape[-axes:], given, strict=True)
    ]
    check_not_empty(input.shape[1:])
    _check_sizes(size)
    advice = faster(take("ONNX has no adaptive pooling"))
    if all(isinstance(extent, int) and extent == 1 for extent in size):
        advice = everywhere(leave("it is a plain mean"))
    elif all(map(_divides, size, input.shape[-axes:])):
        advice = everywhere(leave("while its sizes are fixed, it is a plain AveragePool"))
        advice["pytorch"] = FASTER_THAN_PYTORCH

    def run() -> Any:
        if input.dim() == axes + 1:
            return interpolate(input[None], size, mode="area")[0]
        return interpolate(input, size, mode="area")

    return CallMatch(run, advice, lambda: _USUAL_BREAK_EVEN.is_above(input.numel(), input))


MAPPINGS = {
    functional.interpolate: _interpolate,
    functional.adaptive_avg_pool1d: functools.partial(_adaptive_average, 1),
    functional.adaptive_avg_pool2d: functools.partial(_adaptive_average, 2),
    functional.adaptive_avg_pool3d: functools.partial(_adaptive_average, 3),
}
