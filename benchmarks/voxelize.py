"""Times voxelize on a GPU, beside the usual PyTorch code: `unique` and `index_add`.

    python benchmarks/voxelize.py [FRAME.npz]

The file has the array `points`, [N, C]. Without one, a frame is simulated. PyTorch's code does less
than the op: it averages all of a voxel's points, and gives the voxels in sorted order.
"""

import functools
import sys
from typing import Any

import numpy as np
import torch
from torch import Tensor

from opgraft import ops
from opgraft.bundled.common.lidar import lidar_points
from opgraft.bundled.voxelize.cases import NUSCENES_RANGE, PILLARS, VOXELS
from opgraft.bundled.voxelize.grid import cells_per_axis
from opgraft.tools.bench.timing import GpuTimer, Sets

COPIES = 32  # Together with their outputs, these exceed the L2 cache.
voxelize = functools.partial(ops.voxelize, coors_range=NUSCENES_RANGE, padded=True)


def mean_with_unique(points: Tensor, lower: Tensor, size: Tensor, extents: Tensor) -> Tensor:
    cells = ((points[:, :3].float() - lower) / size).floor().int()
    inside = ((cells >= 0) & (cells < extents)).all(1).nonzero()[:, 0]
    x, y, z = cells[inside].unbind(1)
    keys, rows, counts = ((z * extents[1] + y) * extents[0] + x).unique(True, True, True)
    sums = points.new_zeros(len(keys), points.shape[1], dtype=torch.float32)
    return (sums.index_add_(0, rows, points[inside].float()) / counts[:, None]).to(points.dtype)


def time_peer(timer: GpuTimer, sets: Sets, settings: dict[str, Any]) -> float:
    size = settings["voxel_size"]
    grid = NUSCENES_RANGE[:3], size, cells_per_axis(size, NUSCENES_RANGE)
    lower, size, extents = (torch.tensor(each, device="cuda") for each in grid)
    peer = functools.partial(mean_with_unique, lower=lower, size=size, extents=extents)

    [points] = sets[0]
    means, indices, _, count, _ = voxelize(
        points, **{**settings, "max_points": len(points)}, mean=True
    )
    _, z, y, x = indices[: int(count)].unbind(1)
    torch.testing.assert_close(
        means[((z * extents[1] + y) * extents[0] + x).argsort()], peer(points), rtol=2e-3, atol=1e-4
    )
    return timer.between_events(peer, sets[:4])


def main(path: str | None = None) -> None:
    frame = torch.from_numpy(np.load(path)["points"]) if path else lidar_points(270_000)
    timer = GpuTimer()
    print(f"{torch.cuda.get_device_name()}, {len(frame)} points; times in microseconds")
    print("| cells | type | occupied | mean | mean, a tenth valid | points | PyTorch's mean |")
    print("|---|---|--:|--:|--:|--:|--:|")
    tenth = torch.tensor([len(frame) // 10], dtype=torch.int32, device="cuda")
    for name, settings in {"voxels": VOXELS, "pillars": PILLARS}.items():
        for label, dtype in {"fp16": torch.float16, "fp32": torch.float32}.items():
            sets = [(frame.to("cuda", dtype),) for _ in range(COPIES)]
            times = [
                timer.in_graph(functools.partial(voxelize, **settings, **form), sets)
                for form in ({"mean": True}, {"mean": True, "point_count": tenth}, {})
            ]
            times.append(time_peer(timer, sets, settings))
            occupied = int(voxelize(*sets[0], **settings)[4])
            cells = [name, label, f"{occupied:,}", *(f"{each:.1f}" for each in times)]
            print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
