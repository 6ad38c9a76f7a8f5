"""Simulated LiDAR frames, for tests and benchmarks.

Uniform random points would mislead: real ones lie on surfaces, crowd around the sensor, and come in
the order of the scan.
"""

import math

import torch
from torch import Tensor

_BEAMS, _SWEEPS = 32, 10
_SENSOR_HEIGHT = 1.84
_WALLS = 96


def lidar_points(count: int, seed: int = 0, reach: float = 70.0) -> Tensor:
    """Returns [count, 5]: x, y and z in metres, an intensity, and the sweep's age in seconds.

    As in nuScenes, the frame has ten sweeps of a 32-beam sensor on a moving car. Each ray ends on
    the ground, or on one of a ring of walls that stand up to `reach` metres away.
    """
    generator = torch.Generator().manual_seed(seed)
    index = torch.arange(count)
    turns = (index // _BEAMS * _BEAMS).double() * _SWEEPS / max(count, 1)
    age, bearing = 0.05 * turns.floor().float(), turns.frac().float()
    slope = torch.linspace(-30.7, 10.7, _BEAMS).deg2rad().tan()[index % _BEAMS]

    walls = reach * (0.08 + 0.92 * torch.rand(_WALLS, generator=generator) ** 2)
    to_wall = walls[(bearing * _WALLS).long() % _WALLS]
    distance = to_wall.minimum(_SENSOR_HEIGHT / (-slope).clamp(min=1e-6))
    ground = torch.view_as_real(torch.polar(distance, 2 * math.pi * bearing))
    xyz = torch.cat([ground, (distance * slope)[:, None]], 1)
    xyz += 0.01 * torch.randn(count, 3, generator=generator)
    xyz[:, 1] -= 1.5 * age
    return torch.cat([xyz, torch.rand(count, 1, generator=generator), age[:, None]], 1)
