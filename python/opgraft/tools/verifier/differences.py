"""Measures and describes how a model's value differs from the expected one."""

import math
from typing import Any

import numpy as np

from opgraft.base.accuracy import relative_error


def error_of(found: Any, wanted: Any) -> float:
    """Returns the relative error of a tensor, a sequence, a map or an empty optional."""
    if found is None or wanted is None:
        return 0.0 if found is wanted else math.inf
    if isinstance(found, dict) and isinstance(wanted, dict) and found.keys() == wanted.keys():
        return error_of(np.array([found[key] for key in wanted]), np.array([*wanted.values()]))
    if isinstance(found, list) and isinstance(wanted, list) and len(found) == len(wanted):
        return max(map(error_of, found, wanted), default=0.0)
    if isinstance(found, list | dict) or isinstance(wanted, list | dict):
        return math.inf
    found, wanted = np.asarray(found), np.asarray(wanted)
    if found.dtype.kind in "OSU" or wanted.dtype.kind in "OSU":
        return 0.0 if found.tolist() == wanted.tolist() else math.inf
    return relative_error(found, wanted)


def share_of_wrong_integers(found: Any, wanted: Any) -> float:
    """An index or a count is wrong when it is off by one, however large it is."""
    are_indices = all(
        isinstance(x, np.ndarray) and x.dtype.kind in "iu" and x.itemsize >= 4
        for x in (found, wanted)
    )
    if not are_indices or found.shape != wanted.shape or not wanted.size:
        return 0.0
    return float(np.mean(found != wanted))


def reordered_like(found: Any, wanted: Any, bound: float) -> Any:
    """Returns `found`, with the elements that differ from `wanted` moved to where they fit best."""
    are_numbers = all(isinstance(x, np.ndarray) and x.dtype.kind in "fiu" for x in (found, wanted))
    if not are_numbers or found.shape != wanted.shape:
        return found
    tolerance = bound if wanted.dtype.kind == "f" else 0
    places = np.flatnonzero(~np.isclose(found, wanted, rtol=tolerance, atol=0))
    result = found.flatten()
    result[places[np.argsort(wanted.flat[places])]] = np.sort(result[places])
    return result.reshape(found.shape)


def is_all_nan(value: Any) -> bool:
    is_float = isinstance(value, np.ndarray) and value.dtype.kind in "fV"
    return is_float and value.size > 0 and bool(np.isnan(value).all())


def describe_difference(found: Any, wanted: Any) -> str:
    if not (isinstance(found, np.ndarray) and isinstance(wanted, np.ndarray)):
        return ""
    if found.shape != wanted.shape:
        return f"its shape is {list(found.shape)}, not {list(wanted.shape)}"
    if not found.size:
        return "it is empty, so only its shape was compared"
    if found.dtype.kind not in "fV" or wanted.dtype.kind not in "fV":
        return ""
    if not (lost := np.isfinite(wanted) & ~np.isfinite(found)).any():
        return ""
    largest = float(np.abs(wanted[lost]).max())
    is_overflow = found.dtype == np.float16 and largest > float(np.finfo(np.float16).max)
    cause = "overflow float16" if is_overflow else "are not finite"
    return f"{lost.sum()} of its {found.size} values {cause}; in fp32 they reach {largest:.3g}"
