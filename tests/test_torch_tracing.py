"""Fake kernels, gradients and torch.compile."""

import pytest
import torch
from sample_ops import CASES, make_call
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn import functional
from torch.utils import _pytree as pytree

import opgraft
from opgraft import ops


def with_grad(args):
    return pytree.tree_map_only(
        torch.Tensor, lambda x: x.requires_grad_(x.is_floating_point()), args
    )


@pytest.mark.parametrize("case", CASES)
def test_opcheck_of_each_feature(samples, case):
    name, args, attributes = make_call(case)
    # The reference's gradient of a selection has a size of its own, which AOTAutograd cannot save.
    args = args if case == "data-dependent" else with_grad(args)
    torch.library.opcheck(getattr(torch.ops.test, name).default, tuple(args), attributes)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_opcheck_of_the_bundled_ops(device, layout):
    x = torch.randn(2, 3, 5, 7, device=device).contiguous(memory_format=layout)
    x, grid = with_grad([x, torch.rand(2, 4, 6, 2, device=device) * 2 - 1])
    torch.library.opcheck(torch.ops.opgraft.silu.default, (x,))
    torch.library.opcheck(
        torch.ops.opgraft.grid_sample.default, (x, grid), {"padding_mode": "border"}
    )


def test_opcheck_in_three_dimensions():
    args = with_grad((torch.randn(1, 2, 3, 4, 5), torch.rand(1, 2, 3, 2, 3)))
    torch.library.opcheck(torch.ops.opgraft.grid_sample.default, args, {"align_corners": True})


def test_gradients_are_the_references():
    def gradients(library):
        torch.manual_seed(0)
        x, grid = with_grad([torch.randn(2, 3, 5, 7), torch.rand(2, 4, 6, 2)])
        y = library.grid_sample(library.silu(x), grid, "bicubic", "reflection", True)
        return torch.autograd.grad(y.square().sum(), [x, grid])

    torch.testing.assert_close(gradients(ops), gradients(functional), rtol=1e-4, atol=1e-4)


def test_second_gradients_and_an_input_given_twice(samples):
    x = torch.randn(5, requires_grad=True)
    (first,) = torch.autograd.grad(samples.affine(x, x).sum(), x, create_graph=True)
    torch.testing.assert_close(first, 2 * x)
    torch.testing.assert_close(torch.autograd.grad(first.sum(), x)[0], torch.full((5,), 2.0))


def test_backward_without_a_reference_says_so(samples):
    y, _ = samples.extents(torch.ones(2, 2, requires_grad=True))
    with pytest.raises(opgraft.Error, match="test::extents has no reference"):
        y.sum().backward()


@pytest.mark.slow
def test_one_compiled_graph_serves_every_size(samples, masked_pool, device):
    def model(x, grid, mask):
        y, count = masked_pool(ops.silu(x), mask, 2, reduce="max")
        tiled = samples.tile(y[0, 0], [x.shape[2], 2 * y.shape[3]])
        return ops.grid_sample(y, grid, padding_mode="border") + 1, count, tiled

    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=counter)
    for n, height, width in ((3, 9, 12), (4, 16, 7), (5, 11, 21)):
        x = torch.randn(n, 6, height, width, device=device)
        args = (x, torch.rand(n, 8, 10, 2, device=device), (x[:, 0] > 0).int())
        torch.testing.assert_close(compiled(*args), model(*args))
    assert counter.frame_count == 1


def test_symbolic_shapes_equal_real_ones(samples):
    def shapes(x):
        return [torch.ones(output.shape[1:]).shape for output in samples.extents(x)]

    compiled = torch.compile(shapes, fullgraph=True, dynamic=True, backend="aot_eager")
    for a, b in ((10, 3), (4, 4), (3, 5), (90, 2)):
        assert compiled(torch.ones(a, b)) == shapes(torch.ones(a, b))
