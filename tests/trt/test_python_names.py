"""Every name that the code asks of TensorRT's Python objects exists in the real bindings.

TensorRT-RTX's can always be imported. For the full TensorRT, either install it, or list checkouts
of its source in OPGRAFT_TENSORRT_SOURCES, with colons between them.
"""

import ast
import os
import re
from pathlib import Path

import pytest

import opgraft

PACKAGE = Path(opgraft.__file__).parent
FILES = [*(PACKAGE / "runtimes/trt").glob("*.py"), *PACKAGE.glob("plugin/network.py")]
# Those files name each variable after the class that it holds.
CLASSES = {
    "builder": "Builder",
    "cache": "ITimingCache",
    "config": "IBuilderConfig",
    "context": "IExecutionContext",
    "creator": "IPluginCreatorV3One",
    "engine": "ICudaEngine",
    "layer": "ILayer",
    "network": "INetworkDefinition",
    "parser": "OnnxParser",
    "problem": "ParserError",
    "registry": "IPluginRegistry",
    "runtime": "Runtime",
    "tensor": "ITensor",
    "trt_profile": "IOptimizationProfile",
}
OURS = {("IExecutionContext", "run")}
ONLY_WITH_PLUGINS = {"init_libnvinfer_plugins", "add_plugin_v3"}


def used_names():
    """As (class, member), where the class is "" for the module itself."""
    names = set()
    for node in (node for file in FILES for node in ast.walk(ast.parse(file.read_text()))):
        if (
            isinstance(node, ast.ClassDef)
            and node.bases
            and ast.unparse(node.bases[0]).startswith("trt.")
        ):
            methods = [each.name for each in node.body if isinstance(each, ast.FunctionDef)]
            names |= {(node.bases[0].attr, method) for method in methods}
        elif isinstance(node, ast.Attribute):
            owner = ast.unparse(node.value)
            if owner in CLASSES or re.fullmatch(r"trt(\.[A-Z]\w+)?", owner):
                names.add((CLASSES.get(owner, owner[4:]), node.attr))
    return {name for name in names - OURS if not name[1].startswith("__")}


@pytest.mark.parametrize("module", ["tensorrt_rtx", "tensorrt"])
def test_against_the_bindings(module):
    trt = pytest.importorskip(module)
    names = used_names()
    assert len(names) > 50

    def exists(owner, member):
        holder = getattr(trt, owner) if owner else trt
        # Callbacks that Python implements are known from the class's documentation alone.
        return hasattr(holder, member) or f"def {member}(" in (holder.__doc__ or "")

    missing = {member for owner, member in names if not exists(owner, member)}
    assert missing <= (ONLY_WITH_PLUGINS if module == "tensorrt_rtx" else set())


@pytest.mark.parametrize("checkout", os.environ.get("OPGRAFT_TENSORRT_SOURCES", "").split(":"))
def test_against_the_source(checkout):
    if not checkout:
        pytest.skip("needs OPGRAFT_TENSORRT_SOURCES")
    source = "".join(file.read_text() for file in Path(checkout, "python/src").rglob("*.cpp"))
    blocks = re.split(r"(?=py::(?:class_|enum_)<)", source)

    def exists(owner, member):
        if not owner:
            return re.search(rf'[({{]\s*m,\s*"{member}"|m\.def\(\s*"{member}"', source)
        bound = [block for block in blocks if re.match(rf'[^"]*"{owner}"', block)]
        return any(f'"{member}"' in block for block in bound) or (
            owner in ("ILogger", "IOutputAllocator") and f'"{member}"' in source
        )

    assert [name for name in sorted(used_names()) if not exists(*name)] == []
