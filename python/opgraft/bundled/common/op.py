"""The base class of the bundled ops, which finds an op's parts in its folder."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import itertools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from opgraft.base.mappings import CallMappings, FunctionMapping, NetworkMapping, NodeMapping
from opgraft.base.op import Op, OpName, declare

if TYPE_CHECKING:
    from opgraft.graph.fusion import Fusion

Self = TypeVar("Self", bound="BundledOp")
declared: list[BundledOp] = []


class BundledOp(Op):
    """Each module of the op's folder is imported on first use. Only the first is required.

    | module             | holds                                                               |
    |--------------------|---------------------------------------------------------------------|
    | reference.py       | the PyTorch reference, as a function with the op's name             |
    | lowering.py        | the standard ONNX form, as a function with the op's name            |
    | nodes.py           | `MAPPINGS`: the ONNX nodes that it replaces; `NETWORKS`: whole ones |
    | composite_nodes.py | `MAPPINGS`: those that need arithmetic around the op                |
    | calls.py           | `MAPPINGS`: the PyTorch calls; `FUNCTIONS`: a model's own functions |
    | fusions.py         | `FUSIONS`: how it grows from another op's node and its neighbours   |
    | padding.py   | `RULES`: how it runs on tensors that are padded to a fixed size     |
    | cases.py           | `CASES`: the workloads of `opgraft bench`                           |
    | sweep.py           | `SWEEP`: how `opgraft bench --sweep` draws its cases, by op         |

    In a folder with several ops, `MAPPINGS` and `FUSIONS` are dicts, keyed by the ops' names.
    """

    @classmethod
    def declare(cls: type[Self], name: str) -> Self:
        declared.append(op := declare(cls, OpName("opgraft", name)))
        return op

    @property
    def folder(self) -> str:
        """The name of its folder, both in this package and under ops/."""
        return type(self).__module__.rpartition(".")[2]

    def part(self, module: str, name: str, default: Any = None) -> Any:
        """Returns this op's entry of `name` in one of the folder's modules, or `default`."""
        path = f"{type(self).__module__}.{module}"
        if path not in sys.modules and importlib.util.find_spec(path) is None:
            return default
        found = getattr(importlib.import_module(path), name, default)
        is_by_name = isinstance(found, dict) and any(op.name.name in found for op in declared)
        return found.get(self.name.name, default) if is_by_name else found

    @functools.cached_property
    def reference(self) -> Callable[..., Any] | None:  # type: ignore[override]
        return self.part("reference", self.name.name)  # type: ignore[no-any-return]

    @functools.cached_property
    def lowering(self) -> Callable[..., Any] | None:  # type: ignore[override]
        return self.part("lowering", self.name.name)  # type: ignore[no-any-return]

    def node_mappings(self) -> Sequence[NodeMapping]:
        own = (self.part(module, "MAPPINGS", ()) for module in ("nodes", "composite_nodes"))
        return [*super().node_mappings(), *itertools.chain(*own)]

    def network_mappings(self) -> Sequence[NetworkMapping]:
        return list(self.part("nodes", "NETWORKS", ()))

    def call_mappings(self) -> CallMappings:
        return {**self.part("calls", "MAPPINGS", {}), **super().call_mappings()}

    def function_mappings(self) -> Sequence[FunctionMapping]:
        return list(self.part("calls", "FUNCTIONS", ()))

    def padding_rules(self) -> Mapping[str, Callable[..., Any]]:
        return dict(self.part("padding", "RULES", {}))

    def fusions(self) -> Sequence[Fusion]:
        return list(self.part("fusions", "FUSIONS", ()))


def loaded_torch() -> Any:
    """Returns the already imported torch module, in a way that torch.compile can trace."""
    return sys.modules["torch"]
