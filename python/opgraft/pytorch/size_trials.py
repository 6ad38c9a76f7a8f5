"""Chooses the few other sizes at which an export is compared, and makes inputs of those sizes."""

import math
from collections.abc import Iterable, Iterator, Sequence

import sympy
import torch

from opgraft.pytorch.assumptions import Assumption
from opgraft.pytorch.size_space import Point, SizeSpace

# Many models take only multiples of their total stride, which rarely exceeds this.
_MAX_STRIDE = 64


def usual_trials(space: SizeSpace) -> list[list[Point]]:
    """Returns a larger, the smallest and the largest size, each with others to fall back on.

    A range says little about which sizes a model really takes, so PyTorch may refuse many.
    """
    usual, variables = space.example, space.variables
    strides = {x: math.gcd(n, _MAX_STRIDE) if n > 8 else 1 for x, n in usual.items()}

    def clipped(point: Point) -> Point:
        return {x: min(max(n, variables[x].low), variables[x].high or n) for x, n in point.items()}

    def aligned(point: Point) -> Point:
        return {
            x: usual[x] + int((n - usual[x]) / strides[x]) * strides[x] for x, n in point.items()
        }

    larger = [
        # Different steps, so that a square example becomes oblong.
        {x: n + n // 8 + 1 + index for index, (x, n) in enumerate(usual.items())},
        {x: n + n // 8 + 1 for x, n in usual.items()},
        {x: n + strides[x] for x, n in usual.items()},
        {x: 2 * n for x, n in usual.items()},
        *({**usual, x: n + step} for x, n in usual.items() for step in (strides[x], n)),
    ]
    lowest = {x: each.low for x, each in variables.items()}
    smaller = [lowest, aligned(lowest), {x: n // 2 for x, n in usual.items()}]
    smaller += [{x: n - strides[x] for x, n in usual.items()}]
    smaller += [{**usual, x: lowest[x]} for x in usual]
    highest = {x: each.high or each.example for x, each in variables.items()}
    while not space.is_affordable(highest):
        highest = {
            x: min(n - 1, math.isqrt(n * usual[x])) if n > usual[x] else usual[x]
            for x, n in highest.items()
        }
    trials: list[Sequence[Point]] = [larger, smaller, [highest, aligned(highest)]]
    return [list(_usable(space, map(clipped, each))) for each in trials]


def breaking_points(space: SizeSpace, assumption: Assumption) -> Iterator[Point]:
    """Yields sizes in the range at which an assumption of the exporter does not hold."""
    numbers = [abs(int(each)) for each in assumption.condition.atoms(sympy.Integer)]
    for symbol in sorted(set(space.variables_of(assumption).values()), key=str):
        _, usual, low, high = space.variables[symbol]
        near = [n + step for n in (usual, *numbers) for step in (1, 0, -1)]
        values = [*near, *(usual + n for n in numbers), 2 * usual, low, high or usual]
        # A model may need all axes of one extent to change together.
        alike = [x for x, n in space.example.items() if n == usual]
        for moved in ([symbol], alike) if alike != [symbol] else (alike,):
            points = ({**space.example, **dict.fromkeys(moved, n)} for n in dict.fromkeys(values))
            broken = (x for x in points if space.contains(x) and space.breaks(x, assumption))
            yield from _usable(space, broken)


def _usable(space: SizeSpace, points: Iterable[Point]) -> Iterator[Point]:
    return (each for each in points if each != space.example and space.is_affordable(each))


def resized(example: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """Repeats or crops an example, so that indices, masks and boxes remain what they are."""
    generator = torch.Generator().manual_seed(0)
    tensor = example.detach().cpu()
    if list(tensor.shape) == list(shape) and not _is_blank(tensor):
        return example
    if tensor.numel() == 0:
        tensor = tensor.new_zeros(shape)
    for axis, extent in enumerate(shape):
        tensor = tensor.index_select(axis, torch.arange(extent) % max(tensor.shape[axis], 1))
    if tensor.is_floating_point():
        noise = torch.rand(tensor.shape, generator=generator)
        if _is_blank(example):  # An example of zeros would hide any wrong scale.
            tensor = noise
        else:  # Repeated values would tie in a sort. Whole numbers may be indices.
            wide = tensor.double()
            tensor = torch.where(wide == wide.round(), wide, wide * (1 - noise / 20))
    return tensor.to(example.device, example.dtype)


def _is_blank(tensor: torch.Tensor) -> bool:
    if not tensor.is_floating_point() or tensor.numel() < 2:
        return False
    return bool((tensor == tensor.flatten()[0]).all())
