"""The workloads on which `opgraft bench` times interpolate."""

from typing import Any

import torch
from torch.nn import functional

from opgraft.bundled.common.case import Case
from opgraft.bundled.interpolate import interpolate


def _case(name: str, shape: tuple[int, ...], only: str | None = None, **arguments: Any) -> Case:
    def make_inputs(dtype: torch.dtype, device: str, extra: int) -> tuple[torch.Tensor]:
        spatial = (extent + extra for extent in shape[2:])
        return (torch.randn(*shape[:2], *spatial, dtype=dtype, device=device),)

    label = f"{name} {'x'.join(map(str, shape))}"
    if "size" in arguments:
        label += f" to {arguments['size']}"
    devices = (only,) if only else ("cpu", "cuda")
    return Case(label, interpolate, make_inputs, functional.interpolate, arguments, devices)


CASES = [
    _case("nearest x2", (8, 256, 80, 80), scale_factor=2.0),
    _case("bilinear", (1, 150, 128, 128), size=512, mode="bilinear"),
    _case("bilinear aligned", (1, 128, 296, 296), size=518, mode="bilinear", align_corners=True),
    _case("bicubic", (1, 768, 37, 37), size=64, mode="bicubic"),
    _case(
        "bicubic antialias", (8, 3, 1080, 1920), "cuda", size=224, mode="bicubic", antialias=True
    ),
    _case("bicubic antialias", (1, 3, 1080, 1920), "cpu", size=224, mode="bicubic", antialias=True),
    _case("area", (4, 2048, 65, 65), size=6, mode="area"),
    _case("trilinear x2", (1, 32, 64, 64, 64), scale_factor=2.0, mode="trilinear"),
]
