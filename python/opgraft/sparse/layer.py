"""What convolutions and pools share: they find their output sites and their neighbour map."""

from collections.abc import Hashable, Iterable
from numbers import Integral
from typing import Any

import torch

from opgraft._core import Error
from opgraft.bundled.sparse_conv import sparse_neighbours, sparse_output_sites
from opgraft.bundled.sparse_conv.geometry import MAX_ROWS, Geometry
from opgraft.pytorch.caveats import note_caveat, runs_as_exported
from opgraft.sparse.core import NeighbourMap, Sites, SparseConvTensor
from opgraft.sparse.modules import SparseModule

Sizes = int | Iterable[int]
_VOXEL_COUNT = "max_num_voxels_during_training"
_PADDED_UNASKED = (
    "an export pads the features and indices of strided sparse layers, so code that is not row by "
    "row must leave out the rows from x.count on"
)


class SparseLayer(SparseModule):
    capacity = 0
    """The rows of a padded output. With 0, there are as many as any input could need."""

    def __init__(
        self,
        ndim: int,
        kernel_size: Sizes,
        stride: Sizes,
        padding: Sizes,
        dilation: Sizes,
        *,
        subm: bool,
        indice_key: str | None,
        record_voxel_count: bool,
        name: str | None,
    ) -> None:
        super().__init__(name)
        self.ndim, self.subm, self.indice_key = ndim, subm, indice_key
        self.kernel_size = self.per_axis("kernel_size", kernel_size)
        self.stride = self.per_axis("stride", stride, lowest=1)
        self.padding = self.per_axis("padding", padding, lowest=0)
        self.dilation = self.per_axis("dilation", dilation)
        if record_voxel_count and not subm:  # Only so that checkpoints with this entry load.
            self.register_buffer(_VOXEL_COUNT, torch.zeros(1, dtype=torch.int32))

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        """As in spconv, a checkpoint need not have the recorded count."""
        if hasattr(self, _VOXEL_COUNT):
            state_dict.setdefault(prefix + _VOXEL_COUNT, getattr(self, _VOXEL_COUNT))
        super()._load_from_state_dict(state_dict, prefix, *args)

    def per_axis(self, name: str, sizes: Sizes, lowest: int = 1) -> list[int]:
        items = [int(x) for x in sizes] if isinstance(sizes, Iterable) else [int(sizes)] * self.ndim
        if len(items) != self.ndim or min(items) < lowest:
            raise Error(
                f"{name} must be 1 or {self.ndim} numbers of at least {lowest}, got {sizes}"
            )
        return items

    def check_input(self, x: Any) -> None:
        if not isinstance(x, SparseConvTensor):
            raise Error(
                f"{type(self).__name__} takes an opgraft.sparse.SparseConvTensor, got a "
                f"{type(x).__module__}.{type(x).__name__}. The tensor and any SparseSequential "
                "around this layer must come from opgraft.sparse too"
            )

    def geometry(self, x: SparseConvTensor, **changes: Any) -> Geometry:
        if len(x.spatial_shape) != self.ndim:
            raise Error(f"{type(self).__name__} got the spatial shape {x.spatial_shape}")
        own = {
            name: getattr(self, name) for name in ("kernel_size", "stride", "padding", "dilation")
        }
        return Geometry.of({"grid": [x.batch_size, *x.spatial_shape], **own, **changes})

    def submanifold_map(self, x: SparseConvTensor) -> tuple[Hashable, NeighbourMap]:
        """Layers with one kernel on the same sites share their map, with or without a key."""
        centre = [k // 2 * d for k, d in zip(self.kernel_size, self.dilation, strict=True)]
        geometry = self.geometry(x, stride=1, padding=centre, output_shape=x.spatial_shape)
        known, sites = x.indice_dict.get(geometry), x.sites
        is_unversioned = torch.compiler.is_dynamo_compiling() or sites.indices.is_inference()
        version = None if is_unversioned else sites.indices._version
        if known is not None and known.inputs.is_same_as(sites):
            # Where an edit of the indices would go unseen, it takes an indice_key to share a map.
            has_key = self.indice_key is not None and known.key == self.indice_key
            if has_key if version is None else known.version == version:
                return geometry, known._replace(outputs=sites)
        return geometry, look_up(geometry, sites, sites)._replace(
            key=self.indice_key, version=version
        )

    def expanding_map(self, x: SparseConvTensor, geometry: Geometry) -> NeighbourMap:
        if min(geometry.output_shape) < 1:
            raise Error(f"{self} has no output for the spatial shape {x.spatial_shape}")
        inputs = x.sites
        is_padded = inputs.is_padded or _cannot_wait(x)
        if is_padded and not inputs.is_padded:
            note_caveat(_PADDED_UNASKED)
        indices, count, neighbours = sparse_output_sites(
            inputs.indices,
            inputs.count,
            **geometry.attributes(),
            capacity=self.capacity,
            fill_padding=is_padded,
        )
        if not is_padded:
            if (rows := int(count)) < 0:
                raise Error(f"{self} needs {-rows} rows, but its capacity is {len(indices)}")
            indices, neighbours = indices[:rows].clone(), neighbours[:, :rows].contiguous()
        return NeighbourMap(
            geometry, inputs, Sites.made_by_layer(indices, count, is_padded), neighbours
        )

    def extra_repr(self) -> str:
        names = ("kernel_size", "stride", "padding", "dilation", "indice_key")
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in names)


def look_up(geometry: Geometry, inputs: Sites, outputs: Sites) -> NeighbourMap:
    neighbours = sparse_neighbours(
        inputs.indices, inputs.count, outputs.indices, outputs.count, **geometry.attributes()
    )
    return NeighbourMap(geometry, inputs, outputs, neighbours)


def _cannot_wait(x: SparseConvTensor) -> bool:
    """Whether the call is being recorded, so that the host cannot read a count."""
    is_captured = x.indices.is_cuda and torch.cuda.is_current_stream_capturing()
    return runs_as_exported() or is_captured


def set_capacity(model: torch.nn.Module, rows: int) -> None:
    """Limits the output of every strided or transposed layer in `model`. 0 lifts the limit."""
    if not isinstance(rows, Integral) or not 0 <= rows <= MAX_ROWS:
        raise Error(f"rows must be an integer from 0 to {MAX_ROWS:,}, got {rows!r}")
    for layer in model.modules():
        if isinstance(layer, SparseLayer):
            layer.capacity = int(rows)
