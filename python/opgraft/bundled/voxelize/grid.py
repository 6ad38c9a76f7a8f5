"""The grid that `voxel_size` and `coors_range` describe."""

from collections.abc import Sequence

import numpy as np


def cells_per_axis(voxel_size: Sequence[float], coors_range: Sequence[float]) -> list[int]:
    """Along x, y and z. As in mmcv, the quotient is fp32, and a half rounds up."""
    size, (lower, upper) = np.array(voxel_size, "f"), np.array(coors_range, "f").reshape(2, 3)
    return [int(float(cells) + 0.5) for cells in (upper - lower) / size]
