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
from opgraft.paths import cmake_dir, library_path

if TYPE_CHECKING:
    from opgraft.pytorch.compile import compile
    from opgraft.pytorch.export import export
    from opgraft.pytorch.graft import graft
    from opgraft.runtimes.ort import session
    from opgraft.verifier import verify

__all__ = [
    "BuildError",
    "Error",
    "Library",
    "Op",
    "__version__",
    "cmake_dir",
    "compile",
    "export",
    "graft",
    "library_path",
    "load",
    "ops",
    "reference",
    "session",
    "verify",
]

# These import PyTorch or ONNX Runtime, which takes seconds and may be impossible.
_ON_DEMAND = {
    "compile": "opgraft.pytorch.compile",
    "export": "opgraft.pytorch.export",
    "graft": "opgraft.pytorch.graft",
    "session": "opgraft.runtimes.ort",
    "verify": "opgraft.verifier",
}


def __getattr__(name: str) -> Any:
    if name in ("plugin", "torch2trt"):
        return importlib.import_module(f"{__name__}.{name}")
    if name not in _ON_DEMAND:
        raise AttributeError(f"module 'opgraft' has no attribute {name!r}")
    return getattr(importlib.import_module(_ON_DEMAND[name]), name)


load(library_path())
wrapt.register_post_import_hook("opgraft.pytorch.registration:follow_ops", "torch")
