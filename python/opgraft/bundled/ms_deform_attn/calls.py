"""Recognises a model's own deformable attention function by the names of its parameters."""

import functools
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from opgraft.base.mappings import CallMatch, FunctionMapping, Inexact, everywhere
from opgraft.bundled.common.call_reading import check_floats
from opgraft.bundled.ms_deform_attn import ms_deform_attn
from opgraft.bundled.ms_deform_attn.subgraph import ONE_KERNEL

_TENSORS = ("value", "sampling_locations", "attention_weights")


def _fits(parameters: Collection[str]) -> bool:
    return set(_TENSORS) <= set(parameters) and any("spatial_shapes" in x for x in parameters)


def _convert(arguments: Mapping[str, Any]) -> CallMatch:
    value, locations, weights = (arguments[name] for name in _TENSORS)
    if not all(isinstance(each, Tensor) for each in (value, locations, weights)):
        raise Inexact("its value, locations and weights must be tensors")
    check_floats(value, range(4, 5))
    if {locations.dtype, weights.dtype} - {value.dtype, torch.float32}:
        raise Inexact(f"its locations or weights are neither {value.dtype} nor fp32")
    points = list(arguments.get("num_points_list") or ()) if locations.dim() == 5 else []
    # A function that gets the shapes both as a list and as a tensor uses the list.
    levels = [each for name, each in arguments.items() if "spatial_shapes" in name]
    levels.sort(key=lambda each: (each is None, isinstance(each, Tensor)))
    _check_levels(levels[0], value)

    def run() -> Tensor:
        wide = locations.float() if weights.dtype == torch.float32 else locations
        return ms_deform_attn(value, *_tables(levels[0], value), wide, weights, points=points)  # type: ignore[no-any-return]

    return CallMatch(run, everywhere(ONE_KERNEL))


def _check_levels(levels: Any, value: Tensor) -> None:
    """The original splits `value` into its levels, which fails unless their sizes add up."""
    if torch.jit.is_tracing():
        return
    if isinstance(levels, Tensor):
        if type(levels) is not Tensor or torch.compiler.is_compiling():
            return  # A traced tensor has no values.
        if levels.is_cuda and torch.cuda.is_current_stream_capturing():
            return
        levels = levels.tolist()
    if not isinstance(levels, list | tuple) or not all(
        hasattr(level, "__len__") and len(level) == 2 for level in levels
    ):
        raise Inexact("its levels are not pairs of a height and a width")
    if torch.compiler.is_compiling() and any(isinstance(n, Tensor) for x in levels for n in x):
        return
    pixels = sum(height * width for height, width in levels)
    if isinstance(pixels, torch.SymInt) or isinstance(value.shape[1], torch.SymInt):
        torch._check(pixels == value.shape[1])
    elif pixels != value.shape[1] or any(min(level) < 1 for level in levels):
        raise Inexact(f"its levels have {pixels} pixels, but its value has {value.shape[1]}")


def _probe(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Returns random test inputs, since a model's own may never exercise padding or alignment."""
    generator = torch.Generator().manual_seed(0)
    random = {
        name: torch.rand(arguments[name].shape, generator=generator).to(arguments[name].device)
        for name in _TENSORS
    }
    random = {name: 1.4 * each - 0.2 for name, each in random.items()}
    random["value"] *= 1000  # So that a clamp shows.
    return {**arguments, **random}


def _tables(levels: Any, value: Tensor) -> tuple[Tensor, Tensor]:
    if not isinstance(levels, Tensor):
        extents = tuple(extent for level in levels for extent in level)
        is_eager = type(value) is Tensor and not torch.jit.is_tracing()
        if is_eager and all(type(extent) is int for extent in extents):
            return _cached_tables(extents, value.device)
        is_traced = any(isinstance(extent, Tensor) for extent in extents)
        levels = (
            torch.stack([*map(torch.as_tensor, extents)]) if is_traced else torch.tensor(extents)
        )
    shapes = levels.to(value.device, torch.int64).view(-1, 2)
    sizes = shapes[:, 0] * shapes[:, 1]
    return shapes, sizes.cumsum(0) - sizes


@functools.cache  # Never evicted, since a CUDA graph may point to them.
def _cached_tables(extents: tuple[int, ...], device: torch.device) -> tuple[Tensor, Tensor]:
    with torch.inference_mode(False):
        return _tables(torch.tensor(extents), torch.empty(0, device=device))


MAPPING = FunctionMapping(_fits, _convert, _probe, compares_example=True)
FUNCTIONS = {"ms_deform_attn": [MAPPING]}
