"""Reads a shape rule's tape: which comparisons refuse a call, and what scratch it reserves."""

import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence

from opgraft import _core
from opgraft._core import TapeCode

Axis = tuple[int, int]  # An input, and one of its axes.
CallShapes = list[list[int] | None]  # None is an omitted input. A size input has its values.

SCRATCH_ALIGNMENT = 256  # kScratchAlignment in shape.h.

_OPERATIONS: dict[int, Callable[[int, int], int]] = {
    TapeCode.SUM: operator.add,
    TapeCode.PRODUCT: operator.mul,
    TapeCode.MAX: max,
    TapeCode.MIN: min,
    TapeCode.SUBTRACT: operator.sub,
    TapeCode.EQUAL: operator.eq,
    TapeCode.LESS: operator.lt,
    TapeCode.FLOOR_DIV: lambda a, b: a // (b or 1),
    TapeCode.CEIL_DIV: lambda a, b: -(-a // (b or 1)),
}
_READS = (TapeCode.EXTENT, TapeCode.SIZE_VALUE)


class Tape:
    """The tape of one node, for inputs of given ranks. It raises if the rule refuses the ranks."""

    def __init__(self, node: _core.Node, shapes: CallShapes) -> None:
        inference = node.infer([x if x is None else (0, [None] * len(x)) for x in shapes])
        self.steps = inference.steps
        self._sources: dict[int, list[int]] = {}
        used = {each for step in range(len(self.steps)) for each in self._operands(step)}
        used |= {step for _, steps, _ in inference.outputs for step in steps}
        # The bindings do not list the requirements. They are the conditions that nothing uses.
        self._required = [
            step for step in range(len(self.steps)) if step not in used and self._is_condition(step)
        ]

    def evaluate(
        self,
        shapes: CallShapes,
        steps: Iterable[int] | None = None,
        element_sizes: Sequence[int] = (),
        device: int = 1,
    ) -> list[int]:
        """Returns each step's value. `steps` limits the work to those, which must be in order."""
        values = [0] * len(self.steps)
        for step in range(len(self.steps)) if steps is None else steps:
            code, a, b, constant, factor = self.steps[step]
            if operation := _OPERATIONS.get(code):
                values[step] = operation(values[a], values[b])
            elif code in _READS:
                values[step] = (shapes[a] or ())[b]
            elif code == TapeCode.CONSTANT:
                values[step] = constant
            elif code == TapeCode.SCALE:
                values[step] = math.floor(values[a] * factor)
            elif code == TapeCode.COUNTED:
                values[step] = values[a]
            elif code == TapeCode.DEVICE:
                values[step] = device
            else:
                values[step] = element_sizes[a] if a < len(element_sizes) else 1
        return values

    def refusals(self, values: Sequence[int]) -> list[int]:
        """Returns the comparisons that make the first unmet requirement false."""
        unmet = next((step for step in self._required if not values[step]), None)
        return [] if unmet is None else list(self._comparisons(unmet, values, True))

    def sources(self, step: int) -> list[int]:
        """Returns the step and all that it is computed from, in order."""
        if step not in self._sources:
            earlier = {each for operand in self._operands(step) for each in self.sources(operand)}
            self._sources[step] = sorted({step, *earlier})
        return self._sources[step]

    def axes_of(self, step: int) -> list[Axis]:
        """Returns the extents that a comparison depends on, its own operands first."""
        steps = [*self._operands(step)[::-1], *self.sources(step)]
        return list(dict.fromkeys(self.steps[x][1:3] for x in steps if self.steps[x][0] in _READS))

    def constants_of(self, step: int) -> list[int]:
        steps = (self.steps[each] for each in self.sources(step))
        return [constant for code, _, _, constant, _ in steps if code == TapeCode.CONSTANT]

    def scratch_sizes(self, values: Sequence[int], total: int) -> list[int]:
        """Returns the bytes of each `r.scratch`, without their padding to a multiple of 256.

        A size that depends on no extent is padded before it reaches the tape, and comes padded.
        """
        for step in reversed(range(len(self.steps))):
            if values[step] == total and (sizes := self._reservations(step, values)):
                return sizes
        return [total]

    def _reservations(self, step: int, values: Sequence[int]) -> list[int] | None:
        """Matches the sum of `ceil_div(bytes, 256) * 256` that `Rule::reserve` records."""
        code, a, b, constant, _ = self.steps[step]
        if code == TapeCode.CONSTANT:
            return [constant]
        if code == TapeCode.SUM:
            first, second = self._reservations(a, values), self._reservations(b, values)
            return first and second and first + second
        if code == TapeCode.PRODUCT and self.steps[a][0] == TapeCode.CEIL_DIV:
            _, size, divisor, _, _ = self.steps[a]
            return [values[size]] if values[b] == values[divisor] == SCRATCH_ALIGNMENT else None
        return None

    def _operands(self, step: int) -> tuple[int, ...]:
        code, a, b, _, _ = self.steps[step]
        if code in _OPERATIONS:
            return a, b
        return (a,) if code in (TapeCode.SCALE, TapeCode.COUNTED) else ()

    def _is_condition(self, step: int) -> bool:
        code, a, b, constant, _ = self.steps[step]
        if code in (TapeCode.PRODUCT, TapeCode.MAX, TapeCode.SUBTRACT):  # And, or, not.
            return self._is_condition(b) and self._is_condition(a)
        is_truth_value = code == TapeCode.CONSTANT and constant in (0, 1)
        return is_truth_value or code in (TapeCode.EQUAL, TapeCode.LESS)

    def _comparisons(self, step: int, values: Sequence[int], wanted: bool) -> Iterator[int]:
        code, a, b, _, _ = self.steps[step]
        if bool(values[step]) == wanted:
            return
        if code == TapeCode.SUBTRACT:
            yield from self._comparisons(b, values, not wanted)
        elif code in (TapeCode.PRODUCT, TapeCode.MAX):
            yield from self._comparisons(a, values, wanted)
            yield from self._comparisons(b, values, wanted)
        elif code != TapeCode.CONSTANT:
            yield step
