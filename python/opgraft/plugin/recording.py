"""The `ctx.network` of a converter. It records the plugin layers that replace one call."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from opgraft._core import Error
from opgraft.base.op import Op
from opgraft.pytorch.arguments import tensors_in


@dataclasses.dataclass(frozen=True)
class Slot:
    """The value of `_trt`: an index into the call's tensors, followed by the layers' outputs."""

    index: int


class Layer(NamedTuple):
    op: Op
    attributes: Mapping[str, Any]
    inputs: list[Slot | torch.Tensor]
    """An input that is a tensor, not a Slot, is a constant."""


class _Derivations(TorchFunctionMode):
    """Tracks tensors computed from the call's tensors, so they are not mistaken for constants."""

    def __init__(self, roots: Sequence[torch.Tensor]) -> None:
        self.found = WeakTensorKeyDictionary(dict.fromkeys(roots))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if any(tensor in self.found for tensor in tensors_in((args, kwargs))):
            self.found.update(dict.fromkeys(tensors_in(result)))
        return result


class Recorder:
    def __init__(self, arguments: Sequence[torch.Tensor], results: Sequence[torch.Tensor]) -> None:
        self.layers: list[Layer] = []
        self._arguments = list(arguments)
        self._labelled: list[Any] = [*arguments, *results]
        self._num_slots = len(arguments)
        variable = [x for x in self._labelled if not isinstance(x, torch.nn.Parameter)]
        self._derivations = _Derivations(variable)

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Gives the call's tensors a `_trt` attribute, and removes it again on exit."""
        try:
            for index, tensor in enumerate(self._arguments):
                vars(tensor)["_trt"] = Slot(index)
            with self._derivations:
                yield
        finally:
            for tensor in self._labelled:
                vars(tensor).pop("_trt", None)

    def add_layer(
        self, op: Op, attributes: Mapping[str, Any], inputs: Sequence[Any], outputs: Sequence[Any]
    ) -> Layer:
        for index, tensor in enumerate(inputs):
            if not hasattr(tensor, "_trt") and tensor in self._derivations.found:
                raise Error(
                    f"{op.name}: input {index} must be an argument of the call, a layer's output "
                    "or a constant, got a tensor that the converter has computed from the call's"
                )
        sources = [x._trt if hasattr(x, "_trt") else x.detach().clone() for x in inputs]
        self.layers.append(Layer(op, attributes, sources))
        for output in outputs:
            self._labelled.append(output)
            output._trt = Slot(self._num_slots)
            self._num_slots += 1
        return self.layers[-1]

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("add_"):
            raise AttributeError(f"a converter's network has no {name}")
        raise Error(
            f"a converter's network takes only Plugin.add_to_network, got {name}; "
            "a call without a converter goes through ONNX"
        )
