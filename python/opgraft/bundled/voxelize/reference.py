"""Voxelization in plain PyTorch, by a stable sort of the points' cells."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from opgraft.bundled.common.bilinear import at_least_fp32
from opgraft.bundled.voxelize.grid import cells_per_axis


def dynamic_voxelize(
    points: Tensor,
    point_count: Tensor | None,
    *,
    voxel_size: Sequence[float],
    coors_range: Sequence[float],
) -> Tensor:
    xyz = points[..., :3].detach().float()  # Which cell a point is in is defined in fp32.
    cells = ((xyz - xyz.new_tensor(coors_range[:3])) / xyz.new_tensor(voxel_size)).floor()
    extents = xyz.new_tensor(cells_per_axis(voxel_size, coors_range))
    is_inside = ((cells >= 0) & (cells < extents)).all(-1)
    if point_count is not None:
        positions = torch.arange(points.shape[-2], device=points.device)
        is_inside &= positions < point_count.view(*points.shape[:-2], 1)
    return cells.where(is_inside[..., None], -1).flip(-1).int()


def voxelize(
    points: Tensor,
    point_count: Tensor | None,
    *,
    max_points: int,
    max_voxels: int,
    mean: bool,
    truncate: bool,
    **grid: Any,
) -> tuple[Tensor, ...]:
    points = points if points.dim() == 3 else points[None]
    frames, capacity, channels = points.shape
    cells = dynamic_voxelize(points, point_count, **grid).long()
    width, height, _ = cells_per_axis(**grid)
    keys, order = ((cells[..., 0] * height + cells[..., 1]) * width + cells[..., 2]).sort(
        stable=True
    )

    # From here on, the points are in sorted order. Those outside the grid have negative keys.
    starts = torch.searchsorted(keys, keys)
    ranks = torch.arange(capacity, device=points.device) - starts
    is_first = torch.zeros_like(keys).scatter(1, order, ((ranks == 0) & (keys >= 0)).long())
    numbers = is_first.cumsum(1).gather(1, order.gather(1, starts)) - 1
    occupied = is_first.sum(1)
    used = occupied.clamp(max=max_voxels)

    # The points that do not stay go to an extra row, which is dropped.
    size = frames * max_voxels
    stays = (keys >= 0) & (ranks < max_points) & (numbers < max_voxels)
    rows = (numbers + (used.cumsum(0) - used)[:, None]).where(stays, size)
    frame = torch.arange(frames, device=points.device)[:, None].expand_as(order)
    values = at_least_fp32(points[frame, order])
    sites = torch.cat([frame[..., None], cells[frame, order]], -1)
    indices = sites.new_full((size + 1, 4), -1).index_put((rows,), sites)
    num_points = rows.new_zeros(size + 1).index_add(0, rows.flatten(), stays.flatten().long())
    if mean:
        sums = values.new_zeros(size + 1, channels).index_add(
            0, rows.flatten(), values.flatten(0, 1)
        )
        voxels = sums / num_points.clamp(min=1)[:, None]
    else:
        voxels = values.new_zeros(size + 1, max_points, channels)
        voxels = voxels.index_put((rows, ranks * stays), values)

    most = pad(occupied, (0, 1)).amax(0, keepdim=True)
    count = used.sum().where((most <= max_voxels) | truncate, -most * frames)
    integers = (indices[:size], num_points[:size], count, occupied)
    return voxels[:size].to(points.dtype), *(each.int() for each in integers)
