"""Exportable forms of the functions in torchvision's detectors that branch or loop on the number
of boxes. Those that an op replaces are among the op's mappings."""

import contextlib
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.nn import functional

from opgraft.pytorch.fake import example_value
from opgraft.pytorch.interception import Call, Place, intercepted
from opgraft.pytorch.tracing_state import is_exporting

_DETECTION = "torchvision.models.detection"
_POOLERS = "torchvision.ops.poolers"


def _decode(coder: Any, rel_codes: Tensor, boxes: Sequence[Tensor]) -> Tensor | None:
    if not free_unbacked_symbols(rel_codes) or rel_codes.dim() != 2:
        return None
    decoded: Tensor = coder.decode_single(rel_codes, torch.cat(list(boxes)))
    return torch.unflatten(decoded, 1, (rel_codes.shape[1] // 4, 4))


def _setup_scales(
    features: Sequence[Tensor], image_shapes: Any, canonical_scale: int, canonical_level: int
) -> Any:
    """The module keeps the scales of its first call, so the example's hold for every size."""
    height = max(example_value(shape[0]) or 1 for shape in image_shapes)
    levels = [round(math.log2(height / (example_value(x.shape[-2]) or 1))) for x in features]
    mapper = sys.modules[_POOLERS].LevelMapper(
        levels[0], levels[-1], canonical_scale, canonical_level
    )
    return [2.0**-level for level in levels], mapper


def paste_masks(masks: Tensor, boxes: Tensor, img_shape: Any, padding: int = 1) -> Tensor:
    """Resizes every mask into its box of the image. Bilinear resizing is a product of matrices."""
    side = masks.shape[-1] + 2 * padding
    centre = (boxes[:, 2:] + boxes[:, :2]) * 0.5
    reach = (boxes[:, 2:] - boxes[:, :2]) * 0.5 * (side / masks.shape[-1])
    first, last = ((centre + sign * reach).long().float()[:, :, None, None] for sign in (-1, 1))

    def weights(axis: int, pixels: int) -> Tensor:
        """Returns [boxes, pixels, side]."""
        pixel = torch.arange(pixels, device=masks.device).float()[:, None]
        low, high = first[:, axis], last[:, axis]
        source = (pixel - low + 0.5) * (side / (high - low + 1).clamp(min=1)) - 0.5
        distance = source.clamp(0, side - 1) - torch.arange(side, device=masks.device)
        is_inside = (pixel >= low) & (pixel <= high)
        return torch.where(is_inside, (1 - distance.abs()).relu(), 0).to(masks.dtype)

    padded = functional.pad(masks[:, 0], (padding,) * 4)
    rows = torch.bmm(weights(1, img_shape[0]), padded)
    return torch.bmm(rows, weights(0, img_shape[1]).transpose(1, 2))[:, None]


# By the module that looks the function up. A form returns None to leave a call to the original.
_FORMS: dict[tuple[str, str], Callable[..., Any]] = {
    (f"{_DETECTION}._utils", "BoxCoder.decode"): _decode,
    (f"{_DETECTION}.transform", "paste_masks_in_image"): paste_masks,
    (_POOLERS, "_setup_scales"): _setup_scales,
}


@contextlib.contextmanager
def exportable_torchvision() -> Iterator[None]:
    """Puts the forms in place if the model is being exported."""
    places = []
    for (module, path), form in _FORMS.items() if is_exporting() else ():
        kind, _, name = path.rpartition(".")
        owner = getattr(sys.modules.get(module), kind, None) if kind else sys.modules.get(module)
        if hasattr(owner, name):
            places.append(Place(owner, name, form))
    with intercepted(places, _handle):
        yield


def _handle(call: Call) -> Any:
    result = call.key(*call.args, **call.kwargs)
    return call.run() if result is None else result
