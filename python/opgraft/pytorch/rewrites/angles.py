"""`atan2` and `angle`, for which the exporter gives -pi in place of pi on the negative axis."""

import math

import torch

from opgraft.pytorch.rewrites.complex_numbers import parts_of
from opgraft.pytorch.rewrites.rule import Rewrite, widened

aten = torch.ops.aten


def _has_sign(x: torch.Tensor) -> torch.Tensor:
    return (x < 0) | (1 / x < 0)  # The second holds for -0.


def _atan2(y: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    dtype = torch.result_type(y, x)
    dtype = dtype if dtype.is_floating_point else torch.get_default_dtype()
    y, x = (widened(each.to(dtype)) for each in (y, x))
    is_undefined = (y.abs() == x.abs()) & ~(y / x).isfinite()  # Two zeros, or two infinities.
    angle = torch.where(is_undefined, y.sign() * x.sign(), y / x).atan()
    turned = torch.where(_has_sign(y), angle - math.pi, angle + math.pi)
    return torch.where(_has_sign(x), turned, angle).to(dtype)


def _angle(z: torch.Tensor) -> torch.Tensor:
    real, imag = parts_of(z).filled()
    return _atan2(imag, real)


def _is_of_complex(call: torch.fx.Node) -> bool:
    return bool(call.all_input_nodes[0].meta["val"].is_complex())


_INTO = "an arctangent in the right quadrant"
REWRITES = [
    Rewrite([aten.atan2.default], _atan2, _INTO),
    Rewrite([aten.angle.default], _angle, _INTO, matches=_is_of_complex),
]
