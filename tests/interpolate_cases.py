"""Seeded random calls of interpolate, and PyTorch's answers to them."""

import math
import random
from typing import NamedTuple

import torch
from torch.nn import functional

from opgraft import ops
from opgraft.base.accuracy import error_bound, relative_error
from opgraft.pytorch.reference import call_reference

LINEAR = {1: "linear", 2: "bilinear", 3: "trilinear"}


class Call(NamedTuple):
    shape: tuple[int, ...]
    arguments: dict
    channels_last: bool = False
    offset: int = 0  # Of the input in its storage, in elements.

    def make_input(self, dtype=torch.float32, device="cpu"):
        storage = torch.randn(math.prod(self.shape) + self.offset).to(device, dtype)
        n, c, *spatial = self.shape
        if self.channels_last:
            return storage[self.offset :].view(n, *spatial, c).movedim(-1, 1)
        return storage[self.offset :].view(self.shape)


def random_calls(count, seed, most_elements=60_000):
    """Extents and channels are drawn so as to cross the limits of every vector and tile."""
    draw = random.Random(seed)
    calls = []
    while len(calls) < count:
        axes = draw.choice([1, 2, 2, 2, 3])
        long_axis = draw.randrange(axes + 1)
        tops = [draw.choice([300, 2600] if a == long_axis else [9, 40]) for a in range(axes)]
        lengths = [draw.randint(1, top) for top in tops]
        sizes = [
            draw.choice([draw.randint(1, top), draw.randint(1, top), draw.randint(1, 8), n, 2 * n])
            for top, n in zip(tops, lengths, strict=True)
        ]
        for extents in (lengths, sizes):
            extents[-1] += draw.choice([0, -extents[-1] % 8])
        batch = (draw.randint(1, 3), draw.choice([1, 2, 3, 3, 5, 8, 16, 21, 72, 300]))
        if math.prod(batch) * (math.prod(lengths) + math.prod(sizes)) > most_elements:
            continue
        arguments = _random_mode(draw, axes) | _random_target(draw, lengths, sizes)
        if arguments.get("antialias") and sizes[-1] == 1 and torch.__version__ < "2.16":
            continue  # PyTorch 2.11 gets these wrong on the CPU.
        channels_last, offset = axes > 1 and draw.random() < 0.35, draw.choice([0, 0, 0, 1, 3])
        calls.append(Call((*batch, *lengths), arguments, channels_last, offset))
    return calls


def _random_mode(draw, axes):
    filters = [LINEAR[axes], "bicubic" if axes == 2 else LINEAR[axes]]
    mode = draw.choice(["nearest", "nearest-exact", "area", *filters, *filters])
    if mode not in filters:
        return {"mode": mode}
    antialias = axes == 2 and draw.random() < 0.4
    return {"mode": mode, "align_corners": draw.random() < 0.3, "antialias": antialias}


def _random_target(draw, lengths, sizes):
    if draw.random() < 0.6:
        return {"size": sizes}
    factors = [(out + draw.uniform(0.01, 0.9)) / n for n, out in zip(lengths, sizes, strict=True)]
    return {"scale_factor": factors, "recompute_scale_factor": draw.random() < 0.3}


def assert_equals_pytorch(result, x, arguments):
    """PyTorch's kernels disagree among themselves; this is the one for contiguous CPU tensors."""
    result, x = result.cpu(), x.cpu().clone(memory_format=torch.contiguous_format)
    label = f"{tuple(x.shape)} {x.dtype} {arguments}"
    plain = functional.interpolate(x.float(), **arguments)
    assert (result.shape, result.dtype) == (plain.shape, x.dtype), label
    mode = arguments.get("mode", "nearest")
    if mode == "nearest-exact":
        # Where its build fuses a multiply-add, PyTorch settles a few ties the other way.
        plain = plain.where(plain == result, _nearest_exact_unfused(x.float(), plain, arguments))
    if mode.startswith("nearest"):
        assert torch.equal(result.float(), plain), label
        return
    exact = functional.interpolate(x.double(), **arguments)
    bound = error_bound(str(x.dtype).removeprefix("torch."), relative_error(plain, exact))
    assert relative_error(result.double(), exact) <= bound, label


def _nearest_exact_unfused(x, y, arguments):
    given = {"mode": "nearest-exact", "size": list(y.shape[2:])}
    if arguments.get("scale_factor") and not arguments.get("recompute_scale_factor"):
        factors = torch.tensor(arguments["scale_factor"], dtype=torch.float64).expand(x.dim() - 2)
        given = {"mode": "nearest-exact", "scale_factor": factors.tolist()}
    return call_reference(ops.interpolate, [x], given)[0]
