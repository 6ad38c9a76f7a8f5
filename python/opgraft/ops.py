"""The bundled ops by name, such as `ops.grid_sample`. docs/ops/README.md lists them."""

from typing import TYPE_CHECKING

from opgraft.base.op import Op
from opgraft.bundled import bundled_ops

_by_name = {op.name.versioned: op for op in bundled_ops()}
globals().update(_by_name)
__all__ = list(_by_name)

if TYPE_CHECKING:

    def __getattr__(name: str) -> Op: ...
