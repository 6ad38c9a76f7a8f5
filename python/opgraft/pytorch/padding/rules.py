"""Chooses the rule for a call that has padded tensors. A call without a rule is refused."""

import functools
import math
import operator
from typing import Any

import torch
from torch.utils import _pytree as pytree

from opgraft.base.mappings import Inexact
from opgraft.pytorch.padding import selecting
from opgraft.pytorch.padding.rows import Count, Padded, aligned, data_of, padded_in, values_of
from opgraft.pytorch.padding.step import Rule, Step, varying_axis

_NO_RULE = "it mixes rows, or has no form for padded ones"


def _rowwise(step: Step, *args: Any, **kwargs: Any) -> Any:
    """For a call that computes each row from that row alone."""
    args, kwargs = aligned((args, kwargs))
    sizes = [n for each in args if isinstance(each, list) for n in each if isinstance(n, Count)]
    sources: list[Any] = [*padded_in((args, kwargs)), *sizes]
    if not sources or any(isinstance(each, Count) for each in (*args, *kwargs.values())):
        raise Inexact("it computes with the number of rows")
    rows, _ = sources[0].rows, step.axis
    args = pytree.tree_map_only(Count, lambda _: rows.bound, args)
    return step.wrap(step.function(*values_of(args), **values_of(kwargs)), rows)


def _moved(step: Step, x: Any, *args: Any, **kwargs: Any) -> Any:
    """For a call that changes no element, so that positions need not become indices."""
    if not isinstance(x, Padded) or padded_in(args):
        return _rowwise(step, x, *args, **kwargs)
    result = _rowwise(step, Padded(x.data, x.axis, x.rows), *args, **kwargs)
    return step.wrap(data_of(result), x.rows, positions_in=x.positions_in, is_arange=x.is_arange)


def _by_batch(step: Step, *args: Any, **kwargs: Any) -> Any:
    if step.axis != 0 or any(x.axis != 0 or x.data.dim() < 2 for x in padded_in((args, kwargs))):
        raise Inexact(_NO_RULE)
    return _rowwise(step, *args, **kwargs)


def _pad(step: Step, x: Any, pads: list[Any], *args: Any, **kwargs: Any) -> Any:
    if isinstance(x, Padded) and varying_axis(step.traced) is None:
        return selecting.fill_rows(step, x, pads, *args, **kwargs)
    if not isinstance(x, Padded) or len(pads) // 2 >= x.data.dim() - x.axis:
        raise Inexact(_NO_RULE)
    return _rowwise(step, x, pads, *args, **kwargs)


def _divide(step: Step, x: Any, divisor: Any, *args: Any, **kwargs: Any) -> Any:
    """An integer division by an unused zero would fail."""
    x, divisor = aligned([x, divisor])
    if isinstance(divisor, Padded) and not divisor.data.is_floating_point():
        divisor = Padded(divisor.filled(1), divisor.axis, divisor.rows)
    return _rowwise(step, x, divisor, *args, **kwargs)


def _gather(step: Step, x: Any, dim: int, indices: Any, **kwargs: Any) -> Any:
    if not isinstance(x, Padded) or not isinstance(indices, Padded):
        raise Inexact(_NO_RULE)
    indices, x = aligned([indices, x])  # `x` may have more rows.
    return _rowwise(step, x, dim, Padded(indices.filled(0), indices.axis, indices.rows), **kwargs)


def _new(step: Step, like: Any, *args: Any, **kwargs: Any) -> Any:
    if any(isinstance(each, Count) for each in pytree.tree_leaves(args)):
        return _rowwise(step, data_of(like), *args, **kwargs)
    return step.function(data_of(like), *args, **kwargs)


def _arange(step: Step, *args: Any, **kwargs: Any) -> Padded:
    given: tuple[Any, ...] = (0, *args, 1) if len(args) == 1 else (*args, 1)
    start, end, stride = given[:3]
    if start != 0 or stride != 1 or step.traced.dtype != torch.int64:
        raise Inexact("it computes with the number of rows")
    positions = torch.arange(end.rows.bound, device=step.traced.device)
    return Padded(positions, 0, end.rows, end.rows, is_arange=True)


def _reduce(identity: float, step: Step, x: Padded, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(step.traced, torch.Tensor):
        raise Inexact(_NO_RULE)
    if (
        math.isinf(identity)
        and (dtype := x.data.dtype) != torch.bool
        and not dtype.is_floating_point
    ):
        limits = torch.iinfo(dtype)
        identity = limits.max if identity > 0 else limits.min
    fill = identity > 0 if x.data.dtype == torch.bool else identity
    return step.function(x.filled(fill), *args, **kwargs)


def _size(step: Step, x: Padded, dim: int) -> Any:
    if dim % x.data.dim() != x.axis:
        return x.data.shape[dim]
    return Count(x.rows.bound, x.rows.count, x.rows)


def _numel(step: Step, x: Padded) -> Count:
    others = (extent for axis, extent in enumerate(x.data.shape) if axis != x.axis)
    return Count(x.data.numel(), x.rows.count * math.prod(others))


def _arithmetic(on_sizes: Any, on_tensors: Any, step: Step, *args: Any) -> Count:
    """For functions that grow with each argument, so that the result for the bounds is a bound."""
    terms = pytree.tree_leaves(args)
    if any(not isinstance(n, Count) and n < 0 for n in terms):
        raise Inexact("it computes with the number of rows")
    like = next(each.value for each in terms if isinstance(each, Count))
    bounds = [each.bound if isinstance(each, Count) else each for each in terms]
    values = [each.value if isinstance(each, Count) else like.new_full((), each) for each in terms]
    if not all(isinstance(each, int | torch.SymInt) for each in bounds):
        raise Inexact("it computes with the number of rows")
    bound, value = functools.reduce(on_sizes, bounds), functools.reduce(on_tensors, values)
    return Count(bound, value)


def _along(other_axes: Rule, on_rows: Rule | None = None) -> Rule:
    """For a call with a `dim` or `dims`, whose rule depends on whether those name the rows."""

    def rule(step: Step, *args: Any, **kwargs: Any) -> Any:
        parameters = step.function._schema.arguments
        given = {each.name: each.default_value for each in parameters}
        given |= dict(zip(given, args, strict=False)) | kwargs
        named = pytree.tree_leaves(given.get("dim", given.get("dims")))
        is_on_rows = not padded_in(args) or any(
            named in ([], [None]) or x.axis in [dim % x.data.dim() for dim in named]
            for x in padded_in(args)
        )
        if not is_on_rows:
            return other_axes(step, *args, **kwargs)
        if on_rows is None:
            raise Inexact(_NO_RULE)
        return on_rows(step, *args, **kwargs)

    return rule


def _reduction(identity: float) -> Rule:
    return _along(_rowwise, functools.partial(_reduce, identity))


_ATEN: dict[str, Rule] = {
    "nonzero": selecting.nonzero,
    "index": selecting.index,
    "index_select": selecting.index_select,
    "index_put": selecting.index_put,
    "embedding": lambda step, table, indices, *_: selecting.index(step, table, [indices]),
    "view reshape _unsafe_view": selecting.view,
    "slice": _along(_moved, selecting.slice_rows),
    "slice_scatter": _along(_rowwise, selecting.slice_scatter_rows),
    "split_with_sizes": _along(_moved, selecting.split_rows),
    "cat": _along(_rowwise, selecting.cat_rows),
    "topk": _along(_rowwise, selecting.topk_rows),
    "sort": _along(_rowwise, selecting.sort_rows),
    "gather": _along(_gather),
    "select split unbind flip": _along(_moved),
    "select_scatter softmax _softmax log_softmax _log_softmax argmax argmin mean cumsum "
    "linalg_vector_norm": _along(_rowwise),
    "max amax": _reduction(-math.inf),
    "min amin": _reduction(math.inf),
    "sum any": _reduction(0),
    "all prod": _reduction(1),
    "alias clone contiguous detach expand permute squeeze t transpose unsqueeze": _moved,
    "_to_copy copy fill stack empty full ones zeros empty_like full_like ones_like zeros_like "
    "masked_fill hardswish": _rowwise,
    "new_empty new_full new_ones new_zeros": _new,
    "div floor_divide fmod remainder": _divide,
    "linear addmm mm bmm matmul conv1d conv2d conv3d convolution layer_norm native_layer_norm "
    "group_norm native_group_norm _native_batch_norm_legit_no_training avg_pool2d max_pool2d "
    "max_pool2d_with_indices _adaptive_avg_pool2d upsample_bilinear2d upsample_nearest2d "
    "grid_sampler grid_sampler_2d": _by_batch,
    "pad constant_pad_nd": _pad,
    "arange": _arange,
    "sym_size": _size,
    "sym_numel": _numel,
}
_BY_NAME: dict[str, Rule] = {
    **{f"aten::{name}": rule for names, rule in _ATEN.items() for name in names.split()},
    "prims::convert_element_type": _rowwise,
}
_ON_SIZES: dict[Any, tuple[Any, Any]] = {
    operator.add: (operator.add, torch.add),
    operator.mul: (operator.mul, torch.mul),
    torch.sym_sum: (operator.add, torch.add),
    torch.sym_min: (torch.sym_min, torch.minimum),
    torch.sym_max: (torch.sym_max, torch.maximum),
}


def is_pointwise(function: Any) -> bool:
    return torch.Tag.pointwise in getattr(function, "tags", ())


def rule_for(function: Any, of_ops: dict[str, Rule]) -> Rule:
    """`of_ops` are the rules that opgraft's ops bring, by the name of the torch.ops entry."""
    if function in _ON_SIZES:
        return functools.partial(_arithmetic, *_ON_SIZES[function])
    name = function._schema.name if isinstance(function, torch._ops.OpOverload) else ""
    rule = of_ops.get(name) or _BY_NAME.get(name)
    if is_pointwise(function) and rule not in (_divide, _moved):
        return _rowwise
    if rule is None:
        raise Inexact(_NO_RULE)
    return rule
