"""One case on its way to being timed: its peers are compiled or built, and all results checked."""

import contextlib
import functools
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from opgraft._core import Error
from opgraft.base.accuracy import MODEL_BOUNDS, error_bound
from opgraft.base.text import error_summary
from opgraft.bundled.common.case import Case
from opgraft.bundled.common.op import BundledOp
from opgraft.pytorch.arguments import as_tuple, dense
from opgraft.runtimes.trt.package import require_builder
from opgraft.tools.bench import runtime_peers
from opgraft.tools.bench.contender import Contender, of_function, relative_error
from opgraft.tools.bench.row import ONNX_RUNTIME, TENSORRT, Row, Setting
from opgraft.tools.bench.surroundings import between_convolutions
from opgraft.tools.bench.timing import GpuTimer

_ROTATED_BYTES = 200e6  # Inputs rotate through this much memory, several times any GPU's L2 cache.
_OURS = "opgraft"
_Time = Callable[..., float]


def title(case: Case) -> str:
    return f"{case.op.name.name} {case.name}"


class Trial:
    """Making one does the slow work. Only `measure` needs the device to itself."""

    @torch.no_grad()
    def __init__(self, case: Case, setting: Setting) -> None:
        self._case, self._setting = case, setting
        torch.manual_seed(0)
        self._sets = [inputs := self._make_inputs()]
        if setting.between_convolutions:
            self._case = case = between_convolutions(case, inputs)
        ours, peer = (
            functools.partial(function, **case.arguments)
            for function in (case.ours or case.op, case.peer)
        )
        own = of_function(ours, inputs, setting.device, case.is_capturable)
        self._bytes = sum(tensor.nbytes for tensor in (*inputs, *as_tuple(own.result)))
        most = min(32, max(4, int(_ROTATED_BYTES // max(self._bytes, 1)) + 1))
        self._num_sets = most if setting.device == "cuda" else 2
        if not setting.is_quick:
            self._sets += [self._make_inputs() for _ in range(self._num_sets - 1)]

        self._times: dict[str, _Time] = {}
        self._errors: dict[str, float] = {}
        self._absent: dict[str, str] = {}
        self._exact, self._plain = (
            _in_type(dtype, peer, *inputs) for dtype in (torch.float64, torch.float32)
        )
        self._bound = max(
            error_bound(setting.dtype_name, relative_error(self._plain, self._exact)),
            # An output may have a coarser type than the inputs.
            *(torch.finfo(y.dtype).eps / 2 for y in as_tuple(own.result) if y.is_floating_point()),
            0,
        )
        if setting.between_convolutions:
            self._bound = max(MODEL_BOUNDS[setting.dtype_name], MODEL_BOUNDS["float16"])  # TF32.
        self._add(_OURS, own)
        self._add_functions(peer)
        # Both runtimes take contiguous tensors only.
        if setting.with_runtimes and not setting.channels_last:
            with tempfile.TemporaryDirectory(prefix="opgraft-") as folder:
                self._add_runtimes(ours, peer, Path(folder))
        del self._exact, self._plain

    @torch.no_grad()
    def measure(self, timer: GpuTimer) -> Row:
        setting, errors = self._setting, dict(self._errors)
        missing = self._num_sets - len(self._sets)
        sets = self._sets + [tuple(map(torch.clone, self._sets[0])) for _ in range(missing)]
        floats = self._bytes // 8 // 4096 * 4096  # A copy of an odd length is up to a fifth slower.
        blocks = [(x,) for x in torch.rand(len(sets), floats or 1, device=setting.device)]
        copy = of_function(torch.clone, blocks[0], setting.device).time(timer, blocks)
        times = {name: time(timer, sets) for name, time in self._times.items()}
        own = [_OURS, _inside(ONNX_RUNTIME), _inside(TENSORRT)]
        error = max(errors.pop(name, 0) for name in own)
        ours, in_onnx_runtime, in_tensorrt = (times.pop(name, None) for name in own)
        return Row(
            title(self._case),
            ours or 0,
            copy,
            times,
            error,
            error <= self._bound,
            in_onnx_runtime,
            in_tensorrt,
            errors,
            self._absent,
            setting.dtype_name,
        )

    def _make_inputs(self) -> tuple[torch.Tensor, ...]:
        case, setting = self._case, self._setting
        first, *rest = case.make_inputs(setting.dtype, setting.device, setting.extra)
        return dense(first, setting.channels_last and case.op.schema.inputs[0].channels_last), *rest

    def _add(self, name: str, contender: Contender) -> None:
        # Where rounding decides between two pixels, fp32 and float64 are equally right.
        expected = map(contender.expected, (self._exact, self._plain))
        self._errors[name] = min(relative_error(contender.result, each) for each in expected)
        self._times[name] = contender.time

    @contextlib.contextmanager
    def _if_it_runs(self, name: str) -> Iterator[None]:
        try:
            yield
        except (Error, RuntimeError) as refusal:
            self._absent[name] = error_summary(refusal.__cause__ or refusal)

    def _add_functions(self, peer: Callable[..., Any]) -> None:
        case, device, inputs = self._case, self._setting.device, self._sets[0]
        try:
            eager = of_function(peer, inputs, device, case.peer_is_capturable)
        except RuntimeError as error:
            if "not implemented for" not in str(error):
                raise
            # It lacks this type, so it runs in fp32, as under autocast.
            peer = functools.partial(_in_type, torch.float32, peer)
            eager = of_function(peer, inputs, device, case.peer_is_capturable)
        self._add(case.peer_name, eager)
        if device == "cuda" and not self._setting.is_quick:
            for name, other in case.gpu_peers(self._sets).items():
                bound = functools.partial(other, **case.arguments)
                self._add(name, of_function(bound, inputs, device))
        if self._setting.with_compile and case.peer_is_compilable:
            with self._if_it_runs("compiled"):
                self._add("compiled", of_function(_compiled(peer), inputs, device))

    def _add_runtimes(
        self, ours: Callable[..., Any], peer: Callable[..., Any], folder: Path
    ) -> None:
        case, setting, inputs = self._case, self._setting, self._sets[0]
        runtimes = runtime_peers.runtimes_for(setting.device, setting.dtype)
        if not runtimes:
            return
        files, is_bundled = {}, isinstance(case.op, BundledOp)
        for name, function in {"the peer": peer, _OURS: ours}.items():
            if name != _OURS or not setting.is_quick:
                # Tracing would silently drop a foreign kernel that a user's reference launches.
                path, may_trace = folder / f"{name}.onnx", name != _OURS and is_bundled
                with self._if_it_runs(f"the export of {name}"):
                    if name != _OURS and case.why_peer_is_not_exported:
                        raise Error(case.why_peer_is_not_exported)
                    files[name] = runtime_peers.export(function, inputs, path, may_trace)
        for runtime, load in runtimes.items():
            for name, path in files.items():
                with self._if_it_runs(label := _inside(runtime) if name == _OURS else runtime):
                    if label == TENSORRT:
                        runtime_peers.check_is_stock(path, require_builder().target)
                    self._add(label, load(path, inputs))
        plugin = case.op.part("plugin_peer", "PEER") if isinstance(case.op, BundledOp) else None
        if TENSORRT in runtimes and plugin and plugin.takes(*inputs):
            with self._if_it_runs(label := f"{TENSORRT} plugin"):
                self._add(label, runtime_peers.of_plugin(plugin, inputs, folder / "plugin.onnx"))


def _inside(runtime: str) -> str:
    return f"{_OURS} in {runtime}"


def _in_type(dtype: torch.dtype, function: Callable[..., Any], *inputs: Any) -> Any:
    return function(*(x.to(dtype) if x.is_floating_point() else x for x in inputs))


def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo limits its compilations of each code object, and then silently runs it eagerly."""

    def call(*inputs: Any) -> Any:
        return function(*inputs)

    call.__code__ = call.__code__.replace()  # A new code object has a cache of its own.
    return torch.compile(call, dynamic=False)
