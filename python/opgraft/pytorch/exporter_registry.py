"""Keeps the exporter's table of translations from one export to the next.

`torch.onnx.export` builds it anew each time, from the source code of some 500 functions. That takes
longer than the rest of a small export, and one `opgraft.export` may need dozens of those.
"""

import contextlib
import copy
from typing import Any

from onnxscript.function_libs.torch_lib.registration import default_registry
from torch.onnx._internal.exporter import _registration

from opgraft.pytorch.interception import Call, Place, intercepted

_Entry = tuple[Any, Any, bool]  # An operator, its translation, and whether that is the complex one.
_kept: dict[str, tuple[Any, set[_Entry]]] = {}  # A registry and its entries, for each opset.


def registry_reused() -> contextlib.AbstractContextManager[None]:
    place = Place(_registration.ONNXRegistry, "from_torchlib", "from_torchlib")
    return intercepted([place], _registry)


def _registry(call: Call) -> Any:
    opset = repr((call.args, call.kwargs))
    registry, known = _kept.get(opset, (None, set()))
    entries = _entries()
    added = entries - known
    if registry is None or known - entries or any(registry.is_registered(x) for x, *_ in added):
        registry, entries = call.run(), _entries()  # The first call fills onnxscript's table.
    else:
        registry = _copied(registry)
        for entry in added:
            registry.register_op(*entry)
    _kept[opset] = registry, entries
    return _copied(registry)  # The exporter adds the caller's own translations to it.


def _entries() -> set[_Entry]:
    """Loading an op adds a translation, and importing a package may add an operator."""
    return {
        (operator, function, is_complex)
        for name, functions in list(default_registry.items())
        if not name.startswith("internal::")
        and (operator := _registration._get_overload(name)) is not None
        for is_complex, group in ((False, functions.overloads), (True, functions.complex))
        for function in group
    }


def _copied(registry: Any) -> Any:
    result = copy.copy(registry)
    result.functions = {name: list(forms) for name, forms in registry.functions.items()}
    return result
