"""The sizes that an exported model is meant to take, as variables with ranges."""

import collections
import inspect
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import sympy
import torch
from torch.export import Dim
from torch.utils import _pytree as pytree

from opgraft.pytorch.assumptions import Assumption
from opgraft.pytorch.calling import Example, children
from opgraft.pytorch.outputs import input_examples
from opgraft.runtimes.trt.profile import Profile

Point = Mapping[sympy.Symbol, int]  # A value for each variable.

# A point is affordable if its largest tensor, and all its tensors together, have at most this many
# times the example's elements, or are small anyway.
_MAX_GROWTH = 4
_SMALL_TENSOR, _SMALL_TOTAL = 1 << 22, 1 << 26


class Variable(NamedTuple):
    label: str
    """The first axis that has it, such as "x.shape[2]"."""
    example: int
    low: int
    high: int | None


class SizeSpace:
    """The ranges are those that the user asked for, which the exporter may silently narrow."""

    def __init__(
        self, program: Any, model: Any, example: Example, dynamic_shapes: Any, profile: Profile
    ) -> None:
        self.variables: dict[sympy.Symbol, Variable] = {}
        self.frozen: set[sympy.Symbol] = set()
        """The variables of axes that the exporter made static."""
        self._ranges = program.exported_program.range_constraints
        traced = input_examples(program)
        self.attempt = traced[0].fake_mode.shape_env if traced else None
        declared = list(declared_axes(model, example, dynamic_shapes))
        if len(declared) != len(traced):
            declared = [{}] * len(traced)
        self._shapes = []
        for value, tensor, dims in zip(program.model.graph.inputs, traced, declared, strict=False):
            shape = [
                self._add_axis(f"{value.name}.shape[{axis}]", axis, extent, dims.get(axis))
                for axis, extent in enumerate(tensor.shape)
            ]
            self._shapes.append(shape)
            if bounds := profile.get(value.name):
                for extent, low, high in zip(shape, bounds[0], bounds[2], strict=False):
                    if (known := self.variables.get(extent)) and low <= known.example <= high:
                        self.variables[extent] = known._replace(low=max(low, 1), high=high)
        self.example = {symbol: each.example for symbol, each in self.variables.items()}
        self._counts = collections.Counter(map(sympy.prod, self._all_shapes(program)))
        self._example_cost = self._cost(self.example)

    def shapes(self, point: Point) -> list[list[int]]:
        return [[int(_evaluated(each, point)) for each in shape] for shape in self._shapes]

    def contains(self, point: Point) -> bool:
        return all(
            each.low <= point[symbol] <= (each.high or math.inf)
            for symbol, each in self.variables.items()
        )

    def is_affordable(self, point: Point) -> bool:
        costs = zip(
            self._cost(point), self._example_cost, (_SMALL_TENSOR, _SMALL_TOTAL), strict=True
        )
        return all(cost <= max(_MAX_GROWTH * usual, small) for cost, usual, small in costs)

    def variables_of(self, assumption: Assumption) -> dict[sympy.Symbol, sympy.Symbol]:
        """Matches an assumption's symbols with variables. Those of a frozen axis go by value."""
        frozen = {self.example[each]: each for each in sorted(self.frozen, key=str)}
        return {
            symbol: symbol if self.example.get(symbol) == value else frozen[value]
            for symbol, value in assumption.examples.items()
            if self.example.get(symbol) == value or value in frozen
        }

    def restated(self, assumption: Assumption) -> Assumption:
        """The exporter traces an axis of `32 * Dim("h")` with a symbol of its own, and only
        afterwards replaces that by the product."""
        products = {
            symbol: product
            for symbol in assumption.examples
            if (product := assumption.attempt.replace(symbol)).free_symbols
            and product.free_symbols <= self.example.keys()
            and product.xreplace(self.example) == assumption.examples[symbol]
        }
        condition = assumption.condition.xreplace(products)
        known = {**self.example, **assumption.examples}
        examples = {symbol: known[symbol] for symbol in condition.free_symbols}
        return assumption._replace(condition=condition, examples=examples)

    def breaks(self, point: Point, assumption: Assumption) -> bool:
        values = {symbol: point[x] for symbol, x in self.variables_of(assumption).items()}
        return _evaluated(assumption.condition, {**assumption.examples, **values}) is sympy.false

    def _add_axis(self, label: str, axis: int, extent: Any, dim: Any) -> sympy.Expr:
        expression = sympy.Integer(extent) if isinstance(extent, int) else extent.node.expr
        usual = extent if isinstance(extent, int) else int(extent.node.hint)
        root = getattr(dim, "root", dim)  # 2 * Dim("half") has the root "half".
        is_asked_for = isinstance(dim, str | Dim) or getattr(dim, "type", 0) == Dim.DYNAMIC.type
        if expression.is_number and is_asked_for:
            name = dim if isinstance(dim, str) else getattr(root, "__name__", label)
            self.frozen.add(symbol := sympy.Symbol(name, integer=True))
            expression = symbol if root is dim else dim.fn(symbol)
        if len(symbols := expression.free_symbols) != 1 or symbols <= self.variables.keys():
            return expression if symbols <= self.variables.keys() else sympy.Integer(usual)
        [symbol] = symbols
        solutions = [usual] if expression == symbol else sympy.solve(expression - usual, symbol)
        if len(solutions) != 1:
            return sympy.Integer(usual)
        example = int(solutions[0])
        if is_asked_for and (expression == symbol or root is not dim):
            low, high = getattr(root, "min", None), getattr(root, "max", None)
        elif (bounds := self._ranges.get(symbol)) and not bounds.is_singleton():
            low = bounds.lower if bounds.lower > 2 else None
            high = dim.max if is_auto(dim) else bounds.upper  # A branch may have lowered it.
        else:
            return sympy.Integer(usual)
        # Without a stated minimum, few mean an image of one pixel, but most mean a batch of one.
        low = int(low) if low else 1 if axis == 0 else max(example // 2, 1)
        high = int(high) if isinstance(high, int | sympy.Integer) else None
        label = label if root is dim else root.__name__
        self.variables[symbol] = Variable(label, example, low, high)
        return expression

    def _all_shapes(self, program: Any) -> Iterator[list[sympy.Expr]]:
        yield from self._shapes
        for node in program.exported_program.graph.nodes if self.variables else ():
            if node.op == "call_function" and torch.is_tensor(value := node.meta.get("val")):
                shape = [x if isinstance(x, int) else x.node.expr for x in value.shape]
                yield shape
                if "scaled_dot_product" in str(node.target):  # ONNX spells out its scores.
                    keys = node.args[1].meta["val"].shape[-2]
                    yield [*shape[:-1], keys if isinstance(keys, int) else keys.node.expr]

    def _cost(self, point: Point) -> tuple[int, int]:
        sizes = [(_evaluated(sympy.sympify(x), point), n) for x, n in self._counts.items()]
        known = [(int(size), count) for size, count in sizes if size.is_Integer]
        return max((size for size, _ in known), default=0), sum(size * n for size, n in known)


def _evaluated(expression: sympy.Basic, point: Point) -> sympy.Basic:
    try:
        return expression.xreplace({key: sympy.Integer(value) for key, value in point.items()})
    except (ArithmeticError, AssertionError, TypeError, ValueError):  # Such as a division by zero.
        return sympy.nan


def is_auto(dim: Any) -> bool:
    return bool(getattr(dim, "type", None) == Dim.AUTO.type)


def declared_axes(model: Any, example: Example, dynamic_shapes: Any) -> Iterator[dict[int, Any]]:
    """Yields what `dynamic_shapes` says about the axes of each input tensor."""
    if not isinstance(dynamic_shapes, dict | list | tuple):
        return
    given = inspect.signature(model.forward).bind(*example.args, **example.kwargs).arguments
    is_by_name = isinstance(dynamic_shapes, dict)
    specs: Any = dynamic_shapes if is_by_name else dict(zip(given, dynamic_shapes, strict=False))
    # The exporter takes the keywords in the order of the call, and not of the signature.
    positional = inspect.signature(model.forward).bind_partial(*example.args).arguments
    for name, value in {**positional, **example.kwargs}.items():
        yield from _axes_in(value, specs.get(name))


def _axes_in(tree: Any, spec: Any) -> Iterator[dict[int, Any]]:
    parts = dict(children(spec)) if isinstance(spec, dict | list | tuple) else {}
    if isinstance(tree, torch.Tensor):
        yield parts
    elif not pytree.tree_is_leaf(tree):
        for key, child in children(tree):
            yield from _axes_in(child, parts.get(key))
