"""Recognises mmcv's `voxelization`, and the copies of it that projects carry, by its parameters."""

from collections.abc import Collection, Mapping
from typing import Any

import torch

from opgraft.base.mappings import CallMatch, FunctionMapping, Inexact, everywhere, take
from opgraft.bundled.common.call_reading import check_floats
from opgraft.bundled.voxelize import voxelize

_PARAMETERS = ("points", "voxel_size", "coors_range", "max_points", "max_voxels")
_EXTENSION = everywhere(take("it calls an extension, which no runtime has"))


def _fits(parameters: Collection[str]) -> bool:
    return set(parameters) - {"deterministic"} == set(_PARAMETERS)


def _convert(arguments: Mapping[str, Any]) -> CallMatch:
    points, *settings = (arguments[name] for name in _PARAMETERS)
    if not isinstance(points, torch.Tensor):
        raise Inexact("its points must be a tensor")
    check_floats(points, range(2, 3))
    # The model was trained and tested with mmcv's limit on voxels.
    return CallMatch(lambda: voxelize(points, *settings, truncate=True), _EXTENSION)


def _probe(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Returns points in and around a few voxels, with limits that both points and voxels exceed.

    They are never beside the grid in x or y, where mmcv's CPU and CUDA kernels differ.
    """
    points, size = arguments["points"], torch.tensor([*map(float, arguments["voxel_size"])])
    lower, upper = torch.tensor([*map(float, arguments["coors_range"])]).view(2, 3)
    probe = torch.rand(200, points.shape[1], generator=torch.Generator().manual_seed(0))
    probe[:, :3] = lower + probe[:, :3] * (upper - lower).minimum(size * torch.tensor([4, 3, 2]))
    probe[::9, 2] -= size[2]
    changes: dict[str, Any] = {"points": probe.to(points.device), "deterministic": True}
    if -1 not in (arguments["max_points"], arguments["max_voxels"]):
        changes |= {"max_points": 4, "max_voxels": 9}
    return {name: changes.get(name, value) for name, value in arguments.items()}


FUNCTIONS = {"voxelize": [FunctionMapping(_fits, _convert, _probe)]}
