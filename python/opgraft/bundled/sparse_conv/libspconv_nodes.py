"""The files of NVIDIA's libspconv, as Lidar_AI_Solution exports CenterPoint and BEVFusion.

A value in them stands for features together with their sites. So each sparse input and output of
the graph gains two more: its indices and its count. Their Add, Reshape and Transpose nodes have
attributes that ONNX does not know.
"""

import onnx_ir as ir

from opgraft.base.mappings import Inexact
from opgraft.bundled.sparse_conv.geometry import Geometry
from opgraft.bundled.sparse_conv.network import (
    NeighbourMap,
    Network,
    Sites,
    declare_int32,
    read_geometry,
)
from opgraft.graph.inference import ValueInfo
from opgraft.graph.node_reading import attribute, required_attribute, typed_inputs
from opgraft.graph.nodes import inputs_and_captures

NODES = ("SparseConvolution", "QuantAdd", "ScatterDense")
_DEFAULT_BOUND = 150_000  # That of libspconv's parser.
_SLOPES = {"": 1.0, "None": 1.0, "ReLU": 0.0, "Sigmoid": 1.0}


def convert(model: ir.Model) -> str:
    is_int8 = any(attribute(node, "precision", "") == "int8" for node in model.graph)
    network = _Libspconv(model)
    network.rewrite(network.visit)
    network.add_outputs()
    network.finish()
    note = f"the model gains the inputs {', '.join(network.new_inputs)}"
    return note + (", and its int8 layers run in the type of their weights" if is_int8 else "")


class _Libspconv(Network):
    def __init__(self, model: ir.Model) -> None:
        super().__init__(model)
        self.new_inputs: list[str] = []
        self._rulebooks: dict[str, NeighbourMap] = {}
        scatters = (node for node in self.graph if node.op_type == "ScatterDense")
        self._batch = next((attribute(x, "output_shape", [1])[:1] for x in scatters), [1])
        self._has_one_input = sum(not x.is_initializer() for x in self.graph.inputs) == 1

    def visit(self, node: ir.Node) -> None:
        if node.op_type == "SparseConvolution":
            return self._convolve(node)
        if node.op_type == "ScatterDense":
            return self._scatter(node)
        if node.op_type in ("Add", "QuantAdd"):
            node.op_type = "Add"
            node.attributes.clear()
        if self.sites.keys() & inputs_and_captures(node):
            if not (self.sites.keys() & node.inputs and self.keeps_rows(node)):
                raise Inexact("it must work on each row alone, of tensors with the same sites")
        elif node.op_type in ("Reshape", "Transpose") and "dims" in node.attributes:
            [x], dims = typed_inputs(node, self.inference, 1), attribute(node, "dims", [])
            is_reshape = node.op_type == "Reshape"
            y = self.g.Reshape(x, dims) if is_reshape else self.g.Transpose(x, perm=dims)
            self.replace(node, y)
        return None

    def _convolve(self, node: ir.Node) -> None:
        features, weight = typed_inputs(node, self.inference, 2, optional=1)
        if attribute(node, "transposed", 0) or attribute(node, "groups", 1) != 1:
            raise Inexact("libspconv has neither transposed nor grouped convolutions")
        if (activation := attribute(node, "activation", "")) not in _SLOPES:
            raise Inexact(f"its activation must be None, ReLU or Sigmoid, got {activation!r:.30}")
        found = self._neighbour_map(node, self._sites_of(features, node))
        _require_shape(node, "output_spatial_shape", found.outputs.grid[1:])
        bias = node.inputs[2] if node.inputs[2:] else None
        y = self.convolve([features, weight, bias], found, _SLOPES[activation])
        self.replace(node, self.g.Sigmoid(y) if activation == "Sigmoid" else y, found.outputs)

    def _neighbour_map(self, node: ir.Node, sites: Sites) -> NeighbourMap:
        geometry = read_geometry(node, sites.grid, "kernel_size")
        known = self._rulebooks.get(key := attribute(node, "rulebook", ""))
        if attribute(node, "inverse", 0):
            is_strided = known and known.outputs.indices is not known.inputs.indices
            if not (known and is_strided and known.outputs.indices is sites.indices):
                raise Inexact(f"its input is not at the outputs of a strided layer {key!r:.60}")
            return self.inverse_map(sites, known)
        if _is_pointwise(geometry):
            raise Inexact("NVIDIA's exporters differ on the layout of a 1x1x1 weight")
        if known and (known.geometry, known.inputs.indices) != (geometry, sites.indices):
            raise Inexact(f"its rulebook {key!r:.60} was made for other sites or another kernel")
        if attribute(node, "subm", 0):
            found = self.submanifold_map(sites, geometry)
        elif (bound := attribute(node, "output_bound", _DEFAULT_BOUND)) < 1:
            raise Inexact(f"its output_bound must be positive, got {bound}")
        else:
            found = known or self.strided_map(sites, geometry, bound)
        if key:
            self._rulebooks[key] = found
        return found

    def _scatter(self, node: ir.Node) -> None:
        """`format` only names the axes: they come in the order of the indices either way."""
        [features] = typed_inputs(node, self.inference, 1)
        if (layout := attribute(node, "output_layout", "")) not in ("", "NCHW"):
            raise Inexact(f"its output_layout must be NCHW, got {layout!r:.30}")
        batch, *extents = self._sites_of(features, node).grid
        channels = (self.inference[features].dims or [None])[-1]
        _require_shape(node, "output_shape", (batch, channels, *extents))
        self.replace(node, self.dense(features))

    def _sites_of(self, features: ir.Value, node: ir.Node) -> Sites:
        if features not in self.sites:
            extents = required_attribute(node, "input_spatial_shape", [])
            self._add_inputs(features, (*self._batch, *extents))
        _require_shape(node, "input_spatial_shape", self.sites[features].grid[1:])
        return self.sites[features]

    def _add_inputs(self, features: ir.Value, grid: tuple[int, ...]) -> None:
        """The exporters give the features the number of rows of their example, often 1."""
        dims = self.inference[features].dims
        if not features.is_graph_input() or dims is None or len(dims) != 2:
            raise Inexact("its input must be a sparse layer's result, or the model's input [N, C]")
        prefix = "" if self._has_one_input else f"{features.name}_"
        features.shape = ir.Shape([rows := f"{prefix}capacity", dims[1]])
        self.inference.learn(features, ValueInfo())
        indices, count = (
            ir.Value(name=self.editor.free_name(prefix + x)) for x in ("indices", "count")
        )
        self.graph.inputs.extend([declare_int32(indices, rows, len(grid)), declare_int32(count, 1)])
        self.new_inputs += [indices.name or "", count.name or ""]
        self.sites[features] = Sites(indices, count, grid)

    def add_outputs(self) -> None:
        for features in [x for x in self.graph.outputs if x in self.sites]:
            indices, count = map(self.g.Identity, self.sites[features].tensors)
            self.insert(None)
            indices.name = self.editor.free_name(f"{features.name}_indices")
            count.name = self.editor.free_name(f"{features.name}_count")
            for value in (features, indices, count):
                self.describe(value, value)
            self.graph.outputs.extend([indices, count])


def _is_pointwise(geometry: Geometry) -> bool:
    return {*geometry.kernel_size, *geometry.stride} == {1}


def _require_shape(node: ir.Node, name: str, expected: tuple[object, ...]) -> None:
    if (stated := attribute(node, name, [])) and stated != list(expected):
        raise Inexact(f"its {name} is {stated}, but the layers before it give {list(expected)}")
