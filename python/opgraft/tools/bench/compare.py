"""Measures one case: checks the op's result, then times the op, its peers and a memory copy."""

import dataclasses
import functools
import logging
import math
import platform
import re
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from opgraft._core import Error
from opgraft.base.accuracy import error_bound
from opgraft.bundled import bundled_ops
from opgraft.bundled.common.case import Case
from opgraft.pytorch.arguments import dense
from opgraft.pytorch.arrays import to_numpy
from opgraft.pytorch.compile import compile as compile_model
from opgraft.pytorch.export import OPSET, AsModule
from opgraft.runtimes import ort
from opgraft.runtimes.trt.package import load_package
from opgraft.tools.bench.timing import Sets, time_between_events, time_on_cpu, time_on_gpu

ONNX_RUNTIME = "ONNX Runtime"
_ROTATED_BYTES = 200e6  # Inputs rotate through this much memory, several times any GPU's L2 cache.


@dataclasses.dataclass(frozen=True)
class Setting:
    device: str
    dtype: torch.dtype
    channels_last: bool = False
    extra: int = 0
    with_compile: bool = True


@dataclasses.dataclass
class Row:
    case: str
    ours: float
    copy: float
    peers: dict[str, float]
    error: float
    is_right: bool
    ours_in_onnx_runtime: float | None = None

    @property
    def speedup(self) -> float:
        """The speed-up over the fastest peer.

        Each peer is compared with the op in the same runtime, since only ONNX Runtime reuses large
        output buffers.
        """
        inside = {ONNX_RUNTIME: self.ours_in_onnx_runtime}
        return min(time / (inside.get(peer) or self.ours) for peer, time in self.peers.items())


def title(case: Case) -> str:
    return f"{case.op.name.name} {case.name}"


def select_cases(words: Sequence[str], device: str) -> list[Case]:
    every = [
        case
        for op in bundled_ops()
        for case in op.part("cases", "CASES", ())
        if case.op is op and device in case.devices
    ]
    for word in words:
        if not any(word in title(case) for case in every):
            names = sorted({case.op.name.name for case in every})
            raise Error(f"no case matches {word!r}; the ops are {', '.join(names)}")
    return [case for case in every if not words or any(word in title(case) for word in words)]


def describe_device(device: str) -> str:
    if device == "cuda":
        return f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}"
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    name = model[1] if model else platform.machine()
    return f"{name}, {torch.get_num_threads()} threads, PyTorch {torch.__version__}"


@torch.no_grad()
def measure(case: Case, setting: Setting) -> Row:
    def make() -> tuple[torch.Tensor, ...]:
        first, *rest = case.make_inputs(setting.dtype, setting.device, setting.extra)
        return dense(first, setting.channels_last and case.op.schema.inputs[0].channels_last), *rest

    torch.manual_seed(0)
    ours, peer = (
        functools.partial(function, **case.arguments)
        for function in (case.ours or case.op, case.peer)
    )
    inputs = make()
    result = ours(*inputs)
    exact, plain = (
        peer(*(x.to(dtype) if x.is_floating_point() else x for x in inputs))
        for dtype in (torch.float64, torch.float32)
    )
    error, peer_error = (_relative_error(each, exact) for each in (result, plain))
    is_right = error <= error_bound(str(setting.dtype).removeprefix("torch."), peer_error)

    size = result.nbytes + sum(tensor.nbytes for tensor in inputs)
    on_gpu = setting.device == "cuda"
    time = time_on_gpu if on_gpu else time_on_cpu
    sets = [
        make() for _ in range(min(32, max(4, int(_ROTATED_BYTES // size) + 1)) if on_gpu else 2)
    ]
    floats = size // 8 // 4096 * 4096  # A copy of an odd length is up to a fifth slower.
    copy = time(torch.clone, [(torch.rand(floats, device=setting.device),) for _ in sets])
    time_ours = time_between_events if on_gpu and not case.is_capturable else time
    row = Row(title(case), time_ours(ours, sets), copy, {}, error, is_right)
    time_peer = time_between_events if on_gpu and not case.peer_is_capturable else time
    try:
        row.peers[case.peer_name] = time_peer(peer, sets)
    except NotImplementedError:  # The peer lacks this type, so it runs in fp32, as under autocast.
        row.peers[case.peer_name] = time_peer(functools.partial(_in_fp32, peer), sets)
    for name, other in case.gpu_peers(sets).items() if on_gpu else ():
        row.peers[name] = time(functools.partial(other, **case.arguments), sets)
    if not on_gpu and setting.dtype == torch.float32 and not setting.channels_last:
        row.ours_in_onnx_runtime = _time_in_onnx_runtime(ours, sets)
        if theirs := _time_in_onnx_runtime(peer, sets, dynamo=case.is_capturable):
            row.peers[ONNX_RUNTIME] = theirs
    if on_gpu and setting.with_compile and case.peer_is_compilable:
        torch.compiler.reset()
        row.peers["compiled"] = time(torch.compile(peer, dynamic=False), sets)
    if on_gpu and load_package("tensorrt"):
        try:
            row.peers["TensorRT"] = time(compile_model(AsModule(peer), inputs, "tensorrt"), sets)
        except (Error, torch.onnx.OnnxExporterError) as refusal:
            logging.getLogger("opgraft").warning("%s: no TensorRT peer: %s", row.case, refusal)
    return row


def _relative_error(found: torch.Tensor, exact: torch.Tensor) -> float:
    """Computes the relative L2 error on the device, since the results are large."""
    if found.shape != exact.shape:
        return math.inf
    return float((found.double() - exact).norm() / exact.double().norm())


def _in_fp32(function: Callable[..., Any], *inputs: torch.Tensor) -> Any:
    return function(*(x.float() if x.is_floating_point() else x for x in inputs))


def _time_in_onnx_runtime(
    function: Callable[..., Any], sets: Sets, dynamo: bool = True
) -> float | None:
    options = ort.quiet_options()
    options.intra_op_num_threads = torch.get_num_threads()
    with tempfile.TemporaryDirectory(prefix="opgraft-") as folder:
        path = Path(folder, "peer.onnx")
        try:
            torch.onnx.export(
                AsModule(function),
                tuple(sets[0]),
                path,
                opset_version=OPSET,
                verbose=False,
                dynamo=dynamo,
            )
            session = ort.session(path, providers=["CPUExecutionProvider"], options=options)
        except (Error, torch.onnx.OnnxExporterError):
            return None  # ONNX, or ONNX Runtime, lacks this op.
    names = [each.name for each in session.get_inputs()]
    feeds = [(None, dict(zip(names, map(to_numpy, inputs), strict=True))) for inputs in sets]
    return time_on_cpu(session.run, feeds)
