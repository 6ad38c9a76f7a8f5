"""Padded tensors, and the masks that say which of their rows are used."""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from opgraft.base.mappings import Inexact

# Scores for ranking. They are finite, since TensorRT 8 may change an infinite constant.
UNUSED_SCORE, LOWEST_SCORE, HIGHEST_SCORE = -3e38, -1e38, 3e38


@dataclasses.dataclass(eq=False)
class Rows:
    """Tensors that share this object have their used rows in the same places."""

    is_used: Tensor
    is_packed: bool = False
    """Whether the used rows come first."""
    safe_indices: set[Tensor] = dataclasses.field(default_factory=set)
    """Tensors that point only at used rows, as the inverse of `unique` does."""
    _derived: dict[Hashable, "Rows"] = dataclasses.field(default_factory=dict)

    @classmethod
    def first(cls, count: Tensor, bound: Any) -> "Rows":
        return cls(torch.arange(bound, device=count.device) < count, is_packed=True)

    @property
    def bound(self) -> Any:
        return self.is_used.shape[0]

    @functools.cached_property
    def count(self) -> Tensor:
        return self.is_used.long().sum()

    @functools.cached_property
    def ranks(self) -> Tensor:
        """For each used row, its index in the tensor without padding."""
        sums = self.is_used.long()
        if not isinstance(self.bound, int):
            return sums.cumsum(0) - 1
        # TensorRT before 10.8 runs CumSum as a loop with an iteration for each row.
        for shift in (1 << power for power in range((self.bound - 1).bit_length())):
            sums = sums + torch.cat([sums.new_zeros(shift), sums[:-shift]])
        return sums - 1

    @functools.cached_property
    def order(self) -> Tensor:
        """The positions of the used rows, followed by zeros."""
        positions = torch.arange(self.bound, device=self.is_used.device)
        targets = torch.where(self.is_used, self.ranks, positions + self.bound)
        return positions.new_zeros(2 * self.bound).scatter(0, targets, positions)[: self.bound]

    def derived(self, key: Hashable, make: Callable[[], "Rows"]) -> "Rows":
        """Makes new rows once for each key, so that the tensors that get them still share them."""
        if key not in self._derived:
            self._derived[key] = make()
        return self._derived[key]


@dataclasses.dataclass(eq=False)
class Count:
    """A size that depends on data."""

    bound: Any
    value: Tensor
    source: Rows | None = None

    @functools.cached_property
    def rows(self) -> Rows:
        """For a new tensor of this size."""
        return self.source or Rows.first(self.value, self.bound)


@dataclasses.dataclass(frozen=True, eq=False)
class Padded:
    data: Tensor
    axis: int
    rows: Rows
    positions_in: Rows | None = None
    """If set, the elements are positions among those rows, where the unused ones count too."""
    is_arange: bool = False
    """Whether each row holds its own position, so that indexing with it moves nothing."""

    @property
    def is_used(self) -> Tensor:
        """Broadcasts against `data`."""
        return self.rows.is_used.reshape(-1, *[1] * (self.data.dim() - self.axis - 1))

    def values(self) -> Tensor:
        """The elements as the model sees them. Those in unused rows are arbitrary."""
        among = self.positions_in
        return self.data if among is None or among.is_packed else among.ranks[self.data]

    def filled(self, fill: Any) -> Tensor:
        values = self.values()
        if values.dtype == torch.bool:  # ONNX Runtime has no Where for it.
            return values | ~self.is_used if fill else values & self.is_used
        return torch.where(self.is_used, values, fill)

    def as_scores(self, sign: int = 1) -> Tensor:
        """Returns fp32 numbers that rank alike, with NaN as the largest and unused rows last."""
        if self.data.dtype not in (torch.float32, torch.float16, torch.bfloat16):
            raise Inexact(f"it ranks {self.data.dtype}")
        values = self.data.float()
        values = torch.where(values.isnan(), HIGHEST_SCORE, values.clamp(max=-LOWEST_SCORE))
        ranked = (values if sign > 0 else -values).clamp(min=LOWEST_SCORE)
        if sign < 0:  # NaN must still follow an infinity.
            ranked = torch.where(self.data.isnan(), 1.5 * LOWEST_SCORE, ranked)
        return torch.where(self.is_used, ranked, UNUSED_SCORE)

    def packed(self) -> "Padded":
        if (rows := self.rows).is_packed:
            return self
        first = rows.derived("packed", lambda: Rows.first(rows.count, rows.bound))
        data = self.data.index_select(self.axis, rows.order)
        return Padded(data, self.axis, first, self.positions_in)


def padded_in(tree: Any) -> list[Padded]:
    return [each for each in pytree.tree_leaves(tree) if isinstance(each, Padded)]


def data_of(tree: Any) -> Any:
    return pytree.tree_map_only(Padded, lambda x: x.data, tree)


def values_of(tree: Any) -> Any:
    return pytree.tree_map_only(Padded, Padded.values, tree)


def aligned(tree: Any) -> Any:
    """Gives the same `Rows` to padded tensors, which have as many used rows as the first."""
    if len({each.rows for each in padded_in(tree)}) < 2:
        return tree
    tree = pytree.tree_map_only(Padded, Padded.packed, tree)
    first, *others = (each.rows for each in padded_in(tree))
    bound = functools.reduce(torch.sym_min, (each.bound for each in others), first.bound)
    rows = first.derived(("cut", str(bound)), lambda: Rows(first.is_used[:bound], is_packed=True))
    return pytree.tree_map_only(
        Padded,
        lambda x: Padded(x.data.narrow(x.axis, 0, bound), x.axis, rows, x.positions_in),
        tree,
    )
