"""Model repositories, against Triton's own schema and a real server."""

import os
import shlex
import shutil
import socket
import subprocess
import sys
import sysconfig
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from google.protobuf import text_format
from onnx import TensorProto
from support import EXAMPLES, Lambda, node_model, plain_session, run_session

import opgraft
from opgraft import ops
from opgraft.runtimes.trt.label import Label, PortLabel

grpc = pytest.importorskip("tritonclient.grpc")
AWKWARD = 'a "name"\n} ünd'


@pytest.fixture
def model(tmp_path):
    gamma = opgraft.load(EXAMPLES / "gamma.cu").gamma
    module = Lambda(lambda x: (ops.silu(gamma(x)), x.sum(1)))
    names = {"input_names": ["x"], "output_names": ["y", AWKWARD], "dynamic_axes": {"x": [0]}}
    torch.onnx.export(module, (torch.rand(2, 3),), tmp_path / "toy.onnx", dynamo=False, **names)
    return module, tmp_path / "toy.onnx"


def config_of(folder):
    return text_format.Parse(
        (folder / "config.pbtxt").read_text(), grpc.model_config_pb2.ModelConfig()
    )


def test_for_onnx_runtime(cli, tmp_path, model):
    status, _, error = cli("bundle", model[1], "-o", tmp_path / 'a "b', "--max-batch-size", 8)
    assert status == 0, error
    config = config_of(folder := tmp_path / 'a "b/toy')
    assert (config.backend, config.max_batch_size, config.HasField("dynamic_batching")) == (
        "onnxruntime",
        8,
        True,
    )
    ports = [
        (x.name, x.data_type, list(x.dims), x.HasField("reshape"))
        for x in (*config.input, *config.output)
    ]
    fp32 = grpc.model_config_pb2.TYPE_FP32
    assert ports == [("x", fp32, [3], False), ("y", fp32, [3], False), (AWKWARD, fp32, [1], True)]
    session = plain_session(folder / "1/model.onnx", *config.model_operations.op_library_filename)
    torch.testing.assert_close(run_session(session, x := torch.rand(5, 3)), model[0](x))


@pytest.mark.parametrize("embedded", [False, True])
def test_for_tensorrt(cli, tmp_path, embedded):
    """Only the label of a plan is read, so that is all this one has."""
    (plan := tmp_path / "toy.plan").write_text(
        Label(ops={"opgraft::silu": "x"}, embedded=embedded).encode()
    )
    words = shlex.split(
        cli("bundle", plan, "-o", tmp_path / "r", "--served-at", "/models")[1]["command"]
    )
    assert config_of(tmp_path / "r/toy").backend == "tensorrt"
    assert (tmp_path / "r/toy/1/model.plan").read_bytes() == plan.read_bytes()
    library = "toy/1/libraries/0_libopgraft_ops.so"
    setting = "version-compatible=true" if embedded else f"plugins=/models/{library}"
    assert words[1:] == ["--model-repository=/models", f"--backend-config=tensorrt,{setting}"]
    assert (tmp_path / "r" / library).exists() != embedded


def config_for_engine(cli, folder, label, *options):
    (plan := folder / "toy.plan").write_text(label.encode())
    status, _, error = cli("bundle", plan, "-o", folder / "r", *options)
    assert status == 0, error
    return config_of(folder / "r/toy")


@pytest.mark.parametrize("batch", [0, 4])
def test_only_an_unbatched_engine_lists_its_inputs(cli, tmp_path, batch):
    """Or Triton would take the dynamic first axis for a batch."""
    inputs = [
        PortLabel("boxes", TensorProto.FLOAT16, TensorProto.FLOAT16, [-1, 4]),
        PortLabel("size", TensorProto.INT64, TensorProto.INT32, [2], is_shape_tensor=True),
    ]
    config = config_for_engine(cli, tmp_path, Label(inputs=inputs), "--max-batch-size", batch)
    ports = [(x.name, x.data_type, list(x.dims), x.is_shape_tensor) for x in config.input]
    types = grpc.model_config_pb2
    expected = [("boxes", types.TYPE_FP16, [-1, 4], False), ("size", types.TYPE_INT32, [2], True)]
    assert (config.max_batch_size, ports) == (batch, [] if batch else expected)


@pytest.mark.parametrize("embedded", [False, True])
def test_an_engine_with_an_embedded_library_gets_one_instance(cli, tmp_path, embedded):
    config = config_for_engine(cli, tmp_path, Label(ops={"opgraft::silu": "x"}, embedded=embedded))
    one = (1, grpc.model_config_pb2.ModelInstanceGroup.KIND_GPU)
    assert [(each.count, each.kind) for each in config.instance_group] == [one] * embedded


def test_a_scalar_is_not_reshaped_without_batching(cli, tmp_path):
    scalar = (TensorProto.FLOAT, [])
    path = node_model(tmp_path / "toy.onnx", "Relu", "", {"x": scalar}, {"y": scalar})
    assert cli("bundle", path, "-o", tmp_path / "r")[0] == 0
    config = config_of(tmp_path / "r/toy")
    ports = [(list(x.dims), x.HasField("reshape")) for x in (*config.input, *config.output)]
    assert ports == [([1], False)] * 2


def test_refusals_leave_nothing(cli, tmp_path, model):
    ports = ({"x": (1, [2])}, {"y": (1, [2])})
    fixed, unknown = (
        node_model(tmp_path / f"{x}.onnx", x, "opgraft", *ports) for x in ("silu", "other")
    )
    for words, cause in [
        ([model[1], "--name", "../up"], "name must be"),
        ([model[1], "--backend", "tensorrt"], "is not an engine"),
        ([fixed, "--max-batch-size", 4], "dynamic first extent"),
        ([unknown], "opgraft::other"),
    ]:
        status, _, error = cli("bundle", *words, "-o", tmp_path / "r")
        assert (status, cause in error) == (2, True), error
    assert not list((tmp_path / "r").iterdir())
    assert [cli("bundle", fixed, "-o", tmp_path / "r")[0] for _ in range(2)] == [0, 2]


@pytest.fixture
def server_command(tmp_path):
    """nvidia-pytriton's server, which `make test` puts into an environment of its own."""
    environment = Path(os.environ.get("OPGRAFT_TRITON_VENV", f"{sys.prefix}-triton"))
    if not (found := list(environment.glob("lib/*/site-packages/pytriton/tritonserver"))):
        pytest.skip(f"needs nvidia-pytriton in {environment}")
    packages = found[0].parent.parent
    backends = shutil.copytree(found[0] / "backends", tmp_path / "backends")
    stubs = found[0] / "python_backend_stubs/{}.{}".format(*sys.version_info)
    shutil.copy(stubs / "triton_python_backend_stub", backends / "python")
    settings = {
        "LD_LIBRARY_PATH": os.pathsep.join(
            [str(packages / "nvidia_pytriton.libs"), sysconfig.get_config_var("LIBDIR")]
        ),
        "PATH": os.pathsep.join(
            [str(environment / "bin"), os.defpath]
        ),  # Its stub looks for Python.
    }
    return [found[0] / "bin/tritonserver", f"--backend-directory={backends}"], settings


def test_a_real_server_runs_the_python_backend(cli, tmp_path, model, server_command):
    bundled = cli("bundle", model[1], "-o", tmp_path / "r", "--backend", "python")[1]
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command, settings = server_command
    command += [*shlex.split(bundled["command"])[1:], "--allow-http=false", "--allow-metrics=false"]
    command += ["--grpc-address=127.0.0.1", f"--grpc-port={port}"]
    with (tmp_path / "log").open("w") as log:
        server = subprocess.Popen(command, env={**os.environ, **settings}, stdout=log, stderr=log)
    try:
        deadline = time.monotonic() + 60
        while "Started GRPCInferenceService" not in (text := (tmp_path / "log").read_text()):
            assert server.poll() is None and time.monotonic() < deadline, text
            time.sleep(0.2)
        client = grpc.InferenceServerClient(
            f"127.0.0.1:{port}", channel_args=[("grpc.enable_http_proxy", 0)]
        )
        for rows in (1, 5):
            request = grpc.InferInput("x", [rows, 3], "FP32")
            request.set_data_from_numpy((x := torch.rand(rows, 3)).numpy())
            answer = client.infer("toy", [request])
            for name, expected in zip(["y", AWKWARD], model[0](x), strict=True):
                np.testing.assert_allclose(answer.as_numpy(name), expected, rtol=1e-6)
    finally:
        server.terminate()
        server.wait(60)
