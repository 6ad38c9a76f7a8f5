"""ONNX files from both exporters and from opgraft.export, run in ONNX Runtime."""

import itertools
import json
import logging
import sys
import warnings

import onnx
import pytest
import torch
from sample_ops import AWKWARD_ATTRIBUTES, CASES, EMPTY_ATTRIBUTES, make_call
from support import EXAMPLES, Lambda, assert_matches_oracle, op_types, plain_session, run_session
from torch.export import Dim
from torch.utils import _pytree as pytree

import opgraft
from opgraft import ops
from opgraft.pytorch.arguments import tensors_in

both_exporters = pytest.mark.parametrize("dynamo", [True, False], ids=["dynamo", "legacy"])


def export_plainly(function, args, path, dynamo):
    """With every axis dynamic that can be."""
    names = [f"input{index}" for index in range(len(args))]
    if dynamo:
        shapes = {"dynamic_shapes": (tuple(dict.fromkeys(range(x.dim()), Dim.AUTO) for x in args),)}
    else:
        shapes = {
            "dynamic_axes": {
                name: {axis: f"{name}_{axis}" for axis in range(x.dim())}
                for name, x in zip(names, args, strict=True)
            }
        }
    model = function if isinstance(function, torch.nn.Module) else Lambda(function)
    torch.onnx.export(
        model, tuple(args), path, input_names=names, dynamo=dynamo, verbose=False, **shapes
    )
    return path


def as_function(op, args, attributes):
    """The call as a function of its tensors alone."""

    def function(*tensors):
        remaining = iter(tensors)
        return op(
            *pytree.tree_map_only(torch.Tensor, lambda _: next(remaining), args), **attributes
        )

    return function


@both_exporters
@pytest.mark.parametrize("case", CASES)
def test_each_feature_is_one_node_that_runs_at_another_size(samples, tmp_path, dynamo, case):
    name, args, attributes = make_call(case)
    op = getattr(samples, name)
    path = export_plainly(
        as_function(op, args, attributes), tensors_in(args), tmp_path / "m.onnx", dynamo
    )
    assert [each for each in op_types(path) if each != "Constant"] == [op.name.name]
    onnx.checker.check_model(path, full_check=True)

    args = args if case == "size input" else make_call(case, n=8)[1]
    result = run_session(plain_session(path, samples.path), *tensors_in(args))
    assert_matches_oracle(op, result, *args, **attributes)


@pytest.mark.slow
@pytest.mark.parametrize(
    "case", ["weights", "middle omitted", "variadic", "size input", "data-dependent"]
)
def test_each_feature_has_a_function_body(samples, tmp_path, case):
    name, args, attributes = make_call(case)
    op = getattr(samples, name)
    opgraft.export(Lambda(as_function(op, args, attributes)), tensors_in(args), tmp_path / "m.onnx")
    result = run_session(plain_session(tmp_path / "m.onnx"), *tensors_in(args))
    assert_matches_oracle(op, result, *args, **attributes)


@both_exporters
def test_a_size_follows_another_tensors_shape(samples, tmp_path, dynamo):
    def function(x, like):
        return samples.tile(x, [like.shape[0] + 1, 4])

    path = export_plainly(function, [torch.randn(2, 3), torch.ones(5)], tmp_path / "m.onnx", dynamo)
    args = (torch.randn(3, 2), torch.ones(8))
    assert torch.equal(run_session(opgraft.session(path), *args), function(*args))


@both_exporters
@pytest.mark.parametrize(
    "attributes", [{}, AWKWARD_ATTRIBUTES, EMPTY_ATTRIBUTES], ids=["defaults", "awkward", "empty"]
)
def test_attributes_are_spelled_out_and_arrive_exactly(samples, tmp_path, dynamo, attributes):
    x = torch.zeros(2)
    path = export_plainly(lambda x: samples.echo(x, **attributes), [x], tmp_path / "m.onnx", dynamo)
    [node] = onnx.load(path).graph.node
    names = [attribute.name for attribute in samples.echo.schema.attributes]
    assert {each.name for each in node.attribute} == {*names, "plugin_namespace", "plugin_version"}
    assert torch.equal(
        run_session(plain_session(path, samples.path), x), samples.echo(x, **attributes)
    )


@both_exporters
def test_one_node_per_call_and_the_declared_types(tmp_path, dynamo, dtype):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.before, self.after = torch.nn.Conv2d(3, 4, 1), torch.nn.Conv2d(4, 2, 1)

        def forward(self, *args):
            x, grid = args
            return self.after(ops.silu(ops.grid_sample(ops.silu(self.before(x)), grid)))

    args = [torch.randn(2, 3, 5, 7).to(dtype), torch.rand(2, 4, 6, 2)]
    path = export_plainly(Model().to(dtype).eval(), args, tmp_path / "m.onnx", dynamo)
    assert op_types(path) == ["Conv", "silu", "grid_sample", "silu", "Conv"]
    graph = onnx.load(path).graph
    types = {
        each.name: each.type.tensor_type.elem_type for each in (*graph.value_info, *graph.output)
    }
    wanted = {torch.float32: 1, torch.float16: 10, torch.bfloat16: 16}[dtype]
    assert [types[node.output[0]] for node in graph.node[1:]] == [wanted] * 4


def test_a_program_exported_beforehand(tmp_path):
    program = torch.export.export(Lambda(torch.ops.opgraft.silu), (torch.ones(3),))
    torch.onnx.export(program, (), tmp_path / "m.onnx", verbose=False)
    assert op_types(tmp_path / "m.onnx") == ["silu"]


def test_the_same_result_with_the_library_and_without(masked_pool, tmp_path):
    def function(x, grid, mask):
        y, count = masked_pool(ops.silu(x), mask)
        return ops.silu(ops.grid_sample(y, grid)), count

    def inputs(n, height, width):
        x = torch.randn(n, 3, height, width)
        return x, torch.rand(n, 4, 6, 2) * 2 - 1, (x[:, 0] > 0).int()

    free = Dim.DYNAMIC
    shapes = (({0: free, 2: free, 3: free}, {0: free}, {0: free, 1: free, 2: free}),)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*function body")
        opgraft.export(Lambda(function), inputs(2, 8, 10), path := tmp_path / "m.onnx", shapes)
    onnx.checker.check_model(path, full_check=True)
    needs = json.loads(
        {each.key: each.value for each in onnx.load(path).metadata_props}["opgraft.needs"]
    )
    assert needs["ops"][0] == {
        "domain": "demo",
        "name": "masked_pool",
        "version": 1,
        "library": "libmasked_pool.so",
    }
    for session in (opgraft.session(path), plain_session(path)):
        for args in (inputs(2, 8, 10), inputs(3, 9, 13), inputs(1, 1, 2)):
            torch.testing.assert_close(run_session(session, *args), function(*args))


def test_the_kernel_runs_where_it_is_loaded_and_the_body_elsewhere(samples, tmp_path, monkeypatch):
    monkeypatch.setattr(samples.mix, "reference", torch.sub)
    a, b = torch.randn(2, 4)
    opgraft.export(Lambda(samples.mix), (a, b), path := tmp_path / "m.onnx")
    assert torch.equal(run_session(opgraft.session(path), a, b), a + b)
    assert torch.equal(run_session(plain_session(path), a, b), a - b)


def test_where_no_one_body_fits_it_warns_and_lower_does_the_job(samples, tmp_path, cli):
    def function(a, b):
        return samples.mix_v2(samples.mix_v2(a, b, 0.5), samples.mix(a, b), 3.0)

    args = tuple(torch.randn(2, 4))
    with pytest.warns(UserWarning, match="test::mix has no function body.*opgraft lower"):
        opgraft.export(Lambda(function), args, path := tmp_path / "m.onnx")
    assert "mix" not in [each.name for each in onnx.load(path).functions]
    torch.testing.assert_close(run_session(opgraft.session(path), *args), function(*args))

    status, result, _ = cli("lower", path, "-o", lowered := tmp_path / "lowered.onnx")
    assert (status, result["lowered"]) == (0, {"test::mix": 1, "test::mix version 2": 2})
    onnx.checker.check_model(lowered, full_check=True)
    assert [each.domain for each in onnx.load(lowered).opset_import] == [""]
    torch.testing.assert_close(run_session(plain_session(lowered), *args), function(*args))


def test_without_a_reference_it_warns_and_lower_names_the_node(samples, tmp_path, cli):
    with pytest.warns(UserWarning, match="test::extents has no function body.*no reference"):
        opgraft.export(Lambda(samples.extents), torch.ones(2, 3), path := tmp_path / "m.onnx")
    status, _, error = cli("lower", path, "-o", tmp_path / "lowered.onnx")
    assert status == 2
    assert f"node {onnx.load(path).graph.node[0].name!r} (test::extents): it has no body" in error
    assert not (tmp_path / "lowered.onnx").exists()


@pytest.mark.parametrize("shape", [(2, 3, 5, 7), (1, 2, 1, 4), (1, 2, 3, 4, 5)], ids=str)
def test_every_grid_sample_mode_through_the_kernel_and_lowered(tmp_path, cli, shape):
    names = ("mode", "padding_mode", "align_corners")
    choices = itertools.product(
        ("nearest", "bilinear", "bicubic"), ("zeros", "border", "reflection"), (False, True)
    )
    settings = [dict(zip(names, choice, strict=True)) for choice in choices]
    x, grid = (
        torch.randn(shape),
        torch.rand(shape[0], *(3, 4, 6)[5 - len(shape) :], len(shape) - 2) * 3 - 1.5,
    )
    path = export_plainly(
        lambda *args: [ops.grid_sample(*args, **each) for each in settings],
        [x, grid],
        tmp_path / "m.onnx",
        dynamo=False,
    )
    assert cli("lower", path, "-o", tmp_path / "lowered.onnx")[0] == 0
    kernels = run_session(plain_session(path, opgraft.library_path()), x, grid)
    lowered = run_session(plain_session(tmp_path / "lowered.onnx"), x, grid)
    for setting, kernel, standard in zip(settings, kernels, lowered, strict=True):
        assert_matches_oracle(ops.grid_sample, kernel, x, grid, **setting)
        torch.testing.assert_close(standard, kernel, rtol=1e-4, atol=1e-4, msg=str(setting))


def test_a_hand_written_symbolic_finds_the_bare_name(tmp_path):
    """How older projects export a plugin's node: default domain, opset 12, no attributes."""

    class Activation(torch.autograd.Function):
        @staticmethod
        def symbolic(graph, x):
            return graph.op("SiLU", x)

        @staticmethod
        def forward(ctx, x):
            return x * torch.sigmoid(x)

    model = Lambda(lambda a, b: b + Activation.apply(a))
    fallback = torch.onnx.OperatorExportTypes.ONNX_ATEN_FALLBACK
    examples = (torch.zeros(1, 3, 3, 3), torch.zeros(1, 1, 3, 3))
    torch.onnx.export(
        model,
        examples,
        path := tmp_path / "m.onnx",
        opset_version=12,
        operator_export_type=fallback,
        dynamo=False,
    )
    assert op_types(path) == ["SiLU", "Add"]
    library = opgraft.load(EXAMPLES / "silu.cu")
    args = [torch.randn_like(each) for each in examples]
    for session in (plain_session(path, library.path), opgraft.session(path, [library.path])):
        torch.testing.assert_close(run_session(session, *args), model(*args))


def test_a_bare_name_in_every_exporter(tmp_path, monkeypatch, cli):
    silu = opgraft.load(EXAMPLES / "silu.cu").SiLU
    monkeypatch.setattr(silu, "reference", torch.nn.functional.silu)
    x = torch.randn(2, 3)
    paths = [
        export_plainly(torch.ops.opgraft_global.SiLU, [x], tmp_path / f"{dynamo}.onnx", dynamo)
        for dynamo in (True, False)
    ]
    with pytest.warns(UserWarning, match="SiLU has no function body.*it has no domain"):
        opgraft.export(Lambda(silu), x, with_body := tmp_path / "m.onnx")
    for path in (*paths, with_body):
        assert [(node.domain, node.op_type) for node in onnx.load(path).graph.node] == [
            ("", "SiLU")
        ]
        torch.testing.assert_close(run_session(opgraft.session(path), x), silu(x))
    assert cli("lower", with_body, "-o", with_body)[0] == 0
    torch.testing.assert_close(run_session(plain_session(with_body), x), silu(x))


@pytest.mark.parametrize("tool", ["onnxslim", "polygraphy"])
def test_the_node_survives_other_tools_folding(tmp_path, tool):
    def function(x, grid):
        y = ops.grid_sample(x, grid)
        return y.reshape(y.shape[0], y.shape[1] * y.shape[2], -1)

    pytest.importorskip(tool)
    path = export_plainly(
        function,
        [torch.randn(2, 3, 5, 7), torch.rand(2, 4, 6, 2)],
        tmp_path / "m.onnx",
        dynamo=False,
    )
    assert {"Shape", "Reshape"} <= set(op_types(path))
    if tool == "onnxslim":
        from onnxslim import slim as fold
    else:
        from polygraphy.backend.onnx import fold_constants as fold
    onnx.save(fold(onnx.load(path)), path)
    assert "grid_sample" in op_types(path)
    args = (torch.randn(3, 2, 4, 4), torch.rand(3, 5, 3, 2))
    torch.testing.assert_close(run_session(opgraft.session(path), *args), function(*args))


def test_export_does_not_miss_torchvision(tmp_path, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "torchvision", None)
    monkeypatch.setattr(logging.getLogger("torch.onnx"), "handlers", [caplog.handler])
    model, x = Lambda(ops.silu).eval(), torch.rand(3)
    opgraft.export(model, x, tmp_path / "m.onnx")
    assert "torchvision" not in caplog.text
    torch.onnx.export(model, (x,), verbose=False)
    assert "torchvision" in caplog.text
