"""Generates the test cases for an op, and shrinks a failing one."""

import dataclasses
import json
import math
import random
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from opgraft import _core
from opgraft._core import Error
from opgraft.base.op import Op
from opgraft.tools.input_generation import (
    DTYPE_NUMBERS,
    Group,
    Shapes,
    accepted_shapes,
    accepts,
    free_groups,
    random_inputs,
    with_extent,
)

RUNTIMES = ("pytorch-cpu", "pytorch-cuda", "onnxruntime-cpu", "onnxruntime-cuda", "plugin-cuda")
KINDS = ("odd", "ones", "empty", "non-finite", "large")
_LARGE_ELEMENTS = 300_000  # Enough for many blocks, tiles and tasks.
_MAX_ELEMENTS = 1 << 28


@dataclasses.dataclass(frozen=True)
class Case:
    runtime: str
    dtypes: list[str]
    shapes: Shapes
    """For a size input, this holds its values instead of a shape."""
    attributes: dict[str, Any]
    is_finite: bool = True

    def __str__(self) -> str:
        tensors = (
            f"{dtype} {shape}" for dtype, shape in zip(self.dtypes, self.shapes, strict=True)
        )
        settings = (f"{name}={value}" for name, value in self.attributes.items())
        return ", ".join([*tensors, *settings, *([] if self.is_finite else ["not all finite"])])

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self), separators=(",", ":"))

    @classmethod
    def from_json(cls, text: str) -> "Case":
        try:
            case = cls(**json.loads(text))
            sizes = [math.prod(map(range(1 << 32).index, shape)) for shape in case.shapes]
            RUNTIMES.index(case.runtime), dict(case.attributes), case.type_numbers()
        except (TypeError, ValueError, KeyError) as error:
            raise Error(f"this is not a case that verify has printed: {text:.80}") from error
        if len(sizes) != len(case.dtypes) or max(sizes, default=0) > _MAX_ELEMENTS:
            raise Error("a case needs a type and a shape for each input, of at most 2^28 elements")
        return case

    def type_numbers(self) -> list[int]:
        return [DTYPE_NUMBERS[name] for name in self.dtypes]

    def arrays(self, op: Op) -> list[np.ndarray]:
        arrays = random_inputs(op, self.type_numbers(), self.shapes)
        if not self.is_finite and arrays[0].dtype.kind in "fV":
            spots = np.random.default_rng(0).permutation(arrays[0].size)[:3]
            arrays[0].reshape(-1)[spots] = [np.nan, np.inf, -np.inf][: len(spots)]
        return arrays


def sweep(op: Op, given: Mapping[str, Any], rounds: int, seed: int) -> Iterator[Case]:
    """Yields each signature with each kind of shape, `rounds` times, with no runtime set."""
    draw = random.Random(seed)
    for _ in range(rounds):
        for signature in op.schema.signatures:
            for kind in KINDS:
                attributes, node, shapes = _draw_call(op, given, draw)
                shapes = _vary(node, shapes, kind, draw)
                dtypes = [
                    _core.dtype_name(signature[op.argument_index(i)]) for i in range(len(shapes))
                ]
                yield Case("", dtypes, shapes, attributes, kind != "non-finite")


def _draw_call(
    op: Op, given: Mapping[str, Any], draw: random.Random
) -> tuple[dict[str, Any], _core.Node, Shapes]:
    """Changes one attribute after another, and keeps each change that the shape rule accepts."""
    attributes = dict(given)
    node = _core.Node(op.schema, attributes)
    by_rank = {len(shapes[0]): shapes for shapes in reversed(list(accepted_shapes(op, node)))}
    shapes = by_rank[draw.choice(sorted(by_rank))]
    for each in op.schema.attributes:
        if each.name in given or each.is_list or each.default is None:
            continue
        options: list[Any] = [False, True] if each.kind == "bool" else list(each.choices)
        if each.name == "tactic" and op.schema.num_tactics:
            options = list(range(op.schema.num_tactics + 1))
        elif each.kind == "int":
            options = [each.default, each.default + 1]
        if options and (value := draw.choice(options)) != each.default:
            changed = _core.Node(op.schema, {**attributes, each.name: value})
            if accepts(changed, shapes):
                attributes[each.name], node = value, changed
    return attributes, node, shapes


def _vary(node: _core.Node, shapes: Shapes, kind: str, draw: random.Random) -> Shapes:
    groups = free_groups(node, shapes)
    draw.shuffle(groups)

    def attempt(group: Group, extent: int) -> bool:
        nonlocal shapes
        changed = with_extent(shapes, group, extent)
        is_taken = accepts(node, changed, most_elements=_LARGE_ELEMENTS)
        shapes = changed if is_taken else shapes
        return is_taken

    for group in groups:
        attempt(group, draw.choice([1, 1, 2] if kind == "ones" else [3, 5, 7, 9, 17]))
    if kind == "empty":
        any(attempt(group, 0) for group in groups)
    if kind == "large":
        # The last axes first, since real tensors are long there.
        groups.sort(key=lambda group: -group[0][1])
        while sum(attempt(each, shapes[each[0][0]][each[0][1]] * 3 // 2 + 1) for each in groups):
            pass
    return shapes


def simpler(op: Op, case: Case, given: Mapping[str, Any]) -> Iterator[Case]:
    """Yields valid cases that are one step smaller than `case`, the largest steps first."""
    replace = dataclasses.replace
    if not case.is_finite:
        yield replace(case, is_finite=True)
    for name in case.attributes.keys() - given.keys():
        rest = {key: value for key, value in case.attributes.items() if key != name}
        if accepts(_core.Node(op.schema, rest), case.shapes):
            yield replace(case, attributes=rest)
    node = _core.Node(op.schema, case.attributes)
    for group in free_groups(node, case.shapes):
        extent = case.shapes[group[0][0]][group[0][1]]
        for smaller in sorted({1, extent // 2, extent * 7 // 8, extent - 1}):
            shapes = with_extent(case.shapes, group, smaller)
            if 0 < smaller < extent and accepts(node, shapes):
                yield replace(case, shapes=shapes)
