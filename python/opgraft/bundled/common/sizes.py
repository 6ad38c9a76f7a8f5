"""Helpers for attributes that have one number for each axis."""

from collections.abc import Sequence

Sizes = int | Sequence[int]


def per_axis(sizes: Sizes, count: int, default: int) -> list[int]:
    """Expands sizes to `count` axes as the kernels do: a shorter list is repeated."""
    given = [sizes] if isinstance(sizes, int) else list(sizes) or [default]
    return given * (count // len(given)) if count % len(given) == 0 else given
