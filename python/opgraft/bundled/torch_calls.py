"""The PyTorch calls that each bundled op stands in for. Parameters are named as PyTorch's are."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from opgraft import ops
from opgraft.bundled.grid_sample_nodes import LACKS_VOLUMES, MISREADS_MODES, MODES, PADDINGS
from opgraft.bundled.interpolate_lowering import survives_resize
from opgraft.bundled.interpolate_nodes import LACKS_ANTIALIASING
from opgraft.mappings import (
    FASTER_THAN_ONNX_RUNTIME,
    FASTER_THAN_PYTORCH,
    UNTIMED,
    Advice,
    CallMappings,
    CallMatch,
    Inexact,
    everywhere,
    leave,
    take,
)

_FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_MODES = ("nearest", "nearest-exact", "area", "linear", "bilinear", "trilinear", "bicubic")


def check_floats(x: Tensor, ranks: range | None = None) -> None:
    if x.dtype not in _FLOATS or x.layout != torch.strided or x.is_nested:
        raise Inexact(f"the op takes dense fp32, fp16 and bf16, got {x.dtype}")
    if ranks is not None and x.dim() not in ranks:
        raise Inexact(f"the op takes {ranks[0]} to {ranks[-1]} axes, got {x.dim()}")


def faster(tensorrt: Advice) -> dict[str, Advice]:
    return {
        "pytorch": FASTER_THAN_PYTORCH,
        "onnxruntime": FASTER_THAN_ONNX_RUNTIME,
        "tensorrt": tensorrt,
    }


def _silu(input: Tensor, inplace: bool = False) -> CallMatch:
    check_floats(input)
    fused = leave("compilers fuse it with its neighbours")
    return CallMatch(
        lambda: input.copy_(ops.silu(input.clone())) if inplace else ops.silu(input),
        everywhere(fused),
    )


def _grid_sample(
    input: Tensor,
    grid: Tensor,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
) -> CallMatch:
    check_floats(input, range(4, 6))
    if grid.dtype != input.dtype:
        raise Inexact(f"its grid is {grid.dtype}, unlike its input")
    tensorrt = (
        LACKS_VOLUMES if input.dim() == 5 else UNTIMED if mode == "nearest" else MISREADS_MODES
    )
    run = functools.partial(ops.grid_sample, input, grid, mode, padding_mode, align_corners)
    return CallMatch(run, faster(tensorrt))


def _grid_sampler(
    input: Tensor, grid: Tensor, interpolation_mode: int, padding_mode: int, align_corners: bool
) -> CallMatch:
    return _grid_sample(
        input, grid, MODES[interpolation_mode], PADDINGS[padding_mode], align_corners
    )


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
    if mode not in _MODES:
        raise Inexact(f"the op lacks the mode {mode}")
    factors = scale_factor if isinstance(scale_factor, list | tuple) else [scale_factor]
    if scale_factor is not None and not all(isinstance(each, int | float) for each in factors):
        raise Inexact("its scale_factor is known only at run time")
    tensorrt = UNTIMED
    if antialias:
        tensorrt = LACKS_ANTIALIASING
    elif mode in ("area", "nearest-exact"):
        tensorrt = take(f"ONNX has no equal of the mode {mode}")
    elif scale_factor is not None and not all(survives_resize(float(each)) for each in factors):
        tensorrt = take("Resize's float32 scale would change the result")
    arguments = (size, scale_factor, mode, align_corners, recompute_scale_factor, antialias)
    return CallMatch(functools.partial(ops.interpolate, input, *arguments), faster(tensorrt))


def _adaptive_average(axes: int, input: Tensor, output_size: Any) -> CallMatch:
    check_floats(input)
    given = output_size if isinstance(output_size, list | tuple) else [output_size] * axes
    if len(given) != axes or input.dim() - axes not in (1, 2):
        raise Inexact("PyTorch refuses these sizes")
    size = [
        old if new is None else new for old, new in zip(input.shape[-axes:], given, strict=True)
    ]
    advice = faster(take("ONNX has no adaptive pooling"))
    if all(isinstance(extent, int) and extent == 1 for extent in size):
        advice = everywhere(leave("it is a plain mean"))
    if input.dim() == axes + 1:
        return CallMatch(lambda: ops.interpolate(input[None], size, mode="area")[0], advice)
    return CallMatch(lambda: ops.interpolate(input, size, mode="area"), advice)


SILU: CallMappings = {functional.silu: _silu}
GRID_SAMPLE: CallMappings = {
    functional.grid_sample: _grid_sample,
    torch.grid_sampler: _grid_sampler,
}
INTERPOLATE: CallMappings = {
    functional.interpolate: _interpolate,
    functional.adaptive_avg_pool1d: functools.partial(_adaptive_average, 1),
    functional.adaptive_avg_pool2d: functools.partial(_adaptive_average, 2),
    functional.adaptive_avg_pool3d: functools.partial(_adaptive_average, 3),
}
