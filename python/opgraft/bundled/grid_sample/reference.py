"""What `opgraft::grid_sample` computes, in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor

_KEYS_A = -0.75


def grid_sample(
    x: Tensor,
    grid: Tensor,
    *,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool = False,
) -> Tensor:
    """`F.grid_sample` in fp32 or wider, with bicubic extended to 5-D."""
    wide = torch.promote_types(torch.promote_types(x.dtype, grid.dtype), torch.float32)
    if x.dim() == 5 and mode == "bicubic":
        y = _tricubic(x.to(wide), grid.to(wide), padding_mode, align_corners)
    else:
        y = F.grid_sample(x.to(wide), grid.to(wide), mode, padding_mode, align_corners)
    return y.to(x.dtype)


def _tricubic(x: Tensor, grid: Tensor, padding_mode: str, align_corners: bool) -> Tensor:
    """Gathers and weights the 4x4x4 taps. Only the newest PyTorch has a kernel for this."""
    batch, channels, depth, height, width = x.shape
    points = grid.flatten(1, 3)
    column, column_weight = _cubic_taps(points[..., 0], width, padding_mode, align_corners)
    row, row_weight = _cubic_taps(points[..., 1], height, padding_mode, align_corners)
    layer, layer_weight = _cubic_taps(points[..., 2], depth, padding_mode, align_corners)

    line = layer[..., None] * (height + 1) + row[..., None, :]
    pixel = (line[..., None] * (width + 1) + column[..., None, None, :]).flatten(1)
    line_weight = layer_weight[..., None] * row_weight[..., None, :]
    weight = (line_weight[..., None] * column_weight[..., None, None, :]).flatten(2)

    padded = F.pad(x, (0, 1, 0, 1, 0, 1)).flatten(2)
    taps = padded.gather(2, pixel[:, None].expand(-1, channels, -1))
    y = (taps.reshape(batch, channels, points.shape[1], 64) * weight[:, None]).sum(-1)
    return y.reshape(batch, channels, *grid.shape[1:4])


def _cubic_taps(
    coordinate: Tensor, size: int, padding_mode: str, align_corners: bool
) -> tuple[Tensor, Tensor]:
    """Returns the four taps along one axis and their weights. Index `size` means zero padding."""
    if align_corners:
        position = (coordinate + 1) * (size - 1) / 2
    else:
        position = ((coordinate + 1) * size - 1) / 2
    below = position.floor()
    t = position - below
    u = 1 - t
    weights = [
        _KEYS_A * t * u * u,
        ((_KEYS_A + 2) * t - (_KEYS_A + 3)) * t * t + 1,
        ((_KEYS_A + 2) * u - (_KEYS_A + 3)) * u * u + 1,
        _KEYS_A * u * t * t,
    ]

    tap = below.long()[..., None] + torch.arange(-1, 3, device=below.device)
    last = torch.zeros_like(tap) + (size - 1)
    if padding_mode == "reflection":
        period = (2 * last).clamp(min=1) if align_corners else 2 * last + 2
        tap = tap % period
        tap = torch.minimum(tap, period - tap - int(not align_corners))
    inside = torch.minimum(tap.clamp(min=0), last)
    pixel = torch.where(tap == inside, tap, last + 1) if padding_mode == "zeros" else inside
    return pixel, torch.stack(weights, -1)
