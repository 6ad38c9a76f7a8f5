"""Streams, graphs, threads and dirty memory, through PyTorch and through the plugin interface."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import EXAMPLES, run_python

import opgraft
from opgraft import ops
from opgraft.pytorch.hosted import HostedOp

pytestmark = pytest.mark.gpu


@pytest.fixture(params=["pytorch", "plugin"])
def bind(request):
    return lambda op, *args: op if request.param == "pytorch" else HostedOp(op, [args])


def test_the_op_stays_in_order_on_a_side_stream(bind):
    matrix, grid = torch.randn(2048, 2048, device="cuda"), torch.rand(1, 64, 64, 2, device="cuda")
    sample = bind(ops.grid_sample, matrix.view(1, 4, 1024, 1024), grid)

    def run(index, between):
        product = (matrix + index) @ matrix
        between()
        sampled = sample(product.view(1, 4, 1024, 1024), grid)
        between()
        return sampled + 1

    expected = [run(index, torch.cuda.synchronize) for index in range(200)]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        found = [run(index, lambda: None) for index in range(200)]
    torch.cuda.synchronize()
    assert all(map(torch.equal, found, expected))


def test_contexts_of_different_sizes_on_four_threads(samples, bind):
    inputs = [torch.randn(count, device="cuda") for count in (16, 4096, 16, 400_000)]
    runners = [bind(samples.reverse, x) for x in inputs]
    torch.cuda.synchronize()

    def work(run, x):
        with torch.cuda.stream(torch.cuda.Stream()):
            return all(torch.equal(run(x + step)[0], x.flip(0) + step) for step in range(50))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, runners, inputs))


@pytest.mark.parametrize("through", ["pytorch", "plugin"])
def test_capture_on_the_very_first_call_of_a_process(samples, through):
    code = """
        import sys, torch, opgraft
        from opgraft.pytorch.hosted import HostedOp
        lookup = opgraft.load(sys.argv[1]).lookup
        table = {"table": [0.5, 2.0]}
        x, grid = torch.randn(1, 8, 64, 64).cuda(), torch.rand(1, 64, 64, 2).cuda()
        index = torch.zeros(64, dtype=torch.int64).cuda()
        sample, look_up = opgraft.ops.grid_sample, lambda index: lookup(index, **table)
        if sys.argv[2] == "plugin":
            sample, look_up = HostedOp(sample, [[x, grid]]), HostedOp(lookup, [[index]], table)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            y = sample(x, grid) * look_up(index)
        for _ in range(3):
            x.normal_(), grid.uniform_(-1, 1), index.random_(2)
            graph.replay()
            assert torch.equal(y, sample(x, grid) * look_up(index))
            expected = torch.nn.functional.grid_sample(x, grid) * (0.5 + 1.5 * index)
            torch.testing.assert_close(y, expected, atol=1e-4, rtol=0)
    """
    run_python(code, samples.path, through)


def test_outputs_and_workspace_full_of_nan(samples):
    x = torch.randn(1000, device="cuda")
    layer = HostedOp(samples.reverse, [[x]]).plugin.layer
    context = layer.attach(0)
    context.reshape([[1000]])
    for _ in range(2):
        y, used, workspace = (
            torch.full((n,), torch.nan, device="cuda") for n in (1000, 1, layer.workspace_size)
        )
        context.enqueue([x.data_ptr()], [y.data_ptr(), used.data_ptr()], workspace.data_ptr(), 0)
        assert torch.equal(y, x.flip(0))


def test_code_for_an_older_gpu_runs_from_ptx_and_for_a_newer_one_says_so():
    x = torch.randn(100, device="cuda")
    torch.testing.assert_close(
        opgraft.load(EXAMPLES / "silu.cu", architectures=[75]).SiLU(x), ops.silu(x)
    )
    if torch.cuda.get_device_capability() < (12, 0):
        with pytest.raises(opgraft.Error, match=r"SiLU: CUDA: .*no code for this GPU \(sm_\d+\)"):
            opgraft.load(EXAMPLES / "silu.cu", architectures=[120]).SiLU(x)
