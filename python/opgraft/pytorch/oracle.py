"""Compares an op's results with its reference, evaluated in float64."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree as pytree

from opgraft.base.accuracy import error_bound, relative_error
from opgraft.base.op import Op
from opgraft.pytorch.arrays import to_numpy
from opgraft.pytorch.reference import call_reference


class Deviation(NamedTuple):
    error: float
    bound: float

    @property
    def is_within_bound(self) -> bool:
        return self.error <= self.bound


@torch.no_grad()
def exact_outputs(
    op: Op, args: Sequence[Any], attributes: Mapping[str, Any]
) -> tuple[torch.Tensor, ...]:
    wide = pytree.tree_map_only(
        torch.Tensor, lambda x: x.double() if x.is_floating_point() else x, list(args)
    )
    return call_reference(op, wide, attributes)


def deviation(
    op: Op,
    result: Any,
    args: Sequence[Any],
    attributes: Mapping[str, Any],
    exact: Sequence[torch.Tensor] | None = None,
) -> Deviation:
    """Returns the error and bound of the worst output. The reference runs on the inputs' device."""
    outputs = pytree.tree_leaves(result)
    exact = exact or exact_outputs(op, args, attributes)
    with torch.no_grad():
        has_fp32 = any(output.dtype == torch.float32 for output in outputs)
        plain = call_reference(op, args, attributes) if has_fp32 else exact
    found = []
    for output, wanted, own in zip(outputs, map(to_numpy, exact), plain, strict=True):
        own_error = relative_error(to_numpy(own), wanted)
        bound = error_bound(
            str(output.dtype).removeprefix("torch."), own_error if own_error < 1 else 0
        )
        found.append(Deviation(relative_error(to_numpy(output), wanted), bound))
    return max(found, key=lambda each: (not each.is_within_bound, each.error))
