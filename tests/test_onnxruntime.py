"""The ONNX Runtime adapter on hand-written nodes, and opgraft.compile."""

import ctypes
import gc
import json
import pickle
from concurrent.futures import ThreadPoolExecutor

import onnx
import pytest
import torch
from onnx import TensorProto, helper
from support import (
    EXAMPLES,
    Lambda,
    assert_matches_oracle,
    node_model,
    plain_session,
    run_python,
    run_session,
)

import opgraft
from opgraft import ops
from opgraft.pytorch.dtypes import FROM_TORCH

FLOAT, INT32, INT64, DOUBLE = (
    TensorProto.FLOAT,
    TensorProto.INT32,
    TensorProto.INT64,
    TensorProto.DOUBLE,
)
X, MASK = torch.ones(1, 2, 4, 4), torch.ones(1, 4, 4, dtype=torch.int32)


@pytest.mark.parametrize(
    ("x", "mask", "attributes", "message"),
    [
        (X[0], MASK, {}, r"x must have rank 4, got rank 3 \[2, 4, 4\]"),
        (X.double(), MASK, {}, "x must be float32, float16 or bfloat16, got float64"),
        (X, MASK.long(), {}, "mask must be int32, got int64"),
        (X, MASK[:, :3], {}, r"mask must be \[N, H, W\]; got x \[1, 2, 4, 4\], mask \[1, 3, 4\]"),
        (X, MASK, {"stride": 2.0}, r"stride must be int, got 2\.0"),
        (X, MASK, {"stride": [1, 2]}, r"stride must be int, got \[1,2\]"),
        (X, MASK, {"stride": "two"}, 'stride must be int, got "two"'),
        (X, MASK, {"reduce": 1}, 'reduce must be "mean" or "max", got 1'),
        (
            X,
            MASK,
            {"reduce": ["max"]},
            "reduce must be .* got a list; write a list of strings as one",
        ),
        (X, MASK, {"plugin_version": "2"}, 'plugin_version must be "1", got "2"'),
    ],
)
def test_errors_name_what_was_expected_and_what_came(
    masked_pool, tmp_path, x, mask, attributes, message
):
    types = {torch.float32: FLOAT, torch.float64: DOUBLE, torch.int32: INT32, torch.int64: INT64}
    inputs = {"x": (types[x.dtype], x.shape), "mask": (types[mask.dtype], mask.shape)}
    outputs = {"y": (types[x.dtype], None), "count": (INT32, None)}
    path = node_model(tmp_path / "m.onnx", "masked_pool", "demo", inputs, outputs, **attributes)
    with pytest.raises(Exception, match=f"demo::masked_pool: {message}"):
        run_session(plain_session(path, masked_pool.library_path), x, mask)


def test_an_op_without_a_cpu_kernel(samples, tmp_path):
    path = node_model(
        tmp_path / "m.onnx", "gpu_only", "test", {"x": (FLOAT, [2])}, {"y": (FLOAT, None)}
    )
    with pytest.raises(Exception, match="test::gpu_only: x must be on cuda, got cpu"):
        plain_session(path, samples.path)


def test_an_exception_in_the_thread_pool(samples, tmp_path):
    path = node_model(
        tmp_path / "m.onnx",
        "faulty",
        "test",
        {"x": (FLOAT, [2])},
        {"y": (FLOAT, None), "n": (INT64, None)},
    )
    with pytest.raises(opgraft.Error, match="test::faulty: on purpose"):
        run_session(plain_session(path, samples.path), torch.ones(2))


def test_a_missing_library_is_named(tmp_path):
    path = node_model(
        tmp_path / "m.onnx", "warp", "acme", {"x": (FLOAT, [2])}, {"y": (FLOAT, None)}
    )
    model = onnx.load(path)
    op = {"domain": "acme", "name": "warp", "version": 1, "library": "libacme.so"}
    needs = json.dumps({"format": 1, "ops": [op]})
    helper.set_model_props(model, {"opgraft.needs": needs})
    onnx.save(model, path)
    with pytest.raises(opgraft.Error, match=r"'the_node' \(acme::warp\).*libacme\.so"):
        opgraft.session(path)


def test_an_onnx_runtime_that_is_too_old():
    """The entry point is given an API base that, like those before 1.17, has no version 17."""
    messages = []
    create_status = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_int, ctypes.c_char_p)(
        lambda _, text: messages.append(text) or 1
    )
    api = (ctypes.c_void_p * 1)(ctypes.cast(create_status, ctypes.c_void_p))
    version = ctypes.create_string_buffer(b"1.16.3")
    get_api = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_uint32)(
        lambda wanted: ctypes.addressof(api) if wanted <= 16 else None
    )
    get_version = ctypes.CFUNCTYPE(ctypes.c_void_p)(lambda: ctypes.addressof(version))
    base = (ctypes.c_void_p * 2)(
        *(ctypes.cast(each, ctypes.c_void_p) for each in (get_api, get_version))
    )
    assert ctypes.CDLL(opgraft.library_path()).RegisterCustomOps(None, base) == 1
    assert messages == [b"opgraft needs ONNX Runtime 1.17 or newer, got 1.16.3"]


def test_shape_inference_keeps_names_and_computes_constants(masked_pool, tmp_path):
    inputs = {"x": (FLOAT, ["n", 3, 9, "w"]), "mask": (INT32, ["n", 9, "w"])}
    path = node_model(
        tmp_path / "m.onnx",
        "masked_pool",
        "demo",
        inputs,
        {"y": (FLOAT, None), "count": (INT32, None)},
        stride=4,
    )
    y, count = (each.shape for each in plain_session(path, masked_pool.library_path).get_outputs())
    assert y[:3] == ["n", 3, 3]
    assert count == ["n", 3, y[3]]
    assert y[3] not in ("w", None, -1)


def test_unknown_ranks_and_mixed_types(tmp_path, dtype):
    number = FROM_TORCH[dtype]
    path = node_model(
        tmp_path / "m.onnx",
        "grid_sample",
        "opgraft",
        {"x": (number, None), "grid": (FLOAT, None)},
        {"y": (number, None)},
    )
    x, grid = torch.randn(2, 3, 50, 70).to(dtype), torch.rand(2, 90, 60, 2)
    assert_matches_oracle(ops.grid_sample, run_session(opgraft.session(path), x, grid), x, grid)


def test_an_input_skipped_by_an_empty_name(samples, tmp_path):
    inputs = {"x": (FLOAT, [2, 3]), "": None, "shift": (FLOAT, [3])}
    path = node_model(tmp_path / "m.onnx", "affine", "test", inputs, {"y": (FLOAT, None)})
    x, shift = torch.randn(2, 3), torch.randn(3)
    assert torch.equal(run_session(plain_session(path, samples.path), x, shift), x + shift)


def test_state_is_made_once_and_released(samples, tmp_path):
    journal = tmp_path / "journal"
    path = node_model(
        tmp_path / "m.onnx",
        "ramp",
        "test",
        {"x": (FLOAT, [4])},
        {"y": (FLOAT, None)},
        journal=str(journal),
    )
    session = plain_session(path, samples.path)
    for _ in range(3):
        assert run_session(session, torch.zeros(4)).tolist() == [0, 1, 2, 0]
    del session
    gc.collect()
    assert journal.read_text() == "setup\nrelease\n"


def test_a_pinned_tactic(samples, tmp_path):
    path = node_model(
        tmp_path / "m.onnx",
        "reverse",
        "test",
        {"x": (FLOAT, [4])},
        {"y": (FLOAT, None), "used": (INT32, None)},
        tactic=2,
    )
    assert run_session(plain_session(path, samples.path), torch.ones(4))[1] == 2


def test_one_session_on_several_threads(samples, tmp_path):
    path = node_model(
        tmp_path / "m.onnx",
        "positives",
        "test",
        {"x": (FLOAT, ["n"])},
        {"y": (FLOAT, None), "n_": (INT32, None)},
    )
    session = plain_session(path, samples.path)
    inputs = [torch.randn(n) for n in range(200)]
    with ThreadPoolExecutor(4) as pool:
        for x, (kept, _) in zip(
            inputs, pool.map(lambda x: run_session(session, x), inputs), strict=True
        ):
            assert torch.equal(kept, x[x > 0])


def test_two_libraries_may_share_a_domain(masked_pool, tmp_path):
    gamma = opgraft.load(EXAMPLES / "gamma.cu").gamma
    model = Lambda(lambda x, mask: masked_pool(gamma(x), mask))
    args = (torch.rand(1, 2, 4, 4), MASK)
    torch.onnx.export(model, args, path := tmp_path / "m.onnx", dynamo=False)
    torch.testing.assert_close(run_session(opgraft.session(path), *args), model(*args))


def test_the_tensorrt_providers_domain(tmp_path):
    from opgraft.graph.files import load_model
    from opgraft.graph.tensorrt_provider import move_to_plugin_domain

    if "cuda" not in ops.silu.schema.devices:
        pytest.skip("needs nvcc")
    model = load_model(
        node_model(
            tmp_path / "m.onnx", "silu", "opgraft", {"x": (FLOAT, [2])}, {"y": (FLOAT, None)}
        )
    )
    assert move_to_plugin_domain(model) == [ops.silu]
    [node] = model.graph
    assert (node.domain, node.attributes["plugin_namespace"].value) == ("trt.plugins", "opgraft")
    assert model.opset_imports["trt.plugins"] == 1


class Structured(torch.nn.Module):
    def forward(self, x, more, factor):
        return {"sum": ops.silu(x) + more["y"] * factor, "both": [x + 1, ops.silu(more["y"])]}


def test_compile_keeps_the_models_way_of_calling(caplog):
    free = {0: torch.export.Dim("n", max=8)}
    compiled = opgraft.compile(
        Structured().eval(),
        (torch.ones(2, 3), {"y": torch.ones(2, 3)}, 3),
        "onnxruntime",
        dynamic_shapes=(free, {"y": free}, None),
    )
    assert compiled.backend == "onnxruntime"
    assert "ONNX Runtime" in repr(compiled)
    args = (torch.randn(5, 3), {"y": torch.randn(5, 3)}, 3)
    for module in (compiled, pickle.loads(pickle.dumps(compiled))):
        torch.testing.assert_close(module(*args), Structured()(*args))
    with pytest.raises(opgraft.Error, match=r"compiled for \(.*, 3\), got \(.*, 4\)"):
        compiled(*args[:2], 4)


def test_compile_says_which_runtime_it_took(caplog, dtype):
    x = torch.randn(2, 3).to(dtype)
    compiled = opgraft.compile(Lambda(ops.silu), x)
    assert compiled.description in caplog.text
    assert_matches_oracle(
        ops.silu, compiled(x.cuda() if compiled.backend == "tensorrt" else x).cpu(), x
    )


def test_a_library_registers_its_own_ops_behind_another_in_the_global_scope(tmp_path):
    path = node_model(
        tmp_path / "m.onnx",
        "gamma",
        "demo",
        {"x": (FLOAT, [1])},
        {"y": (FLOAT, None)},
        exponent=2.0,
    )
    code = """
        import ctypes, sys, numpy, onnxruntime
        ctypes.CDLL(sys.argv[1], ctypes.RTLD_GLOBAL)
        options = onnxruntime.SessionOptions()
        options.register_custom_ops_library(sys.argv[2])
        session = onnxruntime.InferenceSession(sys.argv[3], options, ["CPUExecutionProvider"])
        assert session.run(None, {"x": numpy.float32([3])})[0] == 9
    """
    run_python(code, opgraft.library_path(), opgraft.load(EXAMPLES / "gamma.cu").path, path)
