"""What correlation_lookup computes, in plain PyTorch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from opgraft.bundled.grid_sample.reference import flow_warp


def correlation_lookup(
    positions: Tensor, volumes: Sequence[Tensor], *, radius: int = 4, align_corners: bool = False
) -> Tensor:
    centres, side = positions.flatten(0, 2)[:, None, None], 2 * radius + 1
    sampled = [
        flow_warp(
            volume,
            centres,
            align_corners=align_corners,
            normalization="corners" if align_corners else "edges",  # Positions are then in pixels.
            flow_scale=0.5**level,
            radius=radius,
            absolute=True,
        )
        for level, volume in enumerate(volumes)
    ]
    y = torch.cat(sampled, 1).reshape(*positions.shape[:3], len(volumes) * side**2)
    return y.permute(0, 3, 1, 2).contiguous()
