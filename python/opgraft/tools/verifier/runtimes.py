"""Runs one case of an op, in the runtime that the case names."""

import onnx_ir as ir
import torch

import onnxruntime
from opgraft.base.op import Op
from opgraft.graph.single_node import single_node_model
from opgraft.pytorch.arguments import as_tuple
from opgraft.pytorch.arrays import as_arguments, from_numpy
from opgraft.pytorch.hosted import HostedOp
from opgraft.runtimes import ort
from opgraft.tools.verifier.cases import Case

_PROVIDERS = {"cpu": "CPUExecutionProvider", "cuda": "CUDAExecutionProvider"}


def obstacle(op: Op, runtime: str) -> str | None:
    """Returns why the op cannot run in this runtime here, or None if it can."""
    host, _, device = runtime.partition("-")
    if device == "cuda" and not torch.cuda.is_available():
        return "needs a GPU"
    if device not in op.schema.devices:
        return f"the op has no {device} kernel"
    if host == "onnxruntime" and _PROVIDERS[device] not in onnxruntime.get_available_providers():
        return f"needs ONNX Runtime's {_PROVIDERS[device]}"
    return None


def run_case(op: Op, case: Case) -> tuple[torch.Tensor, ...]:
    host, _, device = case.runtime.partition("-")
    if host == "onnxruntime":
        # The model has no function body, so only the kernel can run it.
        model = single_node_model(op, case.type_numbers(), case.shapes, case.attributes)
        session = ort.session_from_bytes(ir.to_proto(model).SerializeToString(), _PROVIDERS[device])
        names = [each.name for each in session.get_inputs()]
        feeds = dict(zip(names, case.arrays(op), strict=False))
        return tuple(map(from_numpy, ort.run(session, feeds)))
    args = as_arguments(op, case.arrays(op), device)
    if host == "plugin":
        result = HostedOp(op, [args], case.attributes)(*args)
    else:
        result = Op.__call__(op, *args, **case.attributes)
    return tuple(tensor.cpu() for tensor in as_tuple(result))
