"""modulated_deform_conv2d: its kernels, and its standard ONNX form."""

import math
import random

import pytest
import torch
from fusion_checks import run_lowered
from sampling_models import SecondOrderAlignment
from support import (
    assert_matches_oracle,
    channels_last,
    unaligned,
)

from opgraft import ops

op = ops.modulated_deform_conv2d


def problem(shape, outputs, offset_groups=1, flows=0, spare=0, to=()):
    n, channels, *extents = shape
    shapes = [
        shape,
        (n, 27 * offset_groups + spare, *extents),
        (outputs, channels, 3, 3),
        (outputs,),
        (n, 2 * flows, *extents),
    ]
    tensors = [torch.randn(each).to(*to) if all(each) else None for each in shapes]
    return tensors, {"padding": [1, 1], "offset_groups": offset_groups}


def run(tensors, attributes):
    return op(*tensors[:4], flow=tensors[4], **attributes)


def random_problem(choice, device):
    offset_groups, flows = choice([(1, 0), (1, 1), (2, 0), (4, 2), (6, 3), (6, 1)])
    shape = (choice([1, 2]), offset_groups * choice([1, 3, 8, 16]), choice([1, 9]), choice([5, 17]))
    to = (device, choice([torch.float32, torch.float16, torch.bfloat16]))
    outputs, spare = choice([1, 5, 16, 70]), choice([0, 5])
    tensors, attributes = problem(shape, outputs, offset_groups, flows, spare, to)
    tensors[3] = choice([tensors[3], None])
    tensors[4] = choice([tensors[4], tensors[4].float()]) if flows else None
    attributes |= {"max_offset": choice([0.0, 2.5]), "negative_slope": choice([1.0, 0.0, 0.125])}
    return tensors, attributes


def test_random_problems(device):
    choice = random.Random(0).choice
    for _ in range(200 if device == "cuda" else 40):
        tensors, attributes = random_problem(choice, device)
        for index in (0, 1):
            tensors[index] = choice([torch.clone, channels_last, unaligned])(tensors[index])
        assert_matches_oracle(op, run(tensors, attributes), *tensors, **attributes)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "outputs", "offset_groups"),
    [
        ((1, 128, 90, 101), 64, 16),
        ((2, 64, 61, 101), 256, 2),
        ((1, 6, 120, 131), 40, 2),
        ((1, 512, 9, 13), 256, 2),
    ],
)
def test_large_problems(dtype, shape, outputs, offset_groups):
    tensors, attributes = problem(shape, outputs, offset_groups, 2, to=("cuda", dtype))
    attributes |= {"max_offset": 10.0, "negative_slope": 0.25}
    assert_matches_oracle(op, y := run(tensors, attributes), *tensors, **attributes)
    assert torch.equal(y, run([channels_last(tensors[0]), *tensors[1:]], attributes))


@torch.no_grad()
def test_it_equals_basicvsrs_alignment():
    layer = SecondOrderAlignment(offset_groups=4, after=[torch.nn.LeakyReLU(0.1)])
    x, extra, flow = torch.randn(2, 8, 7, 9), torch.randn(2, 8, 7, 9), torch.randn(2, 4, 7, 9)
    attributes = {"padding": 1, "offset_groups": 4, "max_offset": 10, "negative_slope": 0.1}
    y = run([x, layer.conv_offset(extra), layer.conv.weight, layer.conv.bias, flow], attributes)
    torch.testing.assert_close(y, layer(x, extra, *flow.chunk(2, 1)))


@pytest.mark.parametrize("channels", [3, 24])
def test_relu_keeps_nan_and_clears_minus_infinity(device, channels):
    tensors, attributes = problem((1, channels, 5, 6), 16, to=[device])
    tensors[3][:2] = torch.tensor([math.nan, -math.inf])
    y = run(tensors, attributes | {"negative_slope": 0.0})
    assert y[:, 0].isnan().all()
    assert not y[:, 1].any()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"offset_groups": 0}, "offset_groups must be"),
        ({"offset_groups": 3}, "must divide C"),
        ({"offset_groups": 4}, "offset_mask must be"),
        ({"stride": 2}, "offset_mask must be"),
        ({"offset_groups": 1}, "flow must be"),
        ({"max_offset": -1.0}, "max_offset must"),
    ],
)
def test_refusals(change, message):
    tensors, attributes = problem((2, 4, 5, 6), 6, 2, 2, to=["meta"])
    with pytest.raises(RuntimeError, match=message):
        run(tensors, attributes | change)


def test_the_standard_form_equals_the_kernel():
    choice = random.Random(1).choice
    for _ in range(12):
        tensors, attributes = random_problem(choice, "cpu")
        tensors = [each if each is None else each.float() for each in tensors]
        found = run_lowered(op, tensors, attributes)
        torch.testing.assert_close(found, run(tensors, attributes), rtol=1e-4, atol=1e-3)
