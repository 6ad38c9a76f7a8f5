"""Which resizes gain from the op in a runtime. benchmarks/grafting.py checks these choices."""

import collections

import onnx_ir as ir

from opgraft.base.mappings import FASTER_THAN_ONNX_RUNTIME, UNTIMED, Advice, leave, take_for_speed

NEEDS_TRANSPOSES = leave("the op would run between two transposes, which ONNX Runtime does without")
_FASTER = {
    "tensorrt": take_for_speed("TensorRT 8.6's layer has been measured to be slower"),
    "onnxruntime": FASTER_THAN_ONNX_RUNTIME,
}
_WITH_OWN_FORMAT = ("AveragePool", "Conv", "ConvTranspose", "MaxPool", "QuantizeLinear")
_MAX_VISITED = 32


def speed_advice(
    mode: str, num_axes: int, may_enlarge: bool = True, may_feed_convolution: bool = True
) -> dict[str, Advice]:
    """Returns the advice for each runtime. `mode` has PyTorch's name or ONNX's."""
    if num_axes == 0:
        why = "it changes no size"
    elif "cubic" in mode or (num_axes > 2 and "nearest" not in mode):
        return dict(_FASTER)
    elif not may_enlarge:
        return {"tensorrt": UNTIMED, "onnxruntime": leave("it shrinks, where the op gains little")}
    elif may_feed_convolution:
        why = "a convolution or quantiser may follow, whose format the runtime's own kernel keeps"
    else:
        return dict(_FASTER)
    return dict.fromkeys(_FASTER, leave(why))


def may_feed_convolution(node: ir.Node) -> bool:
    """Looks at a bounded number of later nodes, so that a pass stays linear in the graph's size.

    Pooling counts as a convolution, whose layout it shares. So does a quantiser, since the runtime
    then resizes in 8 bits.
    """
    pending, seen = collections.deque([node]), {node}
    while pending and len(seen) <= _MAX_VISITED:
        if (current := pending.popleft()).op_type in _WITH_OWN_FORMAT:
            return True
        users = [] if current.op_type == "Shape" else current.successors()
        pending += [x for x in users if x not in seen]
        seen.update(users)
    return bool(pending)
