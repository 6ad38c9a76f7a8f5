"""The Python side of the bundled ops: one folder for each folder of kernels under ops/.

A folder's `__init__.py` declares its ops and their Python signatures, and imports neither PyTorch
nor ONNX. The modules beside it are imported when they are first needed: see `BundledOp`.
"""

import importlib
import pkgutil

from opgraft.bundled.common.op import BundledOp, declared


def bundled_ops() -> list[BundledOp]:
    """Every op that a folder declares, sorted by name."""
    for folder in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{folder.name}")
    return sorted(declared, key=lambda op: op.name)
