"""`unique` with results of a fixed size, and `sort` of rows of which only some may be used."""

from typing import Any

import torch
from torch import Tensor

from opgraft.base.mappings import Inexact
from opgraft.pytorch.padding.rows import Padded, Rows
from opgraft.pytorch.padding.rules import rule_for
from opgraft.pytorch.padding.step import Step


def _op(step: Step, x: Any, padded: bool = False) -> list[Any]:
    if not isinstance(x, Tensor):
        raise Inexact("the length of its input depends on data")
    values, inverse, counts, first, count = torch.ops.opgraft.unique(x, padded=True)
    rows = Rows.first(count, x.shape[0])
    rows.safe_indices.add(inverse)
    values, counts, first = (Padded(each, 0, rows) for each in (values, counts, first))
    return [values, inverse, counts, first, count]


def _flattened(step: Step, x: Any, *_: Any, **__: Any) -> list[Any]:
    """Like the rule below, it gives all results, whether or not the call has asked for them."""
    values, inverse, counts, *_rest = _op(step, x.reshape(-1) if isinstance(x, Tensor) else x)
    values.rows.safe_indices.add(inverse := inverse.view(x.shape))
    return [values, inverse, counts]


def _along(step: Step, x: Any, dim: int, *_: Any, **__: Any) -> list[Any]:
    values, inverse, counts, *_rest = _op(step, x.movedim(dim, 0) if isinstance(x, Tensor) else x)
    return [Padded(values.data.movedim(0, dim), dim % x.dim(), values.rows), inverse, counts]


RULES = {
    "sort": {"opgraft::sort": rule_for(torch.ops.aten.sort.default, {})},
    "unique": {
        "opgraft::unique": _op,
        "aten::_unique2": _flattened,
        "aten::unique_dim": _along,
    },
}
