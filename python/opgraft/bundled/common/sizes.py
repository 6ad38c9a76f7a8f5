"""Attributes with a number for each axis."""

from collections.abc import Sequence

Sizes = int | Sequence[int]


def per_axis(sizes: Sizes, count: int, default: int) -> list[int]:
    """As the kernels read them: a short list repeats."""
    given = [sizes] if isinstance(sizes, int) else list(sizes) or [default]
    return given * (count // len(given)) if count % len(given) == 0 else given
