"""The rules for calls that choose, reorder or join rows."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opgraft.base.mappings import Inexact
from opgraft.pytorch.padding.rows import Count, Padded, Rows, aligned, data_of, padded_in, values_of
from opgraft.pytorch.padding.step import Step

_TO_THE_END = 2**63 - 1


def nonzero(step: Step, mask: Any) -> Padded:
    rows, shape = step.selected_by(mask), data_of(mask).shape
    source = mask.rows if isinstance(mask, Padded) else None
    flat = torch.arange(rows.bound, device=rows.is_used.device)
    if len(shape) == 1:
        return Padded(flat[:, None], 0, rows, source, is_arange=True)
    columns = [flat // math.prod(shape[axis + 1 :]) % extent for axis, extent in enumerate(shape)]
    if source is not None:
        columns[mask.axis] = Padded(columns[mask.axis], 0, rows, source).values()
    return Padded(torch.stack(columns, 1), 0, rows)


def index(step: Step, x: Any, indices: Sequence[Any]) -> Any:
    given = {axis: each for axis, each in enumerate(indices) if each is not None}
    if any(data_of(each).dtype in (torch.bool, torch.uint8) for each in given.values()):
        if len(given) > 1:
            raise Inexact("it combines a mask with other indices")
        return _filtered(step, x, *given.popitem())
    given = aligned(given)
    rows = next(each.rows for each in (*padded_in(given), x))
    positions: list[Any] = [None] * len(indices)
    for axis, each in given.items():
        x, positions[axis] = _positions(x, axis, each)
    [(axis, first), *others] = given.items()
    moves_nothing = (
        not others
        and isinstance(first, Padded)
        and first.is_arange
        and first.data.dim() == 1
        and first.positions_in is (x.rows if isinstance(x, Padded) else None)
        and str(rows.bound) == str(data_of(x).shape[axis])  # Comparing symbols would add a guard.
    )
    data = data_of(x)
    if not moves_nothing:
        for axis, each in given.items():
            if isinstance(each, Padded) and not isinstance(length := data.shape[axis], int):
                own = positions[axis]
                positions[axis] = torch.where(own < 0, own + length, own)
                data = _with_spare_row(data, axis)
        data = torch.ops.aten.index.Tensor(data, positions)
    if not padded_in(given) and x.axis in given:
        if given[x.axis] in x.rows.safe_indices:
            return data
        raise Inexact("it takes rows that may not exist")
    return Padded(data, step.axis, rows, x.positions_in if isinstance(x, Padded) else None)


def _with_spare_row(data: Tensor, axis: int) -> Tensor:
    """Unused positions point at row 0, which a dynamic axis may lack."""
    return torch.cat([data, data.new_zeros(*data.shape[:axis], 1, *data.shape[axis + 1 :])], axis)


def _filtered(step: Step, x: Any, axis: int, mask: Any) -> Padded:
    x, mask = aligned([x, mask])
    if isinstance(x, Padded) != isinstance(mask, Padded):
        raise Inexact("only one of the tensor and its mask has a length that depends on data")
    data = data_of(x).flatten(axis, axis + data_of(mask).dim() - 1)
    among = x.positions_in if isinstance(x, Padded) else None
    return Padded(data, step.axis, step.selected_by(mask), among)


def _positions(x: Any, axis: int, indices: Any) -> tuple[Any, Tensor]:
    """Returns `x`, packed if it must be, and where in its data the indices point."""
    is_padded_axis = isinstance(x, Padded) and x.axis == axis
    if is_padded_axis and isinstance(indices, Padded) and indices.positions_in is x.rows:
        return x, indices.data
    positions = indices.filled(0) if isinstance(indices, Padded) else indices
    if not is_padded_axis:
        return x, positions
    return x.packed(), torch.where(positions < 0, positions + x.rows.count, positions)


def index_select(step: Step, x: Any, dim: int, indices: Any) -> Any:
    return index(step, x, [*[None] * (dim % data_of(x).dim()), indices])


def index_put(
    step: Step, x: Any, indices: Sequence[Any], new: Any, accumulate: bool = False
) -> Any:
    """Unused indices write to a spare row."""
    if len(indices) != 1 or data_of(where := indices[0]).dim() != 1:
        raise Inexact("it writes through more than one list of rows")
    if data_of(where).dtype == torch.bool:
        x, where = aligned([x, where])
        found = nonzero(step, where)
        where = Padded(found.data[:, 0], 0, found.rows, found.positions_in)
    if not isinstance(where, Padded):
        raise Inexact("it writes rows that may not exist")
    where, new = aligned([where, new])
    x, positions = _positions(x, 0, where)
    data = values_of(x)
    length = data.shape[0]
    positions = torch.where(positions < 0, positions + length, positions)
    positions = torch.where(where.is_used, positions, length)
    data = torch.cat([data, data[:1]]).index_put([positions], values_of(new), accumulate)[:length]
    return Padded(data, x.axis, x.rows) if isinstance(x, Padded) else data


def slice_rows(
    step: Step, x: Any, dim: int = 0, start: Any = None, end: Any = None, stride: int = 1
) -> Padded:
    if not start and end in (None, _TO_THE_END) and stride == 1:
        return x  # type: ignore[no-any-return]
    if isinstance(end, Count) and not start and stride == 1:
        if not isinstance(x, Padded):
            return Padded(
                x,
                step.axis,
                end.rows.derived(
                    ("first", str(x.shape[dim])), lambda: Rows.first(end.value, x.shape[dim])
                ),
            )
        x = x.packed()
        rows = x.rows.derived(
            end, lambda: Rows.first(end.value.minimum(x.rows.count), x.rows.bound)
        )
        return Padded(x.data, x.axis, rows, x.positions_in)
    if not all(n is None or (isinstance(n, int) and n >= 0) for n in (start, end)):
        raise Inexact("its bounds depend on the number of rows")
    x = x.packed()
    rows = x.rows.derived(
        (start or 0, end, stride), lambda: Rows(x.rows.is_used[start:end:stride], is_packed=True)
    )
    return Padded(step.function(x.data, dim, start, end, stride), x.axis, rows, x.positions_in)


def slice_scatter_rows(
    step: Step, x: Any, new: Any, dim: int = 0, start: Any = None, end: Any = None, stride: int = 1
) -> Any:
    if start or end not in (None, _TO_THE_END) or stride != 1:
        raise Inexact("it writes a part of the rows")
    return new


def split_rows(step: Step, x: Padded, sizes: Sequence[Any], dim: int = 0) -> list[Padded]:
    if len(sizes) == 1:
        return [x]
    if not isinstance(x, Padded) or not all(isinstance(size, Count) for size in sizes):
        raise Inexact("it takes rows that may not exist")
    x, start, parts = x.packed(), 0, []
    for size in sizes:
        rows = size.rows
        ranks = Padded(torch.arange(rows.bound, device=x.data.device), 0, rows, rows).values()
        positions = torch.where(rows.is_used, ranks + start, 0)
        parts.append(Padded(x.data.index_select(dim, positions), x.axis, rows, x.positions_in))
        start += size.value
    return parts


def cat_rows(step: Step, parts: Sequence[Any], dim: int = 0) -> Padded:
    if len(parts) == 1:
        return parts[0]  # type: ignore[no-any-return]
    first, data = padded_in(parts)[0], torch.cat(values_of(parts), dim)

    def flags(part: Any) -> Tensor:
        if isinstance(part, Padded):
            return part.rows.is_used.int()
        return first.data.new_ones(part.shape[dim] if part.numel() else 0, dtype=torch.int32)

    key = tuple(x.rows if isinstance(x, Padded) else str(x.shape[dim]) for x in parts)
    rows = first.rows.derived(key, lambda: Rows(torch.cat([flags(x) for x in parts]) > 0))
    return Padded(data, step.axis, rows)


def fill_rows(step: Step, x: Padded, pads: list[Any], *options: Any) -> Tensor:
    """Pads the rows to a fixed number. `options` are a mode and a value, or the value alone."""
    pads, end = list(pads), 2 * (x.data.dim() - x.axis) - 1
    mode = next((each for each in options if isinstance(each, str)), "constant")
    value = next((each for each in options if not isinstance(each, str)), None) or 0
    if mode != "constant" or not isinstance(length := step.traced.shape[x.axis], int):
        raise Inexact("it pads the rows with other rows, or to a dynamic number")
    pads[end] = torch.sym_max(length - x.rows.bound, 0)
    if pads[end - 1] != 0 or any(each is None for each in pads):
        raise Inexact("it pads in front of the rows, or computes with their number")
    return torch.constant_pad_nd(x.packed().filled(value), pads, value).narrow(x.axis, 0, length)


def topk_rows(
    step: Step, x: Any, k: Any, dim: int = -1, largest: bool = True, sorted: bool = True
) -> list[Padded]:
    if not isinstance(x, Padded) or x.data.dim() != 1 or not isinstance(k, Count):
        raise Inexact("it takes rows that may not exist, or ranks several lists")
    bound = torch.sym_min(k.bound, x.rows.bound)
    rows = x.rows.derived(k, lambda: Rows.first(k.value, bound))
    positions = x.as_scores(1 if largest else -1).topk(bound).indices
    return [Padded(x.data[positions], 0, rows), Padded(positions, 0, rows, x.rows)]


def sort_rows(
    step: Step, x: Padded, dim: int = -1, descending: bool = False, stable: Any = None
) -> list[Padded]:
    """ONNX's TopK is stable."""
    return topk_rows(step, x, Count(x.rows.bound, x.rows.count), dim, descending)


def view(step: Step, x: Any, shape: Sequence[Any]) -> Padded:
    """The rows may be merged with the axes around them, but not split."""
    axis, extents = step.axis, list(shape)
    for other, traced in enumerate(step.traced.shape):
        if other != axis and isinstance(traced, int):
            extents[other] = traced
    extents[axis] = -1
    if not isinstance(x, Padded) or sum(isinstance(n, int) and n < 0 for n in extents) > 1:
        raise Inexact("its other extents are not known")
    data = x.data.reshape(extents)
    outer = math.prod(x.data.shape[: x.axis]) // math.prod(data.shape[:axis])
    inner = math.prod(x.data.shape[x.axis + 1 :]) // math.prod(data.shape[axis + 1 :])
    if outer * x.rows.bound * inner != data.shape[axis]:
        raise Inexact("it splits the axis of the rows")
    if outer == inner == 1:
        return Padded(data, axis, x.rows, x.positions_in, x.is_arange)

    def merged() -> Rows:
        flags = x.rows.is_used.int()[None, :, None].expand(outer, -1, inner).flatten() > 0
        return Rows(flags, x.rows.is_packed and outer == 1)

    rows = x.rows.derived(("merged", str(outer), str(inner)), merged)
    return Padded(data, axis, rows, x.positions_in)
