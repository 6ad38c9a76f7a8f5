"""Write an op once: it becomes a PyTorch op, an ONNX node, a TensorRT plugin and an ORT op.

docs/reference.md lists the public API.
"""

import importlib
from typing import TYPE_CHECKING, Any

import wrapt

from opgraft import _aliases, ops
from opgraft._core import VERSION as __version__
from opgraft._core import Error
from opgraft.base.attachments import backward, lowering, reference, replaces_call, replaces_node
from opgraft.base.jit.compiler import BuildError
from opgraft.base.library import Library, load
from opgraft.base.mappings import Inexact
from opgraft.base.op import Op
from opgraft.base.paths import cmake_dir, library_path

if TYPE_CHECKING:
    from opgraft.base.accuracy import relative_error
    from opgraft.extension.definition import from_extension
    from opgraft.pytorch.compile import compile
    from opgraft.pytorch.export import export
    from opgraft.pytorch.graft import graft
    from opgraft.runtimes.ort import session
    from opgraft.tools.doctor.diagnosis import diagnose
    from opgraft.tools.verifier import verify
    from opgraft.tracing.build import from_torch

__all__ = [
    "BuildError",
    "Error",
    "Inexact",
    "Library",
    "Op",
    "__version__",
    "backward",
    "cmake_dir",
    "compile",
    "diagnose",
    "export",
    "from_extension",
    "from_torch",
    "graft",
    "library_path",
    "load",
    "lowering",
    "ops",
    "reference",
    "relative_error",
    "replaces_call",
    "replaces_node",
    "session",
    "verify",
]

# These import NumPy, PyTorch or ONNX Runtime, which takes seconds and may be impossible.
_DEFERRED = {
    "compile": wrapt.lazy_import("opgraft.pytorch.compile"),
    "diagnose": wrapt.lazy_import("opgraft.tools.doctor.diagnosis"),
    "export": wrapt.lazy_import("opgraft.pytorch.export"),
    "from_extension": wrapt.lazy_import("opgraft.extension.definition"),
    "from_torch": wrapt.lazy_import("opgraft.tracing.build"),
    "graft": wrapt.lazy_import("opgraft.pytorch.graft"),
    "relative_error": wrapt.lazy_import("opgraft.base.accuracy"),
    "session": wrapt.lazy_import("opgraft.runtimes.ort"),
    "verify": wrapt.lazy_import("opgraft.tools.verifier"),
}


def __getattr__(name: str) -> Any:
    if name in _DEFERRED:
        return getattr(_DEFERRED[name], name)
    if name in ("plugin", "sparse", "torch2trt") or f"{__name__}.{name}" in _aliases.MOVED:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module 'opgraft' has no attribute {name!r}")


_aliases.install()
load(library_path())
wrapt.register_post_import_hook("opgraft.pytorch.registration:follow_ops", "torch")
# `fallback=True` makes ops with `from_torch`, whose layer is above that of `export`.
wrapt.register_post_import_hook(
    lambda fallback: setattr(fallback, "tracing", _DEFERRED["from_torch"]),
    "opgraft.pytorch.removal.fallback",
)
