"""The calls in an exported program: their tags, their source lines, and how to replace them."""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.export.graph_signature import TensorArgument
from torch.utils import _pytree as pytree

from opgraft.pytorch.assumptions import frames_in
from opgraft.pytorch.fake import example_value
from opgraft.pytorch.randomness import is_random
from opgraft.pytorch.removal.report import ExportError

Call = torch.fx.Node
_TAG = "opgraft"


def _modules(program: Any) -> Iterator[tuple[str, torch.fx.GraphModule]]:
    modules = program.graph_module.named_modules()
    return ((path, x) for path, x in modules if isinstance(x, torch.fx.GraphModule))


def calls_of(program: Any) -> dict[str, Call]:
    """Returns the calls by a unique name, including those in branches and loops."""
    return {
        f"{path}/{node.name}": node
        for path, module in _modules(program)
        for node in module.graph.nodes
        if node.op == "call_function"
    }


@contextlib.contextmanager
def tagged(program: Any) -> Iterator[None]:
    """Tags each call with its name. PyTorch copies "custom" to all that a call decomposes into."""
    before = {call: call.meta for call in calls_of(program).values()}
    for name, call in calls_of(program).items():
        call.meta = {**call.meta, "custom": {**call.meta.get("custom", {}), _TAG: name}}
    try:
        yield
    finally:
        for call, meta in before.items():
            call.meta = meta


def forget_pending_sizes(program: Any) -> None:
    """The exporter's passes, and a trace that failed, leave symbols for sizes that depend on the
    data. The next trace of the program would take them for its own, and find them unused."""
    values = pytree.tree_leaves([node.meta.get("val") for node in program.graph.nodes])
    for mode in {x.fake_mode for x in values if isinstance(x, FakeTensor)}:
        if mode.shape_env is not None:
            mode.shape_env.pending_fresh_unbacked_symbols.clear()


def return_numbers_as_tensors(program: Any) -> None:
    """The exporter does so for a number that varies, and fails on a constant one."""
    graph, output = program.graph, program.graph.output_node()
    results = list(output.args[0])
    for index, (x, spec) in enumerate(
        zip(results, program.graph_signature.output_specs, strict=True)
    ):
        if isinstance(x, int | float):
            value = torch.tensor(x)
            with graph.inserting_before(output):
                node = graph.call_function(
                    torch.ops.aten.full.default, ([], x), {"dtype": value.dtype}
                )
            node.meta["val"], results[index], spec.arg = value, node, TensorArgument(node.name)
        elif not isinstance(x, Call | None):
            raise ExportError(f"the model returns {x!r}, but only tensors, numbers and None export")
    output.args = (tuple(results),)


def tag_of(call: Call) -> str | None:
    return call.meta.get("custom", {}).get(_TAG)  # type: ignore[no-any-return]


def name_of(call: Call) -> str:
    if isinstance(call.target, torch._ops.OpOverload):
        return call.target._schema.name
    return str(getattr(call.target, "__name__", call.target))


def line_of(call: Call) -> str:
    frames = frames_in(call.meta.get("stack_trace") or "")
    return f"{os.path.basename(frames[0].filename)}:{frames[0].lineno}" if frames else ""


def traced_arguments(call: Call) -> tuple[Any, Any]:
    """Returns the positional and keyword arguments, with fake tensors and symbolic sizes."""
    return torch.fx.map_arg((call.args, call.kwargs), lambda each: each.meta.get("val"))


def draws_random_numbers(call: Call) -> bool:
    if not isinstance(call.target, torch._ops.OpOverload):
        return False
    defaults = {each.name: each.default_value for each in call.target._schema.arguments}
    return is_random(
        call.target, defaults | dict(zip(defaults, call.args, strict=False)) | call.kwargs
    )


@contextlib.contextmanager
def replaced(program: Any, functions: Mapping[Call, Callable[..., Any]]) -> Iterator[None]:
    """Makes calls run other functions, which PyTorch traces when it decomposes the program."""

    def assign(targets: Mapping[Call, Any]) -> None:
        for call, target in targets.items():
            call.target = target
        for _, module in _modules(program) if targets else ():
            module.recompile()

    before = {call: call.target for call in functions}
    try:
        assign({call: _stand_in(x, call.meta.get("val")) for call, x in functions.items()})
        yield
    finally:
        assign(before)


def _stand_in(function: Callable[..., Any], traced: Any) -> Callable[..., Any]:
    def replacement(*args: Any, **kwargs: Any) -> Any:
        return _laid_out_like(function(*args, **kwargs), traced)

    return replacement


def _laid_out_like(x: Any, traced: Any) -> Any:
    """Later views rely on the order of the axes in memory. ONNX has none, so this costs nothing."""
    if isinstance(x, tuple | list):
        return tuple(map(_laid_out_like, x, traced))
    if not isinstance(x, torch.Tensor) or pytree.tree_leaves(traced) == [None]:
        return x
    strides = list(map(example_value, traced.stride()))
    order = list(range(x.dim()))
    if None not in strides:
        order.sort(key=lambda axis: -(strides[axis] or 0))
    if order == sorted(order):
        return x.contiguous()
    return x.permute(order).contiguous().permute([order.index(axis) for axis in range(x.dim())])
