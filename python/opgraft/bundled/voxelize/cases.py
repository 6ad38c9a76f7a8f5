"""The workloads on which `opgraft bench` times voxelize. The peer is the reference's sort."""

import functools
from typing import Any

import torch
from torch import Tensor

from opgraft.bundled.common.case import Case
from opgraft.bundled.common.lidar import lidar_points
from opgraft.bundled.voxelize import reference, voxelize

NUSCENES_RANGE = [-54.0, -54.0, -5.0, 54.0, 54.0, 3.0]
VOXELS = {"voxel_size": [0.075, 0.075, 0.2], "max_points": 10, "max_voxels": 160_000}
PILLARS = {"voxel_size": [0.2, 0.2, 8.0], "max_points": 20, "max_voxels": 60_000}


def _case(name: str, count: int, **settings: Any) -> Case:
    def make_inputs(dtype: torch.dtype, device: str, extra: int) -> tuple[Tensor, ...]:
        return (lidar_points(count + extra, int(torch.randint(1 << 30, ()))).to(device, dtype),)

    return Case(
        f"{count} points, {name}",
        voxelize,
        make_inputs,
        functools.partial(reference.voxelize, point_count=None),  # type: ignore[arg-type]
        {"coors_range": NUSCENES_RANGE, "truncate": False, **settings},
        peer_is_capturable=False,
        peer_is_compilable=False,
        ours=functools.partial(voxelize, padded=True),
    )


CASES = [
    _case("the mean of 10 in each voxel (CenterPoint)", 270_000, **VOXELS, mean=True),
    _case("10 in each voxel", 270_000, **VOXELS, mean=False),
    _case("20 in each pillar (PointPillars)", 270_000, **PILLARS, mean=False),
]
