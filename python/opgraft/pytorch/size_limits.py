"""Checks a call's sizes against `dynamic_shapes`, which the export relies on and ONNX does not."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.export import Dim

from opgraft.pytorch.calling import Example
from opgraft.pytorch.size_space import declared_axes


class SizeLimit(NamedTuple):
    """The extent of an axis is `step * n + offset`, where the `Dim` n has the name `root`."""

    position: int
    """Of the tensor, among those of the call."""
    axis: int
    root: str
    step: int
    offset: int
    low: int
    high: float


def size_limits(model: Any, example: Example, dynamic_shapes: Any) -> list[SizeLimit]:
    limits = []
    for position, dims in enumerate(declared_axes(model, example, dynamic_shapes)):
        for axis, dim in dims.items():
            root = getattr(dim, "root", dim)
            low, high = getattr(root, "min", None) or 0, getattr(root, "max", None)
            if isinstance(dim, Dim) or low or high:
                offset, following = (0, 1) if root is dim else (int(dim.fn(0)), int(dim.fn(1)))
                name = getattr(root, "__name__", f"{position}.{axis}")
                high = high if isinstance(high, int) else math.inf
                limits.append(
                    SizeLimit(position, axis, name, following - offset, offset, low, high)
                )
    return limits


def broken_limit(limits: Sequence[SizeLimit], tensors: Sequence[torch.Tensor]) -> str | None:
    values: dict[str, int] = {}
    for position, axis, root, step, offset, low, high in limits:
        extent = tensors[position].shape[axis]
        n, remainder = divmod(extent - offset, step)
        if remainder:
            wanted = f"{step} * {root}" + (f" + {offset}" if offset else "")
        elif not low <= n <= high:
            wanted = f"{step * low + offset} to {step * high + offset}"
        elif values.setdefault(root, n) != n:
            wanted = f"{step * values[root] + offset}, since {root} is {values[root]} elsewhere"
        else:
            continue
        return f"axis {axis} of input {position} is {extent}, but dynamic_shapes says {wanted}"
    return None
