"""Draws the cases of interpolate for `opgraft bench --sweep`."""

import math
from collections.abc import Sequence
from random import Random
from typing import Any

import torch
from torch.nn import functional

from opgraft.bundled.common import sweep
from opgraft.bundled.common.case import Case
from opgraft.bundled.common.sweep import Sweep, log_uniform, shape_text, weighted
from opgraft.bundled.interpolate import interpolate

# By the number of spatial axes.
_MODES = {
    1: {"nearest": 4, "linear": 5, "area": 1},
    2: {"nearest": 5, "nearest-exact": 1, "bilinear": 9, "bicubic": 3, "area": 3},
    3: {"nearest": 3, "trilinear": 6, "area": 1},
}

_MAX_EXPORTED_WINDOW = 256  # The mean number of elements in a window of `area`.


def _signal(random: Random) -> list[int]:
    """A waveform, or the frames of a spectrogram or of a sequence's features."""
    if random.random() < 0.25:
        return [sweep.batch(random), random.choice((1, 2)), log_uniform(random, 4000, 500_000)]
    channels = random.choice((1, 9, 32, 64, 80, 128, 192, 256, 512, 768))
    return [sweep.batch(random), channels, log_uniform(random, 50, 8000)]


def _target(random: Random, extents: Sequence[int], may_enlarge: bool) -> dict[str, Any]:
    shrinking = {"whole ratio": 3, "model input": 2, "any smaller": 2}
    enlarging = {"whole factor": 7, "skip connection": 2, "any larger": 4}
    kind = weighted(random, {**shrinking, **(enlarging if may_enlarge else {"pooled": 3})})
    if kind == "whole factor":
        return {"scale_factor": weighted(random, {2.0: 12, 3.0: 1, 4.0: 4, 8.0: 2, 16.0: 1})}
    if kind == "whole ratio":
        return {"scale_factor": weighted(random, {0.5: 6, 0.25: 3, 0.125: 1})}
    if kind == "skip connection":  # To the size of the map before a stride of 2.
        return {"size": [2 * extent - random.randrange(2) for extent in extents]}
    if kind == "pooled":
        return {"size": [random.choice((1, 1, 1, 2, 3, 6, 7))] * len(extents)}
    if kind == "model input":
        sides = [x for x in (7, 14, 28, 64, 112, 224, 256, 384, 512, 640) if x < min(extents)]
        return {"size": [random.choice(sides[-5:] or [1])] * len(extents)}
    percent = log_uniform(random, *((105, 600) if kind == "any larger" else (15, 95)))
    return {"size": [max(extent * percent // 100, 1) for extent in extents]}


def _export_obstacle(mode: str, inputs: Sequence[int], outputs: Sequence[int]) -> str | None:
    is_uneven = mode == "area" and any(x % y for x, y in zip(inputs, outputs, strict=True))
    if is_uneven and math.prod(inputs) > _MAX_EXPORTED_WINDOW * math.prod(outputs):
        return "PyTorch's exporter takes minutes, since it traces each element of an uneven window"
    return None


def _draw(random: Random) -> Case | None:
    shape = weighted(random, {_signal: 1, sweep.planar_tensor: 6, sweep.volume: 1})(random)
    mode = weighted(random, _MODES[len(shape) - 2])
    arguments = _target(random, shape[2:], may_enlarge=mode != "area")
    extents = arguments.get("size") or [
        math.floor(x * arguments["scale_factor"]) for x in shape[2:]
    ]
    if not sweep.fits(shape, [*shape[:2], *extents]):
        return None
    # PyTorch's CUDA kernel multiplies the two lengths in 32 bits, and then reads outside the input.
    if mode == "area" and shape[-1] * extents[-1] >= 2**31:
        return None
    options = []
    if mode in ("bilinear", "bicubic") and extents[-1] < shape[-1] and random.random() < 0.35:
        options = ["antialias"]
    elif mode.endswith(("linear", "cubic")) and random.random() < 0.3:
        options = ["align_corners"]

    def make_inputs(dtype: torch.dtype, device: str, extra: int) -> tuple[torch.Tensor]:
        return (torch.randn(shape, dtype=dtype, device=device),)

    name = " ".join([mode, *options, shape_text(shape), "to", shape_text(extents)])
    arguments |= {"mode": mode, **dict.fromkeys(options, True)}
    why = _export_obstacle(mode, shape[2:], extents)
    return Case(
        name,
        interpolate,
        make_inputs,
        functional.interpolate,
        arguments,
        why_peer_is_not_exported=why,
    )


SWEEP = {"interpolate": Sweep(35, _draw)}
