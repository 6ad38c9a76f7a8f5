"""Reads from an extension's objects which of CUDA's functions and libraries it calls."""

import re
import subprocess
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from opgraft._core import Error

# native/streams.cpp replaces these, and turns the default stream into the caller's.
REDIRECTED = (
    "__cudaLaunchKernel",
    "__cudaPushCallConfiguration",
    "cudaLaunchKernel",
    "cudaLaunchKernelExC",
    "cudaMemcpyAsync",
    "cudaMemset",
    "cudaMemsetAsync",
    "cudaStreamSynchronize",
)
_RUNTIME_OR_DRIVER = re.compile(r"_*cu(da)?[A-Z]\w*")
_ON_NO_STREAM = re.compile(
    r"__cuda(Register\w+|Unregister\w+|InitModule|GetKernel|PopCallConfiguration)"
    r"|cuda(Get|Device|Func|Occupancy|Pointer)\w+|cuda(Driver|Runtime)GetVersion"
    r"|cuda(PeekAtLastError|SetDevice|Malloc|Free|StreamIsCapturing)|cuTensorMap\w+"
)
# A library's handle starts on the default stream. The handles that ATen lends are on the current.
_CHOOSES_DEFAULT_STREAM = re.compile(
    r"(cublas|cusparse|cusolver(Dn|Sp)|cudnn)Create(_v2)?|cufft(Plan|Create)\w*|curandCreate\w+"
    r"|_Z\w*getDefaultCUDAStream\w*"
)
_USES_CUDA = re.compile(r"_*cu(da)?[A-Z]|_ZNK?(3c10|2at)4cuda")
_GUARD_METHOD = "._ZNK3c104cuda4impl13CUDAGuardImpl"
_LIBRARIES = re.compile(r"(cublasLt|cublas|cusparse|cusolver|cufft|curand)[A-Z]")


def _listing(*command: str | Path) -> str:
    try:
        return subprocess.run(command, capture_output=True, check=True, errors="replace").stdout
    except (OSError, subprocess.CalledProcessError) as error:
        raise Error(f"cannot read the extension's objects with binutils: {error}") from None


def imported_symbols(objects: Sequence[Path]) -> set[str]:
    return set(re.findall(r"^(\S+) U", _listing("nm", "-Pu", *objects), re.MULTILINE))


def called_symbols(objects: Sequence[Path], imports: set[str]) -> set[str]:
    """Returns the imports, but for those that only come with a device guard.

    In PyTorch 2.11 a guard brings all virtual functions of CUDAGuardImpl, which use events and the
    default stream. Each is in a section of its own.
    """
    sections = _listing("readelf", "--relocs", "--wide", *objects).split("Relocation section ")
    own = (each for each in sections if _GUARD_METHOD not in each.partition("\n")[0])
    return imports & {word for each in own for word in each.split()}


def default_stream_calls(symbols: Iterable[str]) -> list[str]:
    """Returns the calls that may put work on the default stream, and are not redirected."""
    return sorted(
        name
        for name in set(symbols) - set(REDIRECTED)
        if _CHOOSES_DEFAULT_STREAM.fullmatch(name)
        or (_RUNTIME_OR_DRIVER.fullmatch(name) and not _ON_NO_STREAM.fullmatch(name))
    )


def calls_cuda(symbols: Collection[str]) -> bool:
    return any(map(_USES_CUDA.match, symbols)) or bool(cuda_libraries(symbols))


def cuda_libraries(symbols: Iterable[str]) -> list[str]:
    """An extension for Python need not name these, since PyTorch has loaded them."""
    return sorted({found[1] for name in symbols if (found := _LIBRARIES.match(name))})
