"""The workloads on which `opgraft bench` times sort, topk and unique."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from opgraft.bundled.common.case import Case
from opgraft.bundled.common.sweep import shape_text
from opgraft.bundled.sort import sort, topk, unique

MakeInputs = Callable[[torch.dtype, str, int], tuple[Tensor, ...]]


def _scores(shape: Sequence[int]) -> MakeInputs:
    def make_inputs(dtype: torch.dtype, device: str, extra: int) -> tuple[Tensor]:
        return (torch.randn(*shape[:-1], shape[-1] + extra, dtype=dtype, device=device),)

    return make_inputs


def _codes(shape: Sequence[int], bits: int) -> MakeInputs:
    """int64 in every case, as the Morton codes and the voxel coordinates of a point cloud are."""

    def make_inputs(dtype: torch.dtype, device: str, extra: int) -> tuple[Tensor]:
        return (torch.randint(2**bits, (shape[0] + extra, *shape[1:]), device=device),)

    return make_inputs


def _sort(name: str, make_inputs: MakeInputs) -> Case:
    peer: Any = functools.partial(torch.sort, stable=True)
    return Case(name, sort, make_inputs, peer)


def _topk(shape: Sequence[int], k: int) -> Case:
    """Both compute the indices. Only the values are compared, since PyTorch breaks ties freely."""
    return Case(
        f"{k} of {shape_text(shape)}",
        topk,
        _scores(shape),
        lambda x: torch.topk(x, k).values,
        ours=lambda x: topk(x, k).values,
    )


def _unique(shape: Sequence[int], bits: int) -> Case:
    """Only the inverse is compared, since the other results are padded."""
    options: dict[str, Any] = {"return_inverse": True, "return_counts": True}
    options["dim"] = 0 if len(shape) > 1 else None
    return Case(
        f"{shape_text(shape)} codes of {bits} bits",
        unique,
        _codes(shape, bits),
        lambda x: torch.unique(x, **options)[1],
        ours=lambda x: unique(x, **options, padded=True)[1],
        devices=("cpu", "cuda") if len(shape) == 1 else ("cuda",),
        peer_is_capturable=False,
        peer_is_compilable=False,
    )


CASES = [
    *(_sort(shape_text(x), _scores(x)) for x in [(100_000,), (300_000,), (100_000, 32)]),
    _sort("200000 codes of 36 bits", _codes((200_000,), 36)),
    _sort("4x200000 codes of 62 bits", _codes((4, 200_000), 62)),
    _topk((100_000,), 100),
    _topk((300_000,), 1000),
    _topk((300_000,), 20_000),
    _topk((100_000, 128), 8),
    _unique((100_000,), 16),
    _unique((300_000,), 36),
    _unique((200_000, 3), 6),
]
