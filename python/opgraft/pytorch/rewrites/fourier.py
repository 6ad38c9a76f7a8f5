"""FFTs, the STFT and its inverse, as matrix products on the real and the imaginary parts."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from opgraft.base.mappings import Inexact
from opgraft.pytorch.rewrites.complex_numbers import Parts, parts_of, product
from opgraft.pytorch.rewrites.rule import Size, padded, positions, taken, unrolled, upper_bound
from opgraft.pytorch.rewrites.windows import overlap_add

aten = torch.ops.aten
MAX_LENGTH = 4096  # Of one product. Its two matrices then take 128 MiB in fp32.
_SPLIT_ABOVE = 512  # Longer transforms are split into two, if their length has factors.


def _roots(rows: Size, columns: Size, length: Size, sign: int, like: torch.Tensor) -> Parts:
    """Returns the matrix of exp(sign * 2 pi i * row * column / length)."""
    # PyTorch 2.11 cannot add a constant here, but the export folds a fixed grid into one.
    is_fixed = all(isinstance(x, int) for x in (rows, columns, length))
    dtype = torch.float64 if is_fixed or like.dtype == torch.float64 else torch.float32
    # The remainder is taken in integers, so that the angle keeps its precision.
    turns = positions(rows, like).unsqueeze(-1) * positions(columns, like)
    angles = (turns - turns // length * length).to(dtype) / length * (sign * 2 * math.pi)
    return Parts(angles.cos().to(like.dtype), angles.sin().to(like.dtype))


def _factor(length: Size) -> int:
    """Returns the factor at which to split a transform, or 1."""
    if not isinstance(length, int) or length <= _SPLIT_ABOVE:
        return 1
    return next(x for x in range(math.isqrt(length), 0, -1) if length % x == 0)


def _transform(x: Parts, sign: int, count: Size) -> Parts:
    """Returns the first `count` frequencies of the last axis."""
    *batch, length = x.real.shape
    if (rows := _factor(length)) == 1:
        return product(torch.matmul, x, _roots(length, count, length, sign, x.real))
    # Cooley and Tukey's step: transform the columns, turn each element, and transform the rows.
    columns = length // rows
    x = _transform(x.map(lambda y: y.reshape(*batch, rows, columns).mT), sign, rows)
    x = product(torch.mul, x, _roots(columns, rows, length, sign, x.real))
    x = _transform(x.map(lambda y: y.mT), sign, columns)
    return x.map(lambda y: y.mT.reshape(*batch, length).narrow(-1, 0, count))


def _along(x: Parts, axis: int, sign: int, count: Size | None = None) -> Parts:
    count = x.real.shape[axis] if count is None else count
    result = _transform(x.map(lambda y: y.transpose(axis, -1)), sign, count)
    if x.imag is None:
        # These frequencies of a real signal are real. Rounding noise would flip their angles.
        doubled = 2 * positions(count, x.real)
        is_real = (doubled == 0) | (doubled == x.real.shape[axis])
        result = Parts(result.real, torch.where(is_real, 0.0, result.filled()[1]))
    return result.map(lambda y: y.transpose(axis, -1))


def _normalised(x: torch.Tensor, lengths: Sequence[Size], normalization: int) -> torch.Tensor:
    """ATen's modes are 0 for none, 1 for the square root of the length, and 2 for the length."""
    if normalization == 0:
        return x
    count = math.prod(lengths)
    if isinstance(count, int):
        return x * math.pow(count, -normalization / 2)
    divisor = torch.full((), count, device=x.device).float()
    return x / (divisor.sqrt() if normalization == 1 else divisor).to(x.dtype)


def _c2c(x: torch.Tensor, dim: Sequence[int], normalization: int, forward: bool) -> torch.Tensor:
    parts = parts_of(x)
    for axis in dim:
        parts = _along(parts, axis, -1 if forward else 1)
    return parts.map(lambda y: _normalised(y, [x.shape[a] for a in dim], normalization)).joined()


def _r2c(x: torch.Tensor, dim: Sequence[int], normalization: int, onesided: bool) -> torch.Tensor:
    parts = _along(parts_of(x), dim[-1], -1, x.shape[dim[-1]] // 2 + 1 if onesided else None)
    for axis in dim[:-1]:
        parts = _along(parts, axis, -1)
    return parts.map(lambda y: _normalised(y, [x.shape[a] for a in dim], normalization)).joined()


def _c2r(x: torch.Tensor, dim: Sequence[int], normalization: int, length: Size) -> torch.Tensor:
    parts, count = parts_of(x), length // 2 + 1
    for axis in dim[:-1]:
        parts = _along(parts, axis, 1)
    real, imag = parts.map(lambda y: y.transpose(dim[-1], -1).narrow(-1, 0, count))
    assert imag is not None
    # Each frequency also stands for its conjugate, except those that are their own.
    index = positions(count, x)
    is_own = (index == 0) | (index * 2 == length)
    real, imag = torch.where(is_own, real, real * 2), torch.where(is_own, 0.0, imag * 2)
    if _factor(length) == 1:
        cos, sin = _roots(count, length, length, 1, real)
        signal = real @ cos - imag @ sin  # type: ignore[operator]
    else:
        whole = Parts(real, imag).map(lambda y: padded(y, -1, 0, length - count))
        signal = _transform(whole, 1, length).real
    lengths = [*(x.shape[axis] for axis in dim[:-1]), length]
    return _normalised(signal.transpose(dim[-1], -1), lengths, normalization)


def _stft(
    x: torch.Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: torch.Tensor | None = None,
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
    align_to_window: bool | None = None,
) -> torch.Tensor:
    """`torch.stft` has already padded the signal, if it is to be centred."""
    hop, width = hop_length or n_fft // 4, win_length or n_fft
    is_complex = x.is_complex() or (window is not None and window.is_complex())
    before, after = (n_fft - width) // 2, (n_fft - width + 1) // 2
    signal, weights = parts_of(x), parts_of(x.real.new_ones(width) if window is None else window)
    if align_to_window:
        signal = signal.map(lambda y: padded(y, -1, before, before))
    starts = positions((signal.real.shape[-1] - n_fft) // hop + 1, x).unsqueeze(-1) * hop
    frames = signal.map(lambda y: taken(y, -1, starts + positions(n_fft, x)))
    frames = product(torch.mul, frames, weights.map(lambda y: padded(y, 0, before, after)))
    is_half = not is_complex if onesided is None else onesided
    spectra = _transform(frames, -1, n_fft // 2 + 1 if is_half else n_fft)
    result = spectra.map(lambda y: _normalised(y.mT, [n_fft], int(normalized))).joined()
    gives_complex = is_complex if return_complex is None else return_complex
    return result if gives_complex else torch.view_as_real(result)


def _istft(
    x: torch.Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: torch.Tensor | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: Size | None = None,
    return_complex: bool = False,
) -> torch.Tensor:
    hop, width, axis = hop_length or n_fft // 4, win_length or n_fft, x.dim() - 2
    frames = _c2r(x, [axis], 1 if normalized else 2, n_fft)
    weights = frames.new_ones(width) if window is None else window
    weights = padded(weights, 0, (n_fft - width) // 2, (n_fft - width + 1) // 2).unsqueeze(-1)
    start, whole = n_fft // 2 if center else 0, n_fft + hop * (x.shape[-1] - 1)
    length = whole - 2 * start if length is None else length
    signal = overlap_add(frames * weights, axis, length, 1, start, hop)
    squares = (weights * weights).expand(n_fft, x.shape[-1])
    envelope = overlap_add(squares, 0, length, 1, start, hop)
    return torch.where(positions(length, x) + start < whole, signal / envelope, 0.0)


def _check_length(length: Size) -> None:
    if (rows := _factor(length)) > 1:
        _check_length(rows)
        _check_length(length // rows)
    elif upper_bound(length) > MAX_LENGTH:
        kind = "prime factors" if isinstance(length, int) else "a dynamic length whose max= is"
        raise Inexact(f"the rewrite takes {kind} up to {MAX_LENGTH}")


def _check(x: torch.Tensor, dim: Sequence[int], *_: Any) -> None:
    for axis in dim:
        _check_length(x.shape[axis])


def _check_c2r(x: torch.Tensor, dim: Sequence[int], _: int, length: Size) -> None:
    _check(x, dim[:-1])
    _check_length(length)


def _check_stft(x: torch.Tensor, n_fft: int, *_: Any, **__: Any) -> None:
    _check_length(n_fft)


def _check_istft(
    x: torch.Tensor, n_fft: int, *others: Any, return_complex: bool = False, **_: Any
) -> None:
    if return_complex or others[7:] == (True,):
        raise Inexact("the rewrite gives a real signal only")
    _check_length(n_fft)


_INTO = "matrix products"
REWRITES = [
    unrolled([aten._fft_c2c.default], _c2c, _INTO, _check, ["DFT"]),
    unrolled([aten._fft_r2c.default], _r2c, _INTO, _check, ["DFT"]),
    unrolled([aten._fft_c2r.default], _c2r, _INTO, _check_c2r, ["DFT"]),
    unrolled([aten.stft.default], _stft, _INTO, _check_stft, ["STFT"]),
    unrolled([aten.istft.default], _istft, f"{_INTO} and an overlap-add", _check_istft),
]
