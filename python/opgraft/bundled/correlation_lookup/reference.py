"""What correlation_lookup computes, in plain PyTorch."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from opgraft.bundled.common.bilinear import at_least_fp32


def correlation_lookup(
    positions: Tensor, volumes: Sequence[Tensor], *, radius: int = 4, align_corners: bool = False
) -> Tensor:
    centres = at_least_fp32(positions).flatten(0, 2)[:, None, None]
    steps = torch.arange(-radius, radius + 1, dtype=centres.dtype, device=centres.device)
    window = torch.stack(torch.meshgrid(steps, steps, indexing="ij"), -1)
    sampled = []
    for level, volume in enumerate(volumes):
        size = torch.stack([centres.new_zeros(()) + volume.shape[axis] for axis in (3, 2)])
        doubled = 2 * (centres / 2**level + window)
        grid = (doubled / (size - 1).clamp(min=1) if align_corners else (doubled + 1) / size) - 1
        planes = volume.to(grid.dtype)
        sampled.append(functional.grid_sample(planes, grid, align_corners=align_corners))
    y = torch.cat(sampled, 1).reshape(*positions.shape[:3], len(volumes) * len(steps) ** 2)
    return y.permute(0, 3, 1, 2).to(volumes[0].dtype).contiguous()
