"""Plugins that are built. ATen's headers are slow to compile, so each has many jobs."""

import json
import subprocess

import pytest
import torch
from filelock import FileLock
from support import Lambda
from torch.nn import functional

import opgraft
from opgraft.plugin import Plugin
from opgraft.pytorch.hosted import HostedOp
from opgraft.torch2trt import tensorrt_converter, torch2trt

# Each snippet is compiled against ATen's headers, which takes most of a minute.
pytestmark = pytest.mark.slow

PROBE_PROTO = """
    int32 small = 1 [default = -7];
    uint64 huge = 2;
    double real = 3;
    optional string text = 4 [default = "a\\"b"];
    bytes blob = 5;
    repeated float weights = 6;
    repeated string words = 7;
    repeated bool flags = 8;
    string class = 9;
"""
# Gives its input times `real`, and a description of everything that it has seen.
PROBE_FORWARD = """
    at::mul_out(output_tensors[0], input_tensors[0].index_select(0, input_tensors[1]), msg.real());
    std::ostringstream seen;
    seen << msg.small() << '|' << msg.huge() << '|' << msg.has_text() << msg.text() << '|'
         << msg.blob() << '|' << msg.weights_size() << '|' << msg.class_() << '|';
    for (const std::string& word : msg.words()) seen << word << ',';
    for (int i = 0; i < msg.flags_size(); ++i) seen << msg.flags(i);
    seen << '|' << msg.weights(0) << '|' << doubled << '|' << from_library() << '|' << GREETING;
    std::string text = seen.str();
    text.resize(200, ' ');
    output_tensors[1].copy_(at::from_blob(text.data(), {200}, at::kByte));
"""
DESCRIPTION = torch.zeros(200, dtype=torch.uint8)


@pytest.fixture(scope="session")
def probe(shared_folder):
    folder = shared_folder / "a b'c"
    with FileLock(shared_folder / "probe.lock"):
        if not folder.exists():
            folder.mkdir()
            (folder / "helper.h").write_text("int from_library();")
            (folder / "helper.cpp").write_text("int from_library() { return 42; }")
            command = ["g++", "-shared", "-fPIC", "helper.cpp", "-o", "libhelper.so"]
            subprocess.run(command, cwd=folder, check=True)
    return Plugin(
        "probe",
        PROBE_FORWARD,
        setup="doubled = 2 * msg.small();",
        members="int doubled = 0;",
        proto=PROBE_PROTO,
        extra_src='#include <sstream>\r\n#include "helper.h"',
        extra_include_dirs=[folder],
        extra_library_dirs=[folder],
        extra_libraries=["helper"],
        cflags="""-DGREETING='"good day"'""",
        directory=folder / "made here",
        shape="output_shapes[0] = {input_shapes[1][0], input_shapes[0][1]};"
        "output_shapes[1] = {200};",
        dtypes=[torch.float32, torch.bfloat16],
        namespace="acme",
    )


def described(output):
    return bytes(output.tolist()).rstrip(b" ")


def test_the_snippet_sees_every_kind_of_field(probe, device):
    x, index = torch.randn(4, 3, device=device), torch.tensor([3, 0], device=device)
    fields = {"small": 5, "huge": 2**64 - 1, "real": 0.1, "text": '"); abort(); //\n\\ é $x'}
    fields |= {"blob": b"\0\xff\n", "weights": [0.5, 2], "words": ["a,b", "", '"']}
    fields |= {"flags": [True, False], "class": "k"}
    op, attributes = probe.bind([x, index], [x[:2], DESCRIPTION], **fields)
    y, description = op(x, index, **attributes)
    assert str(op.name) == "acme::probe_t_i64_to_t_u8"
    assert torch.equal(y, x[index] * 0.1)
    assert described(description) == (
        f"5|{2**64 - 1}|1{fields['text']}|".encode() + b'\0\xff\n|2|k|a,b,,",10|0.5|10|42|good day'
    )


def test_a_field_given_as_none_keeps_its_default(probe):
    x, index = torch.ones(1, 1, dtype=torch.bfloat16), torch.tensor([0])
    op, attributes = probe.bind([x, index], [x, DESCRIPTION], small=None, text=None, weights=[1])
    assert described(op(x, index, **attributes)[1]) == b'-7|0|0a"b||1|||1|-14|42|good day'


def test_the_source_is_left_in_the_directory(probe):
    x, index = torch.ones(1, 1), torch.tensor([0])
    probe.bind([x, index], [x, DESCRIPTION])
    assert PROBE_FORWARD in (probe.directory / "probe_t_i64_to_t_u8.cpp").read_text()
    assert (probe.directory / probe.build().path.name).is_file()


def test_a_shape_rule_gives_dynamic_shapes_and_fields_stay_data(probe):
    awkward = "\"\n\\n' é"

    @tensorrt_converter("torch.index_select")
    def convert(ctx):
        x, _, index = ctx.method_args
        outputs = [ctx.method_return, DESCRIPTION.clone()]
        probe.add_to_network(ctx.network, [x, index], outputs, real=3, text=awkward, weights=[0])

    model = Lambda(lambda x, index: torch.index_select(x, 0, index) + 1)
    example = [torch.randn(4, 3), torch.tensor([3, 0])]
    converted = torch2trt(model, example, min_shapes=[[2, 1], [1]], max_shapes=[[9, 9], [9]])
    x, index = torch.randn(7, 5), torch.tensor([6, 1, 1])
    assert torch.equal(converted(x, index), x[index] * 3 + 1)
    state = converted.state_dict()
    assert awkward.encode() in state["engine"].numpy().tobytes()
    assert json.loads(state["opgraft"])["ops"][0]["library"] == "libprobe_t_i64_to_t_u8.so"


def test_errors_in_a_snippet_come_back_with_their_text(probe):
    x, index = torch.ones(2, 2), torch.tensor([5])
    op, attributes = probe.bind([x, index], [x[:1], DESCRIPTION])
    with pytest.raises(opgraft.Error, match=r"acme::probe.*index out of range"):
        op(x, index, **attributes)
    with pytest.raises(opgraft.Error, match="the field weights has 0 items, got the index 0"):
        op(x, index * 0, **attributes)
    with pytest.raises(opgraft.Error, match=r"must give output 0 the example's shape \[2, 2\]"):
        probe.bind([x, index], [x, DESCRIPTION])


def test_an_edit_runs_in_the_same_process(resize):
    x = torch.tensor([[[[1.0, 3]]]])
    model = Lambda(lambda x: functional.interpolate(x, 1, mode="area"))
    before = torch2trt(model, [x])
    resize.forward += "y.mul_(5);"
    assert (torch2trt(model, [x])(x).item(), before(x).item()) == (10, 2)
    op, attributes = resize.bind([x], [model(x)], size=[1, 1], mode="area")
    assert op([x], **attributes).item() == 10


def test_build_takes_the_cache_and_rebuild_compiles(monkeypatch, resize):
    resize.build()

    def refuse(*_):
        raise opgraft.BuildError("the compiler was called")

    monkeypatch.setattr("opgraft.base.jit.cache.run_recipe", refuse)
    resize.build()
    with pytest.raises(opgraft.BuildError, match="the compiler was called"):
        resize.rebuild()


def test_a_compiler_error_points_at_the_snippets_line():
    plugin = Plugin("broken", "\nauto x = input_tensors[0];\n  x.no_such_method();\n")
    with pytest.raises(opgraft.BuildError, match=r"broken\.forward:3:.*\n  3 \| x\.no_such_method"):
        plugin.build()


def on_a_busy_side_stream(hosted, x):
    """The input is ready only late on that stream, so work on any other would read zeros."""
    stream, late = torch.cuda.Stream(), torch.zeros_like(x)
    hosted([late])
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(100_000_000)
        result = hosted([late.copy_(x)])
    stream.synchronize()
    return result


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic", "area"])
def test_aten_runs_on_the_plugins_stream(resize, mode, dtype):
    x = torch.randn(2, 3, 17, 20, device="cuda", dtype=dtype)
    expected = functional.interpolate(x, (9, 31), mode=mode)
    op, attributes = resize.bind([x], [expected], size=[9, 31], mode=mode)
    assert torch.equal(on_a_busy_side_stream(HostedOp(op, [[[x]]], attributes), x), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_kernel_of_its_own(dtype):
    plugin = Plugin(
        "shift",
        extra_src="""
        template <class T>
        __global__ void add(const T* x, const float* amount, T* y, int64_t count) {
          const int64_t i = blockIdx.x * int64_t{blockDim.x} + threadIdx.x;
          if (i < count) y[i] = float(x[i]) + *amount;
        }""",
        members="at::Tensor amount;",
        setup="amount = at::full({}, msg.amount(), at::device(device));",
        forward="""
        const at::Tensor &x = input_tensors[0], &y = output_tensors[0];
        AT_DISPATCH_FLOATING_TYPES_AND_HALF(x.scalar_type(), "shift", [&] {
          add<<<(x.numel() + 255) / 256, 256, 0, stream>>>(
              x.data_ptr<scalar_t>(), amount.data_ptr<float>(), y.data_ptr<scalar_t>(), x.numel());
        });""",
        proto="float amount = 1;",
        shape="output_shapes[0] = input_shapes[0];",
    )
    small, large = (torch.randn(n, 77, device="cuda", dtype=dtype) for n in (1, 30))
    op, attributes = plugin.bind([small], [small], amount=0.5)
    hosted = HostedOp(op, [[[small]], [[large]]], attributes)
    for x in (large, small):
        assert torch.equal(on_a_busy_side_stream(hosted, x), x + 0.5)
