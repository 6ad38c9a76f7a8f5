"""A sparse layer's grids and kernel, from the attributes of the ops that build neighbour maps."""

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from opgraft.bundled.common.sizes import per_axis

MAX_ROWS = 16_000_000


@dataclasses.dataclass(frozen=True)
class Geometry:
    """The fields are the ops' attributes, with an item for each axis."""

    grid: tuple[int, ...]
    kernel_size: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    output_shape: tuple[int, ...]
    transposed: bool = False

    @classmethod
    def of(cls, attributes: Mapping[str, Any]) -> "Geometry":
        grid, transposed = tuple(attributes["grid"]), bool(attributes.get("transposed"))
        kernel_size, stride, padding, dilation, output_shape = (
            tuple(per_axis(attributes.get(name, ()), len(grid) - 1, default))
            for name, default in zip(
                ("kernel_size", "stride", "padding", "dilation", "output_shape"),
                (3, 1, 0, 1, 0),
                strict=True,
            )
        )
        if not any(output_shape):
            axes = zip(grid[1:], kernel_size, stride, padding, dilation, strict=True)
            output_shape = tuple(
                (n - 1) * s - 2 * p + d * (k - 1) + 1
                if transposed
                else (n + 2 * p - d * (k - 1) - 1) // s + 1
                for n, k, s, p, d in axes
            )
        return cls(grid, kernel_size, stride, padding, dilation, output_shape, transposed)

    def attributes(self) -> dict[str, Any]:
        fields = dataclasses.asdict(self).items()
        return {name: list(x) if isinstance(x, tuple) else x for name, x in fields}

    @property
    def output_grid(self) -> tuple[int, ...]:
        return (self.grid[0], *self.output_shape)

    def inverse(self) -> "Geometry":
        """The layer that leads from this one's outputs back to its inputs, by the same taps."""
        return dataclasses.replace(
            self, grid=self.output_grid, output_shape=self.grid[1:], transposed=not self.transposed
        )

    def steps(self) -> np.ndarray:
        """With `offsets`: fine site = coarse site * steps + offsets[tap]. The batch comes first."""
        return np.array([1, *self.stride], np.int64)

    def offsets(self) -> np.ndarray:
        taps = np.array(list(itertools.product(*map(range, self.kernel_size))), np.int64)
        return np.pad(taps * self.dilation - self.padding, ((0, 0), (1, 0)))

    def fan_out(self) -> int:
        """The most outputs that one input can feed."""
        if self.transposed:
            return math.prod(self.kernel_size)
        axes = zip(self.kernel_size, self.stride, self.dilation, strict=True)
        return math.prod(math.ceil(k / (s // math.gcd(s, d))) for k, s, d in axes)

    def max_outputs(self, capacity: int) -> int:
        """The limit on the output's capacity that holds for any number of inputs."""
        return min(math.prod(self.output_grid), capacity or MAX_ROWS)


def cell_strides(grid: Sequence[int]) -> np.ndarray:
    """A site times these, summed, is its cell's number in row-major order."""
    return np.array([math.prod(grid[axis + 1 :]) for axis in range(len(grid))], np.int64)
