"""Writes to a diagonal; and inverses, solutions and determinants by Gauss-Jordan elimination."""

from typing import Any, NamedTuple

import torch

from opgraft.base.mappings import Inexact
from opgraft.pytorch.rewrites.rule import Rewrite, padded, positions, require_real, taken

aten = torch.ops.aten
MAX_ROWS = 8  # Each row costs about 25 nodes.


class _Elimination(NamedTuple):
    solution: torch.Tensor
    determinant: torch.Tensor
    info: torch.Tensor
    """As in LAPACK: 0, or the position of the first pivot that is zero, counted from 1."""


def _eliminate(matrix: torch.Tensor, right: torch.Tensor) -> _Elimination:
    """Pivots on the largest element of a column, as LAPACK does. The batches must be equal."""
    count = matrix.shape[-1]
    rows, index = torch.cat([matrix, right], -1), positions(count, matrix).unsqueeze(-1)
    determinant = matrix.new_ones([*matrix.shape[:-2], 1, 1])
    info = torch.zeros_like(determinant, dtype=torch.int32)
    for step in range(count):
        best = rows[..., step:, step : step + 1].abs().argmax(-2, keepdim=True) + step
        order = torch.where(index == step, best, torch.where(index == best, step, index))
        rows = rows.gather(-2, order.expand(rows.shape))
        pivot = rows[..., step : step + 1, step : step + 1]
        determinant = determinant * torch.where(best == step, pivot, -pivot)
        info = torch.where((info == 0) & (pivot == 0), step + 1, info)
        scaled = rows[..., step : step + 1, :] / pivot
        rows = torch.where(index == step, scaled, rows - rows[..., step : step + 1] * scaled)
    determinant = torch.where(info == 0, determinant, 0.0)
    return _Elimination(rows[..., count:], determinant[..., 0, 0], info[..., 0, 0])


def _inverse(matrix: torch.Tensor, *, check_errors: bool = False) -> tuple[torch.Tensor, ...]:
    index = positions(matrix.shape[-1], matrix)
    identity = (index.unsqueeze(-1) == index).to(matrix.dtype)
    result = _eliminate(matrix, identity.expand(matrix.shape))
    return result.solution, result.info


def _solve(matrix: torch.Tensor, right: torch.Tensor, *, left: bool = True) -> torch.Tensor:
    if not left:
        return _solve(matrix.mT, right.mT).mT
    if _holds_vectors(matrix, right):
        return _solve_for_matrices(matrix, right.unsqueeze(-1)).squeeze(-1)
    return _solve_for_matrices(matrix, right)


def _holds_vectors(matrix: torch.Tensor, right: torch.Tensor) -> bool:
    """PyTorch has made the same comparison while it traced, so this assumes nothing new."""
    return right.dim() == 1 or (
        right.dim() == matrix.dim() - 1 and right.shape == matrix.shape[:-1]
    )


def _solve_for_matrices(matrix: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    batch = torch.broadcast_shapes(matrix.shape[:-2], right.shape[:-2])
    return _eliminate(*(x.expand(*batch, *x.shape[-2:]) for x in (matrix, right))).solution


def _determinant(matrix: torch.Tensor) -> torch.Tensor:
    return _eliminate(matrix, matrix[..., :1]).determinant


def _diagonal_scatter(
    x: torch.Tensor, new: torch.Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1
) -> torch.Tensor:
    matrices = x.movedim((dim1, dim2), (-2, -1))
    rows, columns = positions(x.shape[dim1], x).unsqueeze(-1), positions(x.shape[dim2], x)
    # A last zero stands for the places that are off the diagonal.
    is_on = columns - rows == offset
    places = torch.where(is_on, torch.minimum(rows, columns), new.shape[-1])
    spread = taken(padded(new.to(x.dtype), -1, 0, 1), -1, places)
    if x.dtype == torch.bool:  # ONNX Runtime has no Where for it.
        return (spread | (matrices & ~is_on)).movedim((-2, -1), (dim1, dim2))
    return torch.where(is_on, spread, matrices).movedim((-2, -1), (dim1, dim2))


def _check(matrix: torch.Tensor, *_: Any, **__: Any) -> None:
    require_real(matrix)
    if not isinstance(count := matrix.shape[-1], int) or count > MAX_ROWS:
        raise Inexact(f"the rewrite takes a fixed number of rows up to {MAX_ROWS}, got {count}")


_INTO = "Gauss-Jordan elimination"
_UNCHECKED = f"{_INTO}, which gives inf or NaN for a singular matrix"
REWRITES = [
    Rewrite([aten.linalg_inv_ex.default], _inverse, _UNCHECKED, _check),
    Rewrite(
        [aten.linalg_inv.default, aten.inverse.default],
        lambda matrix: _inverse(matrix)[0],
        _UNCHECKED,
        _check,
    ),
    Rewrite([aten.linalg_solve.default], _solve, _UNCHECKED, _check),
    Rewrite([aten.linalg_det.default, aten.det.default], _determinant, _INTO, _check, ["Det"]),
    Rewrite([aten.diagonal_scatter.default], _diagonal_scatter, "a gather under a mask"),
]
