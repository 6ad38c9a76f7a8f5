"""Optimisation profiles: the min, opt and max shape of each input."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from opgraft._core import Error

Shapes = Mapping[str, Sequence[int]]


class ShapeRange(NamedTuple):
    min: tuple[int, ...]
    opt: tuple[int, ...]
    max: tuple[int, ...]

    def holds(self, shape: Sequence[int]) -> bool:
        return all(a <= n <= b for a, n, b in zip(self.min, shape, self.max, strict=True))


Profile = dict[str, ShapeRange]


def parse_shapes(text: str) -> dict[str, tuple[int, ...]]:
    """Reads trtexec's "image:1x3x224x224,'odd:name':1x4"."""
    shapes = {}
    for part in re.findall(r"(?:'[^']*'|[^,])+", text):
        name, _, extents = (piece.strip() for piece in part.rpartition(":"))
        if not name or not re.fullmatch(r"scalar|\d+([xX]\d+)*", extents):
            raise Error(f"a shape must look like name:1x3x224x224, got {part!r}")
        shapes[name.strip("'")] = tuple(map(int, re.findall(r"\d+", extents)))
    return shapes


def make_profile(min_shapes: Shapes, opt_shapes: Shapes, max_shapes: Shapes) -> Profile:
    """Builds a profile. As in trtexec, an input needs either all three shapes or only opt."""
    profile = {}
    for name in {**min_shapes, **opt_shapes, **max_shapes}:
        if name not in opt_shapes or (name in min_shapes) != (name in max_shapes):
            raise Error(f"input {name!r} needs a min, an opt and a max shape, or only an opt shape")
        opt = tuple(opt_shapes[name])
        low, high = tuple(min_shapes.get(name, opt)), tuple(max_shapes.get(name, opt))
        if not len(low) == len(opt) == len(high) or any(
            not a <= b <= c for a, b, c in zip(low, opt, high, strict=True)
        ):
            raise Error(
                f"input {name!r} needs min <= opt <= max on each axis, got {low}, {opt}, {high}"
            )
        profile[name] = ShapeRange(low, opt, high)
    return profile
