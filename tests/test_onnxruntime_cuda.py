"""ONNX Runtime's CUDA provider: the adapter, and opgraft.compile on CUDA tensors."""

import pickle
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from onnx import TensorProto
from support import Lambda, node_model, run_python, run_session
from torch.export import Dim

import onnxruntime
import opgraft
from opgraft import ops
from opgraft.runtimes import ort, ort_tensorrt

pytestmark = pytest.mark.ort_cuda
FLOAT, INT32 = TensorProto.FLOAT, TensorProto.INT32


def compiled(function, args, dynamic=None):
    shapes = dynamic and (dynamic,)
    return opgraft.compile(Lambda(function), args, "onnxruntime", dynamic_shapes=shapes)


def vector_model(folder, name):
    outputs = {"y": (FLOAT, None), "n": (INT32, None)}
    return node_model(folder / "m.onnx", name, "test", {"x": (FLOAT, ["length"])}, outputs)


@pytest.mark.parametrize("name", ["reverse", "positives"])
def test_eight_threads_on_one_session(samples, tmp_path, name):
    """Both ops use scratch memory, which a concurrent run must not get."""
    session = opgraft.session(vector_model(tmp_path, name))
    assert session.get_providers()[0] == ort.CUDA_PROVIDER
    length = 1 << 20 if name == "reverse" else 500
    inputs = [torch.randn(length + index) for index in range(16)]
    with ThreadPoolExecutor(8) as pool:
        results = pool.map(lambda x: run_session(session, x)[0], inputs * 20)
        for x, y in zip(inputs * 20, results, strict=True):
            assert torch.equal(y, x.flip(0) if name == "reverse" else x[x > 0])


def test_a_size_that_depends_on_data_cannot_be_captured(samples, tmp_path):
    providers = [(ort.CUDA_PROVIDER, {"enable_cuda_graph": 1})]
    session = opgraft.session(
        vector_model(tmp_path, "positives"), providers=providers, options=ort.quiet_options()
    )
    binding = session.io_binding()
    binding.bind_ortvalue_input(
        "x", onnxruntime.OrtValue.ortvalue_from_numpy(torch.ones(4).numpy(), "cuda")
    )
    for name in ("y", "n"):
        binding.bind_output(name, "cuda")
    with pytest.raises(Exception, match=r"size of kept depends on the data.*enable_cuda_graph"):
        for _ in range(4):
            session.run_with_iobinding(binding)


def test_tensors_stay_on_the_gpu(dtype):
    def function(x):
        return ops.interpolate(ops.silu(x), scale_factor=2.0), ops.silu(x)

    module = compiled(function, torch.ones(2, 3, 4, 5, dtype=dtype).cuda(), ({0: Dim("n")},))
    for each in (module, pickle.loads(pickle.dumps(module))):
        for batch in (2, 7, 2, 0, 7, 0):
            x = torch.randn(batch, 3, 5, 4, dtype=dtype).cuda().transpose(2, 3)
            torch.testing.assert_close(each(x), function(x))
    torch.testing.assert_close(module(x.cpu()), function(x.cpu()))


# Each Concat of many unequal parts takes pinned memory in each run.
JOINS = """
    import gc, os, torch, opgraft

    class Joins(torch.nn.Module):
        def forward(self, a, b):
            for _ in range(10):
                a = torch.cat([a, b] * 20, 1)[:, 1::3][:, :3] + 1
            return a

    a, b = torch.randn(4, 3).cuda(), torch.randn(4, 5).cuda()
    module = opgraft.compile(Joins(), (a, b), "onnxruntime")
"""


def test_a_module_can_be_dropped_while_it_runs():
    run_python(JOINS + """
    import pickle
    saved = pickle.dumps(module)
    for _ in range(10):
        module = pickle.loads(saved)
        module(a, b)
        torch.cuda._sleep(100_000_000)
        y = module(a, b)
        del module
        gc.collect()
        assert torch.equal(y, Joins()(a, b))
    """)  # fmt: skip


def test_many_calls_take_no_more_memory_than_a_few():
    run_python(JOINS + """
    def resident_bytes_after(calls):
        for _ in range(calls):
            module(a, b)
        torch.cuda.synchronize()
        return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    few, many = resident_bytes_after(1000), resident_bytes_after(5000)
    assert many - few < 40e6, many - few
    """)  # fmt: skip


def test_a_failed_run_is_an_error_and_the_next_one_works():
    x, free = torch.randn(4, 3).cuda(), {0: torch.export.Dim("n")}
    module = opgraft.compile(
        Lambda(torch.add), (x, x + 1), "onnxruntime", dynamic_shapes=((free, free),)
    )
    with pytest.raises(opgraft.Error):
        module(x, x[:3])
    torch.testing.assert_close(module(x, x), 2 * x)


def test_a_call_does_not_wait_for_the_gpu():
    module = compiled(ops.silu, x := torch.randn(1 << 20).cuda())
    module(x), module(x)
    torch.cuda.synchronize()
    torch.cuda._sleep(2_000_000_000)
    start = time.perf_counter()
    y = module(x)
    returned = time.perf_counter() - start
    torch.cuda.synchronize()
    assert returned < (time.perf_counter() - start) / 4
    assert torch.equal(y, ops.silu(x))


def test_eight_threads_each_in_the_order_of_its_stream(samples):
    matrix = torch.randn(1024, 1024, device="cuda")
    module = compiled(lambda x: samples.reverse(x)[0], matrix.flatten())
    torch.cuda.synchronize()

    def agrees(thread):
        with torch.cuda.stream(torch.cuda.Stream() if thread else None):
            wrong = torch.zeros((), dtype=torch.bool, device="cuda")
            for step in range(100):
                x = ((matrix + thread + step) @ matrix).flatten()
                wrong |= (module(x) != x.flip(0)).any()
            return not wrong.item()

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(agrees, range(8)))


def test_outputs_whose_size_depends_on_data(samples):
    def function(x):
        return samples.positives(x)[0] * 2

    module = compiled(function, torch.randn(50).cuda())
    for shift in (0, 1, -10, 0):
        x = torch.randn(50).cuda() + shift
        torch.testing.assert_close(module(x), function(x))


def test_an_input_that_a_cpu_kernel_reads_on_a_side_stream():
    module = compiled(lambda x: torch.linalg.det(x) + 1, torch.eye(3).cuda())
    with torch.cuda.stream(torch.cuda.Stream()):
        for scale in (1, 2, 3):
            x = torch.eye(3, device="cuda")
            torch.cuda._sleep(100_000_000)
            assert module(x.mul_(scale)).item() == pytest.approx(scale**3 + 1)


def test_the_tensorrt_provider_runs_a_plugin_or_says_why_not(tmp_path):
    path = node_model(
        tmp_path / "m.onnx", "silu", "opgraft", {"x": (FLOAT, [2])}, {"y": (FLOAT, None)}
    )
    if ort_tensorrt.why_no_plugins():
        with pytest.raises(
            opgraft.Error, match=r"needs libnvinfer\.so|only from ONNX Runtime 1\.22"
        ):
            opgraft.session(path, providers=[ort.TENSORRT_PROVIDER])
    else:
        session = opgraft.session(path, providers=[ort.TENSORRT_PROVIDER])
        torch.testing.assert_close(run_session(session, x := torch.randn(2)), ops.silu(x))
