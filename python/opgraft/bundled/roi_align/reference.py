"""RoIAlign in plain PyTorch. Boxes with equal numbers of samples are pooled together."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opgraft.bundled.common.bilinear import at_least_fp32, taps

_MAX_SAMPLES = 1 << 22  # Per chunk of boxes.


def _pool(x: Tensor, images: Tensor, y: Tensor, across: Tensor, mode: str) -> Tensor:
    """The positions are [box, row, sample, column, sample]."""
    height, width = x.shape[2:]
    is_near = (y >= -1) & (y <= height) & (across >= -1) & (across <= width)
    y, across = y.clamp(0, height - 1), across.clamp(0, width - 1)
    edged = torch.cat([x, x[:, :, -1:]], 2)  # A tap past the edge repeats it.
    pixels = torch.cat([edged, edged[..., -1:]], 3).flatten(2).transpose(1, 2)
    terms = []
    for pixel, share, _ in taps(y, across, height + 1, width + 1):
        values = pixels[images.view(-1, 1, 1, 1, 1), pixel * is_near] * share[..., None]
        terms.append(torch.where(is_near[..., None], values, 0))
    samples = torch.stack(terms).amax(0) if mode == "max_onnx" else torch.stack(terms).sum(0)
    return (samples.mean((2, 4)) if mode == "avg" else samples.amax((2, 4))).permute(0, 3, 1, 2)


def _align(
    x: Tensor,
    images: Tensor,
    origins: Tensor,
    sizes: Tensor,
    angles: Tensor | None,
    *,
    output_size: Sequence[int],
    sampling_ratio: int,
    aligned: bool,
    mode: str,
) -> Tensor:
    """`origins` are corners, or centres if there are angles. Pairs are (x, y), in pixels."""
    at_least_one = sizes.clamp(min=1).where(sizes.isfinite(), sizes)
    origins, sizes = (origins - 0.5, sizes) if aligned else (origins, at_least_one)
    bins = sizes / sizes.new_tensor(output_size[::-1])
    counts = bins.ceil().clamp(0, max(sum(x.shape[2:]), 64)).nan_to_num(0).long()
    counts = torch.full_like(counts, sampling_ratio) if sampling_ratio > 0 else counts
    numbers = torch.cat([origins, sizes, origins if angles is None else angles[:, None]], 1)
    is_sound = numbers.isfinite().all(1) & (images > -1) & (images < len(x)) & (x.numel() > 0)
    counts = counts * is_sound[:, None]

    wide = at_least_fp32(x)
    y = wide.new_zeros(len(images), x.shape[1], *output_size)
    for pair in counts[counts.prod(1) > 0].unique(dim=0):
        each_box = y[0].numel() * int(pair.prod())
        for boxes in (counts == pair).all(1).nonzero()[:, 0].split(_MAX_SAMPLES // each_box + 1):
            u, v = (
                (torch.arange(extent * count).to(bins) + 0.5).view(extent, count) / count
                for extent, count in zip(output_size[::-1], pair.tolist(), strict=True)
            )
            bin_width, bin_height = bins[boxes].T.view(2, -1, 1, 1, 1, 1)
            u, v = torch.broadcast_tensors(u * bin_width, v[:, :, None, None] * bin_height)
            if angles is not None:
                width, height = sizes[boxes].T.view(2, -1, 1, 1, 1, 1)
                angle, u, v = angles[boxes].view(-1, 1, 1, 1, 1), u - width / 2, v - height / 2
                u, v = v * angle.sin() + u * angle.cos(), v * angle.cos() - u * angle.sin()
            left, top = origins[boxes].T.view(2, -1, 1, 1, 1, 1)
            y[boxes] = _pool(wide, images[boxes].long(), v + top, u + left, mode).to(y.dtype)
    return y.to(x.dtype)


def roi_align(x: Tensor, rois: Tensor, *, spatial_scale: float, **pooling: Any) -> Tensor:
    low, high = (at_least_fp32(rois)[:, 1:] * spatial_scale).split(2, 1)
    return _align(x, rois[:, 0], low, high - low, None, **pooling)


def roi_align_rotated(
    x: Tensor, rois: Tensor, *, spatial_scale: float, clockwise: bool, **pooling: Any
) -> Tensor:
    rois = at_least_fp32(rois)
    centres, sizes = (rois[:, 1:5] * spatial_scale).split(2, 1)
    return _align(
        x, rois[:, 0], centres, sizes, -rois[:, 5] if clockwise else rois[:, 5], **pooling
    )


def multilevel_roi_align(
    rois: Tensor,
    maps: Sequence[Tensor],
    *,
    featmap_strides: Sequence[float],
    finest_scale: float,
    roi_scale_factor: float,
    **pooling: Any,
) -> Tensor:
    images, low, high = at_least_fp32(rois).split([1, 2, 2], 1)
    size = (high - low).float().prod(1).sqrt() / finest_scale + 1e-6
    levels = size.log2().floor().nan_to_num(0).clamp(0, len(maps) - 1)
    if roi_scale_factor > 0:
        centre, reach = (low + high) / 2, (high - low + 1) * roi_scale_factor / 2 - 0.5
        low, high = centre - reach, centre + reach
    results = []
    for level, (x, stride) in enumerate(zip(maps, featmap_strides, strict=True)):
        own = torch.cat([images.where(levels[:, None] == level, -1), low, high], 1)
        results.append(roi_align(x, own, spatial_scale=1 / stride, **pooling))
    return torch.stack(results).sum(0)
