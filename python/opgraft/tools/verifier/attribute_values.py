"""Chooses the values to try for each attribute. The shape rule then discards those it refuses."""

import itertools
from typing import Any

from opgraft import _core
from opgraft.base.op import Op
from opgraft.tools.verifier.scope import Scope

_LIST_LENGTHS = (2, 1, 3, 4, 5, 8, 9)


def attribute_values(op: Op, scope: Scope) -> dict[str, list[Any]]:
    """Returns, for each attribute that is not held fixed, values other than its default."""
    return {
        each.name: list(scope.choices.get(each.name) or _guesses(op, each))
        for each in op.schema.attributes
        if each.name not in scope.attributes
    }


def guessed_attributes(op: Op, scope: Scope) -> set[str]:
    """Returns the attributes whose values may be meaningless, unlike those of an enum or a bool."""
    numeric = (x for x in op.schema.attributes if x.kind not in ("bool", "enum") or x.is_list)
    names = {each.name for each in numeric if each.default is not None}
    return names - {*scope.attributes, *scope.choices}


def _guesses(op: Op, attribute: _core.Attribute) -> list[Any]:
    default = attribute.default
    if attribute.name == "tactic" and op.schema.num_tactics:
        return list(range(1, op.schema.num_tactics + 1))
    if attribute.kind == "string":  # It may name a file, so no guess is safe.
        return []
    if attribute.kind == "weights":
        is_float = "float" in _core.dtype_name(attribute.dtype)
        items = [0.5, -1.25, 2.0, 0.75, -0.375] if is_float else [2, 1, 3, 0, 5]
        return [_repeated(items, length) for length in (5, 2, 3, 4, 8, 9, 16)]
    if not attribute.is_list:
        return [each for each in _scalars(attribute, default) if each != default]
    lists = []
    if default:
        # Each list takes different options for its items, so that swapped items show.
        options = [_scalars(attribute, item) for item in default]
        for shift in range(3):
            lists.append([each[(shift + i) % len(each)] for i, each in enumerate(options)])
    items = _scalars(attribute, default[0] if default else None)
    for length in _LIST_LENGTHS:
        lists.append(_repeated(items[length % 2 :] + items[:1], length))
    return [each for i, each in enumerate(lists) if each != default and each not in lists[:i]]


def _scalars(attribute: _core.Attribute, default: Any) -> list[Any]:
    if attribute.kind == "bool":
        return [True, False]
    if attribute.kind == "enum":
        return list(attribute.choices)
    if attribute.kind != "int":
        if not default or not 1e-30 < abs(default) < 1e30:
            return [0.5, 1.75, 0.125, -0.75]
        return [float(f"{default * factor:.3g}") for factor in (0.5, 1.75, 0.125, -0.75)]
    if default is None or abs(default) > 1 << 20:  # A huge default means "no limit".
        return [2, 1, 3, 5]
    if default in (-1, 0):  # These often stand for "none" or "automatic".
        return [1, 2, 0, 3, 5, -1]
    sign = 1 if default > 0 else -1
    nearby = [default + sign, default - sign, sign, 2 * default + sign, 4 * default]
    return list(dict.fromkeys(nearby))


def _repeated(items: list[Any], length: int) -> list[Any]:
    return list(itertools.islice(itertools.cycle(items), length))
