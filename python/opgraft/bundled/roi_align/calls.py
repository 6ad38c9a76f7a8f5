"""torchvision's roi_align, with the parameters of its schema, and its MultiScaleRoIAlign."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from opgraft.base.mappings import CallMatch, FunctionMapping, Inexact, everywhere, take
from opgraft.bundled.common.call_reading import BreakEven, check_floats, faster, fits_none
from opgraft.bundled.roi_align import multilevel_roi_align, roi_align
from opgraft.bundled.roi_align.nodes import SLOWER_PLUGIN

_BREAK_EVEN = BreakEven(cpu=1 << 15, cuda=1 << 23)  # In elements of the result.
_SORTS = everywhere(take("it sorts the boxes into lists whose lengths depend on data"))


def _roi_align(input: Tensor, rois: Tensor, spatial_scale: float, *settings: Any) -> CallMatch:
    check_floats(input, range(4, 5))
    if rois.dtype != input.dtype:
        raise Inexact("its tensors differ in type")
    arguments: Any = (input, rois, settings[:2], spatial_scale, *settings[2:])

    def is_small() -> bool:
        results = rois.numel() // 5 * input.shape[1] * settings[0] * settings[1]
        return _BREAK_EVEN.is_above(results, input)

    return CallMatch(lambda: roi_align(*arguments), faster(SLOWER_PLUGIN), is_small)


def _multiscale(arguments: Mapping[str, Any]) -> CallMatch:
    maps, boxes, output_size, sampling_ratio, scales, mapper = arguments.values()
    if scales is None or mapper is None or len(maps) != mapper.k_max - mapper.k_min + 1:
        raise Inexact("its maps are not one for each level")
    if len(maps) == 1:
        raise Inexact("it has one level, so it only calls roi_align")
    for each in maps:
        check_floats(each, range(4, 5))

    def run() -> Any:
        pad = torch.nn.functional.pad
        rois = torch.cat([pad(x.float(), (1, 0), value=image) for image, x in enumerate(boxes)])
        return multilevel_roi_align(
            rois,
            maps,
            output_size,
            sampling_ratio=sampling_ratio,
            aligned=False,
            featmap_strides=[1 / scale for scale in scales],
            finest_scale=mapper.s0 * 2.0 ** (mapper.k_min - mapper.lvl0),
        )

    return CallMatch(run, _SORTS)


def _probe(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Returns random maps, and boxes from 1 to 1024 pixels wide, which reach every level."""
    generator, maps = torch.Generator().manual_seed(0), arguments["x_filtered"]
    random = [torch.rand(1, 2, *x.shape[2:], generator=generator).to(x.device) for x in maps]
    corners = torch.rand(32, 2, generator=generator) * 8
    boxes = torch.cat([corners, corners + torch.logspace(0, 10, 32, base=2)[:, None]], 1)
    return {**arguments, "x_filtered": random, "boxes": [boxes.to(maps[0].device)]}


MAPPINGS = {"roi_align": {"torchvision::roi_align": _roi_align}}
_MULTISCALE = ("torchvision.ops.poolers", "_multiscale_roi_align")
FUNCTIONS = {"multilevel_roi_align": [FunctionMapping(fits_none, _multiscale, _probe, _MULTISCALE)]}
