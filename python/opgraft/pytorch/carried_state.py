"""Detects state that one call of a model leaves for the next, which an ONNX graph cannot hold."""

from typing import Any

import numpy as np
import torch
from torch.export.graph_signature import OutputKind
from torch.utils import _pytree as pytree

from opgraft.base.accuracy import KERNEL_BOUNDS, relative_error
from opgraft.graph.nodes import all_nodes
from opgraft.pytorch.arguments import cloned, tensors_in
from opgraft.pytorch.calling import Example
from opgraft.pytorch.model_state import Snapshot, random_state_kept, state_kept
from opgraft.pytorch.outputs import output_arrays


def carried_state(model: torch.nn.Module, example: Example, program: Any) -> str | None:
    """Says which state affects later results. A cache or an unread counter does not."""

    def results(call: Example) -> list[np.ndarray]:
        with random_state_kept():
            return output_arrays(call.run(model))

    names = _buffers_read_and_written(program)
    try:
        with state_kept(model) as snapshot:
            first = results(example)
            if not snapshot.changes():
                return None
            # Other values in between, for a model that remembers its last input.
            tensors = [x / 2 + 0.25 if x.is_floating_point() else x for x in example.tensors()]
            results(example.with_tensors(tensors))
            later = Snapshot(model)
            second = results(example)
            if len(first) != len(second) or any(map(_differ, first, second)):
                return _message(later.changes() or snapshot.changes())
            # A buffer that keeps changing may take many calls to show in the results.
            before = {name: x.clone() for name, x in model.named_buffers() if name in names}
            results(example)
            names = [k for k, x in before.items() if not torch.equal(x, model.get_buffer(k))]
    except Exception:  # The model can be traced but not run here, so the graph alone decides.
        pass
    return _message(names) if names else None


def container_update(model: torch.nn.Module, example: Example) -> str | None:
    """Says if `forward` stores a tensor in its caller's list or dict, and does not return it."""
    if all(map(pytree.tree_is_leaf, (*example.args, *example.kwargs.values()))):
        return None
    args, kwargs = cloned((example.args, example.kwargs))
    before = tensors_in((args, kwargs))
    try:
        with state_kept(model):
            known = [*before, *tensors_in(model(*args, **kwargs))]
    except Exception:  # The model can be traced but not run here.
        return None
    if set(map(id, tensors_in((args, kwargs)))) <= set(map(id, known)):
        return None
    return (
        "forward stores a tensor in a list or a dict that it was given, but an export does not: "
        "return the tensor if the caller needs it"
    )


def _differ(a: np.ndarray, b: np.ndarray) -> bool:
    # Not exactly, since a GPU may sum in another order each time.
    return relative_error(a, b) > KERNEL_BOUNDS.get(a.dtype.name, 0)


def _message(names: list[str]) -> str:
    listed = ", ".join(names[:5]) + (f" and {len(names) - 5} more" if names[5:] else "")
    return (
        f"forward updates {listed}, which later calls read, but an export freezes it: "
        "call eval() if the model is in training mode, or pass that state as an argument and "
        "return its new value"
    )


def _buffers_read_and_written(program: Any) -> list[str]:
    exported = program.exported_program
    signature, nodes = exported.graph_signature, list(exported.graph.nodes)
    needed = {x.arg.name for x in signature.output_specs if x.kind == OutputKind.USER_OUTPUT}
    # Some exporters write a batch norm in training as one that reads its running statistics.
    uses_batch = any(
        x.attributes.get_int("training_mode")
        for x in all_nodes(program.model)
        if x.op_type == "BatchNormalization"
    )
    for node in reversed(nodes):
        if node.name in needed and not (uses_batch and _is_batch_norm_in_training(node)):
            needed.update(each.name for each in node.all_input_nodes)
        elif node.name in needed:  # It normalises by the batch, and only writes its statistics.
            needed.update(x.name for x in node.args[:3] if isinstance(x, torch.fx.Node))
    read = {name for key, name in signature.inputs_to_buffers.items() if key in needed}
    return sorted(read.intersection(signature.buffers_to_mutate.values()))


def _is_batch_norm_in_training(node: torch.fx.Node) -> bool:
    return "batch_norm" in str(node.target) and "functional" in str(node.target)
