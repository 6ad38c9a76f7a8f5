"""What the ops of planted_ops.cpp are meant to do."""

import functools
from pathlib import Path

import torch
from torch.nn import functional

import opgraft

library = opgraft.load(Path(__file__).with_suffix(".cpp"), cuda=False, flags=["-O1"])
opgraft.reference(library.memory)(lambda x, fault: 2 * x)
opgraft.reference(library.five)(lambda *inputs, fault: sum(inputs))
opgraft.reference(library.rows)(lambda x, fault: (x.softmax(1), x.argmax(1), x.round()))
opgraft.reference(library.scan)(lambda x, fault: (x.cumsum(0), x.sum()))


@opgraft.reference(library.greatest)
def greatest(parts, *, fault):
    return functools.reduce(torch.maximum, parts) // 4


@opgraft.reference(library.declared)
def declared(x, scale, bias, *, fault, gain, shift, negate, offsets):
    ones = x.new_ones(x.shape[1])
    product = (ones if scale is None else scale) * (ones if bias is None else bias[:-1:2])
    offsets = x.new_tensor(offsets)[torch.arange(x.shape[1]) % len(offsets)]
    y = gain * x + (offsets + shift + product)[:, None, None]
    return -y if negate else y


@opgraft.reference(library.correlation)
def correlation(a, b, *, fault, reach):
    padded, width = functional.pad(b, (reach, reach)), a.shape[1]
    return torch.stack([(a * padded[:, i : i + width]).sum(0) for i in range(2 * reach + 1)])
