"""What a library holds beside its sources: shared objects, embedded files and other libraries."""

import codecs
import json
import os
import re
import shutil
import subprocess

import pytest
import torch

import opgraft
from opgraft.base.jit import cache, flags, toolchain
from opgraft.base.jit.recipe import ObjectRecipe, Options, Recipe
from opgraft.base.paths import INCLUDE_DIR

SOURCE = """#include <opgraft/opgraft.h>
PRELUDE
struct Scale {
  using dtypes = opgraft::Types<float>;
  static constexpr auto schema = opgraft::op("linking::scale").inputs("x").outputs("y");
  opgraft::Shape shape(opgraft::Rule&, opgraft::Shape x) const { return x; }
  void cpu(opgraft::Cpu, opgraft::In<float>, opgraft::Out<float> y) const { y[0] = FACTOR; }
  void cuda(opgraft::Cuda, opgraft::In<float>, opgraft::Out<float>) const {}
};
OPGRAFT_REGISTER(Scale);
"""


def write(path, prelude, factor):
    path.write_text(SOURCE.replace("PRELUDE", prelude).replace("FACTOR", factor))
    return path


def factor_of(library):
    return library.scale(torch.ones(1)).item()


def test_a_shared_source_is_compiled_once_for_each_state_of_its_headers(tmp_path, monkeypatch):
    (shared := tmp_path / "shared.cpp").write_text('#include "n.h"\nint factor() { return N; }')
    compiled = []
    run_recipe = cache.run_recipe
    monkeypatch.setattr(
        cache, "run_recipe", lambda x, *rest: compiled.append(x.name) or run_recipe(x, *rest)
    )
    for name, number, extra in (("a", 2, {}), ("b", 2, {"libraries": ["m"]}), ("a", 3, {})):
        (tmp_path / "n.h").write_text(f"#define N {number}")
        source = write(tmp_path / f"{name}.cpp", "int factor();", "factor()")
        assert (
            factor_of(opgraft.load(source, cuda=False, shared_sources=[shared], **extra)) == number
        )
    assert compiled == ["shared", "a", "b", "shared", "a"]


def test_an_object_may_use_parts_of_opgraft_that_the_sources_do_not(cli, tmp_path):
    with_scratch = "ctx.scratch<float>(0) == y.data() ? 0 : 5"
    op = write(tmp_path / "op.cpp", "", with_scratch)
    op.write_text(op.read_text().replace("opgraft::Cpu,", "opgraft::Cpu ctx,"))
    compiler = [toolchain.find_cxx(), "-std=c++17", "-fPIC", f"-I{INCLUDE_DIR}"]
    subprocess.run([*compiler, "-c", op, "-o", tmp_path / "op.o"], check=True)
    (empty := tmp_path / "empty.cpp").write_text("")
    assert cli("build", empty, tmp_path / "op.o", "--cpu-only", "-o", tmp_path / "op.so")[0] == 0
    assert factor_of(opgraft.load(tmp_path / "op.so")) == 5


@pytest.mark.nvcc
@pytest.mark.slow
def test_kernels_in_a_file_of_their_own_record_their_architectures(tmp_path):
    (kernels := tmp_path / "kernels.cu").write_text("#include <opgraft/cuda.h>\n")
    library = opgraft.load([write(tmp_path / "op.cpp", "", "2"), kernels], architectures=[80, 86])
    assert library.table.cuda_architectures == [80, 86]


def test_an_embedded_file_and_kernels_for_the_driver_alone(tmp_path):
    prelude = r"""asm(".pushsection .rodata\nblob: .incbin \"k.cubin\"\n.popsection");
        extern "C" __attribute__((visibility("hidden"))) const char blob[];"""
    source = write(tmp_path / "op.cpp", prelude, "blob[0]")
    for number in (2, 3):
        (blob := tmp_path / "k.cubin").write_bytes(bytes([number]))
        library = opgraft.load(source, cuda="driver", embedded=[blob])
        assert factor_of(library) == number
    assert library.scale.schema.devices == ["cpu", "cuda"]
    assert b"__cudaRegisterFatBinary" not in library.path.read_bytes()


def test_flags_of_the_command_line_reach_the_compiler_and_the_linker(tmp_path, monkeypatch, cli):
    """With relative paths. A static library that has changed is linked again."""
    monkeypatch.chdir(tmp_path)
    os.mkdir("deps")
    (tmp_path / "deps/deps.h").write_text('extern "C" int shared(), fixed();')

    def compile_function(name, value, *words):
        code = f'extern "C" int {name}() {{ return {value}; }}'
        command = [toolchain.find_cxx(), "-fPIC", "-xc++", "-", *words]
        subprocess.run(command, input=code, text=True, check=True)

    compile_function("shared", 100, "-shared", "-o", "deps/libshared.so.1")  # As in a wheel.
    prelude = "#include <deps.h>\n#ifdef GONE\n#error\n#endif"
    write(tmp_path / "op.cpp", prelude, "shared() + fixed() + sizeof(TEXT)")
    words = ["-I", "deps", "-Ldeps", "-lshared", "-l", "fixed", '-DTEXT="a, b"', "-DGONE", "-UGONE"]
    words += ["-std=c++20", "-O1", "-Wl,-z,now", "-fno-plt", "--cpu-only"]
    for value in (10, 20):
        compile_function("fixed", value, "-c", "-o", "fixed.o")
        subprocess.run(["ar", "rcs", "deps/libfixed.a", "fixed.o"], check=True)
        assert cli("build", "op.cpp", "-o", "libop.so", *words)[0] == 0
        assert factor_of(opgraft.load("libop.so")) == 100 + value + 5


def test_flags_are_sorted_by_step(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    found = flags.sort_flags(["-I", "a", "-l", "m", "-L.", "-fopenmp", "x.a", "-D", "A=b.o", "-O1"])
    assert found.compile == [f"-I{tmp_path}/a", "-fopenmp", "-DA=b.o", "-O1"]
    assert found.link == ["-lm", "-fopenmp", f"{tmp_path}/x.a"]
    assert found.library_dirs == [tmp_path]
    assert flags.with_absolute_paths(["-Ia", "-lineinfo"]) == [f"-I{tmp_path}/a", "-lineinfo"]
    for wrong, message in ((["-I"], "-I needs a value"), ("-O2", "a list of words")):
        with pytest.raises(opgraft.Error, match=message):
            flags.sort_flags(wrong)


DEBUGGED = """#include <opgraft/opgraft.h>
#include "factor.h"
#ifdef __CUDACC__
#include <cuda_fp16.h>
#endif
using namespace opgraft;
static_assert(sizeof(half) == sizeof(Forced));
static_assert(sizeof(TEXT) == sizeof("a,b $(c)"));
__global__ void kernel(float* y) { y[threadIdx.x] = factor(y[0]); }
struct Scale {
  using dtypes = opgraft::Types<float>;
  static constexpr auto schema = opgraft::op("linking::scale").inputs("x").outputs("y");
  OPGRAFT_HD float operator()(float x) const { return factor(x); }
};
OPGRAFT_REGISTER(Scale);
#ifdef __CUDACC__
void launch(float* y) { kernel<<<1, 32>>>(y); }
#endif
"""


@pytest.mark.parametrize(
    "cuda", [False, pytest.param(True, marks=[pytest.mark.nvcc, pytest.mark.slow])]
)
def test_a_debug_build_and_its_compile_commands_name_the_users_files(tmp_path, cuda):
    (folder := tmp_path / "a b'c$(x),é").mkdir()
    (source := folder / "op.cu").write_text(DEBUGGED)
    (header := folder / "factor.h").write_text(
        "OPGRAFT_HD inline float factor(float x) { return 2 * x; }"
    )
    other = {"directory": "/", "file": "other.cpp", "arguments": []}
    (commands := tmp_path / "compile_commands.json").write_text(json.dumps([other]))
    (forced := folder / "forced.h").write_text("#pragma once\nstruct Forced { short bits; };")
    options = {"flags": ['-DTEXT="a,b $(c)"', "-include", forced], "compile_commands": tmp_path}
    library = opgraft.load(source, cuda=cuda, debug=True, nvcc_flags=["--no-compress"], **options)
    assert factor_of(library) == 2

    # Neither function is inlined, so the build was not optimised.
    symbols = subprocess.check_output(["nm", "-lC", library.path], text=True)
    assert re.search(rf"Scale::operator\(\).*\t{re.escape(str(source))}:13", symbols)
    assert f" factor(float)\t{header}:1" in symbols
    if cuda:  # The PTX names the files of the kernel's line table.
        files = re.findall(rb'\.file\s+\d+ "(.*?)"', library.path.read_bytes())
        assert {bytes(source), bytes(header)} <= {codecs.escape_decode(x)[0] for x in files}

    kept, entry = json.loads(commands.read_text())
    assert (kept, entry["file"]) == (other, str(source))
    assert ("-DCUDA_NO_HALF" in entry["arguments"]) == cuda  # The build has found that flag.
    if not cuda:
        subprocess.run([*entry["arguments"], "-fsyntax-only"], cwd=entry["directory"], check=True)
    elif tidy := shutil.which("clang-tidy"):  # It parses as clangd does.
        checks = "--checks=-*,bugprone-terminating-continue"
        subprocess.run([tidy, checks, "-p", tmp_path, source], check=True)


def test_a_source_that_does_not_compile_yet_has_its_compile_commands(tmp_path, cli):
    (source := tmp_path / "op.cpp").write_text("#error unfinished")
    words = ["-o", tmp_path / "libop.so", "--compile-commands", tmp_path, "--cpu-only", "-DA=1"]
    assert cli("build", source, *words)[0] == 2
    [entry] = json.loads((tmp_path / "compile_commands.json").read_text())
    assert (entry["file"], "-DA=1" in entry["arguments"]) == (str(source), True)


@pytest.mark.slow
@pytest.mark.nvcc
def test_the_toolkits_libraries_are_found(tmp_path, cli):
    if not (toolchain.find_nvcc().parents[1] / "include/cublas_v2.h").is_file():
        pytest.skip("needs cuBLAS")
    prelude = """#include <cublas_v2.h>
        float version() { int n = 0; cublasGetProperty(MAJOR_VERSION, &n); return n; }"""
    source = write(tmp_path / "op.cpp", prelude, "version() == CUBLAS_VER_MAJOR")
    words = ["-o", tmp_path / "libop.so", "-lcublas", "-DOPGRAFT_NO_KERNEL_CHECK"]
    assert cli("build", source, *words)[0] == 0
    assert factor_of(opgraft.load(tmp_path / "libop.so")) == 1


def test_an_edited_script_around_nvcc_is_a_miss_for_objects_too(tmp_path, monkeypatch):
    scripts = shutil.copytree(opgraft.cmake_dir(), tmp_path / "scripts")
    monkeypatch.setattr(cache, "cmake_dir", lambda: scripts)
    monkeypatch.setattr(cache, "_own_files_key", cache._own_files_key.__wrapped__)
    (source := tmp_path / "kernels.cu").touch()
    recipes = [ObjectRecipe(source, Options()), Recipe([source], Options())]
    keys = set(map(cache._source_key, recipes))
    for name in ("choose_half.sh", "checked_nvcc.sh", "find_host_code.awk"):
        (scripts / name).write_text("")
        keys |= set(map(cache._source_key, recipes))
    assert len(keys) == 8


def test_another_file_is_not_taken_for_compile_commands(tmp_path):
    source = write(tmp_path / "op.cpp", "", "2")
    with pytest.raises(opgraft.Error, match="not a list of compile commands"):
        opgraft.load(source, cuda=False, compile_commands=source)
    assert "OPGRAFT_REGISTER" in source.read_text()
