"""The convolution modules. Their arguments and their weights are those of spconv 2."""

import enum
import math
from collections.abc import Hashable
from typing import Any, ClassVar

import torch
from torch import Tensor

from opgraft._core import Error
from opgraft.bundled.sparse_conv import sparse_conv
from opgraft.sparse.core import NeighbourMap, SparseConvTensor
from opgraft.sparse.layer import Sizes, SparseLayer, look_up

ConvAlgo = enum.Enum("ConvAlgo", ["Native", "MaskImplicitGemm", "MaskSplitImplicitGemm"], start=0)
Activation = enum.Enum("Activation", ["None_", "ReLU", "Sigmoid", "LeakyReLU"], start=0)


class SparseConvolution(SparseLayer):
    """`algo`, `fp32_accum` and `large_kernel_fast_algo` are ignored: sums are always in fp32."""

    def __init__(
        self,
        ndim: int,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes = 3,
        stride: Sizes = 1,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        subm: bool = False,
        output_padding: Sizes = 0,
        transposed: bool = False,
        inverse: bool = False,
        indice_key: str | None = None,
        algo: Any = None,
        fp32_accum: bool | None = None,
        record_voxel_count: bool = False,
        act_type: enum.Enum = Activation.None_,
        act_alpha: float = 0,
        act_beta: float = 0,
        large_kernel_fast_algo: bool = False,
        name: str | None = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(
            ndim,
            kernel_size,
            stride,
            padding,
            dilation,
            subm=subm,
            indice_key=indice_key,
            record_voxel_count=record_voxel_count and not inverse,
            name=name,
        )
        if groups != 1:
            raise Error(f"groups must be 1, got {groups}")
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        self.transposed, self.inverse = transposed, inverse
        self.output_padding = self.per_axis("output_padding", output_padding, lowest=0)
        self.act_type, self.act_alpha = act_type, act_alpha
        self.conv1x1 = math.prod(self.kernel_size) == 1 and (subm or math.prod(self.stride) == 1)
        if self.conv1x1 and not subm and any(self.padding):
            raise Error(f"padding must be 0 for a kernel and a stride of 1, got {padding}")

        def parameter(*shape: int) -> torch.nn.Parameter:
            return torch.nn.Parameter(torch.empty(shape, device=device, dtype=dtype))

        self.weight = parameter(out_channels, *self.kernel_size, in_channels)
        self.bias: Tensor | None
        self.register_parameter("bias", parameter(out_channels) if bias else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """As for PyTorch's dense convolutions."""
        bound = (self.in_channels * math.prod(self.kernel_size)) ** -0.5
        for parameter in self.parameters(recurse=False):
            torch.nn.init.uniform_(parameter, -bound, bound)

    def forward(
        self, input: SparseConvTensor, add_input: SparseConvTensor | None = None
    ) -> SparseConvTensor:
        """`add_input` is a residual at the output's sites. It is added before the activation."""
        self.check_input(input)
        if add_input is None:
            return self._convolve(input, None)
        output = self._convolve(input, add_input.features)
        return output.combined_with(add_input, output.features)

    def _convolve(self, input: SparseConvTensor, residual: Tensor | None) -> SparseConvTensor:
        if self.conv1x1:
            # spconv reads this weight's memory as [C, O], so checkpoints hold it that way.
            y = input.features @ self.weight.reshape(self.in_channels, self.out_channels)
            for term in (self.bias, residual):
                y = y if term is None else y + term
            return input.replace_feature(self._activated(y, is_fused=False))

        key, found = self._neighbour_map(input)
        tensors = (input.features, self.weight, found.neighbours, found.outputs.count)
        y = sparse_conv(*tensors, self.bias, residual, negative_slope=self._negative_slope())
        output = input.at_outputs_of(found, self._activated(y, is_fused=True))
        if key is not None:
            output.indice_dict[key] = found
        return output

    def _negative_slope(self) -> float:
        return {"ReLU": 0.0, "LeakyReLU": float(self.act_alpha)}.get(self.act_type.name, 1.0)

    def _activated(self, y: Tensor, is_fused: bool) -> Tensor:
        if self.act_type.name == "Sigmoid":
            return y.sigmoid()
        slope = self._negative_slope()
        return y if is_fused or slope == 1 else torch.nn.functional.leaky_relu(y, slope)

    def _neighbour_map(self, x: SparseConvTensor) -> tuple[Hashable, NeighbourMap]:
        """Also returns the key under which later layers find the map, if they can use it."""
        if self.subm:
            return self.submanifold_map(x)
        if self.inverse:
            return None, self._inverse_map(x)
        if not self.transposed:
            return self.indice_key, self.expanding_map(x, self.geometry(x))
        # This is spconv's output shape, which unlike PyTorch's leaves the dilation out.
        axes = (x.spatial_shape, self.stride, self.padding, self.kernel_size, self.output_padding)
        shape = [(n - 1) * s - 2 * p + k + extra for n, s, p, k, extra in zip(*axes, strict=False)]
        geometry = self.geometry(x, transposed=True, output_shape=shape)
        return self.indice_key, self.expanding_map(x, geometry)

    def _inverse_map(self, x: SparseConvTensor) -> NeighbourMap:
        if (paired := x.find_indice_pair(self.indice_key)) is None:
            raise Error(f"no strided layer before this one has the key {self.indice_key!r}")
        geometry = paired.geometry.inverse()
        expected = (list(geometry.kernel_size), list(geometry.grid[1:]))
        if expected != (self.kernel_size, list(x.spatial_shape)):
            raise Error(
                f"the inverse of {self.indice_key!r} needs the kernel {expected[0]} and the "
                f"spatial shape {expected[1]}, got {self.kernel_size} and {x.spatial_shape}"
            )
        return look_up(geometry, x.sites, paired.inputs.with_overflow_of(x.sites))

    def extra_repr(self) -> str:
        return f"{self.in_channels}, {self.out_channels}, {super().extra_repr()}"


class _Strided(SparseConvolution):
    _rank: ClassVar[int]
    _kind: ClassVar[dict[str, Any]] = {}

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        indice_key: str | None = None,
        algo: Any = None,
        fp32_accum: bool | None = None,
        **options: Any,
    ) -> None:
        sizes = (in_channels, out_channels, kernel_size, stride, padding, dilation, groups)
        options = {**options, **self._kind, "indice_key": indice_key}
        super().__init__(self._rank, *sizes, bias, **options)


class _Submanifold(_Strided):
    _kind: ClassVar[dict[str, Any]] = {"subm": True}


class _Transposed(_Strided):
    _kind: ClassVar[dict[str, Any]] = {"transposed": True}


class _Inverse(SparseConvolution):
    _rank: ClassVar[int]

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        indice_key: str,
        bias: bool = True,
        algo: Any = None,
        fp32_accum: bool | None = None,
        **options: Any,
    ) -> None:
        sizes = (self._rank, in_channels, out_channels, kernel_size)
        super().__init__(*sizes, bias=bias, inverse=True, indice_key=indice_key, **options)


class SparseConv1d(_Strided):
    _rank = 1


class SparseConv2d(_Strided):
    _rank = 2


class SparseConv3d(_Strided):
    _rank = 3


class SubMConv1d(_Submanifold):
    _rank = 1


class SubMConv2d(_Submanifold):
    _rank = 2


class SubMConv3d(_Submanifold):
    _rank = 3


class SparseConvTranspose1d(_Transposed):
    _rank = 1


class SparseConvTranspose2d(_Transposed):
    _rank = 2


class SparseConvTranspose3d(_Transposed):
    _rank = 3


class SparseInverseConv1d(_Inverse):
    _rank = 1


class SparseInverseConv2d(_Inverse):
    _rank = 2


class SparseInverseConv3d(_Inverse):
    _rank = 3
