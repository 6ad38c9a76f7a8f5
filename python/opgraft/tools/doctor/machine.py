"""Finds this machine's package versions, compilers, GPUs and TensorRT libraries."""

import ctypes.util
import importlib.metadata
import os
import platform
import re
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from opgraft import _core
from opgraft.base.child_process import run_in_child
from opgraft.base.jit.toolchain import find_cxx, find_nvcc
from opgraft.graph.diagnosis import Registry

_PACKAGES = re.compile(r"(torch|onnx|onnxruntime(-gpu)?|tensorrt.*)(?<!bindings)")
_LIBRARY = re.compile(r"lib(nvinfer|nvinfer_lean|tensorrt_rtx)\.so\.\d+")


def describe_machine() -> dict[str, str]:
    found = {
        "opgraft": _core.VERSION,
        "Python": f"{platform.python_version()} on {platform.machine()}",
    }
    packages = {
        (each.name or "").lower().replace("_", "-"): each.version
        for each in importlib.metadata.distributions()
    }
    found |= {name: packages[name] for name in sorted(packages) if _PACKAGES.fullmatch(name)}
    found["C++ compiler"] = _compiler(find_cxx())
    found["nvcc"] = _compiler(find_nvcc())
    found["GPUs"] = (
        ", ".join(f"{name} (sm_{architecture})" for name, architecture in _core.gpus()) or "none"
    )
    return found


def _compiler(path: Path | None) -> str:
    if path is None:
        return "none"
    output = subprocess.run(
        [path, "--version"], capture_output=True, text=True, errors="replace"
    ).stdout
    version = re.search(r"\d+\.\d+\.\d+", output)
    return f"{version[0] if version else 'unknown version'} at {path}"


def tensorrt_libraries() -> list[str]:
    """Returns the TensorRT libraries that pip installed or that are on the loader's path."""
    folders = [folder for entry in sys.path if entry for folder in Path(entry).glob("tensorrt*")]
    folders += [Path(entry) for entry in os.environ.get("LD_LIBRARY_PATH", "").split(":") if entry]
    files = {
        file.name: str(file) for folder in reversed(folders) for file in folder.glob("lib*.so.*")
    }
    for name in filter(None, map(ctypes.util.find_library, ("nvinfer", "nvinfer_lean"))):
        files.setdefault(name, name)
    return [files[name] for name in sorted(files) if _LIBRARY.fullmatch(name)]


def ask_registry(runtime: str, libraries: Sequence[Path]) -> Registry:
    """Loads the libraries into a TensorRT runtime, in a child process, and lists its plugins."""
    run = run_in_child(_list_creators, runtime, [str(each) for each in libraries])
    if run.death:
        return Registry(runtime, frozenset(), [f"the process {run.death}"])
    version, creators, refused = run.items[0]
    kind = {"libnvinfer_lean": "TensorRT lean", "libtensorrt_rtx": "TensorRT-RTX"}.get(
        Path(runtime).name.split(".")[0], "TensorRT"
    )
    problems = [f"loadLibrary refuses {library}" for library in refused]
    # TensorRT 8.6.1 calls itself 8601, and 10.16.1 101601.
    major, minor = divmod(version // 100, 10 if version < 10000 else 100)
    return Registry(
        f"{kind} {major}.{minor}",
        frozenset(map(tuple, creators)),
        problems,
    )


def _list_creators(runtime: str, libraries: list[str]) -> Iterator[Any]:
    tensorrt = _core.TensorRT(runtime)
    refused = [library for library in libraries if not tensorrt.load_library(library)]
    # The ONNX parser also registers the plugins that come with a full TensorRT.
    if "libnvinfer.so" in runtime:
        try:
            ctypes.CDLL(
                runtime.replace("libnvinfer.so", "libnvinfer_plugin.so")
            ).initLibNvInferPlugins(None, b"")
        except OSError as error:
            refused.append(str(error))
    yield tensorrt.version, tensorrt.creators, refused
