"""The PyTorch calls that silu can replace. Parameters have PyTorch's names."""

from torch import Tensor
from torch.nn import functional

from opgraft.base.mappings import CallMatch, everywhere, leave
from opgraft.bundled.common.call_reading import check_floats
from opgraft.bundled.silu import silu


def _silu(input: Tensor, inplace: bool = False) -> CallMatch:
    check_floats(input)
    fused = leave("compilers fuse it with its neighbours")
    return CallMatch(
        lambda: input.copy_(silu(input.clone())) if inplace else silu(input),
        everywhere(fused),
    )


MAPPINGS = {functional.silu: _silu}
