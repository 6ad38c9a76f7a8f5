"""correlation_lookup in standard ONNX."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from opgraft.graph.builder import FLOAT, Builder

_OUTSIDE = 4.0  # A coordinate whose taps are all outside the plane.


def correlation_lookup(
    g: Builder, inputs: Sequence[ir.Value | None], attributes: Mapping[str, Any]
) -> ir.Value:
    g.require_opset(16)
    positions, *volumes = map(g.widened, inputs)
    centres = g.reshaped(positions, g.extents(volumes[0], 0), [1, 1, 2])
    steps = np.arange(-attributes["radius"], attributes["radius"] + 1, dtype=np.float32)
    window = np.stack(np.meshgrid(steps, steps, indexing="ij"), -1)
    sampled, is_aligned = [], int(attributes["align_corners"])
    for level, volume in enumerate(volumes):
        # Twice a point's distance from the coordinate -1: pixel 0's centre, or else its edge.
        doubled = g.Add(g.Mul(centres, 2.0 / 2**level), 2 * window + (not is_aligned))
        size = g.Cast(g.extents(volume, 3, 2), to=FLOAT)
        grid = g.Sub(g.Div(doubled, g.Max(g.Sub(size, 1.0), 1.0) if is_aligned else size), 1.0)
        # GridSample leaves open what huge and non-finite coordinates give.
        grid = g.Where(g.Less(g.Abs(grid), _OUTSIDE), grid, _OUTSIDE)
        sampled.append(g.GridSample(volume, grid, align_corners=is_aligned))
    channels = len(volumes) * len(steps) ** 2
    y = g.reshaped(g.Concat(*sampled, axis=1), g.extents(positions, 0, 1, 2), [channels])
    return g.narrowed(g.Transpose(y, perm=[0, 3, 1, 2]), like=inputs[1])
