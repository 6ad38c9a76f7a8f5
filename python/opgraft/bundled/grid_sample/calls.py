"""The PyTorch calls that grid_sample can replace. Parameters have PyTorch's names."""

import functools

import torch
from torch import Tensor
from torch.nn import functional

from opgraft.base.mappings import CallMatch, Inexact
from opgraft.bundled.common.call_reading import BreakEven, check_floats, check_not_empty, faster
from opgraft.bundled.grid_sample import grid_sample
from opgraft.bundled.grid_sample.nodes import (
    FASTER_THAN_TENSORRT,
    LACKS_VOLUMES,
    MISREADS_MODES,
    MODES,
    PADDINGS,
)


def _has_tricubic() -> bool:
    volume = torch.zeros(1, 1, 1, 1, 3, dtype=torch.float32, device="cpu")
    try:
        functional.grid_sample(volume, volume, "bicubic", align_corners=False)
    except RuntimeError:
        return False
    return True


_PYTORCH_HAS_TRICUBIC = _has_tricubic()
_BREAK_EVEN = BreakEven(cpu=1 << 18, cuda=1 << 26)  # In elements of the grid, times channels.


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
    check_not_empty(input.shape[2:])
    if mode not in MODES or padding_mode not in PADDINGS:
        raise Inexact("PyTorch lacks this mode")
    if mode == "bicubic" and input.dim() == 5 and not _PYTORCH_HAS_TRICUBIC:
        raise Inexact("this PyTorch has the mode bicubic for images only")
    if align_corners is not None and not isinstance(align_corners, bool):
        raise Inexact("its align_corners is no bool")
    tensorrt = (
        LACKS_VOLUMES
        if input.dim() == 5
        else FASTER_THAN_TENSORRT
        if mode == "nearest"
        else MISREADS_MODES
    )
    run = functools.partial(grid_sample, input, grid, mode, padding_mode, align_corners)
    return CallMatch(
        run, faster(tensorrt), lambda: _BREAK_EVEN.is_above(grid.numel() * input.shape[1], input)
    )


def _grid_sampler(
    input: Tensor, grid: Tensor, interpolation_mode: int, padding_mode: int, align_corners: bool
) -> CallMatch:
    if not (0 <= interpolation_mode < len(MODES) and 0 <= padding_mode < len(PADDINGS)):
        raise Inexact("PyTorch lacks this mode")
    return _grid_sample(
        input, grid, MODES[interpolation_mode], PADDINGS[padding_mode], align_corners
    )


MAPPINGS = {
    "grid_sample": {functional.grid_sample: _grid_sample, torch.grid_sampler: _grid_sampler}
}
