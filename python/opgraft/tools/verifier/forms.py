"""Finds the forms of call that an op accepts: which inputs are present, and with what ranks."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from opgraft import _core
from opgraft._core import Error
from opgraft.base.op import Op
from opgraft.tools.verifier.attribute_values import attribute_values
from opgraft.tools.verifier.scope import Scope
from opgraft.tools.verifier.shape_solver import ShapeSolver, axes_of, extent_of
from opgraft.tools.verifier.tape import CallShapes

_RANKS = (4, 3, 2, 1, 5, 6)
_VARIADIC_COUNTS = (1, 2, 3, 5, 9)
_MAX_REQUIRED_SETTINGS = 64


class Form(NamedTuple):
    """A small call that the op accepts."""

    attributes: dict[str, Any]
    shapes: CallShapes


def fitted(op: Op, scope: Scope, attributes: Mapping[str, Any], shapes: CallShapes) -> Form | None:
    """Returns an accepted call with these attributes and ranks, and extents near these."""
    try:
        solver = ShapeSolver(op, attributes, shapes, scope)
    except Error:
        return None
    if (found := solver.fit(shapes)) is None:
        # The rule may fix an extent outside the bounds that were given for every axis.
        found = ShapeSolver(op, attributes, shapes, Scope()).fit(shapes) if scope.extents else None
    if found is None:
        return None
    found = solver.within_bounds(found)
    for axis in axes_of(found):
        key = scope.extent_key(op, found, axis)
        low, high = scope.extent_bounds(op, found, axis)
        if "." in key and not low <= extent_of(found, axis) <= high:
            return None
    return Form(dict(attributes), found)


def base_settings(op: Op, scope: Scope) -> Iterator[dict[str, Any]]:
    """Yields the fixed attributes, with each choice of values for the required ones."""
    options = attribute_values(op, scope)
    required = [x.name for x in op.schema.attributes if x.default is None and x.name in options]
    if missing := [name for name in required if not options[name]]:
        raise Error(f"{op.name}: verify cannot guess the attribute {missing[0]}: give it a value")
    settings = itertools.product(*(options[name] for name in required))
    for values in itertools.islice(settings, _MAX_REQUIRED_SETTINGS):
        yield {**scope.attributes, **dict(zip(required, values, strict=True))}


def find_forms(op: Op, scope: Scope) -> list[Form]:
    """Returns a form for each accepted choice of optional inputs, variadic count and ranks."""
    for base in base_settings(op, scope):
        forms = []
        for present in _presence_patterns(op):
            found = list(_forms_with(op, scope, base, present))
            forms += found or _forms_with_an_attribute(op, scope, base, present)
        if forms:
            return forms
    if scope.extents:
        find_forms(op, dataclasses.replace(scope, extents={}))  # Raises if they are not to blame.
        raise Error(f"found no inputs that the op accepts within the extents {dict(scope.extents)}")
    present = next(_presence_patterns(op))
    shapes = next(_candidates(op, present))[0]
    try:
        node = _core.Node(op.schema, next(base_settings(op, scope)))
        node.infer([x if x is None else (0, x) for x in shapes])
    except Error as refusal:
        message = f"found no inputs that the op accepts; the first try failed with: {refusal}"
        raise Error(message) from None
    return [Form(next(base_settings(op, scope)), shapes)]


def _presence_patterns(op: Op) -> Iterator[list[bool]]:
    """Yields which inputs a call has, beginning with all of them."""
    inputs = op.schema.inputs
    optional = [index for index, each in enumerate(inputs) if each.optional]
    counts = [1]
    if inputs[-1].variadic:
        own = max(len(op.example_shapes) - len(inputs) + 1, 1)
        counts = list(dict.fromkeys([own, *_VARIADIC_COUNTS]))
    # With many optional inputs: up to two are omitted, or all but one, or all.
    sizes = sorted({0, 1, 2, max(len(optional) - 1, 0), len(optional)})
    for count, size in itertools.product(counts, sizes):
        for omitted in itertools.combinations(optional, size):
            present = [index not in omitted for index in range(len(inputs) + count - 1)]
            if any(present[i] and not op.is_size_input(i) for i in range(len(present))):
                yield present


def _forms_with(
    op: Op, scope: Scope, attributes: Mapping[str, Any], present: list[bool]
) -> Iterator[Form]:
    mixed = 0
    for alternatives in _candidates(op, present):
        try:
            ShapeSolver(op, attributes, alternatives[0], scope)
        except Error:
            continue
        if form := next(
            filter(None, (fitted(op, scope, attributes, x) for x in alternatives)), None
        ):
            yield form
            mixed += len({len(form.shapes[i] or ()) for i in _of_any_rank(op, present)}) > 1
            if mixed == len(_RANKS):
                return


def _forms_with_an_attribute(
    op: Op, scope: Scope, base: Mapping[str, Any], present: list[bool]
) -> list[Form]:
    """An attribute may stand in for an omitted input, or need an item for each variadic one."""
    forms: dict[tuple[Any, ...], Form] = {}
    for name, values in attribute_values(op, scope).items():
        for value in values:
            for form in _forms_with(op, scope, {**base, name: value}, present):
                forms.setdefault((name, *(len(x or ()) for x in form.shapes)), form)
    return list(forms.values())


def _of_any_rank(op: Op, present: list[bool]) -> list[int]:
    arguments = [op.schema.inputs[op.argument_index(i)] for i in range(len(present))]
    return [i for i, x in enumerate(arguments) if present[i] and x.rank is None and not x.is_size]


def _candidates(op: Op, present: list[bool]) -> Iterator[list[CallShapes]]:
    """Yields, for each choice of ranks, shapes to start the search from."""
    indices = range(len(present))
    if examples := op.example_shapes:
        last = len(examples) - 1
        known = [present[i] and (i <= last or op.schema.inputs[-1].variadic) for i in indices]
        if known == present:
            yield [[list(examples[min(i, last)]) if present[i] else None for i in indices]]
            return
    arguments = [op.schema.inputs[op.argument_index(i)] for i in indices]
    free = sorted({op.argument_index(i) for i in _of_any_rank(op, present)})
    choices = [(rank,) * len(free) for rank in _RANKS]
    choices += itertools.product(_RANKS[:5], repeat=len(free)) if len(free) <= 4 else ()
    has_size = any(present[i] and arguments[i].is_size for i in indices)
    for ranks in dict.fromkeys(choices):
        chosen = dict(zip(free, ranks, strict=True))
        for length in (2, 1, 3, 4) if has_size else (0,):
            lengths = [
                length if each.is_size else chosen.get(op.argument_index(i), each.rank or 0)
                for i, each in enumerate(arguments)
            ]
            yield [
                [
                    None if not present[i]
                    else list(examples[i]) if i < len(examples)
                    else [extent] * lengths[i]
                    for i in indices
                ]
                for extent in (2, 3, 4, 5, 8, 16, 1)
                if math.pow(extent, max(lengths)) <= 1 << 16
            ]  # fmt: skip
