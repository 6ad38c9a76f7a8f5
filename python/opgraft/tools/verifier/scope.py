"""What an op's author has said about the calls to verify: fixed attributes, and bounds."""

import dataclasses
import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

from opgraft._core import Error
from opgraft.base.op import Op
from opgraft.tools.verifier.tape import Axis, CallShapes

EVERY_AXIS = ""


def input_name(op: Op, index: int) -> str:
    return op.schema.inputs[op.argument_index(index)].name


@dataclasses.dataclass(frozen=True)
class Scope:
    attributes: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """These are held fixed."""
    choices: Mapping[str, Sequence[Any]] = dataclasses.field(default_factory=dict)
    """The values to try for an attribute, in place of guessed ones."""
    extents: Mapping[str, Sequence[int]] = dataclasses.field(default_factory=dict)
    """The least and the greatest extent of an axis ("x.1"), an input ("x"), or every axis ("")."""
    ranges: Mapping[str, Sequence[float]] = dataclasses.field(default_factory=dict)
    """The least and the greatest value in an input."""
    non_finite: bool = True

    def check(self, op: Op) -> None:
        """Raises for a name that the op lacks, or a bound that is not a pair of numbers."""
        inputs = [each.name for each in op.schema.inputs]
        attributes = [each.name for each in op.schema.attributes]
        for name, values in self.choices.items():
            if name not in attributes:
                raise Error(f"choices: {op.name} has the attributes {attributes}, got {name!r}")
            if not isinstance(values, list | tuple) or not values:
                raise Error(f"choices: {name} needs a list of values, got {values!r}")
        for option, bounds in (("extents", self.extents), ("ranges", self.ranges)):
            for key, pair in bounds.items():
                name, _, axis = key.partition(".") if option == "extents" else (key, "", "")
                is_known = name in inputs and (not axis or axis.removeprefix("-").isdecimal())
                if not is_known and (option, key) != ("extents", EVERY_AXIS):
                    raise Error(f"{option}: {op.name} has the inputs {inputs}, got {key!r}")
                if not _is_interval(pair) or (option == "extents" and pair[0] < 0):
                    raise Error(f"{option}: expected the least and the greatest, got {pair!r}")

    def extent_bounds(self, op: Op, shapes: CallShapes, axis: Axis) -> tuple[int, float]:
        key = self.extent_key(op, shapes, axis)
        low, high = self.extents.get(key, (0, math.inf))
        return int(low), high

    def extent_key(self, op: Op, shapes: CallShapes, axis: Axis) -> str:
        """Returns the most specific key of `extents` that covers the axis."""
        if not self.extents:
            return EVERY_AXIS
        name, rank = input_name(op, axis[0]), len(shapes[axis[0]] or ())
        keys = (f"{name}.{axis[1]}", f"{name}.{axis[1] - rank}", name)
        return next((key for key in keys if key in self.extents), EVERY_AXIS)


def _is_interval(pair: Any) -> bool:
    if not isinstance(pair, list | tuple) or len(pair) != 2:
        return False
    return all(isinstance(x, numbers.Real) and math.isfinite(x) for x in pair) and (
        bool(pair[0] <= pair[1])
    )
