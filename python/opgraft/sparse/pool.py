"""The pooling modules. They gather along a neighbour map with PyTorch's own ops."""

import math
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.functional import pad

from opgraft.bundled.sparse_conv.reference import rows_in_use, shown_overflow
from opgraft.pytorch.tracing_state import is_traced
from opgraft.sparse.core import SparseConvTensor
from opgraft.sparse.layer import Sizes, SparseLayer
from opgraft.sparse.modules import SparseModule


class _Pool(SparseLayer):
    _rank: ClassVar[int]

    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        indice_key: str | None = None,
        algo: Any = None,
        record_voxel_count: bool = False,
        name: str | None = None,
    ) -> None:
        sizes = (kernel_size, kernel_size if stride is None else stride, padding, dilation)
        super().__init__(
            self._rank,
            *sizes,
            subm=False,
            indice_key=indice_key,
            record_voxel_count=record_voxel_count,
            name=name,
        )

    def forward(self, input: SparseConvTensor) -> SparseConvTensor:
        self.check_input(input)
        found = self.expanding_map(input, self.geometry(input))
        exists = found.neighbours >= 0
        # A missing neighbour reads an extra row, which changes no result.
        sources = found.neighbours.long().where(exists, input.features.shape[0])
        pooled = self._pooled(input.features, sources, exists[..., None])
        output = input.at_outputs_of(
            found, shown_overflow(pooled, found.outputs.count, pooled.shape[0])
        )
        if self.indice_key is not None:
            output.indice_dict[self.indice_key] = found
        return output

    def _pooled(self, features: Tensor, sources: Tensor, exists: Tensor) -> Tensor:
        raise NotImplementedError


def _largest(values: Tensor, dim: int) -> Tensor:
    """Like `amax`. When traced, it fills in the NaNs: ONNX Runtime's ReduceMax drops some."""
    largest = values.amax(dim)
    if is_traced():
        return largest.masked_fill(values.isnan().any(dim), math.nan)
    return largest


class _MaxPool(_Pool):
    def _pooled(self, features: Tensor, sources: Tensor, exists: Tensor) -> Tensor:
        largest = _largest(pad(features, (0, 0, 0, 1), value=-math.inf)[sources], 0)
        return largest.where(exists.any(0), 0)


class _AvgPool(_Pool):
    """Divides by the number of sites in the window, not by the window's size."""

    def _pooled(self, features: Tensor, sources: Tensor, exists: Tensor) -> Tensor:
        total = pad(features, (0, 0, 0, 1))[sources].sum(0, dtype=torch.float32)
        return (total / exists.sum(0).clamp(min=1)).to(features.dtype)


class SparseMaxPool1d(_MaxPool):
    _rank = 1


class SparseMaxPool2d(_MaxPool):
    _rank = 2


class SparseMaxPool3d(_MaxPool):
    _rank = 3


class SparseAvgPool1d(_AvgPool):
    _rank = 1


class SparseAvgPool2d(_AvgPool):
    _rank = 2


class SparseAvgPool3d(_AvgPool):
    _rank = 3


def _batch_masks(x: SparseConvTensor) -> Tensor:
    """Returns [batch, N, 1]: whether a row is in use and belongs to that item."""
    items = torch.arange(x.batch_size, device=x.indices.device)[:, None]
    return ((x.indices[:, 0] == items) & rows_in_use(x.count, x.indices.shape[0]))[..., None]


class SparseGlobalMaxPool(SparseModule):
    """Gives a dense [batch, C]. An item without sites gets -inf."""

    def forward(self, input: SparseConvTensor) -> Tensor:
        own = input.features.where(_batch_masks(input), -math.inf)
        largest = _largest(pad(own, (0, 0, 0, 1), value=-math.inf), 1)
        return shown_overflow(largest, input.count, input.indices.shape[0])


class SparseGlobalAvgPool(SparseModule):
    """Gives a dense [batch, C]. An item without sites gets NaN."""

    def forward(self, input: SparseConvTensor) -> Tensor:
        masks = _batch_masks(input)
        total = input.features.where(masks, 0).sum(1, dtype=torch.float32)
        return (total / masks.sum(1)).to(input.features.dtype)
