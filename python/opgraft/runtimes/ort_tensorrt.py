"""Sets ONNX Runtime's TensorRT provider up to use the ops as plugins."""

import ctypes
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnxruntime
from opgraft._core import Error
from opgraft.base.op import OpName, loaded_ops
from opgraft.graph.files import load_model, save_model
from opgraft.graph.tensorrt_provider import move_to_plugin_domain
from opgraft.runtimes.trt.package import load_package

PROVIDER = "TensorrtExecutionProvider"
_MIN_VERSION_FOR_V3 = (1, 22)

# The provider reads the list of plugins once, for its first session, and never updates it.
_listed_ops: set[OpName] = set()


def is_chosen(provider: Any) -> bool:
    return bool((provider if isinstance(provider, str) else provider[0]) == PROVIDER)


def why_no_plugins() -> str | None:
    """Returns why the provider cannot run plugins, or None. Loads the TensorRT that it needs."""
    if PROVIDER not in onnxruntime.get_available_providers():
        return f"this ONNX Runtime has no {PROVIDER}: install onnxruntime-gpu"
    if tuple(map(int, onnxruntime.__version__.split(".")[:2])) < _MIN_VERSION_FOR_V3:
        return (
            f"{PROVIDER} sees V3 plugins only from ONNX Runtime 1.22, got {onnxruntime.__version__}"
        )
    load_package("tensorrt")  # This loads the libraries that pip installed.
    # The provider's library cannot be opened on its own, so its dependency is read from the file.
    provider = Path(onnxruntime.__file__).with_name("capi") / "libonnxruntime_providers_tensorrt.so"
    for name in set(re.findall(rb"libnvinfer\.so\.\d+", provider.read_bytes())):
        try:
            ctypes.CDLL(name.decode())
        except OSError:
            return f"ONNX Runtime's {PROVIDER} needs {name.decode()}, which is not installed"
    return None


def set_up(file: Path, providers: Sequence[Any], folder: Path) -> tuple[Path, list[Any]]:
    """Returns a copy of the model in `folder`, and the providers with their settings."""
    model = load_model(file)
    plugins = {op.name for op in move_to_plugin_domain(model)}
    obstacle = why_no_plugins()
    # Without plugins, ONNX Runtime can fall back to the next provider by itself.
    if obstacle and (plugins or PROVIDER not in onnxruntime.get_available_providers()):
        raise Error(obstacle)
    if not _listed_ops:
        _listed_ops.update(op.name for op in loaded_ops())
    if late := sorted(plugins - _listed_ops):
        raise Error(f"{late[0]} must be loaded before the first session that uses {PROVIDER}")
    save_model(model, folder / file.name)

    libraries = sorted({str(op.library_path) for op in loaded_ops()})
    # The provider only calls dlopen again, which does not register the plugins of a library that
    # was loaded before TensorRT.
    for library in libraries:
        ctypes.CDLL(library).opgraft_register_plugins()

    def configured(provider: Any) -> Any:
        if not is_chosen(provider):
            return provider
        settings = {} if isinstance(provider, str) else provider[1]
        return PROVIDER, {"trt_extra_plugin_lib_paths": ";".join(libraries), **settings}

    return folder / file.name, list(map(configured, providers))
