"""Compiles an extension's sources without Python, for any library to link."""

import hashlib
import logging
import re
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import filterfalse
from pathlib import Path
from typing import Any, NamedTuple

from opgraft._core import Error
from opgraft.base.jit import cache
from opgraft.base.jit.compiler import BuildError
from opgraft.base.jit.flags import listed, sort_flags
from opgraft.base.jit.recipe import c_string
from opgraft.base.jit.toolchain import cuda_library_dirs, find_nvcc
from opgraft.base.library import cached_copy
from opgraft.extension import cuda_calls
from opgraft.pytorch.libtorch import has_cuda, libtorch_options

_NATIVE_DIR = Path(__file__).parent / "native"
_STAND_IN_DIRS = (_NATIVE_DIR / "stand_ins", _NATIVE_DIR)
# PyTorch's own build defines these. Without them, much arithmetic on at::Half is ambiguous.
_HALF_FLAGS = tuple(
    f"-D__CUDA_NO_{what}__"
    for what in ("HALF_OPERATORS", "HALF_CONVERSIONS", "HALF2_OPERATORS", "BFLOAT16_CONVERSIONS")
)
_FLAGS = (
    "-DOPGRAFT_EXTENSION",
    "-DTORCH_EXTENSION_NAME=extension",
    "-DTORCH_API_INCLUDE_EXTENSION_H",
    "-DOPGRAFT_NO_KERNEL_CHECK",  # It would double nvcc's time on code that is known to work.
    "-Wno-deprecated-declarations",
    *("-include", "opgraft_extension/exits.h"),
)
# A setup.py often has this flag, but the stand-ins need C++20, as recent versions of PyTorch do.
_OLD_STANDARD = re.compile(r"--?std=(c|gnu)\+\+1\w")
# Every way to get a tensor's address leaves one of these, in a symbol or in an error message.
_READS_MEMORY = re.compile(rb"data_ptr|data pointer")
_GLOBAL_CLASS = re.compile(rb"torch::(jit::)?class_\s*<")
_HARMLESS_LIBRARIES = re.compile(
    r"cuda|cudart\w*|(torch|c10)(_cpu|_cuda)?|m|dl|rt|gomp|pthread|stdc\+\+"
)
_SETTINGS = """#include <opgraft_extension/settings.h>
const opgraft::extension::Settings opgraft::extension::kSettings = {{"{}", {}}};
"""
logger = logging.getLogger("opgraft")


class Compiled(NamedTuple):
    namespace: str
    """Of the extension's functions in `torch.ops`, once a library with it is loaded."""
    link_options: dict[str, list[Any]]
    """What a library needs in order to hold the extension, beside libtorch."""
    runs_on_cuda: bool
    """Whether it has CUDA code, or only calls ATen and so runs wherever its tensors are."""
    is_safe_on_cpu: bool
    """False if CPU tensors might reach a GPU unnoticed, through a library such as cuBLAS."""


def compile_extension(
    sources: Sequence[Path], options: Mapping[str, Any], default_stream: bool | None
) -> Compiled:
    has_kernels = any(path.suffix == ".cu" for path in sources)
    if has_kernels and not has_cuda():
        raise BuildError(".cu sources need nvcc and a CUDA build of PyTorch, though no GPU")
    with ThreadPoolExecutor() as pool:
        registry = pool.submit(_own_object, "registry.cpp")
        objects = _compile(sources, options, has_kernels)
    symbols = cuda_calls.imported_symbols(objects)
    _refuse_global_registrations(sources, symbols)
    prebuilt = _prebuilt(symbols, options)
    called = cuda_calls.called_symbols(objects, symbols)
    unwatched = [*cuda_calls.default_stream_calls(called), *prebuilt]
    reason = ", ".join(unwatched)
    if default_stream is not None:
        reason = "default_stream=True" if default_stream else ""
    if reason:
        logger.info("opgraft: because of %s, the extension runs on the default stream", reason)

    linking = _link_options(symbols, options, bool(reason))
    linking["objects"] += [*objects, registry.result()]
    namespace = _add_settings(linking["objects"], reason)
    reads_memory = prebuilt or any(_READS_MEMORY.search(path.read_bytes()) for path in objects)
    return Compiled(
        namespace,
        linking,
        runs_on_cuda=has_kernels or cuda_calls.calls_cuda(symbols) or not reads_memory,
        is_safe_on_cpu=not (unwatched or cuda_calls.cuda_libraries(symbols)),
    )


def link(compiled: Compiled, name: str) -> Path:
    """Returns a library of the compiled sources alone."""
    options = libtorch_options(name=name, cuda=False, **compiled.link_options)
    return cache.build([cached_copy("empty.cpp", b"")], **options)


def _refuse_global_registrations(sources: Sequence[Path], symbols: set[str]) -> None:
    """Each op's library holds the extension, and PyTorch aborts if a name is registered twice."""
    advice = "Load the extension as usual, and pass its operator to from_torch"
    if any("torch_library_def" in name for name in symbols):
        raise Error(f"STABLE_TORCH_LIBRARY is not supported. {advice}")
    has_classes = any("5torch6detail10class_baseC" in name for name in symbols)
    if has_classes and any(_GLOBAL_CLASS.search(path.read_bytes()) for path in sources):
        raise Error(f"torch::class_ is supported only as m.class_ in a TORCH_LIBRARY. {advice}")


def _add_settings(objects: list[Path], reason: str) -> str:
    """Appends the definition of `kSettings`, and returns the namespace in it."""
    digest = hashlib.sha256(reason.encode())
    for path in objects:
        digest.update(Path(path).read_bytes())
    namespace = f"opgraft_extension_{digest.hexdigest()[:16]}"
    text = _SETTINGS.format(namespace, c_string(reason) if reason else "nullptr")
    source = cached_copy("settings.cpp", text.encode())
    objects += cache.build_objects([source], cuda=False, include_dirs=[_NATIVE_DIR])
    return namespace


def _compile(sources: Sequence[Path], options: Mapping[str, Any], has_kernels: bool) -> list[Path]:
    """Returns the objects, compiled as torch.utils.cpp_extension would, but for the stand-ins."""
    settings = libtorch_options(**options)
    settings["include_dirs"] = [*_STAND_IN_DIRS, *settings["include_dirs"]]
    settings["standard"] = max(settings["standard"], 20)
    own_flags = {"flags": [*_FLAGS, *["-DWITH_CUDA"] * has_kernels], "nvcc_flags": _HALF_FLAGS}
    for key, own in own_flags.items():
        settings[key] = [*own, *filterfalse(_OLD_STANDARD.fullmatch, listed(options.get(key, ())))]
    try:
        return cache.build_objects(sources, **settings)
    except BuildError as error:
        if not re.search(r"""pybind11|["'](py["']|_?Py[A-Z_])""", str(error)):
            raise
        hint = (
            "An op runs without Python, so an extension cannot use py::list, py::print and so on."
        )
        raise BuildError(f"{error}\n{hint}", error.log) from None


def _prebuilt(symbols: set[str], options: Mapping[str, Any]) -> list[str]:
    """The libraries and objects that come compiled, and may do anything with the GPU."""
    words = sort_flags(options.get("flags", ())).link
    names = {word.removeprefix("-l") for word in words if word.startswith(("-l", "/"))}
    names |= {*map(str, options.get("objects", ())), *options.get("libraries", ())}
    names -= set(cuda_calls.cuda_libraries(symbols))
    return sorted(filterfalse(_HARMLESS_LIBRARIES.fullmatch, names))


def _link_options(
    symbols: set[str], options: Mapping[str, Any], default_stream: bool
) -> dict[str, list[Any]]:
    """The user's options for the linker, and what `run_in_stream_order` needs."""
    flags = sort_flags(options.get("flags", ()))
    nvcc = (
        find_nvcc() if has_cuda() and (default_stream or cuda_calls.calls_cuda(symbols)) else None
    )
    linking: dict[str, list[Any]] = {
        "objects": [_own_object("streams.cpp", cuda=bool(nvcc)), *options.get("objects", ())],
        "library_dirs": [*options.get("library_dirs", ()), *flags.library_dirs],
        "libraries": [*options.get("libraries", ()), *cuda_calls.cuda_libraries(symbols)],
        "flags": [*flags.link, "-Wl,-z,nodelete"],  # The dispatcher will point into the library.
    }
    if nvcc:
        linking["library_dirs"] += cuda_library_dirs(nvcc)
        linking["libraries"] += ["torch_cuda", "c10_cuda", "cudart_static", "rt"]
        linking["flags"] += [f"-Wl,--wrap={name}" for name in cuda_calls.REDIRECTED]
    return linking


def _own_object(name: str, cuda: bool = False) -> Path:
    """It is the same for all extensions, so the cache compiles it once."""
    options = libtorch_options(cuda=cuda, include_dirs=[_NATIVE_DIR], flags=["-O1"])
    return cache.build_objects([_NATIVE_DIR / name], **options)[0]
