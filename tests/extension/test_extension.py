"""`from_extension`, on one extension with many kinds of binding and a default-stream kernel."""

import functools
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from support import Lambda, Launcher, engine_of, run_python, run_session

import opgraft
from opgraft.base.jit import cache
from opgraft.extension import building, cuda_calls
from opgraft.extension.detection import includes_extension
from opgraft.plugin import Plugin
from opgraft.pytorch.libtorch import has_cuda, libtorch_options

HERE = Path(__file__).parent
SOURCES = [HERE / "bindings.cpp", *([HERE / "legacy_kernels.cu"] if has_cuda() else [])]
X = torch.arange(-5.0, 7.0).reshape(3, 4)
BUILD = {"flags": ["-O0", "-std=c++17"], "nvcc_flags": ["-std=c++17"]}
needs_the_build = pytest.mark.slow


def make(function, args, name, **options):
    return opgraft.from_extension(
        SOURCES, function, args, name=f"bound::{name}", **BUILD, **options
    )


@functools.cache
def increment(default_stream=None):
    options = {"shape": lambda x: x.shape, "reference": lambda x: x + 1}
    name = f"increment_{default_stream}"
    return make("slow_increment", [X], name, default_stream=default_stream, **options)


@pytest.fixture(scope="module")
def largest():
    return make("largest", (X, 1), "largest", shape=lambda x, axis: [x.shape[:1]] * 2)


@needs_the_build
def test_each_kind_of_binding_can_be_called(largest):
    module = largest.extension
    assert torch.equal(module.shift(X, 2), X + 2)
    assert torch.equal(module.shift(X, X), X - X)
    assert torch.equal(module.combine([X, X])[0], 4 * X.sum(0))
    [y] = module.combine([X, X], X, [1], 1, mode=1, sign="-", keep=True, dtype=torch.int32)
    assert y.dtype == torch.int32
    assert y.tolist() == [[6], [-6], [-18]]
    for triple in (module.inner.triple, module.triple, module["older::ninefold"]):
        assert torch.equal(triple(X), 3 * X)
    assert torch.equal(module.bindings.ninefold(X), 9 * X)
    with pytest.raises(AttributeError, match="bindings::ninefold and older::ninefold"):
        module.ninefold(X)
    assert not hasattr(torch.ops.bindings, "triple")  # The extension itself can still be loaded.
    with pytest.raises(RuntimeError, match="does not fit the extension's argument of type int"):
        module.row_sums(2**40, 1, X, X)
    with pytest.raises(AttributeError, match=r"count cannot be called.*Counter"):
        module.count()


@needs_the_build
def test_exit_and_assert_raise_errors(largest):
    with pytest.raises(RuntimeError, match=r"called exit\(2\)"):
        largest.extension.find_positives(X, X)
    with pytest.raises(RuntimeError, match=r"bindings.cpp:\d+: the assertion failed: found.numel"):
        largest.extension.find_positives(X[0], X)


@needs_the_build
def test_calls_take_turns_as_under_pythons_lock(largest):
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(lambda _: largest.extension.next_number(), range(12)))) == 12


@needs_the_build
def test_several_outputs_with_dynamic_shapes_in_onnx_runtime(largest, tmp_path):
    assert opgraft.verify(largest, choices={"axis": [1]}, extents=(1, 9), rounds=1).passed
    dynamic = [({0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC},)]
    opgraft.export(Lambda(lambda x: largest(x, 1)), (X,), path := tmp_path / "m.onnx", dynamic)
    x = torch.randn(5, 7)
    torch.testing.assert_close(largest(x, 1), (tuple(x.max(1)), None))
    for got, wanted in zip(run_session(opgraft.session(path), x), x.max(1), strict=True):
        assert torch.equal(got, wanted)
    with pytest.raises(opgraft.Error, match=r"has the shape \[7\], but shape= gives \[5\]"):
        largest(x, axis=0)
    with pytest.raises(opgraft.Error, match=r"opgraft\.backward"):
        largest(x.requires_grad_(), 1)[0][0].sum().backward()
    with pytest.raises(opgraft.Error, match=r"opgraft\.backward"):
        largest.extension.transposed(x).sum().backward()


@needs_the_build
def test_the_library_holds_the_extension_and_needs_no_python(largest, tmp_path):
    needed = subprocess.check_output(["ldd", "-r", largest.library_path], text=True)
    assert "libtorch_cpu" in needed
    assert "libtorch_python" not in needed
    assert "undefined symbol" not in needed
    (copy := tmp_path / "libcopy.so").write_bytes(largest.library_path.read_bytes())
    code = f"""import opgraft, torch
print(opgraft.load({str(copy)!r}).largest(torch.eye(2))[1].tolist())
print(sum("libextension" in line for line in open("/proc/self/maps")))"""
    assert run_python(code).stdout.splitlines() == ["[0, 1]", "0"]


@needs_the_build
def test_a_python_function_allocates_what_the_extension_fills():
    def row_means(extension, x, gain):
        sums = x.new_zeros(x.shape[0])
        extension.row_sums(*x.shape, x, sums)
        extension.scale_(sums, by=gain)
        [total] = extension.combine([x, x], axes=[1], gain=gain, sign="-", dtype=torch.float32)
        (absent, doubled), _, first = extension.buffered(x, None, (2, 1))
        *_, second = extension.buffered(x, x, [1, 5])
        assert absent is None
        return sums / x.shape[1], total, doubled, first, second

    shape = {"combine": lambda xs: xs[0].shape[:1], "buffered": lambda x: [None, x.shape, [1]]}
    # The example sums to 0, so there it does not matter that only the op copies the buffer.
    op, x = make(row_means, (X - X.mean(), 2.0), "means", shape=shape), torch.randn(6, 2)
    sums = (x.sum()[None], 5 * x.sum()[None])
    torch.testing.assert_close(op(x, gain=3.0), (3 * x.mean(1), -6 * x.sum(1), 2 * x, *sums))


@needs_the_build
def test_verify_keeps_sizes_equal_that_the_rule_does_not_compare():
    op = make("shift", (X, X[0]), "shift", shape=lambda x, by: x.shape)
    assert opgraft.verify(op, extents=(2, 9), rounds=1).passed


@needs_the_build
def test_without_a_shape_rule_other_shapes_are_refused():
    op = make("transposed", X, "transposed")
    assert torch.equal(op(2 * X), 2 * X.t())
    with pytest.raises(opgraft.Error, match="bound::transposed"):
        op(torch.ones(4, 3))


@needs_the_build
def test_sizes_that_depend_on_the_data(device):
    def positives(extension, x):
        found = x.new_empty(x.shape[0], dtype=torch.int64, device="cpu")
        count = extension.find_positives(x, found)
        return extension.positives(x), found[:count].to(x.device)

    options = {"shape": lambda x: [None], "bound": lambda x: x.numel()}
    op = make(positives, X[1].to(device), "positives", **options)
    values, indices = op(torch.tensor([4.0, -1, 0, 7, 8], device=device))
    assert (values.tolist(), indices.tolist()) == ([4, 7, 8], [0, 3, 4])


@pytest.mark.gpu
def test_a_host_tensor_is_not_moved_to_the_gpu_unnoticed():
    def positives(extension, x):
        found = torch.empty(x.shape[0], dtype=torch.int64)
        return found[: extension.find_positives(x, found)].to(x.device)

    with pytest.raises(opgraft.Error, match="got a tensor on the CPU in the example"):
        make(positives, X[1].cuda(), "moved", bound=4, devices=["cuda"])


def add_twice(extension, x):
    total = torch.zeros_like(x)
    extension.add_into(extension.add_into(total, x), x)
    return total


@needs_the_build
@pytest.mark.parametrize(
    ("function", "args", "options", "message"),
    [
        ("missing", [X], {}, "no function 'missing'. It has .*row_sums"),
        ("shift", [X, "a"], {}, r"has shift\(Tensor arg0, int arg1\).* got \(Tensor, str\)"),
        ("row_sums", [3, 4, X, torch.zeros(3)], {}, "returns no tensor. Pass a Python function"),
        ("largest", [X, 5], {"devices": ["cpu"]}, "the example fails: .*out of range"),
        ("transposed", [X], {"shape": lambda x: x.shape}, r"4, 3\], but shape= .*\[3, 4\]"),
        ("transposed", [X], {"shape": lambda x: 3}, "a shape or a tensor for each result"),
        (lambda m, x, y: [m.row_sums(3, 4, x, y), y][1], [X, X[:, 0]], {}, "writes to .* input 1"),
        (lambda m, x: x if m.buffered(x, x, [1, 1])[1] else -x, [X], {}, "only tensors and int"),
        ("transposed", [X], {"shape": {"transpose": len}}, "no function 'transpose'"),
        ("clear", [X], {}, "also writes to x"),
        ("add_into", [X, 0 * X], {}, "writes to the op's input 0"),
        (add_twice, [X], {}, "differs from the function on the example"),
    ],
)
def test_mistakes_are_named(function, args, options, message):
    with pytest.raises(opgraft.Error, match=message):
        make(function, args, "mistake", **options)


@needs_the_build
@pytest.mark.skipif(not has_cuda(), reason="needs nvcc and a CUDA build of PyTorch")
def test_an_extension_for_cuda_alone_builds_from_an_example_on_the_cpu():
    assert increment().schema.devices == ["cuda"]
    with pytest.raises(RuntimeError, match="calls CUDA, but its tensors are on the CPU"):
        increment().extension.slow_increment(X)
    with pytest.raises(RuntimeError, match=r"legacy_kernels.cu:\d+: the assertion failed"):
        increment().extension.slow_increment(torch.ones(13))


@pytest.mark.gpu
@pytest.mark.parametrize("default_stream", [None, True])
def test_default_stream_kernels_keep_their_order_on_another_stream(default_stream):
    op = increment(default_stream)
    with torch.cuda.stream(torch.cuda.Stream()):
        for call in (op, op.extension.slow_increment):
            x = torch.zeros(3, 1000, device="cuda")
            for _ in range(5):
                torch.cuda._sleep(1_000_000)
                x = call(2 * x)
            assert x.eq(31).all()
            assert call(x[:0]).shape == (0, 1000)


@pytest.mark.gpu
def test_redirected_launches_are_captured_and_others_are_refused():
    x, graph = torch.zeros(3, 4, device="cuda"), torch.cuda.CUDAGraph()
    increment()(x)
    increment(True)(x)
    with torch.cuda.graph(graph):
        y = increment()(x)
        with pytest.raises(opgraft.Error, match=r"default_stream=True.*cannot capture"):
            increment(True)(x)
    x.fill_(4)
    graph.replay()
    assert y.eq(5).all()


@pytest.mark.tensorrt
def test_an_engines_graph_keeps_the_temporaries_of_an_extension(caplog):
    x = torch.zeros(3, 2**18, device="cuda")
    engine = engine_of(increment(), (x,), cuda_graphs=True)
    engine(x)
    torch.cuda.empty_cache()
    others = [torch.full_like(x, 7) for _ in range(8)]
    assert engine(x + 1).eq(2).all()
    assert all(each.eq(7).all() for each in others)
    assert "without CUDA graphs" not in caplog.text


@pytest.mark.nvcc
@pytest.mark.slow
def test_a_device_guard_does_not_count_as_work_on_the_default_stream(tmp_path):
    (source := tmp_path / "guarded.cpp").write_text("""#include <c10/cuda/CUDAGuard.h>
        void guarded(c10::Stream stream, cudaEvent_t event) {
          c10::cuda::OptionalCUDAStreamGuard guard;
          guard.reset_stream(stream);
          cudaEventRecord(event);
        }""")
    objects = cache.build_objects([source], **libtorch_options())
    called = cuda_calls.called_symbols(objects, cuda_calls.imported_symbols(objects))
    assert cuda_calls.default_stream_calls(called) == ["cudaEventRecord"]


def test_calls_that_may_use_the_default_stream_are_found():
    harmless = ["__cudaPushCallConfiguration", "cudaMemset", "cudaGetLastError", "cublasSgemm_v2"]
    found = ["cuLaunchKernel", "cublasCreate_v2", "cudaEventRecord", "cudaMemcpy", "cufftPlan1d"]
    assert cuda_calls.default_stream_calls([*harmless, "cursor", *found]) == found
    assert cuda_calls.cuda_libraries([*harmless, *found]) == ["cublas", "cufft"]
    wrappers = (Path(cuda_calls.__file__).parent / "native/streams.cpp").read_text()
    assert all(f"__wrap_{name}(" in wrappers for name in cuda_calls.REDIRECTED)


@pytest.mark.parametrize(
    ("sources", "options", "message"),
    [
        ([__file__], {}, r"\.cpp and \.cu files"),
        (SOURCES, {"extra_cflags": ["-O2"]}, "options are include_dirs, flags, .* extra_cflags"),
        (SOURCES, {"devices": "cuda"}, "devices must list"),
        (SOURCES, {"shape": [3, 4]}, "shape must be a Python function"),
    ],
)
def test_wrong_arguments_are_refused_before_compiling(sources, options, message):
    with pytest.raises(opgraft.Error, match=message):
        opgraft.from_extension(sources, "shift", [X, 1], name="bound::wrong", **options)


def test_names_that_two_libraries_would_register_are_refused(tmp_path):
    (source := tmp_path / "classes.cpp").write_text('auto x = torch::class_<Stack>("a", "Stack");')
    constructor = "_ZN5torch6detail10class_baseC2ERKNSt7__cxx1112basic_string"
    for symbol, message in ((constructor, "m.class_"), ("aoti_torch_library_def", "STABLE")):
        with pytest.raises(opgraft.Error, match=message):
            building._refuse_global_registrations([source], {symbol})
    building._refuse_global_registrations(SOURCES, {constructor})


def test_an_extension_is_found_behind_other_includes(tmp_path):
    (tmp_path / "sub").mkdir()
    (source := tmp_path / "plugin.cpp").write_text('#include <vector>\n#include "ops.cpp"')
    (tmp_path / "sub/ops.cpp").write_text('#include "ops.h"\n// #include <torch/extension.h>')
    (header := tmp_path / "sub/ops.h").write_text('#include "ops.cpp"')
    assert not includes_extension(source, [tmp_path / "sub"])
    header.write_text("  # include <torch/extension.h>")
    assert includes_extension(source, [tmp_path / "sub"])


@pytest.mark.gpu
@pytest.mark.slow
def test_a_plugin_includes_an_extension():
    plugin = Plugin(
        "nine_and_one",
        extra_src=f'#include <torch/extension.h>\n#include "{SOURCES[0]}"',
        sources=SOURCES[1:],
        forward="""const at::Tensor& x = input_tensors[0];
            output_tensors[0] = x.is_cuda() ? slow_increment(9 * x) : ninefold(x) + 1;""",
    )
    op, attributes = plugin.bind([X], [X])
    assert torch.equal(op([X], **attributes), 9 * X + 1)
    with torch.cuda.stream(torch.cuda.Stream()):
        x = X.cuda()
        assert torch.equal(op([x], **attributes), 9 * x + 1)
    assert torch.equal(Launcher("graph")(op, [x], **attributes), 9 * x + 1)
