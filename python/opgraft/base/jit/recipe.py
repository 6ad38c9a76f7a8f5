"""The commands that turn sources into an op library.

They run in a build folder, on copies of the sources. nvcc passes its arguments through a shell,
which would interpret quotes and dollar signs, so a user's paths and macros reach the host compiler
in a response file instead.
"""

import codecs
import dataclasses
import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from opgraft import _core
from opgraft._core import Error
from opgraft.base.jit.flags import (
    find_library,
    forced_includes,
    response_file,
    sort_flags,
    with_absolute_paths,
)
from opgraft.base.jit.toolchain import cuda_library_dirs, find_cxx, find_nvcc
from opgraft.base.paths import INCLUDE_DIR, LIB_DIR, StrPath, cmake_dir, existing_file

OLDEST_ARCHITECTURE = 75
_NO_KERNEL_CHECK = "-DOPGRAFT_NO_KERNEL_CHECK"  # checked_nvcc.sh looks for it in its arguments.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    name: str | None = None
    """The library is called lib<name>.so. The default is the first source file's name."""
    cuda: bool | Literal["driver"] | None = None
    """False builds for the CPU only; True requires nvcc. "driver" is for CUDA kernels that call
    only the driver: it needs neither nvcc nor the CUDA runtime."""
    device_code: bool = True
    """False for sources whose CUDA kernels only call libraries: the host compiler builds them."""
    architectures: Sequence[int | str] = ()
    """Such as 90. By default OPGRAFT_CUDA_ARCHS, else this machine's GPUs, else 75."""
    include_dirs: Sequence[StrPath] = ()
    library_dirs: Sequence[StrPath] = ()
    libraries: Sequence[str] = ()
    flags: Sequence[str] = ()
    """Extra flags for the host compiler and the linker."""
    nvcc_flags: Sequence[str] = ()
    standard: int = 17
    debug: bool = False
    """Builds without optimisation and with debug information, for gdb and cuda-gdb."""
    compile_commands: StrPath | None = None
    """A compile_commands.json, or its folder, that gets an entry for each source."""
    shared_sources: Sequence[StrPath] = ()
    """Sources whose objects are cached on their own, and linked into any library that lists them.
    nvcc compiles the .cu files, and the host compiler the others."""
    objects: Sequence[StrPath] = ()
    """Object files to link, such as those of `cache.build_objects`."""
    embedded: Sequence[StrPath] = ()
    """Files that a source can take in with the assembler's `.incbin "<file name>"`."""


def is_source(path: Path) -> bool:
    return path.suffix.lower() in (".cu", ".cpp", ".cc", ".cxx", ".c++", ".cuh", ".h", ".hpp")


def read_source(path: Path) -> bytes:
    """Returns the contents without a byte order mark. UTF-16 is converted to UTF-8."""
    contents = path.read_bytes()
    if contents.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return contents.decode("utf-16", errors="replace").encode()
    return contents.removeprefix(codecs.BOM_UTF8)


def c_string(text: StrPath) -> str:
    """Returns `text` as a C++ string literal, escaped so that none of it can act as code."""
    plain = re.compile(rb"[\w ./+-]")
    pieces = (bytes([byte]) for byte in os.fsencode(text))
    return '"' + "".join(c.decode() if plain.match(c) else f"\\{c[0]:03o}" for c in pieces) + '"'


def resolve_architectures(
    given: Sequence[int | str], without_gpu: Sequence[int] = (OLDEST_ARCHITECTURE,)
) -> list[str]:
    given = given or os.environ.get("OPGRAFT_CUDA_ARCHS", "")
    if isinstance(given, str):
        given = re.findall(r"[^\s,;]+", given)
    chosen = given or [architecture for _, architecture in _core.gpus()] or without_gpu
    names = {str(each).removeprefix("sm_").replace(".", "") for each in chosen}
    if wrong := [name for name in names if not re.fullmatch(r"\d{2,3}[af]?", name)]:
        raise Error(f"an architecture must be a number such as 90, got {wrong[0]!r}")
    return sorted(names, key=lambda name: (int(name.rstrip("af")), name))


class Recipe:
    """The sources, options and compilers of one build, and the commands that follow from them."""

    source_folder_flag = "-I"

    def __init__(self, sources: Sequence[Path], options: Options) -> None:
        self.options = options
        self.cxx = find_cxx()
        self.nvcc = None if options.cuda in (False, "driver") else find_nvcc()
        has_targets = self.nvcc and options.device_code
        self.architectures = resolve_architectures(options.architectures) if has_targets else []
        self.name = re.sub(r"[^A-Za-z0-9_]", "_", options.name or sources[0].stem)
        self.output = f"lib{self.name}.so"
        self.sources = {path: read_source(path) for path in sources}
        self.include_dirs = [INCLUDE_DIR, *(Path(x).resolve() for x in options.include_dirs)]
        self._own_flags = json.loads((cmake_dir() / "build_flags.json").read_text())
        self._flags = sort_flags(options.flags)
        self._nvcc_flags = with_absolute_paths(options.nvcc_flags)
        self._objects = [f"object{index}.o" for index in range(len(options.objects))]
        embedded = [Path(path).name for path in options.embedded]
        contents = (existing_file(x).read_bytes() for x in (*options.objects, *options.embedded))
        # The other files of the build folder, by name.
        self.files = dict(zip([*self._objects, *embedded], contents, strict=True))
        if len(set(embedded)) < len(embedded):
            raise Error(f"embedded files must have different names, got {', '.join(embedded)}")

    def units(self) -> dict[str, Path]:
        """Maps a file name in the build folder to each source. Its suffix selects the compiler."""
        has_cu = any(path.suffix == ".cu" for path in self.sources)
        units = {}
        for index, (path, text) in enumerate(self.sources.items()):
            is_kernels_only = has_cu and len(self.sources) > 1 and b"OPGRAFT_REGISTER" not in text
            if self.architectures and (path.suffix == ".cu" or not has_cu):
                units[f"{index}.cu"] = path
            elif not (path.suffix == ".cu" and is_kernels_only):
                units[f"{index}.cpp"] = path
        return units

    def lay_out(self, folder: Path) -> None:
        for name, contents in self.files.items():
            (folder / name).write_bytes(contents)
        for unit, path in self.units().items():
            prelude = f"#line 1 {c_string(path)}\n"
            if unit.endswith(".cu"):
                # nvcc's host compiler also runs on preprocessed code, so -include would act twice.
                headers, flags = forced_includes(self.host_flags(unit))
                prelude = "".join(f'#include "{header}"\n' for header in headers) + prelude
                (folder / f"{unit}.flags").write_bytes(os.fsencode(response_file(flags)))
            (folder / unit).write_bytes(os.fsencode(prelude) + self.sources[path] + b"\n")

    def chosen_flags(self, folder: Path) -> dict[str, list[str]]:
        """After a build in `folder`: the flags that choose_half.sh has added, by unit."""
        return {file.stem: file.read_text().split() for file in folder.glob("*.cu.half")}

    def host_flags(self, unit: str) -> list[str]:
        """The host compiler's flags for a unit, whether nvcc calls it or not."""
        flags = [self.source_folder_flag + str(self.units()[unit].parent)]
        flags += [f"-I{folder}" for folder in self.include_dirs]
        if self.nvcc and unit.endswith(".cpp"):
            flags += ["-isystem", str(self.nvcc.parent.parent / "include")]
        has_cuda = bool(self.nvcc) or self.options.cuda == "driver"
        flags.append(f"-DOPGRAFT_CUDA={int(has_cuda)}")
        return [*flags, *self._own_flags["cxx"], *self._flags.compile]

    def compile_commands(self) -> list[list[str]]:
        return [self._compile(unit) for unit in self.units()]

    def _compile(self, unit: str) -> list[str]:
        common = [f"-std=c++{self.options.standard}", "-MMD", "-MF", f"{unit}.d"]
        common += ["-c", unit, "-o", f"{unit}.o"]
        # nvcc puts its own -O after the user's flags, where it would override theirs.
        level = ["-O0", "-g"] if self.options.debug else ["-O3"]
        if unit.endswith(".cpp"):
            return [str(self.cxx), *common, *level, *self.host_flags(unit)]
        host = ",".join([*level, f"@{unit}.flags"])
        # Native code for each architecture, since an older driver cannot compile this nvcc's PTX.
        targets = [f"-gencode=arch=compute_{each},code=sm_{each}" for each in self.architectures]
        newest = self.architectures[-1].rstrip("af")
        targets.append(f"-gencode=arch=compute_{newest},code=compute_{newest}")
        cuda = [*self._own_flags["cuda"], *(["-G"] if self.options.debug else [])]
        if any(flag.partition("=")[0] == _NO_KERNEL_CHECK for flag in self._flags.compile):
            cuda.append(_NO_KERNEL_CHECK)
        cuda += [*self._nvcc_flags, *targets]
        checked_nvcc = ["/bin/sh", str(cmake_dir() / "checked_nvcc.sh"), str(self.nvcc)]
        choose_half = ["/bin/sh", str(cmake_dir() / "choose_half.sh")]
        nvcc = ["env", f"OPGRAFT_HALF_REPORT={unit}.half", *choose_half, *checked_nvcc]
        return [*nvcc, f"-ccbin={self.cxx}", *common, f"-Xcompiler={host}", *cuda]

    def link_command(self) -> list[str]:
        command = [str(self.cxx), "-shared", "-o", self.output]
        command += [*(f"{unit}.o" for unit in self.units()), *self._objects]
        adapters = str(LIB_DIR / "libopgraft_adapters.a")
        command += [adapters, *self._own_flags["link"]]
        command += ["-Xlinker", f"--version-script={cmake_dir() / 'exports.map'}"]
        command += [f"-Wl,--defsym=opgraft_keep_{self.name}=opgraft_library"]
        # The library must load without LD_LIBRARY_PATH, wherever those that it needs were found.
        used = [path.parent for path in self.linked_files() if ".so" in path.suffixes]
        for folder in dict.fromkeys([*self._given_library_dirs(), *used]):
            command.append(f"-L{folder}")
            if folder.name != "stubs":  # The toolkit's stubs are only for linking.
                command += ["-Xlinker", f"-rpath={folder}"]
        command += [f"-L{folder}" for folder in self._cuda_library_dirs()]
        # Some libraries work only through what they register as they load.
        command += ["-Wl,--push-state,--no-as-needed"]
        command += [self._link_flag(f"-l{name}") for name in self.options.libraries]
        command += ["-Wl,--pop-state", *map(self._link_flag, self._flags.link)]
        command.append(adapters)  # Again, for the objects and archives among those flags.
        if self.nvcc:
            command += ["-lcudart_static", "-lrt"]
        return [*command, "-ldl", "-pthread"]

    def linked_files(self) -> list[Path]:
        """The libraries and objects that the options name, except in the system's folders."""
        words = [*(f"-l{name}" for name in self.options.libraries), *self._flags.link]
        found = (Path(x) if x.startswith("/") else self._find_library(x) for x in words)
        return [path for path in found if path and path.is_file()]

    def _link_flag(self, word: str) -> str:
        found = self._find_library(word)
        return f"-l:{found.name}" if found else word

    def _find_library(self, word: str) -> Path | None:
        folders = [*self._given_library_dirs(), *self._cuda_library_dirs()]
        return find_library(word[2:], folders) if word.startswith("-l") else None

    def _given_library_dirs(self) -> list[Path]:
        return [*(Path(x).resolve() for x in self.options.library_dirs), *self._flags.library_dirs]

    def _cuda_library_dirs(self) -> list[Path]:
        folders = cuda_library_dirs(self.nvcc) if self.nvcc else []
        return [*folders, *filter(Path.is_dir, (x / "stubs" for x in folders))]  # For -lcuda.


class ObjectRecipe(Recipe):
    """Compiles one source to an object that any library can link."""

    source_folder_flag = "-iquote"  # A cuda.h beside the source must not hide <cuda.h>.

    def __init__(self, source: Path, options: Options) -> None:
        is_cuda = source.suffix == ".cu"
        # Only what bears on this object is left, since the options are part of its cache key.
        own = Options(
            cuda=True if is_cuda else options.cuda,
            device_code=is_cuda,
            architectures=tuple(options.architectures) if is_cuda else (),
            include_dirs=tuple(str(Path(x).resolve()) for x in options.include_dirs),
            flags=tuple(sort_flags(options.flags).compile),
            nvcc_flags=tuple(with_absolute_paths(options.nvcc_flags)) if is_cuda else (),
            standard=options.standard,
            debug=options.debug,
        )
        super().__init__([source], own)
        self.output = "0.cu.o" if is_cuda else "0.cpp.o"

    def link_command(self) -> list[str]:
        return []
