"""Converts an exported program's dynamic dimensions to a TensorRT optimisation profile."""

from collections.abc import Mapping
from typing import Any

from opgraft._core import Error
from opgraft.pytorch.fake import example_value
from opgraft.pytorch.outputs import input_examples
from opgraft.runtimes.trt.profile import Profile, ShapeRange


def profile_of(program: Any, given: Profile) -> Profile:
    """Returns a profile whose opt shapes are the example's. Entries in `given` take precedence."""
    exported = program.exported_program
    profile = dict(given)
    for value, example in zip(program.model.graph.inputs, input_examples(program), strict=True):
        if value.name not in given and example.dim() > 0:
            axes = [
                _axis_range(
                    f"axis {axis} of input {value.name!r}", extent, exported.range_constraints
                )
                for axis, extent in enumerate(example.shape)
            ]
            axes += [(2, 2, 2)] * example.is_complex()
            profile[value.name] = ShapeRange(*zip(*axes, strict=True))
    return profile


def _axis_range(name: str, extent: Any, constraints: Mapping[Any, Any]) -> tuple[int, int, int]:
    usual = example_value(extent)
    assert usual is not None
    if isinstance(extent, int) or extent.node.expr.is_number:
        return usual, usual, usual
    expression = extent.node.expr
    ranges = {symbol: constraints[symbol] for symbol in expression.free_symbols}
    if not all(each.upper.is_Integer for each in ranges.values()):
        raise Error(f"TensorRT needs an upper bound for {name}: give torch.export.Dim(..., max=)")
    low = expression.subs({symbol: max(each.lower, 1) for symbol, each in ranges.items()})
    high = expression.subs({symbol: each.upper for symbol, each in ranges.items()})
    return min(int(low), usual), usual, int(high)
