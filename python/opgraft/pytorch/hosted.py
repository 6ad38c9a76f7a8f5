"""Runs a V3 plugin on torch tensors, through the plugin host. No engine is involved."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from opgraft import _core
from opgraft._core import Error
from opgraft.base.op import Op
from opgraft.base.paths import StrPath
from opgraft.graph.nodes import node_form
from opgraft.pytorch.arguments import Arguments, dense, one_or_tuple
from opgraft.pytorch.dtypes import FROM_TORCH, TO_TORCH
from opgraft.runtimes.fields import make_fields

# A tensor, or the values of a size input.
Input = torch.Tensor | Sequence[int]


def _extents(value: Input) -> list[int]:
    return list(value.shape if isinstance(value, torch.Tensor) else value)


class HostedPlugin:
    """A plugin of any library, built for a profile that spans `examples`, saved and reloaded.

    Each example lists the inputs of one call. Building needs no GPU, unless the plugin does.
    """

    def __init__(
        self,
        library: StrPath,
        name: str,
        fields: Mapping[str, Any],
        examples: Sequence[Sequence[Input]],
        *,
        version: str = "",
        channels_last: Sequence[int] = (),
    ) -> None:
        creator = _core.find_creator(os.fspath(library), name, version)
        self._channels_last = channels_last
        inputs = []
        for index, values in enumerate(zip(*examples, strict=True)):
            axes = list(zip(*map(_extents, values), strict=True))
            is_size = not isinstance(values[0], torch.Tensor)
            dtype = FROM_TORCH[torch.int64 if is_size else values[0].dtype]
            profile = (list(map(min, axes)), _extents(values[0]), list(map(max, axes)))
            inputs.append(_core.HostInput(dtype, *profile, index in channels_last, is_size))
        self.layer = _core.Layer(creator, make_fields(creator, fields), inputs)

    def attach(self, tactic: int = 0) -> Callable[..., list[torch.Tensor]]:
        """Returns a function that runs a new execution context on the current stream."""
        context = self.layer.attach(tactic)

        def run(*inputs: Input) -> list[torch.Tensor]:
            tensors = []
            for index, value in enumerate(inputs):
                if isinstance(value, torch.Tensor):
                    if not value.is_cuda:
                        raise Error(
                            f"input {index} of a plugin must be on cuda, got {value.device}"
                        )
                    tensors.append(dense(value, index in self._channels_last))
            device = tensors[0].device
            outputs = [
                torch.empty_strided(shape, strides, dtype=TO_TORCH[dtype], device=device)
                for dtype, shape, strides in context.reshape(list(map(_extents, inputs)))
            ]
            workspace = torch.empty(self.layer.workspace_size, dtype=torch.uint8, device=device)
            context.enqueue(
                [tensor.data_ptr() for tensor in tensors],
                [tensor.data_ptr() for tensor in outputs],
                workspace.data_ptr(),
                torch.cuda.current_stream(device).cuda_stream,
            )
            return [self._trimmed(outputs, index) for index in range(len(outputs))]

        return run

    def _trimmed(self, outputs: list[torch.Tensor], index: int) -> torch.Tensor:
        output = outputs[index]
        counters = [self.layer.counter_of(index, axis) for axis in range(output.dim())]
        if all(counter < 0 for counter in counters):
            return output
        shape = [
            bound if c < 0 else int(outputs[c])
            for bound, c in zip(output.shape, counters, strict=True)
        ]
        return output.flatten()[: torch.Size(shape).numel()].view(shape)


class HostedOp:
    """Runs an op as a plugin, with the fields that an export would write."""

    def __init__(
        self,
        op: Op,
        examples: Sequence[Sequence[Any]],
        attributes: Mapping[str, Any] | None = None,
        *,
        channels_last: bool = False,
        tactic: int = 0,
    ) -> None:
        self._arguments = Arguments(op.schema)
        tensors, sizes = self._arguments.split(examples[0])
        dtypes = [x if x is None else FROM_TORCH[x.dtype] for x in tensors]
        form = node_form(op, dtypes + [x if x is None else 0 for x in sizes], attributes or {})
        self._num_inputs = form.num_inputs
        self._placeholders = {
            index: torch.zeros(
                1,
                dtype=getattr(torch, array.dtype.name),
                device=next(x for x in tensors if x is not None).device,
            )
            if index < len(tensors)
            else [0]
            for index, array in form.placeholders.items()
        }
        last = [
            i
            for i, x in enumerate(tensors)
            if x is not None and self._arguments.takes_channels_last(i)
        ]
        self.plugin = HostedPlugin(
            op.library_path,
            op.name.qualified,
            form.attributes,
            [self._node_inputs(example) for example in examples],
            version=str(op.name.version),
            channels_last=last if channels_last else (),
        )
        self._run = self.plugin.attach(tactic)

    def _node_inputs(self, args: Sequence[Any]) -> list[Input]:
        tensors, sizes = self._arguments.split(args)
        flat = [*tensors, *sizes][: self._num_inputs]
        return [self._placeholders.get(index, value) for index, value in enumerate(flat)]

    def __call__(self, *args: Any) -> Any:
        outputs = self._run(*self._node_inputs(args))
        return one_or_tuple(outputs)
