"""Deformable attention in plain PyTorch. It gathers, so no shape depends on the level tables."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from opgraft.bundled.common.bilinear import at_least_fp32, taps


def ms_deform_attn(
    value: Tensor,
    spatial_shapes: Tensor,
    level_start_index: Tensor,
    locations: Tensor,
    weights: Tensor,
    *,
    points: Sequence[int] = (),
) -> Tensor:
    images, pixels, heads, _ = value.shape
    (height, width), start = spatial_shapes.long().unbind(1), level_start_index.long()
    fits = (torch.minimum(height, width) > 0) & (torch.maximum(height, width) <= pixels)
    fits = fits & (start >= 0) & (start <= pixels - height * width)
    table = torch.stack([height, width, start]) * fits
    if points:
        table = table[:, [level for level, count in enumerate(points) for _ in range(count)]]
    else:
        table = table.repeat_interleave(weights.shape[-1], dim=1)
        locations, weights = locations.flatten(3, 4), weights.flatten(3)
    height, width, start = table.unbind()

    padded = functional.pad(at_least_fp32(value), (0, 0, 0, 0, 0, 1))  # With a pixel of zeros.
    u, v = at_least_fp32(locations).unbind(-1)
    image = torch.arange(images, device=value.device).view(-1, 1, 1, 1)
    head = torch.arange(heads, device=value.device).view(-1, 1)
    terms = []
    for pixel, share, exists in taps(v * height - 0.5, u * width - 0.5, height, width):
        sampled = padded[image, torch.where(exists, start + pixel, pixels), head]
        terms.append((sampled * torch.where(exists, share * weights, 0)[..., None]).sum(3))
    return torch.stack(terms).sum(0).flatten(2).to(value.dtype)
