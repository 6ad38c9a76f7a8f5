"""Write an op once: it becomes a PyTorch op, an ONNX node, a TensorRT plugin and an ORT op."""

import importlib
from typing import TYPE_CHECKING, Any

import wrapt

from opgraft import ops
from opgraft._core import VERSION as __version__
from opgraft._core import Error
from opgraft.jit.compiler import BuildError
from opgraft.library import Library, load
from opgraft.op import Op, reference
from opgraft.paths import library_path

if TYPE_CHECKING:
    from opgraft.pytorch.compile import compile
    from opgraft.pytorch.export import export
    from opgraft.runtimes.ort import session

__all__ = [
    "BuildError",
    "Error",
    "Library",
    "Op",
    "__version__",
    "compile",
    "export",
    "library_path",
    "load",
    "ops",
    "reference",
    "session",
]

# These import PyTorch or ONNX Runtime, which takes seconds and may be impossible.
_ON_DEMAND = {
    "compile": "opgraft.pytorch.compile",
    "export": "opgraft.pytorch.export",
    "session": "opgraft.runtimes.ort",
}


def __getattr__(name: str) -> Any:
    if name not in _ON_DEMAND:
        raise AttributeError(f"module 'opgraft' has no attribute {name!r}")
    return getattr(importlib.import_module(_ON_DEMAND[name]), name)


load(library_path())
wrapt.register_post_import_hook("opgraft.pytorch.registration:follow_ops", "torch")
