"""opgraft::interpolate in plain PyTorch."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from opgraft.bundled.interpolate import SMALL_IMAGE

Attributes = Mapping[str, Any]


def interpolate(x: Tensor, sizes: Sequence[int] | None = None, **attributes: Any) -> Tensor:
    given = attributes["scale_factor"]
    extents = list(sizes or attributes["size"]) or [
        torch.sym_int(extent * factor) for extent, factor in zip(x.shape[2:], given, strict=True)
    ]
    if 0 in (*x.shape[:2], *extents):
        return x.flatten()[:0].reshape(*x.shape[:2], *extents)
    keeps_factors = given and not attributes["recompute_scale_factor"]
    factors: list[float | None] = list(given) if keeps_factors else [None] * len(extents)

    if attributes["coordinate_transformation_mode"] != "pytorch":
        for axis, (out, factor) in enumerate(zip(extents, factors, strict=True), start=2):
            x = _resize_last(x.movedim(axis, -1), out, factor, attributes).movedim(-1, axis)
        return x
    if attributes["mode"] == "area":
        return functional.interpolate(x, extents, mode="area")
    if attributes["mode"].startswith("nearest"):
        return _nearest(x, extents, factors, is_exact=attributes["mode"] == "nearest-exact")
    return _filtered(x, extents, factors, attributes)


def _nearest(x: Tensor, extents: list[int], factors: list[float | None], is_exact: bool) -> Tensor:
    """Indexes explicitly, since the pixels that `F.interpolate` picks vary with type and layout."""
    for axis, (out, factor) in enumerate(zip(extents, factors, strict=True), start=2):
        length = x.shape[axis]
        if factor and not is_exact and x.dim() == 4 and out in (length, 2 * length):
            factor = None if sum(extents) <= SMALL_IMAGE else factor
        step = torch.full((), 1 / factor if factor else length / out, dtype=torch.float32)
        outputs = torch.arange(out, dtype=torch.float32, device=x.device) + is_exact / 2
        x = x.index_select(axis, (outputs * step).long().clamp(max=length - 1))
    return x


def _filtered(
    x: Tensor, extents: list[int], factors: list[float | None], attributes: Attributes
) -> Tensor:
    is_cubic, antialias = attributes["mode"].endswith("cubic"), attributes["antialias"]
    if x.dim() != 4 and (is_cubic or antialias):  # PyTorch has these for images only.
        for axis, (out, factor) in enumerate(zip(extents, factors, strict=True), start=2):
            x = x.movedim(axis, -1)
            rows = _filtered(
                x.reshape(-1, 1, 1, x.shape[-1]), [1, out], [factor and 1.0, factor], attributes
            )
            x = rows.reshape(*x.shape[:-1], out).movedim(-1, axis)
        return x

    kept = [factor for factor in factors if factor]
    if kept and (antialias or not is_cubic):
        # On the CPU, PyTorch ignores a factor that leaves the size as it is. This makes CUDA agree.
        axes = zip(x.shape[2:], extents, kept, strict=True)
        kept = [1.0 if length == out else factor for length, out, factor in axes]
    return functional.interpolate(
        x,
        size=None if kept else extents,
        scale_factor=kept or None,
        mode="bicubic" if is_cubic else ("linear", "bilinear", "trilinear")[x.dim() - 3],
        align_corners=attributes["align_corners"],
        antialias=antialias,
    )


def _resize_last(x: Tensor, out: int, factor: float | None, attributes: Attributes) -> Tensor:
    """ONNX's Resize along the last axis."""
    length = x.shape[-1]
    step = 1 / factor if factor else length / out
    outputs = torch.arange(out, dtype=torch.float64, device=x.device)
    positions = _positions(outputs, length, step, attributes["coordinate_transformation_mode"])
    if attributes["mode"] == "nearest":
        margin = length * 2**-48  # Breaks ties as exact arithmetic would.
        offset = {
            "floor": margin,
            "ceil": 1 - margin,
            "round_prefer_floor": 0.5 - margin,
            "round_prefer_ceil": 0.5 + margin,
        }[attributes["nearest_mode"]]
        return x[..., (positions + offset).long().clamp(0, length - 1)]

    is_cubic = attributes["mode"].endswith("cubic")
    stretch = max(step, 1) if attributes["antialias"] else 1
    reach = math.ceil((2 if is_cubic else 1) * stretch)
    inputs = positions.floor()[:, None] + torch.arange(1 - reach, 1 + reach, device=x.device)
    distances = (inputs - positions[:, None]).abs() / stretch
    if is_cubic:
        a, t = attributes["cubic_coeff_a"], distances.clamp(max=2)
        weights = torch.where(t < 1, ((a + 2) * t - a - 3) * t**2 + 1, a * (t - 1) * (t - 2) ** 2)
    else:
        weights = (1 - distances).clamp(min=0)
    inside = inputs.clamp(0, length - 1)
    if attributes["exclude_outside"]:
        weights = weights * (inputs == inside)
    weights = (weights / weights.sum(-1, keepdim=True)).to(
        torch.promote_types(x.dtype, torch.float32)
    )
    return (x[..., inside.long()] * weights).sum(-1).to(x.dtype)


def _positions(outputs: Tensor, length: int, step: float, coordinates: str) -> Tensor:
    out = outputs.shape[0]
    if coordinates == "align_corners":
        return outputs * (length - 1) / max(out - 1, 1)
    if coordinates == "asymmetric" or (coordinates == "pytorch_half_pixel" and out == 1):
        return outputs * step
    shift = (length - out * step) / 2 if coordinates == "half_pixel_symmetric" else 0
    return (outputs + 0.5) * step + (shift - 0.5)
