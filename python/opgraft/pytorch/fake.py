"""The ops' fake (meta) kernel: replays the recorded shape rule on PyTorch's symbolic integers."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from opgraft import _core
from opgraft._core import TapeCode
from opgraft.pytorch.arguments import Arguments, one_or_tuple
from opgraft.pytorch.dtypes import FROM_TORCH, TO_TORCH, UNKNOWN


def _less(a: Any, b: Any) -> Any:
    return torch.sym_min(torch.sym_max(b - a, 0), 1)  # Arithmetic, so that it adds no guard.


def _ceil_div(a: Any, b: Any) -> Any:
    return (a + b - 1) // b if not isinstance(b, int) or b > 0 else -(-a // b)


_OPERATIONS: dict[int, Callable[[Any, Any], Any]] = {
    TapeCode.SUM: operator.add,
    TapeCode.PRODUCT: operator.mul,
    TapeCode.MAX: torch.sym_max,
    TapeCode.MIN: torch.sym_min,
    TapeCode.SUBTRACT: operator.sub,
    TapeCode.EQUAL: lambda a, b: 1 - _less(a, b) - _less(b, a),
    TapeCode.LESS: _less,
    TapeCode.FLOOR_DIV: operator.floordiv,
    TapeCode.CEIL_DIV: _ceil_div,
}


def example_value(extent: int | torch.SymInt) -> int | None:
    """Returns the value that a symbolic extent had during tracing, without adding a guard."""
    hint = extent if isinstance(extent, int) else extent.node.hint
    return None if hint is None else int(hint)


def fake_call(schema: _core.Schema, *args: Any, **attributes: Any) -> Any:
    arguments = Arguments(schema)
    tensors, sizes = arguments.split(args)
    device = arguments.device_of(tensors)
    shapes = [None if tensor is None else tensor.shape for tensor in tensors] + sizes
    dtypes = [0 if tensor is None else FROM_TORCH.get(tensor.dtype, UNKNOWN) for tensor in tensors]
    dtypes += [FROM_TORCH[torch.int64]] * len(sizes)
    # The requirements are checked on the examples here, and again by every real call.
    inference = _core.Node(schema, attributes).infer(
        [
            None if shape is None else (dtype, [example_value(extent) for extent in shape])
            for dtype, shape in zip(dtypes, shapes, strict=True)
        ]
    )

    value_of = _replay(inference.steps, shapes)
    channels_last = arguments.runs_channels_last(tensors)
    outputs = []
    for argument, (dtype, steps, _) in zip(schema.outputs, inference.outputs, strict=True):
        order = list(range(len(steps)))
        if channels_last and argument.channels_last and len(order) > 2:
            order.append(order.pop(1))
        shape = [value_of(step) for step in steps]
        outputs.append(torch.empty_permuted(shape, order, dtype=TO_TORCH[dtype], device=device))
    return one_or_tuple(outputs)


def _replay(
    steps: Sequence[tuple[int, int, int, int, float]], shapes: Sequence[Any]
) -> Callable[[int], Any]:
    @functools.cache
    def value_of(index: int) -> Any:
        code, a, b, value, factor = steps[index]
        if code == TapeCode.CONSTANT:
            return value
        if code in (TapeCode.EXTENT, TapeCode.SIZE_VALUE):
            return shapes[a][b]
        if code == TapeCode.SCALE:
            return math.trunc(torch.sym_float(value_of(a)) * factor)
        if code == TapeCode.COUNTED:
            return torch.library.get_ctx().new_dynamic_size()
        return _OPERATIONS[code](value_of(a), value_of(b))

    return value_of
