"""correlation_lookup in standard ONNX."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from opgraft.graph.builder import FLOAT, Builder


def correlation_lookup(
    g: Builder, inputs: Sequence[ir.Value | None], attributes: Mapping[str, Any]
) -> ir.Value:
    g.require_opset(16)
    positions, *volumes = map(g.widened, inputs)
    centres = g.reshaped(positions, g.extents(volumes[0], 0), [1, 1, 2])
    steps = np.arange(-attributes["radius"], attributes["radius"] + 1, dtype=np.float32)
    window = np.stack(np.meshgrid(steps, steps, indexing="ij"), -1)
    sampled = []
    for level, volume in enumerate(volumes):
        # Twice a point's distance from the plane's edge, which is half a pixel before pixel 0.
        doubled = g.Add(g.Mul(centres, 2.0 / 2**level), 2 * window + 1)
        size = g.Cast(g.extents(volume, 3, 2), to=FLOAT)
        sampled.append(g.GridSample(volume, g.Sub(g.Div(doubled, size), 1.0)))
    channels = len(volumes) * len(steps) ** 2
    y = g.reshaped(g.Concat(*sampled, axis=1), g.extents(positions, 0, 1, 2), [channels])
    return g.narrowed(g.Transpose(y, perm=[0, 3, 1, 2]), like=inputs[1])
