"""A grafted call raises where the original does, and gives the same result elsewhere."""

import itertools

import pytest
import torch
import torchvision  # noqa: F401
from support import Lambda
from torch.nn import functional

import opgraft

vision = torch.ops.torchvision


def rand(*shape):
    return torch.rand(shape)


def interpolate_calls():
    shapes = [(1, 2, 4), (1, 2, 4, 5), (1, 2, 3, 4, 5), (0, 2, 4, 5), (1, 0, 4, 5), (1, 2, 0, 5)]
    modes = ["nearest", "nearest-exact", "area", "linear", "bilinear", "bicubic", "trilinear", "x"]
    sizes = [{"size": each} for each in (3, 0, -1, 2.5, True, (3, 2), (3, 0), (), None)]
    sizes += [{"scale_factor": each} for each in (2, 0.1, 0, -1.0, (2, 3), (), float("nan"))]
    sizes += [{"size": 3, "scale_factor": 2}]
    flags = [{}, {"antialias": True}, {"recompute_scale_factor": True}]
    flags += [{"align_corners": each} for each in (False, "yes")]
    for shape, mode, size, flag in itertools.product(shapes, modes, sizes, flags):
        yield functional.interpolate, (rand(*shape),), {"mode": mode, **size, **flag}


def pooling_calls():
    shapes = [(2, 4), (2, 4, 5), (1, 2, 4, 5), (0, 2, 4, 5), (1, 0, 4, 5), (2, 0, 5), (0, 4, 5)]
    sizes = [3, 0, -1, 2.5, None, (3,), (None,), (3, None), (3, 0), (2, 3, 2)]
    for axes, shape, size in itertools.product((1, 2, 3), shapes, sizes):
        yield getattr(functional, f"adaptive_avg_pool{axes}d"), (rand(*shape), size), {}


def grid_sample_calls():
    shapes = [(1, 2, 4, 5), (1, 2, 0, 5), (1, 0, 4, 5), (1, 2, 3, 4, 5)]
    grids = [(1, 3, 3, 2), (1, 0, 3, 2), (2, 3, 3, 2), (1, 3, 3, 3), (1, 2, 2, 2, 3)]
    for shape, grid in itertools.product(shapes, grids):
        tensors = rand(*shape), rand(*grid)
        for mode, corners in itertools.product(("bilinear", "bicubic", "linear"), (True, "yes")):
            yield functional.grid_sample, (*tensors, mode, "zeros", corners), {}
        yield torch.grid_sampler, (*tensors, 0, 1, False), {}


def torchvision_calls():
    x, offset, mask = rand(1, 4, 5, 5), rand(1, 18, 3, 3), rand(1, 9, 3, 3)
    for groups, offset_groups, stride, used in itertools.product(
        (1, 2), (1, 2), (1, 2), (mask, mask[:, :4], mask.double())
    ):
        tensors = (x, rand(2, 4, 3, 3), offset, used, rand(2))
        settings = (stride, 1, 0, 0, 1, 1, groups, offset_groups, True)
        yield vision.deform_conv2d, (*tensors, *settings), {}
    for boxes, size, ratio in itertools.product((rand(2, 5), rand(2, 4)), (2, 5000), (2, -1)):
        yield vision.roi_align, (x, boxes, 1.0, size, 1, ratio, False), {}
    for boxes, threshold in itertools.product(
        (rand(3, 4), rand(3, 5), rand(2, 4)), (0.5, -1.0, float("nan"))
    ):
        yield vision.nms, (boxes, rand(3), threshold), {}


def outcome(function, *args, **kwargs):
    try:
        return function(*args, **kwargs)
    except Exception as error:
        return type(error)


@pytest.mark.parametrize(
    "calls", [interpolate_calls, pooling_calls, grid_sample_calls, torchvision_calls]
)
def test_good_and_bad_calls(calls):
    grafted = opgraft.graft(Lambda(lambda call: call()), lambda: None, ops=["all"])
    wrong, refused = [], set()
    for function, args, kwargs in calls():
        expected = outcome(function, *args, **kwargs)
        found = grafted(lambda: outcome(function, *args, **kwargs))  # noqa: B023
        refused.add(isinstance(expected, type))
        if isinstance(expected, type) or isinstance(found, type):
            is_same = found is expected
        else:
            is_same = found.shape == expected.shape and torch.allclose(
                found, expected, atol=1e-4, equal_nan=True
            )
        if not is_same:
            wrong.append(([getattr(x, "shape", x) for x in args], kwargs, type(expected), found))
    assert refused == {False, True}
    assert wrong == []


def attend(value, spatial_shapes, sampling_locations, attention_weights):
    images, _, heads, channels = value.shape
    sizes = [(int(height), int(width)) for height, width in spatial_shapes]
    total = 0
    for level, part in enumerate(value.split([height * width for height, width in sizes], 1)):
        maps = part.permute(0, 2, 3, 1).reshape(images * heads, channels, *sizes[level])
        grid = 2 * sampling_locations[:, :, :, level].transpose(1, 2).flatten(0, 1) - 1
        weights = attention_weights[:, :, :, level].transpose(1, 2).flatten(0, 1)[:, None]
        total += (functional.grid_sample(maps, grid, align_corners=False) * weights).sum(-1)
    return total.view(images, heads * channels, -1).transpose(1, 2)


class Attention(torch.nn.Module):
    def forward(self, *args):
        return attend(*args)


@pytest.mark.parametrize("form", [list, torch.tensor])
def test_attention_levels_must_add_up(form):
    rest = form([(3, 4), (2, 2)]), rand(1, 5, 2, 2, 3, 2), rand(1, 5, 2, 2, 3)
    grafted = opgraft.graft(Attention(), (rand(1, 16, 2, 4), *rest))
    assert [(x.source, x.grafted) for x in grafted.graft_report] == [("attend", True)]
    for pixels in (15, 20):
        with pytest.raises(RuntimeError, match="split_with_sizes"):
            grafted(rand(1, pixels, 2, 4), *rest)
