"""Sorting, and what builds on it: top-k and unique."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from opgraft.bundled.common.op import BundledOp, loaded_torch

if TYPE_CHECKING:
    from torch import Tensor


class Sort(BundledOp):
    example_shapes = ((3, 7),)

    def __call__(
        self, input: Tensor, dim: int = -1, descending: bool = False, *, stable: bool | None = False
    ) -> Any:
        """Like `torch.sort`. It is always stable."""
        x = input if input.dim() else input[None]
        results = super().__call__(x, dim=dim, descending=bool(descending))
        return loaded_torch().return_types.sort(_ranked_like(input, results))


class Topk(BundledOp):
    example_shapes = ((3, 7), (2,))

    def __call__(
        self, input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
    ) -> Any:
        """Like `torch.topk`. The results are always sorted, and ties go to the lower index."""
        # PyTorch returns a scalar as it is, even for a k of 0.
        x, k = (input, k) if input.dim() else (input[None], k or 1)
        results = super().__call__(x, [k], dim=dim, largest=bool(largest))
        return loaded_torch().return_types.topk(_ranked_like(input, results))


class Unique(BundledOp):
    example_shapes = ((9,),)

    def __call__(
        self,
        input: Tensor,
        sorted: bool = True,
        return_inverse: bool = False,
        return_counts: bool = False,
        dim: int | None = None,
        *,
        padded: bool = False,
    ) -> Any:
        """Like `torch.unique`. The results are always sorted.

        With `padded`, the values and the counts have room for all of the input, and are followed by
        zeros. The number of distinct values is then a last result, which stays on the device.
        """
        is_flattened = dim is None and input.dim() != 1
        x = input.reshape(-1) if is_flattened else input.movedim(dim, 0) if dim else input
        values, inverse, counts, _, count = super().__call__(x, padded=padded)
        results = [values.movedim(0, dim) if dim else values]
        if return_inverse:
            results.append(inverse.view(input.shape) if is_flattened else inverse)
        results += [counts] if return_counts else []
        results += [count] if padded else []
        return tuple(results) if len(results) > 1 else results[0]


def _ranked_like(input: Tensor, results: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    return results if input.dim() else (results[0].squeeze(0), results[1].squeeze(0))


sort = Sort.declare("sort")
topk = Topk.declare("topk")
unique = Unique.declare("unique")
