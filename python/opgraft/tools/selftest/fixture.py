"""The fixture of one op's self-test: its inputs, its model and its expected results."""

import importlib.util
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import wrapt

from opgraft import _core
from opgraft._core import Error
from opgraft.base.accuracy import BOUNDS, relative_error
from opgraft.base.op import Op
from opgraft.graph.files import save_model
from opgraft.graph.inference import counters_of
from opgraft.graph.single_node import single_node_model
from opgraft.runtimes import ort
from opgraft.tools.input_generation import Example

if TYPE_CHECKING:
    from opgraft.tools.selftest import with_pytorch
else:
    with_pytorch = wrapt.lazy_import("opgraft.tools.selftest.with_pytorch")


Feeds = dict[str, np.ndarray]
HAS_TORCH = importlib.util.find_spec("torch") is not None
# A factor on the error bounds, since the baseline may itself be a kernel that rounds.
_BOUND_FACTOR = 10


class NotRun(Exception):
    """Skips a check. The message says what is missing."""


def need(condition: Any, reason: str) -> None:
    if not condition:
        raise NotRun(reason)


class OpFixture:
    def __init__(self, op: Op, example: Example, folder: Path) -> None:
        self.op, self.example, self.folder = op, example, folder
        # Size inputs are constants of the model, so both calls use the same sizes.
        small = [
            high if is_size else low
            for low, high, is_size in zip(
                example.small, example.large, example.is_size, strict=True
            )
        ]
        self.calls = [example.arrays(small), example.arrays(example.large)]
        self.model = folder / "model.onnx"
        save_model(
            single_node_model(op, example.dtypes, example.large, example.attributes), self.model
        )
        self.has_reference = HAS_TORCH and op.reference is not None
        self.yardstick = "the reference" if self.has_reference else "its CPU kernel"
        if not self.has_reference and "cpu" not in op.schema.devices:
            raise Error("it has neither a reference nor a CPU kernel to compare with")
        self.expected = [self._expected(call) for call in self.calls]

    def _expected(self, call: list[np.ndarray]) -> list[np.ndarray]:
        if not self.has_reference:
            return ort.run(
                ort.session(self.model, providers=["CPUExecutionProvider"]), self.feeds(call)
            )
        return with_pytorch.reference_outputs(self.op, call)

    @property
    def has_counted_output(self) -> bool:
        """Whether an output's shape depends on the data, which rules out CUDA graphs."""
        node = _core.Node(self.op.schema, dict(self.example.attributes))
        return bool(counters_of(node.infer([(0, shape) for shape in self.example.large])))

    def need_device(self, device: str) -> None:
        need(device == "cpu" or _core.cuda_available(), "needs a GPU")
        need(device in self.op.schema.devices, f"the op has no {device} kernel")

    def feeds(self, call: list[np.ndarray]) -> Feeds:
        return {
            f"input{index}": array
            for index, array in enumerate(call)
            if not self.example.is_size[index]
        }

    def compare(self, run: Callable[[list[np.ndarray]], Sequence[np.ndarray]]) -> None:
        for call, expected in zip(self.calls, self.expected, strict=True):
            for argument, found, wanted in zip(
                self.op.schema.outputs, run(call), expected, strict=True
            ):
                error = relative_error(found, wanted)
                if error > _BOUND_FACTOR * BOUNDS.get(found.dtype.name, 0):
                    raise Error(f"{argument.name} differs from {self.yardstick} by {error:.1e}")

    def compare_in_torch(self, run: Callable[..., Any], device: str) -> None:
        self.compare(lambda call: with_pytorch.outputs_of(run, self.op, call, device))
