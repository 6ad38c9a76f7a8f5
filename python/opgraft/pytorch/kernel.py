"""Runs an op on real tensors."""

import array
import marshal
from collections.abc import Sequence
from typing import Any

import torch

from opgraft import _core
from opgraft._core import Error
from opgraft.op import OpName
from opgraft.pytorch.arguments import Arguments, dense
from opgraft.pytorch.dtypes import FROM_TORCH, TO_TORCH, UNKNOWN

_INT64 = FROM_TORCH[torch.int64]
_MOST_KERNELS = 256
# A captured CUDA graph may point into these, so they stay for good.
_kernels_with_gpu_memory: list[_core.Kernel] = []


class Runner:
    def __init__(self, schema: _core.Schema) -> None:
        self._schema = schema
        self._arguments = Arguments(schema)
        self._kernels: dict[tuple[torch.device, bytes], _core.Kernel] = {}

    def __call__(self, *args: Any, **attributes: Any) -> Any:
        tensors, sizes = self._arguments.split(args)
        device = self._arguments.device_of(tensors)
        index = device.index
        if index is None:
            return self._run(tensors, sizes, attributes, device, 0)
        stream = torch._C._cuda_getCurrentRawStream(index)
        if index == torch._C._cuda_getDevice():
            return self._run(tensors, sizes, attributes, device, stream)
        with torch.cuda.device(index):
            return self._run(tensors, sizes, attributes, device, stream)

    def _prepare(self, key: tuple[torch.device, bytes], attributes: dict[str, Any]) -> _core.Kernel:
        kernel = _core.Kernel(self._schema, attributes, key[0].type == "cuda")
        if kernel.holds_gpu_memory:
            _kernels_with_gpu_memory.append(kernel)
        elif len(self._kernels) >= _MOST_KERNELS:
            kept = list(self._kernels.items())
            self._kernels = {old: each for old, each in kept if each.holds_gpu_memory}
        self._kernels[key] = kernel
        return kernel

    def _run(
        self,
        tensors: list[torch.Tensor | None],
        sizes: list[list[int] | None],
        attributes: dict[str, Any],
        device: torch.device,
        stream: int,
    ) -> Any:
        key = (device, marshal.dumps(attributes, 2))
        kernel = self._kernels.get(key) or self._prepare(key, attributes)

        channels_last = self._arguments.runs_channels_last(tensors)
        inputs: list[tuple[int, int, Sequence[int], bool] | None] = []
        held: list[Any] = []  # Until the kernel has been called.
        for index, tensor in enumerate(tensors):
            if tensor is None:
                inputs.append(None)
                continue
            is_last = channels_last and self._arguments.takes_channels_last(index)
            held.append(laid_out := dense(tensor, is_last))
            dtype = FROM_TORCH.get(tensor.dtype, UNKNOWN)
            inputs.append((laid_out.data_ptr(), dtype, tensor.shape, is_last))
        for size in sizes:
            held.append(values := array.array("q", size or ()))
            described = (values.buffer_info()[0], _INT64, [len(values)], False)
            inputs.append(None if size is None else described)

        plan = kernel.plan(inputs)
        counted = plan.counted
        if counted and device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            name = OpName(self._schema.domain, self._schema.name, self._schema.version)
            raise Error(f"{name}: an output's size depends on the data, so no graph can capture it")
        outputs = [
            torch.empty_strided(shape, strides, dtype=TO_TORCH[dtype], device=device)
            for dtype, shape, strides in plan.outputs
        ]
        workspace = 0
        if size_in_bytes := plan.workspace_size:
            held.append(scratch := torch.empty(size_in_bytes, dtype=torch.uint8, device=device))
            workspace = scratch.data_ptr()
        kernel.run(plan, [output.data_ptr() for output in outputs], workspace, stream)

        for output, counter in counted:
            count = int(outputs[counter])
            kernel.check_count(plan, output, count)
            whole = outputs[output]
            whole.as_strided_((count, *whole.shape[1:]), whole.stride())
        return outputs[0] if len(outputs) == 1 else tuple(outputs)
