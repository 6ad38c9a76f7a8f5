"""The in-place form of an op with aliased outputs, such as `append_` beside `append`.

The plain form leaves its arguments alone, as an ONNX node does, and pays one copy for that. The
in-place form chooses between two ways. To autograd and the exporters it is the plain form followed
by `copy_`. Otherwise it calls the overload `kernel`, which writes straight into the argument. That
overload does not return the argument, since torch.compile takes only such mutating ops.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from opgraft._core import Error
from opgraft.base.op import Op, OpName
from opgraft.pytorch import schema as torch_schema
from opgraft.pytorch.arguments import as_tuple, one_or_tuple
from opgraft.pytorch.autocast import Autocast
from opgraft.pytorch.call_wrapper import make_call_wrapper
from opgraft.pytorch.fake import fake_call
from opgraft.pytorch.kernel import Runner
from opgraft.pytorch.tracing_state import is_exporting

_definitions: dict[OpName, "_Definition"] = {}


def register(op: Op) -> None:
    """Defines the in-place form, if the op has one. Its plain form must be defined already."""
    if known := _definitions.pop(op.name, None):
        known.library._destroy()
        op.torch_call_in_place = None
    if op.aliases:
        if op.name.name.endswith("_"):
            raise Error(f"{op.name}: the name must not end in _, which its in-place form adds")
        _definitions[op.name] = definition = _Definition(op)
        op.torch_call_in_place = definition.call_wrapper()


class _Definition:
    def __init__(self, op: Op) -> None:
        self._op, self._aliases = op, op.aliases
        self._runner = Runner(op.schema, self._aliases)
        name, namespace = f"{op.name.versioned}_", torch_schema.namespace(op.name)
        tags = (torch.Tag.pt2_compliant_tag,)
        self.library = library = torch.library.Library(namespace, "FRAGMENT")
        library.define(name + torch_schema.in_place_signature(op, True), tags=tags)
        library.impl(name, self._choose, "CompositeImplicitAutograd")

        kernel = f"{name}.kernel"
        library.define(kernel + torch_schema.in_place_signature(op, False), tags=tags)
        for device in ("CPU", "CUDA"):
            library.impl(kernel, self._run, device)
            library.impl(name, functools.partial(self._cast, device.lower()), f"Autocast{device}")
        library.impl(kernel, torch.library.fallthrough_kernel, "Autograd")
        self._packet = getattr(getattr(torch.ops, namespace), name)
        torch.library.register_fake(self._packet.kernel, self._fake, lib=library)
        self._autocast = Autocast(op.schema, self._packet.default)

    def call_wrapper(self) -> Callable[..., Any]:
        overload = self._packet.default
        traced = overload if torch_schema.needs_traced_overload(self._op.schema) else None
        untraced = make_call_wrapper(self._op.schema, overload, traced, overload)
        refusal = f"{self._op.name}: TorchScript's exporter loses writes, so call the plain form"

        def call(*args: Any, **kwargs: Any) -> Any:
            if torch.jit.is_tracing():
                raise Error(refusal)
            return untraced(*args, **kwargs)

        return call

    def _cast(self, device: str, /, *args: Any, **attributes: Any) -> Any:
        with torch._C._DisableAutocast():
            return self._packet.default(*self._autocast.convert(args, device), **attributes)

    def _choose(self, *args: Any, **attributes: Any) -> Any:
        is_differentiated = (
            (torch.is_grad_enabled() and torch._C._any_requires_grad(*args))
            or forward_ad._current_level >= 0
            or torch._C._are_functorch_transforms_active()
        )
        if is_differentiated or is_exporting():
            # The backward pass needs the old contents.
            written = [args[i] for i in self._aliases.values() if is_differentiated]
            given = [x.clone() if _shares_memory(x, written) else x for x in args]
            return self._written_back(self._op(*given, **attributes), args)
        result = self._packet.kernel(*args, **attributes)
        others = iter(() if result is None else as_tuple(result))
        count = len(self._op.schema.outputs)
        return one_or_tuple(
            [args[self._aliases[i]] if i in self._aliases else next(others) for i in range(count)]
        )

    def _written_back(self, result: Any, args: Sequence[Any]) -> Any:
        outputs = list(as_tuple(result))
        for output, index in self._aliases.items():
            outputs[output] = args[index].copy_(outputs[output])
        return one_or_tuple(outputs)

    def _run(self, *args: Any, **attributes: Any) -> Any:
        outputs = as_tuple(self._runner(*self._separated(args), **attributes))
        for output, index in self._aliases.items():
            if outputs[output].data_ptr() != args[index].data_ptr():  # The kernel got a dense copy.
                args[index].copy_(outputs[output])
            torch.autograd.graph.increment_version(args[index])
        return self._others(outputs)

    def _fake(self, *args: Any, **attributes: Any) -> Any:
        return self._others(as_tuple(fake_call(self._op.schema, *args, **attributes)))

    def _others(self, outputs: Sequence[torch.Tensor]) -> Any:
        others = [y for index, y in enumerate(outputs) if index not in self._aliases]
        return one_or_tuple(others) if others else None

    def _separated(self, args: Sequence[Any]) -> list[Any]:
        """Clones each input that the kernel would overwrite while it reads it."""
        indices, inputs = self._aliases.values(), self._op.schema.inputs
        written = [args[index] for index in indices]

        def separated(x: Any) -> Any:
            if isinstance(x, list):
                return list(map(separated, x))
            is_shared = isinstance(x, torch.Tensor) and any(_overlap(x, y) for y in written)
            return x.clone() if is_shared else x

        for first in indices:
            for second in indices:
                if first < second and _are_same(args[first], args[second]):
                    names = f"{inputs[first].name} and {inputs[second].name}"
                    raise Error(f"{self._op.name}: {names} are both written, so they must differ")
        return [x if index in indices else separated(x) for index, x in enumerate(args)]


def _overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    """A tensor that is not dense reaches the kernel as a copy, so this need not be right for it."""
    first, second = a.data_ptr(), b.data_ptr()
    return max(first, second) < min(first + a.nbytes, second + b.nbytes)


def _are_same(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.numel() > 0 and a.data_ptr() == b.data_ptr()


def _shares_memory(x: Any, tensors: Sequence[torch.Tensor]) -> bool:
    is_alias = torch._C._is_alias_of  # type: ignore[attr-defined]
    return torch.is_tensor(x) and any(x is y or is_alias(x, y) for y in tensors)
