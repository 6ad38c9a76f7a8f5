"""How close a kernel must come to its reference."""

import math

import numpy as np
from numpy.typing import ArrayLike

# Relative L2 errors against the reference in float64.
BOUNDS = {"float64": 1e-12, "float32": 1e-6, "float16": 1e-3, "bfloat16": 8e-3}
# Of a kernel inside a model, against its standard form in fp32, which rounds positions itself.
KERNEL_BOUNDS = {"float64": 2e-4, "float32": 2e-4, "float16": 2e-3, "bfloat16": 1.6e-2}
# Of whole models, whose errors add up.
MODEL_BOUNDS = {"float64": 1e-3, "float32": 1e-3, "float16": 2e-2, "bfloat16": 1e-1}


def relative_error(actual: ArrayLike, expected: ArrayLike) -> float:
    """In the L2 norm. Infinite if the shapes or the non-finite values differ.

    An infinity may stand for a NaN, since inf * (a - b) and inf * a - inf * b are equally right.
    """
    got, wanted = np.asarray(actual).astype(np.float64), np.asarray(expected).astype(np.float64)
    finite, infinite = np.isfinite(wanted), np.isinf(wanted)
    if not np.array_equal(np.isfinite(got), finite) or (got[infinite] != wanted[infinite]).any():
        return math.inf
    difference = float(np.linalg.norm(got[finite] - wanted[finite]))
    if math.isnan(difference):
        return math.inf
    return difference / (float(np.linalg.norm(wanted[finite])) or 1.0)


def error_bound(dtype: str, reference_error: float = 0.0) -> float:
    """In float32 a kernel may also err twice as much as the reference does there."""
    return max(BOUNDS.get(dtype, 0.0), 2 * reference_error if dtype == "float32" else 0.0)
