"""Tracks symbolic dimensions through Reshapes that merge and split axes."""

import collections
from collections.abc import Callable, Sequence
from typing import Any

DimProduct = tuple[int, tuple[str, ...]]


class DimProducts:
    """Names products of dimensions, such as 4 * height * width, so they can be factored again."""

    def __init__(self, new_name: Callable[[], str]) -> None:
        self._new_name = new_name
        self._meanings: dict[str, DimProduct] = {}
        self._names: dict[DimProduct, str] = {}

    def completed(self, dims: Sequence[Any], old_dims: Sequence[Any]) -> list[Any]:
        """Fills in a single None, so that `dims` have as many elements as `old_dims`."""
        if list(dims).count(None) != 1:
            return list(dims)
        whole, names = self._product(old_dims)
        part, part_names = self._product([dim for dim in dims if dim is not None])
        if part == 0 or whole % part or part_names - names:
            return list(dims)
        missing = self._dim((whole // part, tuple(sorted((names - part_names).elements()))))
        return [missing if dim is None else dim for dim in dims]

    def _product(self, dims: Sequence[Any]) -> tuple[int, collections.Counter[str]]:
        number, names = 1, collections.Counter[str]()
        for dim in dims:
            factor, own = (
                (dim, ()) if isinstance(dim, int) else self._meanings.get(dim, (1, (dim,)))
            )
            number *= factor
            names.update(own)
        return number, names

    def _dim(self, product: DimProduct) -> int | str:
        number, names = product
        if not names or (number == 1 and len(names) == 1):
            return names[0] if names else number
        if product not in self._names:
            self._names[product] = self._new_name()
            self._meanings[self._names[product]] = product
        return self._names[product]
