"""ONNX for the Python arithmetic on dynamic sizes that the exporter lacks or gets wrong."""

import contextlib
import operator
from collections.abc import Callable
from typing import Any

import onnx_ir as ir
import torch
from onnxscript import opset18
from torch.onnx._internal.exporter import _dispatching
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

from opgraft.pytorch import interception
from opgraft.pytorch.removal.calls import Call, traced_arguments

op: Any = opset18  # Its annotations are for scripts, and take neither a graph's values nor numbers.


def python_arithmetic() -> contextlib.AbstractContextManager[None]:
    def dispatch(intercepted: interception.Call) -> Any:
        translate, message = intercepted.run()
        return _translation_of(intercepted.args[0]) or translate, message

    return interception.intercepted([interception.Place(_dispatching, "dispatch", None)], dispatch)


def _translation_of(call: Call) -> Callable[..., Any] | None:
    """Returns None for a call that is left to the exporter."""
    if call.target in (operator.floordiv, operator.mod):
        operands, _ = traced_arguments(call)
        if any(isinstance(x, float | torch.SymFloat) for x in operands):
            return _real_modulo if call.target is operator.mod else _real_floor_divide
        if call.target is operator.floordiv and any(map(_may_be_negative, operands)):
            return _floor_divide
    if call.target is round and call.args[1:] in ((), (None,)):
        return lambda x, *_: op.Cast(op.Round(_real(x)), to=ir.DataType.INT64)
    if call.target is torch._sym_sqrt:  # type: ignore[attr-defined]
        return lambda x: op.Sqrt(_real(x))
    return None


def _real(x: Any) -> Any:
    """The exporter computes Python's floats in fp32."""
    if isinstance(x, ir.Value):
        return op.Cast(x, to=ir.DataType.FLOAT)
    return op.Constant(value_float=float(x))


def _real_floor_divide(a: Any, b: Any) -> Any:
    return op.Floor(op.Div(_real(a), _real(b)))


def _real_modulo(a: Any, b: Any) -> Any:
    return op.Sub(_real(a), op.Mul(_real_floor_divide(a, b), _real(b)))


def _may_be_negative(number: int | torch.SymInt) -> bool:
    """An input's axis counts as not empty, so that a stride's `(n - 1) // 2` stays one node."""
    if isinstance(number, int):
        return number < 0
    expression, sizes = number.node.expr, number.node.shape_env
    assert sizes is not None
    ranges = {x: sizes.var_to_range.get(x, ValueRanges.unknown()) for x in expression.free_symbols}
    for symbol, known in ranges.items():
        if known.lower == 0 and known.upper > 0 and not sizes.is_unbacked_symint(symbol):
            ranges[symbol] = ValueRanges(1, known.upper)
    return bool(bound_sympy(expression, ranges).lower < 0)


def _floor_divide(a: Any, b: Any) -> Any:
    """ONNX's Div rounds towards zero, which would turn the idiom `-(-n // k)` into `n // k`."""

    def sign(x: Any) -> Any:
        return op.Max(op.Min(x, 1), -1)

    a, b = (op.Constant(value_int=x) if isinstance(x, int) else x for x in (a, b))
    quotient = op.Div(a, b)
    remainder = op.Sub(a, op.Mul(quotient, b))
    return op.Add(quotient, op.Min(op.Mul(sign(remainder), sign(b)), 0))
