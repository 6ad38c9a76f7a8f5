"""Autoware's sparse convolution nodes, as AWML exports BEVFusion and PTv3.

There a strided layer's number of rows depends on the data. Here its results are padded, through all
nodes that work row by row and up to the dense tensor. Any other node gets only the rows in use.
"""

import dataclasses

import onnx_ir as ir

from opgraft.base.mappings import Inexact
from opgraft.bundled.sparse_conv.dense_scatter import original_indices, read_dense_scatter
from opgraft.bundled.sparse_conv.network import NeighbourMap, Network, Sites, read_geometry
from opgraft.graph.builder import INT32, INT64
from opgraft.graph.node_reading import attribute, numbered, required_attribute, typed_inputs
from opgraft.graph.nodes import inputs_and_captures, label

_MAP_OUTPUTS = {"GetIndicePairsImplicitGemm": 5, "GetIndicePairs": 4}
NODES = (*_MAP_OUTPUTS, "ImplicitGemm", "IndiceConv")
_CAPACITY = 256_000  # The bound that Autoware's plugins declare.


def convert(model: ir.Model) -> str:
    network = _Autoware(model)
    network.rewrite(network.visit)
    network.trim_outputs()
    network.finish()
    if readers := network.readers_of_trimmed():
        return f"a size still depends on the data, since {readers[0]} reads a strided layer's rows"
    return ""


class _Autoware(Network):
    def __init__(self, model: ir.Model) -> None:
        super().__init__(model)
        self._maps: dict[ir.Value | None, NeighbourMap] = {}
        """By the outputs that describe the map in spconv's own terms."""
        # These keep each node from being added twice.
        self._lengths: dict[ir.Value, ir.Value] = {}
        self._rows_in_use: dict[ir.Value, ir.Value] = {}
        self._trimmed: dict[ir.Value, ir.Value] = {}

    def visit(self, node: ir.Node) -> None:
        if node.domain == "autoware" and node.op_type in NODES:
            return self._build_map(node) if node.op_type in _MAP_OUTPUTS else self._convolve(node)
        read = set(inputs_and_captures(node))
        if read & self._maps.keys():
            raise Inexact("it reads a neighbour map, which only a convolution may")
        if (read - set(node.inputs)) & self.sites.keys():
            raise Inexact("its subgraph reads a strided layer's result")
        if node.op_type == "ScatterND" and self._scatter(node):
            return None
        if read & self.sites.keys() and not self.keeps_rows(node):
            for index, value in enumerate(node.inputs):
                if value is not None and value in self.sites:
                    node.replace_input_with(index, self._trim(value))
            self.insert(node)
            self.inference.infer(node)
        return None

    def _build_map(self, node: ir.Node) -> None:
        [indices] = typed_inputs(node, self.inference, 1, outputs=_MAP_OUTPUTS[node.op_type])
        extents = required_attribute(node, "spatial_shape", [])
        geometry = read_geometry(
            node, (required_attribute(node, "batch_size", 0), *extents), "ksize"
        )
        sites = self._sites_at(indices, geometry.grid)
        if attribute(node, "subm", 0):
            found = self.submanifold_map(sites, geometry)
        else:
            if attribute(node, "transpose", 0):
                if any(attribute(node, "out_padding", [0])):
                    raise Inexact("it has an out_padding, which Autoware's plugin ignores")
                axes = (extents, geometry.stride, geometry.padding, geometry.kernel_size)
                shape = tuple((n - 1) * s - 2 * p + k for n, s, p, k in zip(*axes, strict=True))
                geometry = dataclasses.replace(geometry, transposed=True, output_shape=shape)
            found = self.strided_map(sites, geometry, _CAPACITY)
            self.sites[found.outputs.indices] = found.outputs

        old_indices, *old_map, old_count = node.outputs
        if any(value.is_graph_output() for value in old_map):
            raise Inexact("its neighbour map is an output of the model")
        self._maps |= dict.fromkeys(old_map, found)
        new_indices, count = found.outputs.indices, self.g.squeezed(found.outputs.count, [0])
        for old, new in {old_indices: new_indices, old_count: count}.items():
            if old.is_graph_output():
                outputs = self.graph.outputs
                outputs[outputs.index(old)] = copy = self.g.Identity(new)
                self.insert(node)
                copy.name, old.name = old.name, None
                self.describe(copy, old)
                if new in self.sites:
                    self.sites[copy] = self.sites[new]
            old.replace_all_uses_with(new)
        self.insert(node)

    def _sites_at(self, indices: ir.Value, grid: tuple[int, ...]) -> Sites:
        if (padded := self.sites.get(indices)) and padded.indices is original_indices(indices):
            return padded
        indices = self._trim(indices) if padded else indices
        if indices not in self._lengths:
            self._lengths[indices] = self.g.Cast(self.g.extents(indices, 0), to=INT32)
        return Sites(indices, self._lengths[indices], grid)

    def _convolve(self, node: ir.Node) -> None:
        has_options = node.op_type == "ImplicitGemm"
        features, weight, pairs, *_ = typed_inputs(node, self.inference, 5, optional=has_options)
        if (found := self._maps.get(pairs)) is None:
            raise Inexact("its pairs must come straight from one of Autoware's nodes")
        if attribute(node, "output_scale", 1.0) != 1 or attribute(node, "output_add_scale", 0.0):
            raise Inexact("it has the scales of an int8 layer")
        slopes = {
            "none": 1.0,
            "relu": 0.0,
            "sigmoid": 1.0,
            "leaky": attribute(node, "act_alpha", 0.0),
        }
        activation = numbered("act_type", attribute(node, "act_type", 0), list(slopes))
        # The map names rows in use only, so the features may be padded or not.
        bias = node.inputs[5] if node.inputs[5:] else None
        y = self.convolve([features, weight, bias], found, slopes[activation])
        y = self.g.Sigmoid(y) if activation == "sigmoid" else y
        self.replace(node, y, self.sites.get(found.outputs.indices))

    def _scatter(self, node: ir.Node) -> bool:
        """Replaces spconv's `dense()`, which exports as a scatter into channels-last zeros."""
        padded = {trimmed: value for value, trimmed in self._trimmed.items()}
        padded |= {value: value for value in self.sites}
        if (found := read_dense_scatter(node, self.inference, padded)) is None:
            return False
        features, indices, shape = found
        sites = self.sites[features]
        channels = (self.inference[features].dims or [None])[-1]
        if indices is not sites.indices or shape != [*sites.grid, channels]:
            return False
        order = [0, *range(2, len(shape)), 1]
        self.replace(node, self.g.Transpose(self.dense(features), perm=order))
        return True

    def _trim(self, value: ir.Value) -> ir.Value:
        """Keeps the rows in use. After an overflow it keeps all, whose features are then NaN."""
        g, (indices, count) = self.g, self.sites[value].tensors
        if count not in self._rows_in_use:
            limit = g.Cast(count, to=INT64)
            is_kept = g.Or(g.Less(g.positions(indices, 0), limit), g.Less(limit, 0))
            self._rows_in_use[count] = g.squeezed(g.NonZero(is_kept), [0])
        if value not in self._trimmed:
            self._trimmed[value] = g.Gather(value, self._rows_in_use[count])
        return self._trimmed[value]

    def trim_outputs(self) -> None:
        for index, value in enumerate(self.graph.outputs):
            if value in self.sites:
                self.graph.outputs[index] = trimmed = self._trim(value)
                self.insert(None)
                trimmed.name, value.name = value.name, trimmed.name
                self.describe(trimmed, value)

    def readers_of_trimmed(self) -> list[str]:
        kept = [x for x in self._trimmed.values() if (node := x.producer()) and node.graph]
        return [
            f"the output {x.name!r}" if x.is_graph_output() else label(x.consumers()[0])
            for x in kept
        ]
