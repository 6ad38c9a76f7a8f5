"""Builds masked_pool.cu and gives the op its reference."""

from pathlib import Path

import torch
from torch.nn import functional

import opgraft

library = opgraft.load(Path(__file__).with_suffix(".cu"))


@opgraft.reference(library.masked_pool)
def masked_pool(
    x: torch.Tensor, mask: torch.Tensor, *, stride: int, reduce: str
) -> tuple[torch.Tensor, torch.Tensor]:
    def windows(image: torch.Tensor, fill: float) -> torch.Tensor:
        """The pixels of each window, along a new first axis."""
        padded = functional.pad(image, (0, stride - 1, 0, stride - 1), value=fill)
        height, width = image.shape[-2:]
        shifts = [(i, j) for i in range(stride) for j in range(stride)]
        return torch.stack(
            [padded[..., i : i + height : stride, j : j + width : stride] for i, j in shifts]
        )

    passes = (mask != 0).unsqueeze(1)
    count = windows(passes.float(), 0).sum(0)
    if reduce == "max":
        y = windows(torch.where(passes, x, -torch.inf), -torch.inf).amax(0)
    else:
        y = windows(torch.where(passes, x, 0), 0).sum(0) / count.clamp(min=1)
    return torch.where(count > 0, y, 0).to(x.dtype), count.squeeze(1).int()
