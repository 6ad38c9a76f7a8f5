"""Runs a kernel on buffers between guard bands, to see what memory it touches.

The bands, the outputs and the scratch memory start out filled with a poison byte. A stray write
changes a band. A stray read, or a read of uninitialised memory, brings poison into the result.
"""

import array
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from opgraft import _core
from opgraft.base.op import Op
from opgraft.pytorch.arguments import Arguments, dense
from opgraft.pytorch.dtypes import FROM_TORCH, TO_TORCH
from opgraft.tools.verifier.scope import input_name
from opgraft.tools.verifier.tape import SCRATCH_ALIGNMENT, CallShapes, Tape

# As floats these are a NaN, a huge positive number and a huge negative one. It takes all three,
# since fmax and fmin ignore a NaN.
POISONS = (0xFF, 0x7B, 0xFB)
_LEAST_BAND, _GREATEST_BAND = 1 << 14, 1 << 20
_MAX_ORDERS = 720


class MemoryFault(RuntimeError):
    """A kernel has written where it must not, or has left an output unwritten."""


class _Buffer:
    def __init__(self, size: int, device: torch.device, offset: int = 0) -> None:
        band = min(max(_padded(size), _LEAST_BAND), _GREATEST_BAND)
        self.whole = torch.empty(size + 2 * band, dtype=torch.uint8, device=device)
        self._start = band - self.whole.data_ptr() % SCRATCH_ALIGNMENT + offset
        self.bytes = self.whole[self._start : self._start + size]
        self.address = self.whole.data_ptr() + self._start

    def tensor(self, dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int]) -> Any:
        return self.bytes.view(dtype).as_strided(shape, strides)

    def check_bands(self, name: str, poison: int) -> None:
        before, after = self.whole[: self._start], self.whole[self._start + len(self.bytes) :]
        for band, side in ((before, "before the start"), (after, "past the end")):
            if any(int(each) != poison for each in band.aminmax()):
                raise MemoryFault(f"the kernel writes {side} of {name}")


def guarded_runs(
    op: Op, args: Sequence[Any], attributes: Mapping[str, Any]
) -> Iterator[tuple[torch.Tensor, ...]]:
    """Runs the call once with each poison, and yields its outputs on the CPU.

    The inputs keep their device, their layout and their alignment. Raises `MemoryFault`.
    """
    arguments = Arguments(op.schema)
    tensors, sizes = arguments.split(args)
    device = arguments.device_of(tensors)
    channels_last = arguments.runs_channels_last(tensors)
    given, described = {}, []
    for index, x in enumerate(tensors):
        is_last = channels_last and arguments.takes_channels_last(index)
        described.append(x if x is None else (0, FROM_TORCH[x.dtype], x.shape, is_last))
        if x is not None:
            given[index] = dense(x, is_last)
    held = [x if x is None else array.array("q", x) for x in sizes]
    int64 = FROM_TORCH[torch.int64]
    described += [x if x is None else (x.buffer_info()[0], int64, [len(x)], False) for x in held]
    kernel = _core.Kernel(op.schema, dict(attributes), device.type == "cuda")
    plan = kernel.plan(described)
    stream = torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else 0

    inputs = {i: _Buffer(x.nbytes, device, x.data_ptr() % 16) for i, x in given.items()}
    layouts = [(TO_TORCH[dtype], shape, strides) for dtype, shape, strides in plan.outputs]
    outputs = [_Buffer(math.prod(shape) * dtype.itemsize, device) for dtype, shape, _ in layouts]
    scratch = _Buffer(plan.workspace_size, device)
    named = [
        *((f"the input {input_name(op, index)}", each) for index, each in inputs.items()),
        *((f"the output {x.name}", y) for x, y in zip(op.schema.outputs, outputs, strict=True)),
        ("its scratch memory", scratch),
    ]
    scratch_sizes = _scratch_sizes(op, attributes, tensors, sizes, device, plan.workspace_size)

    runs = []
    for poison in POISONS:
        for _, buffer in named:
            buffer.whole.fill_(poison)
        for index, x in given.items():
            inputs[index].tensor(x.dtype, x.shape, x.stride()).copy_(x)
        before = {index: each.bytes.clone() for index, each in inputs.items()}
        addresses = [inputs[i].address if i in inputs else 0 for i in range(len(tensors))]
        workspace = scratch.address if plan.workspace_size else 0
        kernel.run(plan, addresses, [each.address for each in outputs], workspace, stream)

        for name, buffer in named:
            buffer.check_bands(name, poison)
        for index, contents in before.items():
            if not torch.equal(inputs[index].bytes, contents):
                raise MemoryFault(f"the kernel changes the input {input_name(op, index)}")
        if plan.workspace_size and not _fits((scratch.bytes != poison).cpu(), scratch_sizes):
            raise MemoryFault("the kernel writes past the end of its scratch memory")
        results = [
            buffer.tensor(*layout).to("cpu", copy=True) if layout[0] != torch.bool
            else buffer.tensor(torch.uint8, *layout[1:]).to("cpu", copy=True)
            for buffer, layout in zip(outputs, layouts, strict=True)
        ]  # fmt: skip
        for output, counter in plan.counted:
            kernel.check_count(plan, output, count := int(results[counter]))
            results[output] = results[output][:count]
        runs.append(results)
        # No byte of a written element can have followed the poison from one run to the next.
        if len(runs) == 2:
            _check_written(op, runs)
    for results in runs:
        yield tuple(y.to(layout[0]) for y, layout in zip(results, layouts, strict=True))


def raw_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a row of bytes for each element, in the order of the indices."""
    flat = tensor.reshape(-1).clone(memory_format=torch.contiguous_format)
    return flat.view(torch.uint8).view(len(flat), tensor.element_size())


def _check_written(op: Op, runs: list[list[torch.Tensor]]) -> None:
    for argument, first, second in zip(op.schema.outputs, *runs, strict=True):
        if first.shape != second.shape:
            raise MemoryFault(f"the length of {argument.name} depends on uninitialised memory")
        is_poison = (raw_bytes(first) == POISONS[0]) & (raw_bytes(second) == POISONS[1])
        if is_poison.any() and (count := int(is_poison.all(1).sum())):
            raise MemoryFault(
                f"{count} of the {first.numel()} elements of {argument.name} are unwritten, "
                "or come from uninitialised memory"
            )


def _scratch_sizes(
    op: Op,
    attributes: Mapping[str, Any],
    tensors: Sequence[Any],
    sizes: Sequence[Any],
    device: torch.device,
    total: int,
) -> list[int]:
    if not total:
        return []
    shapes: CallShapes = [*(x if x is None else list(x.shape) for x in tensors), *sizes]
    tape = Tape(_core.Node(op.schema, dict(attributes)), shapes)
    element_sizes = [0 if x is None else x.element_size() for x in tensors]
    values = tape.evaluate(shapes, None, element_sizes, 2 if device.type == "cuda" else 1)
    return [size for size in tape.scratch_sizes(values, total) if size]


def _fits(is_written: torch.Tensor, sizes: list[int]) -> bool:
    """Whether the written bytes lie in pieces of at most these sizes, each aligned to 256 bytes.

    The padding after each piece is its guard band. A kernel may take the pieces in any order, and
    may take less than was reserved, in which case the next piece starts earlier.
    """
    for order in itertools.islice(itertools.permutations(sizes), _MAX_ORDERS):
        start = 0
        for size in order:
            is_padding_written = is_written[start + size : start + _padded(size)].any()
            start += _padded(size) - (SCRATCH_ALIGNMENT if is_padding_written else 0)
        if not is_written[start:].any():
            return True
    return False


def _padded(size: int) -> int:
    return -(-size // SCRATCH_ALIGNMENT) * SCRATCH_ALIGNMENT
