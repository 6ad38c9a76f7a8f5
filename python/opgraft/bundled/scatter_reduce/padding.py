"""Scatters into rows, or from rows, of which only some may be used."""

from typing import Any

import torch

from opgraft.base.mappings import Inexact
from opgraft.pytorch.padding.rows import Padded, aligned, padded_in
from opgraft.pytorch.padding.step import Step


def _op(step: Step, x: Any, index: Any, src: Any, dim: int = 0, **options: Any) -> Any:
    index, src = aligned([index, src])
    if any(each.axis != dim % each.data.dim() for each in padded_in([x, index, src])):
        raise Inexact("it scatters along another axis than that of the rows")
    if isinstance(index, Padded) != isinstance(src, Padded):
        raise Inexact("only one of its index and its source has a length that depends on data")
    if isinstance(index, Padded):  # The op skips an index that is out of range.
        index, src = index.filled(2**31 - 1), src.values()
    if not isinstance(x, Padded):
        return torch.ops.opgraft.scatter_reduce(x, index, src, dim=dim, **options)
    x = x.packed()
    y = torch.ops.opgraft.scatter_reduce(x.values(), index, src, dim=dim, **options)
    return Padded(y, x.axis, x.rows)


def _aten(
    step: Step, x: Any, dim: int, index: Any, src: Any, reduce: str = "sum", **options: Any
) -> Any:
    shapes = [step.node.args[position].meta["val"].shape for position in (2, 3)]  # type: ignore[union-attr]
    if str(shapes[0]) != str(shapes[1]):  # Comparing the symbols would add a guard.
        raise Inexact("its index and its source may differ in shape")
    return _op(step, x, index, src, dim, reduce=reduce, **options)


RULES = {
    "scatter_reduce": {
        "opgraft::scatter_reduce": _op,
        "aten::scatter_reduce": _aten,
        "aten::scatter_add": _aten,
    }
}
