"""What models do with a spectrum and the exporter lacks, on the real and the imaginary parts."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree as pytree

from opgraft.base.mappings import Inexact
from opgraft.pytorch.arguments import tensors_in
from opgraft.pytorch.rewrites.rule import Rewrite

aten = torch.ops.aten
_SELECTORS = ("index", "indices")  # The parameters whose tensors are not data.


class Parts(NamedTuple):
    real: torch.Tensor
    imag: torch.Tensor | None
    """None for a real tensor."""

    def map(self, function: Callable[[torch.Tensor], torch.Tensor]) -> "Parts":
        return Parts(function(self.real), None if self.imag is None else function(self.imag))

    def filled(self) -> tuple[torch.Tensor, torch.Tensor]:
        return self.real, torch.zeros_like(self.real) if self.imag is None else self.imag

    def joined(self) -> torch.Tensor:
        return torch.view_as_complex(torch.stack(self.filled(), -1))


def parts_of(x: torch.Tensor) -> Parts:
    if not x.is_complex():
        return Parts(x, None)
    pairs = torch.view_as_real(x.resolve_conj())
    return Parts(pairs.select(-1, 0), pairs.select(-1, 1))


def product(multiply: Callable[..., torch.Tensor], a: Parts, b: Parts) -> Parts:
    """`multiply` may be any function that is linear in both arguments."""
    if a.imag is None:
        return b.map(lambda y: multiply(a.real, y))
    if b.imag is None:
        return a.map(lambda y: multiply(y, b.real))
    return Parts(
        multiply(a.real, b.real) - multiply(a.imag, b.imag),
        multiply(a.real, b.imag) + multiply(a.imag, b.real),
    )


def _moved(operator: Any, *args: Any, **kwargs: Any) -> Any:
    """For an operator that only moves elements. Its tensors of real numbers are data too."""
    names = [each.name for each in operator._schema.arguments]
    dtype = next(x.dtype for x in tensors_in((args, kwargs)) if x.is_complex()).to_real()

    def part(index: int) -> Any:
        def pick(name: str, x: Any) -> Any:
            if name in _SELECTORS or not isinstance(x, torch.Tensor):
                return x
            data = x if x.is_complex() or x.is_floating_point() else x.to(dtype)
            return parts_of(data).filled()[index]

        own_kwargs = {name: pick(name, x) for name, x in kwargs.items()}
        return operator(*map(pick, names, args), **own_kwargs)

    return pytree.tree_map(lambda real, imag: Parts(real, imag).joined(), part(0), part(1))


def _check_padding(x: torch.Tensor, pad: Any, value: complex = 0) -> None:
    if value != 0:
        raise Inexact("the rewrite pads with zeros only")


def _operands(a: Any, b: Any, *others: torch.Tensor) -> list[Parts]:
    """Converts tensors and numbers to the type in which PyTorch would combine them."""
    dtype, device = torch.result_type(a, b).to_real(), tensors_in((a, b, others))[0].device

    def constant(number: Any) -> torch.Tensor:
        return torch.full((), number, dtype=dtype, device=device)

    return [
        parts_of(x).map(lambda y: y.to(dtype))
        if isinstance(x, torch.Tensor)
        else Parts(constant(x.real), constant(x.imag))
        if isinstance(x, complex)
        else Parts(constant(x), None)
        for x in (a, b)
    ]


def _multiply(a: Any, b: Any) -> torch.Tensor:
    return product(torch.mul, *_operands(a, b)).joined()


def _where(mask: torch.Tensor, a: Any, b: Any) -> torch.Tensor:
    x, y = _operands(a, b, mask)
    pairs = zip(x.filled(), y.filled(), strict=True)
    return Parts(*(torch.where(mask, first, second) for first, second in pairs)).joined()


def _add(operator: Any, a: Any, b: Any, *, alpha: complex = 1) -> torch.Tensor:
    x, y = _operands(a, b)
    if alpha != 1:
        y = product(torch.mul, y, _operands(y.real, alpha)[1])
    return Parts(*map(operator, x.filled(), y.filled())).joined()


def _divide(a: Any, b: Any) -> torch.Tensor:
    x, y = _operands(a, b)
    if y.imag is None:
        return x.map(lambda part: part / y.real).joined()
    # Scaled, so that the squares neither overflow nor vanish.
    scale = torch.maximum(y.real.abs(), y.imag.abs())
    real, imag = y.real / scale, y.imag / scale
    turned = product(torch.mul, x, Parts(real, -imag))
    quotient = turned.map(lambda part: part / (real * real + imag * imag))
    # PyTorch divides each part by a divisor of zero.
    pairs = zip(x.filled(), quotient.filled(), strict=True)
    return Parts(*(torch.where(scale == 0, own, other) / scale for own, other in pairs)).joined()


def _matrix_product(operator: Any, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return product(operator, parts_of(a), parts_of(b)).joined()


def _einsum(equation: str, tensors: list[torch.Tensor], **_: Any) -> torch.Tensor:
    return _matrix_product(functools.partial(torch.einsum, equation), *tensors)


def _check_einsum(equation: str, tensors: list[torch.Tensor], **_: Any) -> None:
    if len(tensors) != 2:
        raise Inexact("the rewrite takes two operands")


def _converted(x: torch.Tensor, *, dtype: torch.dtype | None = None, **_: Any) -> torch.Tensor:
    return parts_of(x).map(lambda y: y.to((dtype or x.dtype).to_real())).joined()


def _filled(size: Any, value: complex, *, dtype: Any = None, **options: Any) -> torch.Tensor:
    options["dtype"] = dtype.to_real() if dtype else torch.get_default_dtype()
    parts = (torch.full(size, x, **options) for x in (value.real, value.imag))
    return Parts(*parts).joined()


def _filled_like(x: torch.Tensor, value: complex, *, dtype: Any = None, **_: Any) -> torch.Tensor:
    return _filled(x.shape, value, dtype=dtype or x.dtype, device=x.device)


def _gives_complex(call: torch.fx.Node) -> bool:
    return any(x.is_complex() for x in tensors_in(call.meta.get("val")))


def _is_mixed(call: torch.fx.Node) -> bool:
    """The exporter adds and multiplies two complex tensors, but no other operands."""
    operands = torch.fx.map_arg(call.args, lambda each: each.meta["val"])
    is_plain = all(torch.is_tensor(x) and x.is_complex() for x in operands)
    return _gives_complex(call) and not is_plain


def _rewrite(
    operators: list[Any], function: Any, check: Any = None, matches: Any = _gives_complex
) -> Rewrite:
    into = "operations on the real and the imaginary parts"
    return Rewrite(operators, function, into, check, matches=matches, stages=["decomposed"])


_MOVES = [
    aten.alias.default, aten.copy.default, aten.diagonal.default, aten.expand.default,
    aten.gather.default, aten.index.Tensor, aten.index_put.default, aten.index_select.default,
    aten.repeat.default, aten.select.int, aten.select_scatter.default, aten.slice_scatter.default,
    aten.split.Tensor, aten.split_with_sizes.default, aten.squeeze.dims, aten.unbind.int,
    aten.unsqueeze.default,
]  # fmt: skip
REWRITES = [
    *(_rewrite([x], functools.partial(_moved, x)) for x in _MOVES),
    _rewrite(
        [aten.constant_pad_nd.default],
        functools.partial(_moved, aten.constant_pad_nd.default),
        _check_padding,
    ),
    _rewrite([aten.mul.Tensor, aten.mul.Scalar], _multiply, matches=_is_mixed),
    _rewrite([aten.div.Tensor, aten.div.Scalar], _divide),
    *(
        _rewrite([x.Tensor, x.Scalar], functools.partial(_add, x), matches=_is_mixed)
        for x in (aten.add, aten.sub)
    ),
    *(
        _rewrite([x], functools.partial(_matrix_product, x))
        for x in (aten.matmul.default, aten.mm.default, aten.bmm.default)
    ),
    _rewrite([aten.einsum.default], _einsum, _check_einsum),
    _rewrite([aten._to_copy.default], _converted),
    _rewrite([aten.full.default], _filled),
    _rewrite([aten.full_like.default], _filled_like),
    _rewrite([aten.scalar_tensor.default], functools.partial(_filled, [])),
    _rewrite([aten.zeros.default], functools.partial(_filled, value=0)),
    _rewrite([aten.ones.default], functools.partial(_filled, value=1)),
    _rewrite([aten.zeros_like.default], functools.partial(_filled_like, value=0)),
    _rewrite([aten.ones_like.default], functools.partial(_filled_like, value=1)),
    _rewrite(
        [aten.where.Scalar, aten.where.ScalarOther, aten.where.ScalarSelf, aten.where.self], _where
    ),
    _rewrite(
        [aten.masked_fill.Scalar, aten.masked_fill.Tensor],
        lambda x, mask, value: _where(mask, value, x),
    ),
]
