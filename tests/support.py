"""What the tests share."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import onnx
import onnx.parser
import onnx_ir as ir
import pytest
import torch
from onnx import helper
from packaging.version import Version
from torch.utils import _pytree as pytree

import onnxruntime
import opgraft
from opgraft.base.accuracy import error_bound, relative_error
from opgraft.graph.lower import lower
from opgraft.graph.single_node import single_node_model
from opgraft.pytorch.arguments import dense
from opgraft.pytorch.arrays import from_numpy, to_numpy
from opgraft.pytorch.export import AsModule
from opgraft.pytorch.oracle import deviation
from opgraft.runtimes import ort
from opgraft.runtimes.trt.package import load_package

ROOT = Path(__file__).parent.parent
EXAMPLES = ROOT / "examples"
# As in `make test-oldest`. 1.30 is the earliest release that is known to pass every test.
HAS_OLD_RUNTIME = Version(onnxruntime.__version__) < Version("1.30")

# Its dynamic_shapes are nested: ((for x, for y, ...),).
Lambda = AsModule


def assert_matches_oracle(op, result, *args, **attributes):
    """`attributes` are the schema's, as the reference takes them."""
    found = deviation(op, result, args, attributes)
    assert found.is_within_bound, f"{op.name} {attributes}: {found}"


def pytorchs_samples(name, device, dtype=torch.float32, variant=""):
    """The calls with which PyTorch tests that function of torch.nn.functional."""
    from torch.testing._internal.common_methods_invocations import op_db

    key = (f"nn.functional.{name}", variant)
    [info] = (each for each in op_db if (each.name, each.variant_test_name) == key)
    samples = list(info.reference_inputs(device, dtype))
    assert samples
    return samples


def channels_last(x):
    return dense(x, channels_last=True)


def unaligned(tensor):
    """The same values and strides, one element past an aligned address."""
    storage = tensor.new_empty(tensor.numel() + 1)
    return storage[1:].as_strided(tensor.shape, tensor.stride()).copy_(tensor)


def assert_as_exact_as(peer, result, *args, **kwargs):
    """Holds `result` against another project's op in float64, which it may err twice as much as."""

    def peer_in(dtype):
        cast = pytree.tree_map_only(
            torch.Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, (args, kwargs)
        )
        return to_numpy(peer(*cast[0], **cast[1]))

    exact = peer_in(torch.float64)
    own_error = relative_error(peer_in(torch.float32), exact)
    bound = error_bound(str(result.dtype).removeprefix("torch."), own_error)
    assert relative_error(to_numpy(result), exact) <= bound


class Launcher:
    def __init__(self, how):
        self.how = how
        self.device = "cpu" if how == "cpu" else "cuda"

    def __call__(self, function, *args, **kwargs):
        if self.how != "graph":
            return function(*args, **kwargs)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            result = function(*args, **kwargs)
        # A kernel that ran outside the graph, or not at all, leaves this in place.
        for output in pytree.tree_leaves(result):
            output.fill_(float("nan") if output.is_floating_point() else -1)
        graph.replay()
        torch.cuda.synchronize()
        return result


def plain_session(path, *libraries, optimized=True):
    """A session made without opgraft's help, with just these libraries."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    if not optimized:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    for library in libraries:
        options.register_custom_ops_library(os.fspath(library))
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def run_session(session, *tensors):
    names = [each.name for each in session.get_inputs()]
    arrays = ort.run(session, dict(zip(names, map(to_numpy, tensors), strict=True)))
    return from_numpy(arrays[0]) if len(arrays) == 1 else tuple(map(from_numpy, arrays))


def assert_standard_form_agrees(op, args, **attributes):
    """Runs the op's lowering on ONNX Runtime. `args` has a list for each size input."""
    tensors = [x for x in args if torch.is_tensor(x)]
    dtypes = [int(ir.DataType.from_numpy(to_numpy(torch.as_tensor(x)).dtype)) for x in args]
    shapes = [list(x.shape) if torch.is_tensor(x) else x for x in args]
    lower(model := single_node_model(op, dtypes, shapes, attributes))
    found = run_session(plain_session(ir.to_proto(model).SerializeToString()), *tensors)
    torch.testing.assert_close(found, op.torch_call(*args, **attributes), equal_nan=True)


def node_model(path, op_type, domain, inputs, outputs, opset=20, **attributes):
    """Writes a model of one node by hand. Inputs and outputs map names to (ONNX type, shape)."""

    def infos(tensors):
        return [
            helper.make_tensor_value_info(name, *each) for name, each in tensors.items() if name
        ]

    node = helper.make_node(op_type, inputs, outputs, "the_node", domain=domain, **attributes)
    graph = helper.make_graph([node], "test", infos(inputs), infos(outputs))
    imports = [
        helper.make_opsetid(name, version) for name, version in {domain: 1, "": opset}.items()
    ]
    onnx.save(helper.make_model(graph, opset_imports=imports, ir_version=10), path)
    return path


def graft_and_run(cli, path, op_type, domain, tensors, types=None, **attributes):
    """Grafts a model of one node, and gives its result with the reason for grafting.

    `types` are the outputs', as ONNX numbers them. By default there is one, like the first input.
    """
    kinds = [ir.DataType.from_numpy(to_numpy(each).dtype) for each in tensors]
    inputs = {
        f"x{i}": (kinds[i], [None] * (x.dim() - 1) + [x.shape[-1]]) for i, x in enumerate(tensors)
    }
    outputs = {f"y{i}": (kind, None) for i, kind in enumerate(types or kinds[:1])}
    opset = 13 if tensors[0].dtype == torch.bfloat16 else 11
    node_model(path, op_type, domain, inputs, outputs, opset, **attributes)
    [decision] = cli("graft", path, "-o", path)[1]["nodes"]
    assert decision["grafted"], decision["why"]
    return run_session(opgraft.session(path), *tensors), decision["why"]


def text_model(path, graph, opset=20, ir_version=10, domains=()):
    """Writes a model from ONNX's text syntax: a graph, and then any functions."""
    imports = ", ".join([f'"": {opset}', *(f'"{domain}": 1' for domain in domains)])
    header = f"<ir_version: {ir_version}, opset_import: [{imports}]>"
    onnx.save(onnx.parser.parse_model(header + graph), path)
    return path


def op_types(path):
    return [node.op_type for node in onnx.load(path).graph.node]


def tensorrt_file(name):
    """A file of the installed TensorRT wheels, or one from PYTHONPATH on a machine without them."""
    for folder in map(Path, [*sys.path, f"{sys.prefix}-tensorrt8"]):
        for file in (*folder.glob(f"tensorrt*/{name}"), *folder.glob(name)):
            return file
    pytest.skip(f"needs {name}")


def engine_of(function, args, dynamic=None, **options):
    """A TensorRT engine, built quickly. `dynamic` has the dynamic axes of each argument."""
    model = function if isinstance(function, torch.nn.Module) else Lambda(function)
    shapes = (dynamic,) if dynamic and isinstance(model, Lambda) else dynamic
    options = {"optimization_level": 0, **options}
    return opgraft.compile(model, args, "tensorrt", dynamic_shapes=shapes, **options)


def tensorrt_version():
    return load_package("tensorrt").version


def tensorrt_target():
    return "tensorrt:{}.{}".format(*tensorrt_version())


def run_python(code, *args, check=True, **environment):
    """In a new process. Keywords set environment variables."""
    result = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code), *map(str, args)],
        env={**os.environ, **{name: str(value) for name, value in environment.items()}},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result


# In the order of opgraft::Isa, each with the flags of /proc/cpuinfo that it needs.
ISA_FLAGS = {
    "baseline": set(),
    "avx2": {"avx2", "fma"},
    "avx512": {"avx2", "fma", "avx512bw", "avx512dq", "avx512vl"},
}


def isa_in_use():
    """Asks a kernel, whose library links the same dispatch code as the bundled one."""
    probe = opgraft.load(ROOT / "tests/isa_probe.cpp", cuda=False)
    return list(ISA_FLAGS)[probe.instruction_set(torch.zeros(1))]


def run_under_isa(isa, check, *args):
    """Calls a function of a test module in a process whose kernels use that instruction set."""
    if not ISA_FLAGS[isa] <= set(Path("/proc/cpuinfo").read_text().split()):
        pytest.skip(f"needs a CPU with {isa}")
    code = f"""
        import runpy, sys, support, torch
        used = support.isa_in_use()
        assert used == {isa!r}, "the kernels use " + used
        torch.manual_seed(0)
        runpy.run_path(sys.argv[1])["{check.__name__}"](*{args!r})
    """
    path = os.pathsep.join(sys.path)
    run_python(code, check.__code__.co_filename, OPGRAFT_CPU_ISA=isa, PYTHONPATH=path)
