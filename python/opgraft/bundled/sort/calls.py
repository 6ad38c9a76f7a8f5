"""The PyTorch calls that sort, topk and unique can replace. Parameters have PyTorch's names."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opgraft.base.mappings import Advice, CallMatch, Inexact, leave, take
from opgraft.bundled.common.call_reading import check_numbers, traced_size
from opgraft.bundled.sort import sort, topk, unique
from opgraft.bundled.sort.advice import HAS_KERNEL, LACKS_UNIQUE, for_top_k

_NARROW_INTEGERS = (torch.bool, torch.uint8, torch.int8, torch.int16)
_LATER = leave("a size depends on the data, so the choice is made in the exported graph")
_NOT_EXPORTED = take("the exporter has no form for a stable sort")


def _advice(tensorrt: Advice, onnxruntime: Advice = HAS_KERNEL) -> dict[str, Advice]:
    return {"pytorch": HAS_KERNEL, "tensorrt": tensorrt, "onnxruntime": onnxruntime}


def _for_tensorrt(x: Tensor, k: Any) -> Advice:
    sizes = [traced_size(each) for each in (k, *x.shape)]
    return _LATER if None in sizes else for_top_k(sizes[0] or 0, not x.is_floating_point())


def _check(x: Tensor, dim: Any, others: dict[str, Any]) -> None:
    if others:
        raise Inexact(f"the op takes no {next(iter(others))}")
    if not isinstance(dim, int) or not -x.dim() <= dim < x.dim():
        raise Inexact(f"its dim must be one of {x.dim()} axes, got {dim!r}")


def _sort(
    input: Tensor, dim: int = -1, descending: bool = False, *, stable: Any = None, **others: Any
) -> CallMatch:
    is_widened = stable is not None and input.dtype in _NARROW_INTEGERS
    if not is_widened:
        check_numbers(input)
    _check(input, dim, others)

    def run() -> Any:
        if not is_widened:
            return sort(input, dim, descending)
        values, indices = sort(input.int(), dim, descending)
        return torch.return_types.sort((values.to(input.dtype), indices))

    if stable is None:
        return CallMatch(run, _advice(_for_tensorrt(input, input.shape[dim])))
    return CallMatch(run, _advice(_NOT_EXPORTED, _NOT_EXPORTED))


def _argsort(*args: Any, **kwargs: Any) -> CallMatch:
    match = _sort(*args, **kwargs)
    return CallMatch(lambda: match.run().indices, match.advice)


def _msort(input: Tensor, **others: Any) -> CallMatch:
    match = _sort(input, 0, **others)
    return CallMatch(lambda: match.run().values, match.advice)


def _topk(
    input: Tensor, k: Any, dim: int = -1, largest: bool = True, sorted: bool = True, **others: Any
) -> CallMatch:
    check_numbers(input)
    _check(input, dim, others)
    return CallMatch(lambda: topk(input, k, dim, largest), _advice(_for_tensorrt(input, k)))


def _unique(
    input: Tensor,
    sorted: bool = True,
    return_inverse: bool = False,
    return_counts: bool = False,
    dim: int | None = None,
) -> CallMatch:
    check_numbers(input)
    if dim is not None:
        _check(input, dim, {})
    return CallMatch(
        lambda: unique(input, True, return_inverse, return_counts, dim), _advice(LACKS_UNIQUE)
    )


def _as_function_and_method(**converters: Callable[..., CallMatch]) -> dict[Any, Any]:
    return {getattr(home, name): x for name, x in converters.items() for home in (torch, Tensor)}


MAPPINGS = {
    "sort": _as_function_and_method(sort=_sort, argsort=_argsort, msort=_msort),
    "topk": _as_function_and_method(topk=_topk),
    "unique": _as_function_and_method(unique=_unique),
}
