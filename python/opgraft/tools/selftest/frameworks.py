"""Self-tests that run the op in PyTorch, in ONNX Runtime and in the plugin host."""

import functools
from collections.abc import Callable
from typing import Any

import onnxruntime
from opgraft.runtimes import ort, ort_tensorrt
from opgraft.tools.selftest.fixture import HAS_TORCH, OpFixture, need, with_pytorch


def need_torch(trial: OpFixture, device: str) -> None:
    trial.need_device(device)
    need(HAS_TORCH, "needs PyTorch")
    need(device == "cpu" or with_pytorch.has_cuda(), "needs a PyTorch with CUDA")


def _call_of(trial: OpFixture) -> Callable[..., Any]:
    return functools.partial(trial.op.torch_call or trial.op, **trial.example.attributes)


def pytorch_cpu(trial: OpFixture) -> None:
    need_torch(trial, "cpu")
    trial.compare_in_torch(_call_of(trial), "cpu")


def pytorch_cuda(trial: OpFixture) -> None:
    need_torch(trial, "cuda")
    trial.compare_in_torch(_call_of(trial), "cuda")


def plugin_host(trial: OpFixture) -> None:
    need_torch(trial, "cuda")
    trial.compare_in_torch(with_pytorch.in_plugin_host(trial.op, trial.calls), "cuda")


def _onnx_runtime(trial: OpFixture, device: str, provider: str) -> None:
    trial.need_device(device)
    need(provider in onnxruntime.get_available_providers(), f"needs ONNX Runtime's {provider}")
    options = ort.quiet_options()
    if device == "cuda":
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    session = ort.session(trial.model, providers=[provider], options=options)
    need(provider in session.get_providers(), f"ONNX Runtime's {provider} does not start")
    trial.compare(lambda call: ort.run(session, trial.feeds(call)))


def onnx_runtime_cpu(trial: OpFixture) -> None:
    _onnx_runtime(trial, "cpu", "CPUExecutionProvider")


def onnx_runtime_cuda(trial: OpFixture) -> None:
    _onnx_runtime(trial, "cuda", "CUDAExecutionProvider")


def onnx_runtime_tensorrt(trial: OpFixture) -> None:
    trial.need_device("cuda")
    need(not (obstacle := ort_tensorrt.why_no_plugins()), obstacle or "")
    _onnx_runtime(trial, "cuda", ort.TENSORRT_PROVIDER)
