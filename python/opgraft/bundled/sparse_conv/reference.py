"""The sparse ops in plain PyTorch. They match cells by sorting, where the kernels hash."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import leaky_relu, pad

from opgraft.bundled.common.bilinear import at_least_fp32
from opgraft.bundled.sparse_conv.geometry import Geometry, cell_strides


def rows_in_use(count: Tensor, capacity: int) -> Tensor:
    """A mask of the rows. After an overflow, none is in use."""
    return (torch.arange(capacity, device=count.device) < count) & (count <= capacity)


def shown_overflow(x: Tensor, count: Tensor, capacity: int) -> Tensor:
    """Returns `x`, or after an overflow NaNs."""
    return x.where((count >= 0) & (count <= capacity), math.nan)


def _cells(sites: Tensor, grid: Sequence[int], exists: Tensor) -> Tensor:
    """Numbers the sites' cells. Those that do not exist or are outside the grid get -1."""
    is_inside = ((sites >= 0) & (sites < sites.new_tensor(grid))).all(-1)
    return (sites * sites.new_tensor(cell_strides(grid))).sum(-1).where(exists & is_inside, -1)


def _own_cells(indices: Tensor, count: Tensor, grid: Sequence[int]) -> Tensor:
    return _cells(indices.long(), grid, rows_in_use(count, len(indices)))


def _first_rows(cells: Tensor, wanted: Tensor) -> Tensor:
    """For each wanted cell, the first row of `cells` that has it, or -1."""
    known, rows = pad(cells, (0, 1), value=2**62).sort(stable=True)
    at = torch.searchsorted(known, wanted.contiguous())
    return rows[at].where((known[at] == wanted) & (wanted >= 0), -1)


def _source_cells(geometry: Geometry, indices: Tensor, count: Tensor) -> Tensor:
    """Returns [rows, taps]: the input cell that each tap of each output site reads, or -1."""
    exists = _own_cells(indices, count, geometry.output_grid)[:, None] >= 0
    sites = indices.long()[:, None]
    steps, offsets = map(sites.new_tensor, (geometry.steps(), geometry.offsets()))
    if not geometry.transposed:
        return _cells(sites * steps + offsets, geometry.grid, exists)
    is_whole = ((sites - offsets) % steps == 0).all(-1)
    return _cells((sites - offsets) // steps, geometry.grid, exists & is_whole)


def sparse_neighbours(
    indices: Tensor, count: Tensor, output_indices: Tensor, output_count: Tensor, **attributes: Any
) -> Tensor:
    geometry = Geometry.of(attributes)
    wanted = _source_cells(geometry, output_indices, output_count)
    return _first_rows(_own_cells(indices, count, geometry.grid), wanted.T).int()


def sparse_output_sites(
    indices: Tensor, count: Tensor, *, capacity: int, **attributes: Any
) -> tuple[Tensor, Tensor, Tensor]:
    geometry = Geometry.of(attributes)
    capacity = min(len(indices) * geometry.fan_out(), geometry.max_outputs(capacity))
    targets = _source_cells(geometry.inverse(), indices, count).flatten()
    is_first = _first_rows(targets, targets) == torch.arange(len(targets), device=count.device)
    cells = targets[is_first]

    needed = len(cells) if 0 <= count <= len(indices) else -abs(int(count))
    output_count = count.new_tensor([-needed if needed > capacity else needed])
    cells = cells[: max(int(output_count), 0), None]
    grid = geometry.output_grid
    sites = cells // cells.new_tensor(cell_strides(grid)) % cells.new_tensor(grid)
    sites = pad(sites, (0, 0, 0, capacity - len(sites)), value=-1).int()
    return sites, output_count, sparse_neighbours(indices, count, sites, output_count, **attributes)


def sparse_conv(
    features: Tensor,
    weight: Tensor,
    neighbours: Tensor,
    count: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    *,
    negative_slope: float = 1.0,
    fill_padding: bool = True,
) -> Tensor:
    in_use = rows_in_use(count, neighbours.shape[1])
    exists = in_use & (neighbours >= 0) & (neighbours < features.shape[0])
    # Missing neighbours read an extra row, and their products are dropped.
    x, sources = pad(at_least_fp32(features), (0, 0, 0, 1)), neighbours.where(exists, -1)
    y = x.new_zeros(neighbours.shape[1], weight.shape[0])
    for tap, matrix in enumerate(at_least_fp32(weight).flatten(1, -2).unbind(1)):
        y = y + (x[sources[tap]] @ matrix.T).where(exists[tap, :, None], 0)
    for term in (bias, residual):
        y = y if term is None else y + term
    y = y.relu() if negative_slope == 0 else leaky_relu(y, negative_slope)
    return shown_overflow(y.where(in_use[:, None], 0), count, y.shape[0]).to(features.dtype)


def sparse_to_dense(
    features: Tensor, indices: Tensor, count: Tensor, grid: Sequence[int]
) -> Tensor:
    cells, volume = _own_cells(indices, count, grid), math.prod(grid)
    is_read = _first_rows(cells, cells) == torch.arange(len(cells), device=cells.device)
    # The other rows go to an extra cell, which is dropped.
    y = features.new_zeros(volume + 1, features.shape[1])
    y = y.index_put((cells.where(is_read, volume),), features)[:volume]
    y = shown_overflow(y, count, len(indices))
    return y.view(*grid, features.shape[1]).movedim(-1, 1).contiguous()
