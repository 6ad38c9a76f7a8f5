"""SiLU: x * sigmoid(x)."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from opgraft.bundled.common.op import BundledOp

if TYPE_CHECKING:
    from torch import Tensor


class Silu(BundledOp):
    def __call__(self, input: Tensor) -> Any:
        """Like `F.silu`."""
        return super().__call__(input)


silu = Silu.declare("silu")
