"""The sparse tensor, and the neighbour maps that it carries from layer to layer."""

from __future__ import annotations

import copy
import dataclasses
import logging
import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from opgraft._core import Error
from opgraft.bundled.common.varying_rows import assume_not_empty
from opgraft.bundled.sparse_conv import sparse_to_dense
from opgraft.bundled.sparse_conv.geometry import Geometry
from opgraft.bundled.sparse_conv.reference import rows_in_use

logger = logging.getLogger("opgraft")
# Padded indices that a layer has made carry their count under this name. Models written for spconv
# build new tensors on `x.indices`, and know of no count.
_COUNT = "_opgraft_count"


@dataclasses.dataclass(frozen=True, eq=False)
class Sites:
    indices: Tensor
    count: Tensor
    is_padded: bool
    """If not, every row of `indices` is in use."""
    origin: Sites | None = None
    """The sites that an inverse layer has come back to, if these differ only after an overflow."""

    @classmethod
    def made_by_layer(cls, indices: Tensor, count: Tensor, is_padded: bool) -> Sites:
        if is_padded:
            setattr(indices, _COUNT, count)
        return cls(indices, count, is_padded)

    def with_other_rows(self, indices: Tensor) -> Sites:
        """For rows that a model has selected from these, or added to them."""
        if self.is_padded and not hasattr(self.indices, _COUNT):
            raise Error(
                "rows were selected from or added to a tensor with a count: give a new count"
            )
        # A layer's padding is outside the grid, so it may be among the rows in use.
        count = _all_rows(indices).with_overflow_of(self).count
        return Sites.made_by_layer(indices, count, self.is_padded)

    def with_indices(self, indices: Tensor) -> Sites:
        """For indices that a model has assigned, which may be any function of these."""
        rows = indices.shape[0]
        if not (self.is_padded and statically_known_true(self.indices.shape[0] == rows)):
            return self.with_other_rows(indices)
        if not hasattr(self.indices, _COUNT):
            return Sites(indices, self.count, True)
        # Padding before the count means that rows were reordered, so any row may be a site.
        is_reordered = ((indices[:, 0] < 0) & rows_in_use(self.count, rows)).any()
        count = torch.where(is_reordered, _all_rows(indices).count, self.count)
        return Sites.made_by_layer(indices, count, True)

    def is_same_as(self, other: Sites) -> bool:
        return (self.origin or self) is (other.origin or other)

    def with_overflow_of(self, other: Sites) -> Sites:
        if not other.is_padded and other.origin is None:
            return self
        count = torch.where(other.count < 0, other.count, self.count)
        return Sites(self.indices, count, self.is_padded, self.origin or self)


class NeighbourMap(NamedTuple):
    geometry: Geometry
    inputs: Sites
    outputs: Sites
    neighbours: Tensor
    key: str | None = None
    version: int | None = None
    """How often the inputs' indices had been written to. None where PyTorch does not tell."""


class SparseConvTensor:
    """`features` [N, C] at the sites `indices` [N, 1 + D], each a batch index and D coordinates.

    With `count`, an int32 tensor of one element, N is a capacity and only that many rows are in
    use. No layer then waits for the device. The arguments from `grid` to `force_algo` are spconv's,
    and all but `indice_dict` are ignored.
    """

    def __init__(
        self,
        features: Tensor,
        indices: Tensor,
        spatial_shape: Sequence[int],
        batch_size: int,
        grid: Any = None,
        voxel_num: Any = None,
        indice_dict: dict[Hashable, NeighbourMap] | None = None,
        benchmark: bool = False,
        permanent_thrust_allocator: bool = False,
        enable_timer: bool = False,
        force_algo: Any = None,
        *,
        count: Tensor | None = None,
    ) -> None:
        self.features, self.indices = features, indices
        self.spatial_shape = [int(extent) for extent in spatial_shape]
        self.batch_size = int(batch_size)
        self.grid, self.voxel_num, self.benchmark = grid, voxel_num, benchmark
        self.indice_dict = {} if indice_dict is None else indice_dict
        if indices.dtype != torch.int32 or indices.shape[1:] != (1 + len(self.spatial_shape),):
            raise Error(
                f"indices must be int32 [N, {1 + len(self.spatial_shape)}] for the spatial shape "
                f"{self.spatial_shape}, got {indices.dtype} {list(indices.shape)}"
            )
        if torch.jit.is_tracing():
            logger.warning(
                "opgraft: the trace fixes a sparse tensor's batch size at %s and its spatial shape "
                "at %s. If they come from data, it will ignore the sites beyond them",
                self.batch_size,
                self.spatial_shape,
            )
        count = getattr(indices, _COUNT, None) if count is None else count
        self._sites = (
            _all_rows(indices) if count is None else Sites(indices, _as_count(count), True)
        )

    @classmethod
    def from_dense(cls, x: Tensor) -> SparseConvTensor:
        """Takes the sites of a channels-last tensor at which any channel is not zero."""
        is_active = (x != 0).any(-1)
        return cls(x[is_active], is_active.nonzero().int(), x.shape[1:-1], x.shape[0])

    @property
    def sites(self) -> Sites:
        if self._sites.indices is not self.indices:  # Models assign to `indices`.
            self._sites = self._sites.with_indices(self.indices)
        if not torch.jit.is_tracing():  # The tracer would report a frozen branch at every layer.
            self._check_rows()
        return self._sites

    def _check_rows(self) -> None:
        rows = self.indices.shape[0]
        if self.features.dim() != 2 or statically_known_true(self.features.shape[0] != rows):
            raise Error(
                f"features must be [N, C] with the {rows} rows of indices, "
                f"got {list(self.features.shape)}"
            )
        torch._check(self.features.shape[0] == rows)  # Tells an exporter that the two are one size.
        assume_not_empty(rows)

    @property
    def count(self) -> Tensor:
        """The rows in use. After an overflow it is minus the rows that a layer needed."""
        return self.sites.count

    @property
    def spatial_size(self) -> int:
        return math.prod(self.spatial_shape)

    def shadow_copy(self) -> SparseConvTensor:
        return copy.copy(self)

    def replace_feature(self, feature: Tensor) -> SparseConvTensor:
        changed = self.shadow_copy()
        changed.features = feature
        return changed

    def at_outputs_of(self, found: NeighbourMap, features: Tensor) -> SparseConvTensor:
        """Returns a layer's result."""
        changed = self.replace_feature(features)
        changed.indices, changed._sites = found.outputs.indices, found.outputs
        changed.spatial_shape = list(found.geometry.output_shape)
        changed.indice_dict = dict(self.indice_dict)
        return changed

    def select_by_index(self, valid_indices: Tensor) -> SparseConvTensor:
        selected = self.replace_feature(self.features[valid_indices])
        selected._sites = self.sites.with_other_rows(self.indices[valid_indices])
        selected.indices, selected.indice_dict = selected._sites.indices, {}
        return selected

    def combined_with(self, other: SparseConvTensor, features: Tensor) -> SparseConvTensor:
        """Returns a result of both tensors' features. An overflow in either shows in its count."""
        combined = self.replace_feature(features)
        if other.sites.origin is not None and other.sites is not self.sites:
            combined._sites = self.sites.with_overflow_of(other.sites)
        return combined

    def find_indice_pair(self, key: Hashable) -> NeighbourMap | None:
        return self.indice_dict.get(key)

    def dense(self, channels_first: bool = True) -> Tensor:
        grid = [self.batch_size, *self.spatial_shape]
        y: Tensor = sparse_to_dense(self.features, self.indices, self.count, grid)
        return y if channels_first else y.movedim(1, -1).contiguous()

    def minus(self) -> SparseConvTensor:
        return self.replace_feature(-self.features)

    def __add__(self, other: SparseConvTensor | Tensor) -> SparseConvTensor:
        """Adds row by row, so both must have the same sites in the same order."""
        if isinstance(other, SparseConvTensor):
            return self.combined_with(other, self.features + other.features)
        return self.replace_feature(self.features + other)

    __radd__ = __add__

    def __repr__(self) -> str:
        return f"SparseConvTensor[shape={self.features.shape}]"


def _as_count(count: Any) -> Tensor:
    if not isinstance(count, Tensor) or (not torch.jit.is_tracing() and count.numel() != 1):
        raise Error(f"count must be a tensor of one element, got {count!r}")
    return count if count.dtype == torch.int32 and count.dim() == 1 else count.reshape(1).int()


def _all_rows(indices: Tensor) -> Sites:
    return Sites(indices, indices.new_full((1,), indices.shape[0]), False)
