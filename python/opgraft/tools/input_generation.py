"""Generates inputs that an op accepts, by trying shapes against its shape rule."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from opgraft import _core
from opgraft._core import Error
from opgraft.base.op import Op
from opgraft.graph.model_inputs import random_array

DTYPE_NUMBERS = {name: number for number, name in _core.DTYPES.items()}

Shapes = list[list[int]]
Group = tuple[tuple[int, int], ...]  # Axes that change together, as (input, axis) pairs.


@dataclasses.dataclass
class Example:
    """Two calls of different sizes. A size input has its values in place of a shape."""

    op: Op
    dtypes: list[int]
    is_size: list[bool]
    small: Shapes
    large: Shapes
    attributes: Mapping[str, Any]

    def arrays(self, shapes: Shapes) -> list[np.ndarray]:
        return random_inputs(self.op, self.dtypes, shapes)


def random_inputs(op: Op, dtypes: Sequence[int], shapes: Shapes) -> list[np.ndarray]:
    random = np.random.default_rng(0)
    arrays = [
        np.array(shape, np.int64) if op.is_size_input(index) else random_array(random, shape, dtype)
        for index, (dtype, shape) in enumerate(zip(dtypes, shapes, strict=True))
    ]
    op.refine_example(arrays)
    return arrays


def find_example(op: Op, attributes: Mapping[str, Any], signature: int = 0) -> Example:
    """Finds a small call with equal extents, and a larger one that the shape rule accepts too."""
    attributes = {**op.example_attributes, **attributes}
    node = _core.Node(op.schema, attributes)
    large = small = next(accepted_shapes(op, node))
    for group in free_groups(node, small):
        index, axis = group[0]
        grown = with_extent(large, group, small[index][axis] + 1 + 2 * (axis % 4))
        large = grown if accepts(node, grown) else large
    indices, types = range(len(small)), op.schema.signatures[signature]
    dtypes = [types[op.argument_index(index)] for index in indices]
    return Example(op, dtypes, list(map(op.is_size_input, indices)), small, large, attributes)


def accepts(node: _core.Node, shapes: Shapes, most_elements: float = math.inf) -> bool:
    try:
        outputs = node.infer([(0, shape) for shape in shapes]).outputs
    except Error:
        return False
    every: list[Any] = [*shapes, *(extents for _, _, extents in outputs)]
    return all(math.prod(n or 1 for n in shape) <= most_elements for shape in every)


def accepted_shapes(op: Op, node: _core.Node) -> Iterator[Shapes]:
    """Yields the candidate shapes that the op accepts, and raises if there are none."""
    found = (shapes for shapes in _candidates(op) if accepts(node, shapes))
    if (first := next(found, None)) is None:
        try:
            node.infer([(0, shape) for shape in next(_candidates(op))])
        except Error as refusal:
            raise Error(
                f"found no inputs that the op accepts; the first try failed with: {refusal}"
            ) from None
    yield from itertools.chain([first or []], found)


def free_groups(node: _core.Node, shapes: Shapes) -> list[Group]:
    """Returns the smallest groups of equal extents that the shape rule lets change together."""
    groups: list[Group] = []
    axes = [(index, axis) for index, shape in enumerate(shapes) for axis in range(len(shape))]
    for count in (1, 2, 3):
        for group in itertools.combinations(axes, count):
            extents = {shapes[index][axis] for index, axis in group}
            is_new = len(extents) == 1 and not any(set(group) & set(each) for each in groups)
            if is_new and accepts(node, with_extent(shapes, group, extents.pop() + 1)):
                groups.append(group)
    return groups


def with_extent(shapes: Shapes, group: Group, extent: int) -> Shapes:
    return [
        [extent if (index, axis) in group else old for axis, old in enumerate(shape)]
        for index, shape in enumerate(shapes)
    ]


def _candidates(op: Op) -> Iterator[Shapes]:
    if op.example_shapes:
        yield list(map(list, op.example_shapes))
        return
    inputs = op.schema.inputs
    required = (
        max(index for index, each in enumerate(inputs) if not each.optional or index == 0) + 1
    )
    for count in range(len(inputs), required - 1, -1):
        for rank, length, extent in itertools.product(
            (4, 3, 2, 1, 5), (2, 1, 3, 4), (2, 3, 4, 5, 8, 16, 1)
        ):
            yield [
                [extent] * (length if each.is_size else rank if each.rank is None else each.rank)
                for each in inputs[:count]
            ]
