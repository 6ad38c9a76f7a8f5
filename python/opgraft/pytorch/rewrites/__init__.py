"""Rewrites of ATen operators that do not export, or that export as nodes which TensorRT lacks.

Each equals PyTorch for zeros, NaN, ties, empty tensors and dynamic sizes, or refuses the call.
"""

from typing import Any

from opgraft.pytorch.rewrites import (
    angles,
    asserts,
    complex_numbers,
    distances,
    extremes,
    fourier,
    grids,
    matrices,
    plain_calls,
    scans,
    scatters,
    search,
    windows,
)
from opgraft.pytorch.rewrites.rule import Rewrite

_MODULES = (
    angles,
    asserts,
    complex_numbers,
    distances,
    extremes,
    fourier,
    grids,
    matrices,
    plain_calls,
    scans,
    scatters,
    search,
    windows,
)
_BY_OPERATOR = {x: each for module in _MODULES for each in module.REWRITES for x in each.operators}


def rewrite_of(operator: Any) -> Rewrite | None:
    """Returns the rewrite of an ATen overload. Its `matches` and `check` may still leave a call."""
    return _BY_OPERATOR.get(operator)


def rewrite_of_node(op_type: str) -> Rewrite | None:
    """Returns a rewrite with which an export for TensorRT avoids an ONNX node."""
    return next((each for each in _BY_OPERATOR.values() if op_type in each.nodes), None)
