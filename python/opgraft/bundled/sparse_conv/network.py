"""Rewrites another project's sparse network in place, and tracks which rows each tensor has."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from opgraft._core import Error
from opgraft.base.mappings import Inexact
from opgraft.bundled.sparse_conv import (
    sparse_conv,
    sparse_neighbours,
    sparse_output_sites,
    sparse_to_dense,
)
from opgraft.bundled.sparse_conv.geometry import Geometry
from opgraft.graph.bodies import standard_opset
from opgraft.graph.builder import Builder
from opgraft.graph.edits import Editor, inherit
from opgraft.graph.inference import Inference
from opgraft.graph.node_reading import attribute, required_attribute
from opgraft.graph.nodes import is_custom, label

_ELEMENTWISE = (
    "Add", "Sub", "Mul", "Div", "Relu", "LeakyRelu", "Sigmoid", "Tanh", "Erf", "Gelu", "Cast",
    "Identity",
)  # fmt: skip


@dataclasses.dataclass(frozen=True)
class Sites:
    indices: ir.Value
    count: ir.Value
    grid: tuple[int, ...]

    @property
    def tensors(self) -> list[ir.Value]:
        return [self.indices, self.count]


class NeighbourMap(NamedTuple):
    geometry: Geometry
    inputs: Sites
    outputs: Sites
    neighbours: ir.Value


def declare_int32(value: ir.Value, *dims: int | str) -> ir.Value:
    value.type, value.shape = ir.TensorType(ir.DataType.INT32), ir.Shape(dims)
    return value


def read_geometry(node: ir.Node, grid: Sequence[int], kernel_name: str) -> Geometry:
    """As in spconv, a submanifold layer centres its kernel, whatever its stride and padding."""
    rank = len(grid) - 1
    sizes = {
        "kernel_size": required_attribute(node, kernel_name, [1] * rank),
        "stride": attribute(node, "stride", [1] * rank),
        "dilation": attribute(node, "dilation", [1] * rank),
        "padding": attribute(node, "padding", [0] * rank),
    }
    for name, items in sizes.items():
        lowest = 0 if name == "padding" else 1
        if len(items) != rank or not all(isinstance(x, int) and x >= lowest for x in items):
            raise Inexact(f"its {name} must be {rank} integers of at least {lowest}, got {items}")
    if attribute(node, "subm", 0):
        if not all(k % 2 for k in sizes["kernel_size"]):
            raise Inexact("the kernel of a submanifold layer must be odd")
        axes = zip(sizes["kernel_size"], sizes["dilation"], strict=True)
        sizes |= {"stride": 1, "padding": [k // 2 * d for k, d in axes]}
    return Geometry.of({"grid": grid, **sizes})


class Network:
    def __init__(self, model: ir.Model) -> None:
        self.model, self.graph = model, model.graph
        self.inference, self.editor = Inference(model), Editor(model)
        self.g = Builder(standard_opset(model))
        """Collects the nodes that the next `insert` or `replace` puts into the graph."""
        self.sites: dict[ir.Value, Sites] = {}
        """Has every tensor whose rows are padded to a capacity."""
        self._submanifold_maps: dict[tuple[ir.Value, Geometry], ir.Value] = {}
        self.g.require_opset(11)

    def rewrite(self, visit: Callable[[ir.Node], None]) -> None:
        for node in self.inference.walk(self.graph):
            if node.graph is self.graph:
                with _blamed_on(node):
                    visit(node)

    def finish(self) -> None:
        self.model.opset_imports.setdefault(sparse_conv.name.domain, 1)
        passes.RemoveUnusedNodesPass()(self.model)

    def insert(self, before: ir.Node | None) -> None:
        """Without a node, the new ones go to the end."""
        nodes, self.g.nodes = self.g.nodes, []
        for new in nodes:
            self.inference.infer(new)
            for value in new.outputs:
                value.name = self.editor.fresh_name(new.op_type)
        for new in filter(is_custom, reversed(nodes)):
            inherit(new, before or new, self.inference)
        for new in nodes:
            new.name = new.name or self.editor.fresh_name(new.op_type)
        if before is None:
            self.graph.extend(nodes)
        else:
            self.graph.insert_before(before, nodes)

    def replace(self, node: ir.Node, output: ir.Value, sites: Sites | None = None) -> None:
        """`output` takes the name of the node's one result, but not its declared shape."""
        self.insert(node)
        [old] = node.outputs
        old.replace_all_uses_with(output, replace_graph_outputs=True)
        output.name = old.name
        self.describe(output, old)
        self.graph.remove(node, safe=True)
        if sites:
            self.sites[output] = sites

    def describe(self, value: ir.Value, otherwise: ir.Value) -> None:
        """Declares the value's inferred type and shape, as a graph's output needs."""
        fact = self.inference[value]
        value.type = ir.TensorType(fact.dtype) if fact.dtype else otherwise.type
        value.shape = fact.shape() if value.type else None

    def keeps_rows(self, node: ir.Node) -> bool:
        """If the node works on each row of padded tensors alone, its result gets their sites."""
        padded = [x for x in node.inputs if x is not None and x in self.sites]
        first = self.sites[padded[0]]
        if is_custom(node) or len(node.outputs) != 1 or not self._is_row_wise(node):
            return False
        if any(self.sites[x].indices is not first.indices for x in padded):
            return False
        for value in padded[1:]:
            first = self.with_overflow_of(first, self.sites[value])
        self.insert(node)
        self.sites[node.outputs[0]], node.outputs[0].shape = first, None
        self.inference.infer(node)
        return True

    def _is_row_wise(self, node: ir.Node) -> bool:
        others = [self.inference[x].dims for x in node.inputs if x and x not in self.sites]
        if node.op_type in _ELEMENTWISE:
            return all(x is not None and (len(x) < 2 or x[:-1] == [1]) for x in others)
        if node.op_type == "Concat":
            return not others and node.attributes.get_int("axis") in (1, -1)
        if any(x in self.sites for x in node.inputs[1:]):
            return False
        if node.op_type in ("Gemm", "MatMul"):
            ranks = [None if x is None else len(x) for x in others]
            return ranks in ([2], [2, 1]) and not node.attributes.get_int("transA")
        if node.op_type == "LayerNormalization":
            return node.attributes.get_int("axis", -1) in (1, -1)
        return node.op_type == "BatchNormalization" and not node.attributes.get_int("training_mode")

    def with_overflow_of(self, sites: Sites, other: Sites) -> Sites:
        if other.count is sites.count:
            return sites
        has_overflowed = self.g.Less(other.count, np.int32(0))
        return Sites(
            sites.indices, self.g.Where(has_overflowed, other.count, sites.count), sites.grid
        )

    def submanifold_map(self, sites: Sites, geometry: Geometry) -> NeighbourMap:
        """Layers with one kernel on the same sites share their map."""
        if (key := (sites.indices, geometry)) not in self._submanifold_maps:
            self._submanifold_maps[key] = self._look_up(geometry, sites, sites)
        return NeighbourMap(geometry, sites, sites, self._submanifold_maps[key])

    def strided_map(self, sites: Sites, geometry: Geometry, capacity: int) -> NeighbourMap:
        indices, count, neighbours = self.g.call(
            sparse_output_sites, sites.tensors, **geometry.attributes(), capacity=capacity
        )
        # One name for both extents lets the fusion see that a residual has its layer's rows.
        rows, taps = self.editor.fresh_name("sparse_rows"), math.prod(geometry.kernel_size)
        declare_int32(indices, rows, len(geometry.grid))
        declare_int32(neighbours, taps, rows)
        outputs = Sites(indices, count, geometry.output_grid)
        return NeighbourMap(geometry, sites, outputs, neighbours)

    def inverse_map(self, sites: Sites, strided: NeighbourMap) -> NeighbourMap:
        geometry, outputs = strided.geometry.inverse(), self.with_overflow_of(strided.inputs, sites)
        return NeighbourMap(geometry, sites, outputs, self._look_up(geometry, sites, outputs))

    def _look_up(self, geometry: Geometry, inputs: Sites, outputs: Sites) -> ir.Value:
        tensors = inputs.tensors + outputs.tensors
        return self.g.call(sparse_neighbours, tensors, **geometry.attributes())[0]

    def convolve(
        self, tensors: Sequence[ir.Value | None], found: NeighbourMap, slope: float
    ) -> ir.Value:
        """`tensors` are the features, the weight and the bias."""
        features, weight, bias = tensors
        kernel = list(found.geometry.kernel_size)
        if (dims := self.inference[weight].dims) and dims[1:-1] != kernel:
            raise Inexact(f"its weight must be [O, *{kernel}, C], got {dims}")
        inputs = [features, weight, found.neighbours, found.outputs.count, bias]
        return self.g.call(sparse_conv, inputs, negative_slope=slope)[0]

    def dense(self, features: ir.Value) -> ir.Value:
        sites = self.sites[features]
        inputs = [features, *sites.tensors, self.g.constant(sites.grid)]
        return self.g.call(sparse_to_dense, inputs)[0]


@contextlib.contextmanager
def _blamed_on(node: ir.Node) -> Iterator[None]:
    name = label(node)
    try:
        yield
    except Error as error:
        raise Inexact(f"{name}: {error}") from error
