"""When the nodes and the calls that sort are worth replacing."""

from opgraft.base.mappings import UNTIMED, Advice, leave, take
from opgraft.graph.tensorrt.top_k import MAX_K

HAS_KERNEL = leave("the runtime has a kernel for it, and the op is tuned for TensorRT")
LACKS_UNIQUE = take("TensorRT lacks Unique")


def for_top_k(k: int, is_integer: bool, is_unbounded: bool = False) -> Advice:
    """The advice for TensorRT. `is_unbounded` is for a k that follows a dynamic size."""
    if k > MAX_K or is_unbounded:
        return take(f"TensorRT's TopK stops at {MAX_K}")
    if is_integer:
        return take("TensorRT 8 ranks integers in fp32, which is exact only up to 2^24")
    return UNTIMED
