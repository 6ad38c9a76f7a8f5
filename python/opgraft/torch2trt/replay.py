"""Converters run once, on real tensors. The export then replays the layers that they added."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils import _pytree as pytree

from opgraft._core import Error
from opgraft.plugin.field import EXAMPLE_SHAPES
from opgraft.plugin.recording import Layer, Recorder, Slot
from opgraft.pytorch.arguments import as_tuple, cloned, tensors_in
from opgraft.pytorch.interception import Call, intercepted
from opgraft.pytorch.model_state import state_kept
from opgraft.torch2trt.converters import CONVERTERS, ConversionContext, converted_places


@dataclasses.dataclass
class _Conversion:
    layers: list[Layer]
    leaves: list[Any]
    """The result's leaves: a Slot, a plain value, or `torch.Tensor` if no layer produces it."""
    structure: pytree.TreeSpec
    written_in_place: dict[int, int]
    """Maps each leaf that is one of the call's input tensors to that tensor's index."""


class Converted(torch.nn.Module):
    """Wraps a model. During export, it replaces the converted calls with plugin ops."""

    def __init__(self, model: torch.nn.Module, args: Sequence[Any]) -> None:
        super().__init__()
        self.model = model
        self.training = model.training
        self._conversions: dict[Any, list[_Conversion | None]] = collections.defaultdict(list)
        copies = cloned(args)
        with state_kept(model), intercepted(converted_places(), self._record):
            self.num_outputs = len(tensors_in(model(*copies)))

    def _record(self, call: Call) -> Any:
        result = call.run()
        arguments = tensors_in((call.args, call.kwargs))
        network = Recorder(arguments, tensors_in(result))
        leaves, structure = pytree.tree_flatten(result)
        with network.recording():
            context = ConversionContext(network, call.key, call.args, call.kwargs, result)
            CONVERTERS[call.key](context)
            found = [getattr(x, "_trt", torch.Tensor) if torch.is_tensor(x) else x for x in leaves]
        places = {id(tensor): index for index, tensor in enumerate(arguments)}
        in_place = {i: places[id(leaf)] for i, leaf in enumerate(leaves) if id(leaf) in places}
        is_taken = any(isinstance(x, Slot) and i not in in_place for i, x in enumerate(found))
        conversion = _Conversion(network.layers, found, structure, in_place)
        self._conversions[call.key, call.site].append(
            conversion if is_taken or network.layers else None
        )
        return result

    def forward(self, *args: Any) -> Any:
        if get_proxy_mode() is None:
            return self.model(*args)
        waiting = {key: collections.deque(each) for key, each in self._conversions.items()}

        def replay(call: Call) -> Any:
            # The tracer's own calls are made with its mode switched off.
            queue = waiting.get((call.key, call.site)) if get_proxy_mode() else None
            conversion = queue.popleft() if queue else None
            return call.run() if conversion is None else _apply(conversion, call)

        with intercepted(converted_places(), replay):
            result = self.model(*args)
        if missed := [method for (method, _), queue in waiting.items() if any(queue)]:
            raise Error(f"the model calls {missed[0]} less often when it is exported than when run")
        return result


def _apply(conversion: _Conversion, call: Call) -> Any:
    slots = tensors_in((call.args, call.kwargs))
    for op, attributes, sources in conversion.layers:
        inputs = [slots[each.index] if isinstance(each, Slot) else each for each in sources]
        is_dynamic = any(isinstance(n, torch.SymInt) for x in inputs for n in x.shape)
        if is_dynamic and EXAMPLE_SHAPES in attributes:
            raise Error(f"{op.name}: its inputs' shapes vary, so the Plugin needs a shape= rule")
        arguments = [inputs] if op.schema.inputs[0].variadic else inputs
        slots += as_tuple(op(*arguments, **attributes))
    leaves = [slots[x.index] if isinstance(x, Slot) else x for x in conversion.leaves]
    if any(leaf is torch.Tensor for leaf in leaves):
        pairs = zip(leaves, pytree.tree_leaves(call.run()), strict=True)
        leaves = [own if leaf is torch.Tensor else leaf for leaf, own in pairs]
    for leaf, argument in conversion.written_in_place.items():
        if leaves[leaf] is not slots[argument]:
            leaves[leaf] = slots[argument].copy_(leaves[leaf])
    return pytree.tree_unflatten(leaves, conversion.structure)
