"""TensorRT-RTX's real ONNX parser finds the plugin for a node and hands it the attributes."""

import re
import shutil
import subprocess

import numpy as np
import pytest
import torch
from onnx import TensorProto
from sample_ops import AWKWARD_ATTRIBUTES, EMPTY_ATTRIBUTES
from support import ROOT, Lambda, node_model, run_python, tensorrt_file

import opgraft
from opgraft import _core, ops
from opgraft.base.jit.toolchain import find_cxx
from opgraft.runtimes.fields import make_field

PARSE = """
    import sys
    import tensorrt_rtx as trt
    logger = trt.Logger(trt.Logger.ERROR)
    builder = trt.Builder(logger)
    assert builder.get_plugin_registry().load_library(sys.argv[1]) is not None
    network = builder.create_network(0)
    print("parsed", trt.OnnxParser(network, logger).parse_from_file(sys.argv[2]))
"""


@pytest.fixture(scope="module")
def parse(tmp_path_factory):
    """Gives the saved fields of the plugin that the parser made, or None, and the log."""
    tensorrt_file("libtensorrt_rtx.so.1")
    probe = tmp_path_factory.mktemp("probe") / "libprobe.so"
    source = ROOT / "tests/trt/parser_probe.cpp"
    subprocess.run(
        [
            find_cxx(),
            "-std=c++17",
            "-shared",
            "-fPIC",
            f"-I{ROOT / 'src'}",
            source,
            "-o",
            probe,
            "-ldl",
        ],
        check=True,
    )

    def run(model, library):
        result = run_python(PARSE, probe, model, PROBED_LIBRARY=library)
        saved = re.search(r"^saved (\w+)", result.stdout, re.MULTILINE)
        return saved and bytes.fromhex(saved[1]), result.stdout + result.stderr

    return run


def saved_directly(op, *fields):
    creator = _core.find_creator(str(op.library_path), op.name.qualified, str(op.name.version))
    return creator.create(fields).saved_fields[0].data


def exact_field(name, value):
    """In full width, as a C++ caller would give it."""
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        text = b"".join(item.encode() + b"\0" for item in value)
        return _core.Field(name, 6, len(text), text)
    return make_field(name, value if isinstance(value, str) else np.asarray(value) * 1)


@pytest.mark.parametrize("dynamo", [True, False], ids=["dynamo", "legacy"])
@pytest.mark.parametrize(
    "attributes", [AWKWARD_ATTRIBUTES, EMPTY_ATTRIBUTES], ids=["awkward", "empty"]
)
def test_attributes_arrive_exactly(samples, parse, tmp_path, dynamo, attributes):
    model = Lambda(lambda x: samples.echo(x, **attributes))
    torch.onnx.export(
        model, (torch.ones(2),), path := tmp_path / "m.onnx", dynamo=dynamo, verbose=False
    )
    expected = saved_directly(samples.echo, *(exact_field(*item) for item in attributes.items()))
    assert parse(path, samples.path)[0] == expected != saved_directly(samples.echo)


def test_the_plugin_wins_over_the_function_body(parse, tmp_path):
    model = Lambda(lambda x, grid: ops.grid_sample(x, grid, "nearest", "border", True))
    opgraft.export(
        model, (torch.ones(1, 2, 3, 4), torch.ones(1, 2, 2, 2)), path := tmp_path / "m.onnx"
    )
    fields = map(make_field, ("mode", "padding_mode", "align_corners"), ("nearest", "border", 1))
    assert parse(path, opgraft.library_path())[0] == saved_directly(ops.grid_sample, *fields)


def test_without_the_library_the_parser_takes_the_body(samples, parse, tmp_path):
    opgraft.export(Lambda(ops.silu), torch.ones(2, 3), path := tmp_path / "m.onnx")
    saved, log = parse(path, samples.path)
    assert saved is None
    assert "parsed True" in log


def test_weights_and_a_second_version(samples, parse, tmp_path):
    calls = [
        (samples.lookup, [torch.zeros(2, dtype=torch.int32)], "table", [0.5, 1e-3]),
        (samples.mix_v2, [torch.ones(2), torch.ones(2)], "weight", 0.3),
    ]
    for op, args, name, value in calls:
        model = Lambda(lambda *args, op=op, given={name: value}: op(*args, **given))
        torch.onnx.export(model, tuple(args), path := tmp_path / "m.onnx", dynamo=False)
        assert parse(path, samples.path)[0] == saved_directly(op, make_field(name, value))


def one_node(path, name="grid_sample", domain="opgraft", **attributes):
    inputs = {"x": (TensorProto.FLOAT, [1, 1, 2, 2]), "grid": (TensorProto.FLOAT, [1, 1, 1, 2])}
    attributes = {"plugin_namespace": domain, "plugin_version": "1", **attributes}
    return node_model(path, name, domain, inputs, {"y": (TensorProto.FLOAT, None)}, **attributes)


def test_a_wrong_attribute_reaches_the_applications_logger(parse, tmp_path):
    saved, log = parse(one_node(tmp_path / "m.onnx", mode="linear"), opgraft.library_path())
    assert saved is None
    assert re.search(r'\[E\].*opgraft::grid_sample: mode must be .*"bicubic", got "linear"', log)


@pytest.mark.slow
@pytest.mark.parametrize(
    "change", [{}, {"name": "grid_sampler"}, {"plugin_version": "2"}, {"domain": "other"}], ids=str
)
def test_the_doctor_agrees_with_the_parser_after_the_library_has_moved(parse, tmp_path, change):
    moved = shutil.copy(opgraft.library_path(), tmp_path / "libmoved.so")
    model = one_node(tmp_path / "m.onnx", **change)
    code = "import sys; from opgraft.cli import main; sys.exit(main(sys.argv[1:]))"
    doctor = run_python(code, "doctor", model, "--library", moved, check=False)
    assert "TensorRT-RTX 1.7 registry" in doctor.stdout
    assert doctor.returncode == (1 if change else 0)
    assert (parse(model, moved)[0] is None) == bool(change)
