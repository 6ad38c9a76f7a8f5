"""Runs one case of an op, in the runtime that the case names."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

import onnxruntime
from opgraft import _core
from opgraft.base.op import Op
from opgraft.graph.nodes import OMITTED_INPUTS
from opgraft.graph.single_node import single_node_model
from opgraft.pytorch.arguments import Arguments, as_tuple, dense
from opgraft.pytorch.arrays import from_numpy
from opgraft.pytorch.hosted import HostedOp
from opgraft.runtimes import ort
from opgraft.tools.verifier.case import CHANNELS_LAST, CONTIGUOUS, UNALIGNED, Case

_PROVIDERS = {"cpu": "CPUExecutionProvider", "cuda": "CUDAExecutionProvider"}
_NOT_IN_TENSORRT = ("float64", "float8_e5m2")


def obstacle(op: Op, runtime: str) -> str | None:
    """Returns why the op cannot run in this runtime here, or None if it can."""
    host, _, device = runtime.partition("-")
    if host == "backward" and op.backward is None:
        return "the op has no backward pass of its own"
    if host != "backward" and op.reference is None:
        return "the op has no reference"
    if reason := device_obstacle(op, device):
        return reason
    if host == "onnxruntime" and _PROVIDERS[device] not in onnxruntime.get_available_providers():
        return f"needs ONNX Runtime's {_PROVIDERS[device]}"
    return None


def device_obstacle(op: Op, device: str) -> str | None:
    if device == "cuda" and not torch.cuda.is_available():
        return "needs a GPU"
    return None if device in op.schema.devices else f"the op has no {device} kernel"


def lacking_type(op: Op, case: Case) -> str | None:
    """Returns a type of the case's tensors that its runtime does not have."""
    if not case.runtime.startswith("plugin"):
        return None
    inputs = zip(case.type_numbers(), case.shapes, strict=True)
    node = _core.Node(op.schema, case.attributes)
    row = op.schema.signatures[
        node.match_signature([None if x is None else (t, []) for t, x in inputs])
    ]
    return next((name for name in map(_core.dtype_name, row) if name in _NOT_IN_TENSORRT), None)


def torch_arguments(
    op: Op, arrays: Sequence[Any], device: str = "cpu", layout: str = CONTIGUOUS
) -> list[Any]:
    """Copies a case's arrays into the op's PyTorch arguments."""
    arguments = Arguments(op.schema)
    tensors, sizes = [], []
    for index, array in enumerate(arrays):
        if op.is_size_input(index):
            sizes.append(array if array is None else array.tolist())
            continue
        x = array if array is None else from_numpy(array).to(device, copy=True)
        if x is not None and layout == CHANNELS_LAST:
            x = dense(x, arguments.takes_channels_last(index))
        elif x is not None and layout == UNALIGNED:
            x = x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x)
        tensors.append(x)
    return arguments.join(tensors, sizes)


def run_case(op: Op, case: Case, arrays: Sequence[Any] = ()) -> tuple[torch.Tensor, ...]:
    """Returns the outputs on the CPU. `arrays` are the case's, if the caller has them already."""
    host, _, device = case.runtime.partition("-")
    arrays = arrays or case.arrays(op)
    if host == "onnxruntime":
        return _run_in_session(op, case, arrays, _PROVIDERS[device])
    if host == "plugin":
        args = torch_arguments(op, arrays, device)
        result = HostedOp(op, [args], case.attributes)(*args)
    else:
        args = torch_arguments(op, arrays, device, case.layout)
        # The guarded runs have given the kernel two buffers, as the plain form does.
        result = (Op.in_place if op.aliases else Op.__call__)(op, *args, **case.attributes)
    return tuple(tensor.cpu() for tensor in as_tuple(result))


def _run_in_session(
    op: Op, case: Case, arrays: Sequence[Any], provider: str
) -> tuple[torch.Tensor, ...]:
    # A node leaves out its last omitted inputs, and has a placeholder for each of the others.
    count = max(index for index, shape in enumerate(case.shapes) if shape is not None) + 1
    omitted = [index for index in range(count) if case.shapes[index] is None]
    attributes = {**case.attributes, **({OMITTED_INPUTS: omitted} if omitted else {})}
    shapes = [[1] if shape is None else shape for shape in case.shapes[:count]]
    dtypes = case.type_numbers()[:count]
    # The model has no function body, so only the kernel can run it.
    model = single_node_model(op, dtypes, shapes, attributes)
    session = ort.session_from_bytes(ir.to_proto(model).SerializeToString(), provider)
    feeds = {
        each.name: np.zeros(1, ir.DataType(dtype).numpy()) if array is None else array.copy()
        for each, dtype, array in zip(session.get_inputs(), dtypes, arrays, strict=False)
    }
    return tuple(map(from_numpy, ort.run(session, feeds)))
