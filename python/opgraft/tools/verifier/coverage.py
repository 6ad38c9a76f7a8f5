"""Lists what an op's schema declares, but no compared case has varied."""

from collections.abc import Iterator, Sequence

from opgraft.base.op import Op
from opgraft.tools.verifier.case import CHANNELS_LAST, Case
from opgraft.tools.verifier.cases import type_names
from opgraft.tools.verifier.scope import Scope
from opgraft.tools.verifier.values import NON_FINITE, WIDE, refined_inputs


def never_varied(op: Op, scope: Scope, cases: Sequence[Case]) -> list[str]:
    """`cases` are those in which the kernel's outputs were compared with the reference's."""
    if not cases:
        return []
    return [*_inputs(op, scope, cases), *_attributes(op, cases), *_calls(op, cases)]


def _inputs(op: Op, scope: Scope, cases: Sequence[Case]) -> Iterator[str]:
    is_own = any(case.file for case in cases)
    first = next((case for case in cases if all(case.shapes)), cases[0])
    refined = set() if is_own else refined_inputs(op, first.type_numbers(), first.shapes)
    for index, argument in enumerate(op.schema.inputs):
        name = argument.name
        uses = [
            (case, i, shape)
            for case in cases
            for i, shape in enumerate(case.shapes)
            if op.argument_index(i) == index and shape is not None
        ]
        if argument.optional and all(case.shapes[index] is not None for case in cases):
            yield f"{name} is never omitted"
        if not uses:
            yield f"{name} is always omitted"
            continue
        if argument.variadic and len({len(case.shapes) for case in cases}) == 1:
            yield f"{name} always has {len(cases[0].shapes) - index} tensors"
        shapes = [shape for _, _, shape in uses]
        ranks = {len(shape) for shape in shapes}
        if argument.rank is None and len(ranks) == 1:
            yield f"{name} always has rank {min(ranks)}"
        for axis in (*range(min(ranks)), *([-1] if min(ranks) and len(ranks) > 1 else [])):
            if len({shape[axis] for shape in shapes}) == 1:
                yield f"axis {axis} of {name} is always {shapes[0][axis]}"
        if argument.is_size or is_own or all(case.dtypes[i] == "bool" for case, i, _ in uses):
            continue
        if bounds := scope.ranges.get(name):
            yield "{} stays from {:g} to {:g}".format(name, *bounds)
            continue
        kinds = [case.values[i] for case, i, _ in uses if case.values]
        kinds += [NON_FINITE for case, i, _ in uses if i == 0 and not case.is_finite]
        if index in refined:
            yield f"{name} has the values that refine_example gives it"
        elif WIDE not in kinds:
            yield f"{name} never spans its type's range"
        if NON_FINITE not in kinds and any("float" in case.dtypes[i] for case, i, _ in uses):
            yield f"{name} is always finite"
    if is_own:
        yield "the inputs have only the given values"


def _attributes(op: Op, cases: Sequence[Case]) -> Iterator[str]:
    for attribute in op.schema.attributes:
        name = attribute.name
        seen = [case.attributes.get(name, attribute.default) for case in cases]
        declared: Sequence[object] = () if attribute.is_list else attribute.choices
        if name == "tactic" and op.schema.num_tactics:
            declared = range(op.schema.num_tactics + 1)
        if len({repr(value) for value in seen}) == 1:
            yield f"{name} is always {seen[0]!r:.40}"
        elif missing := [str(value) for value in declared if value not in seen]:
            yield f"{name} is never {' or '.join(missing)}"


def _calls(op: Op, cases: Sequence[Case]) -> Iterator[str]:
    count = len(op.schema.inputs)
    seen = [case.dtypes[:count] for case in cases]
    for signature in op.schema.signatures:
        if (names := type_names(op, signature, count)) not in seen:
            yield f"the types are never ({', '.join(names)})"
    declares_it = any(each.channels_last for each in op.schema.inputs)
    if declares_it and all(case.layout != CHANNELS_LAST for case in cases):
        yield "the layout is never channels-last"
