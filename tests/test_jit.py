"""Building from source, and the cache."""

import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from support import EXAMPLES, Lambda, run_session

import opgraft
from opgraft.base.jit import cache, toolchain

SOURCE = """#include <opgraft/opgraft.h>
{prelude}
struct Scale {{
  static constexpr auto schema = opgraft::op("jit::scale").inputs("x").outputs("y"){schema};
  OPGRAFT_HD float operator()(float x) const {{ return x * {factor}; }}
}};
OPGRAFT_REGISTER(Scale);
"""


def write(path, factor="2", prelude="", schema="", encoding="utf-8", newline="\n"):
    path.parent.mkdir(exist_ok=True)
    path.write_text(
        SOURCE.format(factor=factor, prelude=prelude, schema=schema), encoding, newline=newline
    )
    return path


def factor_of(source, **options):
    return opgraft.load(source, **{"cuda": False, **options}).scale(torch.ones(1)).item()


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("OPGRAFT_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_an_edit_gives_the_new_result_in_pytorch_and_onnx_runtime(tmp_path):
    x = torch.ones(2)
    old = opgraft.load(source := write(tmp_path / "scale.cu", "2"), cuda=False)
    torch.onnx.export(Lambda(old.scale), (x,), path := tmp_path / "m.onnx", dynamo=False)
    compiled = torch.compile(lambda x: torch.ops.jit.scale(x) + 0, backend="aot_eager")
    first_session = opgraft.session(path)
    assert compiled(x)[0] == run_session(first_session, x)[0] == 2

    new = opgraft.load(write(source, "3"), cuda=False)
    assert new.path != old.path
    assert new.scale(x)[0] == compiled(x)[0] == run_session(opgraft.session(path), x)[0] == 3
    assert run_session(first_session, x)[0] == 2

    source.write_text(
        source.read_text()
        .replace("struct Scale {", "struct Scale { float by = 4;")
        .replace("* 3", "* by")
        .replace('("y")', '("y").attr("by", &Scale::by)')
    )
    assert opgraft.load(source, cuda=False).scale(x, by=5.0)[0] == 5
    assert torch.ops.jit.scale(x)[0] == run_session(opgraft.session(path), x)[0] == 4


def test_a_hit_runs_no_tool_and_an_edited_header_misses(tmp_path, monkeypatch):
    folder = tmp_path / "a b'c\"d$(x),#é"
    source = write(folder / "my op.cu", "FACTOR", '#include "the factor.h"')
    for factor in (2, 3):
        (folder / "the factor.h").write_text(f"#define FACTOR {factor}")
        assert factor_of(source) == factor
    (folder / "the factor.h").write_text("#define FACTOR 2")
    monkeypatch.delattr(subprocess, "Popen")
    monkeypatch.setitem(sys.modules, "filelock", None)
    assert factor_of(source) == 2


@pytest.mark.slow
@pytest.mark.nvcc
def test_nvcc_takes_odd_paths_as_text_and_sees_headers(tmp_path):
    folder = tmp_path / "a b'c\"d$(touch x)`touch y`,#"
    source = write(folder / "op.cu", "FACTOR", '#include "factor.h"')
    (folder / "factor.h").write_text("#define FACTOR 2")
    library = opgraft.load(source, architectures=["sm_80"])
    assert library.table.cuda_architectures == [80]
    assert str(folder.parent) in (library.path.parent / "manifest.json").read_text()
    assert not [*library.path.parents[1].rglob("[xy]")]


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("latin-1", "\n")]
)
def test_other_encodings(tmp_path, encoding, newline):
    assert (
        factor_of(write(tmp_path / "scale.cpp", "7", "// café", encoding=encoding, newline=newline))
        == 7
    )


def test_an_error_points_at_the_users_line_and_keeps_the_log(tmp_path):
    source = write(tmp_path / "scale.cu", "missing")
    with pytest.raises(
        opgraft.BuildError, match=f"{source}:5:.*'missing' was not declared"
    ) as caught:
        opgraft.load(source, cuda=False)
    assert "missing" in caught.value.log.read_text()


def test_a_rule_cannot_branch_on_an_extent(tmp_path):
    text = (
        (EXAMPLES / "masked_pool.cu")
        .read_text()
        .replace("    r.require(stride", "    if (h > 4) return {};\n    r.require(stride")
    )
    (source := tmp_path / "branch.cu").write_text(text)
    with pytest.raises(opgraft.BuildError, match=r"branch\.cu:\d+.*Condition' to 'bool'"):
        opgraft.load(source, cuda=False)


CAPTURING = """#include <opgraft/opgraft.h>
using namespace opgraft;
struct Fill {
  float value = 1;
  static constexpr auto schema = op("jit::fill").inputs("x").outputs("y");
  Shape shape(Rule&, Shape x) const { return x; }
  template <class T, class Ctx> void NAME(Ctx ctx, In<T>, Out<T> y) const {
    ctx.for_each(y.numel(), [=] OPGRAFT_HD(int64_t i) { y[i] = value; });
  }
};
OPGRAFT_REGISTER(Fill);
"""


def test_one_body_cannot_capture_this(tmp_path):
    (source := tmp_path / "fill.cu").write_text(CAPTURING.replace("NAME", "run"))
    with pytest.raises(opgraft.BuildError, match="make `run` static"):
        opgraft.load(source, cuda=False)


@pytest.mark.nvcc
def test_a_cuda_body_cannot_capture_this(tmp_path):
    (source := tmp_path / "fill.cu").write_text(
        CAPTURING.replace(", class Ctx> void NAME(Ctx", "> void cuda(Cuda")
    )
    with pytest.raises(opgraft.BuildError, match=r"fill\.cu\(8\).*capture of 'this'"):
        opgraft.load(source)


KERNELS = """#include <opgraft/opgraft.h>
#include <algorithm>
using namespace opgraft;
inline float on_host(float v) { return 2 * v; }
PRELUDE
struct Op {
  std::vector<float> list = {1};
  std::string text;
  float gain = 2;
  using dtypes = Types<float>;
  static constexpr auto schema = op("jit::op").inputs("x").outputs("y").attr("list", &Op::list);
  Shape shape(Rule&, Shape x) const { return x; }
  template <class T, class Ctx> static void run(Ctx ctx, const Op& op, In<T, 1> x, Out<T, 1> y) {
    BODY
  }
};
OPGRAFT_REGISTER(Op);
"""


def write_kernels(path, prelude, values, extra=""):
    """An op with a kernel for each expression in `values`, each on a line of its own."""
    kernels = [f"ctx.for_each(y, [=] OPGRAFT_HD(int64_t i) {{ y[i] = {x}; }});" for x in values]
    body = "\n".join([*kernels, extra])
    path.write_text(KERNELS.replace("PRELUDE", prelude).replace("BODY", body))
    return path


def marked_lines(source):
    return {n for n, line in enumerate(source.read_text().splitlines(), 1) if "/*!*/" in line}


def blamed_lines(source, message):
    pattern = re.escape(str(source)) + r"\((\d+)\): error: a CUDA kernel"
    return set(map(int, re.findall(pattern, message)))


@pytest.mark.slow
@pytest.mark.nvcc
def test_host_code_in_a_kernel_is_an_error_at_each_line(tmp_path):
    prelude = """float variable = 3;
        constexpr float kTable[] = {1, 2, 3};
        template <class T> OPGRAFT_HD T in_template(T v) { return on_host(v); } /*!*/
        constexpr float in_constexpr(float v) { return v > 0 ? on_host(v) : v; } /*!*/
        template <class T> constexpr T reads_variable(T v) { return v * variable; } /*!*/
        constexpr float reads_table(int64_t i) { return kTable[i % 3]; } /*!*/
        constexpr float throws(float v) { return v < 0 ? throw 1 : v; } /*!*/
        struct Less { bool operator()(float a, float b) const { return a < b; } };"""
    helpers = ["in_template", "in_constexpr", "reads_variable", "reads_table", "throws"]
    values = [f"{name}(x[i])" for name in helpers]
    values += [
        "on_host(x[i]) /*!*/",
        "op.list[0] /*!*/",
        "op.text[0] /*!*/",
        "std::max(x[i], x[0], Less{}) /*!*/",
        "pointer(x[i]) /*!*/",
    ]
    source = write_kernels(tmp_path / "op.cu", prelude, values)
    source.write_text(source.read_text().replace("y) {", "y) { auto* pointer = &on_host;"))
    # In C++20 the containers' accessors are constexpr, and nvcc says nothing about them.
    with pytest.raises(opgraft.BuildError, match="OPGRAFT_HD") as caught:
        opgraft.load(source, standard=20)
    assert blamed_lines(source, str(caught.value)) == marked_lines(source)


@pytest.mark.slow
@pytest.mark.nvcc
def test_host_code_that_no_cuda_kernel_reaches_is_accepted(tmp_path):
    prelude = """OPGRAFT_HD inline float for_the_cpu(float v) { return on_host(v); }
        constexpr float half_of(float v) { return v / 2; }
        OPGRAFT_HD inline float first_or_one(const float* p) { return p ? p[0] : 1; }
        OPGRAFT_HD inline float negative(float v) { return -v; }
        OPGRAFT_HD inline float call(float (*function)(float), float v) { return function(v); }"""
    values = [
        "x[i] * op.gain",  # This copies the op's vector and string, and reads neither.
        "std::clamp(half_of(x[i]), 0.0F, std::sqrt(x[0]))",
        "(std::array<float, 2>{1, 2}.at(i % 2) + std::optional(x[i]).value())",
        "first_or_one(nullptr) + call(negative, x[i])",
    ]
    extra = """if constexpr (std::is_same_v<Ctx, Cuda>) {
        ctx.for_each(y, [=] __device__(int64_t i) { y[i] = __expf(x[i]); });
        ctx.map(y, [] __device__(auto v) { return __expf(v); }, x);
      } else {
        ctx.for_each(y, [=] OPGRAFT_HD(int64_t i) { y[i] = for_the_cpu(x[i]) + op.list[0]; }); }"""
    op = opgraft.load(write_kernels(tmp_path / "op.cu", prelude, values, extra)).op
    assert op.schema.devices == ["cpu", "cuda"]
    assert op(torch.ones(1), list=[5.0]).item() == 7


@pytest.mark.slow
@pytest.mark.nvcc
@pytest.mark.parametrize(
    ("prelude", "call"),
    [
        (
            "struct Clear { float* y; void operator()(int64_t i) const { y[i] = 0; } };",
            "ctx.for_each(y, Clear{y.data()}); /*!*/",
        ),
        (
            """struct Twice { float operator()(float x) const { return 2 * x; }
            static constexpr auto schema = op("jit::twice").inputs("x").outputs("y"); };
            OPGRAFT_REGISTER(Twice); /*!*/""",
            "",
        ),
    ],
    ids=["for_each", "elementwise"],
)
def test_a_functor_for_the_host_is_an_error_where_it_is_passed(tmp_path, prelude, call):
    source = write_kernels(tmp_path / "op.cu", prelude, [], call)
    with pytest.raises(opgraft.BuildError, match="must be marked OPGRAFT_HD") as caught:
        opgraft.load(source)
    places = re.findall(r"op\.cu\((\d+)\): required from here", str(caught.value))
    assert set(map(int, places)) >= marked_lines(source)


@pytest.mark.slow
@pytest.mark.nvcc
def test_cmake_refuses_host_code_in_a_kernel(tmp_path):
    source = write_kernels(tmp_path / "op.cu", "", ["op.list[0] /*!*/"])
    (tmp_path / "CMakeLists.txt").write_text("""cmake_minimum_required(VERSION 3.24)
        project(user CXX CUDA)
        find_package(opgraft REQUIRED)
        opgraft_add_library(user op.cu)""")
    settings = [f"-Dopgraft_DIR={opgraft.cmake_dir()}", "-DCMAKE_CUDA_ARCHITECTURES=80"]
    settings += [f"-DCMAKE_CUDA_COMPILER={toolchain.find_nvcc()}"]
    subprocess.run(["cmake", "-S", tmp_path, "-B", tmp_path / "out", *settings], check=True)
    built = subprocess.run(["cmake", "--build", tmp_path / "out"], capture_output=True, text=True)
    assert built.returncode != 0
    assert blamed_lines(source, built.stdout + built.stderr) == marked_lines(source)
    assert not list(tmp_path.rglob("op.cu.o"))  # Or the next build would link it.


def test_warnings_are_shown_also_on_a_cache_hit(tmp_path, caplog, monkeypatch):
    source = write(tmp_path / "scale.cu", prelude="int forgets_to_return() {}")
    for _ in range(2):
        caplog.clear()
        assert factor_of(source) == 2
        assert re.search(f"{source}:2:.*warning: no return statement", caplog.text)
        monkeypatch.setenv("OPGRAFT_NO_COMPILE", "1")


def test_a_kernel_reads_list_attributes(samples, launch):
    x = torch.arange(6.0, device=launch.device).reshape(2, 3)
    y = launch(lambda x: samples.normalize(x, mean=[1.0, 10.0], negated=[1]), x)
    assert y.tolist() == [[-1, -9, 1], [-2, 6, -4]]
    assert launch(samples.normalize, x).tolist() == (x - 0.5).tolist()


def test_a_list_beyond_its_capacity_is_refused(samples):
    assert samples.normalize(torch.ones(1, 4), mean=[1.0, 2, 3, 4]).tolist() == [[0, -1, -2, -3]]
    with pytest.raises(opgraft.Error, match="'mean' must have at most 4 items, got 5"):
        samples.normalize(torch.ones(1, 4), mean=[1.0] * 5)


def test_a_definition_that_contradicts_itself(tmp_path):
    with pytest.raises(opgraft.Error, match="jit::scale: channels_last must list only"):
        opgraft.load(write(tmp_path / "scale.cu", schema='.channels_last("z")'), cuda=False)


def test_without_nvcc_it_builds_for_the_cpu_and_says_so(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("OPGRAFT_NVCC", "none")
    assert opgraft.load(write(tmp_path / "scale.cu")).scale.schema.devices == ["cpu"]
    assert "built for the CPU only" in caplog.text


def test_nvcc_is_found_in_its_wheel(tmp_path, monkeypatch):
    (nvcc := tmp_path / "nvidia/cu13/bin/nvcc").parent.mkdir(parents=True)
    nvcc.touch()
    (tmp_path / "nvidia/cu13/lib").mkdir()
    monkeypatch.setattr(os, "environ", {"PATH": ""})
    monkeypatch.syspath_prepend(tmp_path)
    assert toolchain.find_nvcc() == nvcc
    assert toolchain.cuda_library_dirs(nvcc) == [tmp_path / "nvidia/cu13/lib"]


def test_compiling_can_be_forbidden_and_damage_is_a_miss(tmp_path, monkeypatch, own_cache):
    source = write(tmp_path / "scale.cu")
    built = cache.build([source], cuda=False)
    with monkeypatch.context() as patch:
        patch.setenv("OPGRAFT_NO_COMPILE", "1")
        patch.setenv("CXX", "no-such-compiler")
        assert cache.build([source], cuda=False) == built
        built.write_bytes(built.read_bytes()[:5000])
        with pytest.raises(opgraft.BuildError, match="OPGRAFT_NO_COMPILE"):
            cache.build([source], cuda=False)
    assert factor_of(source) == 2


def test_a_library_rebuilt_in_place(tmp_path, cli):
    for factor in (2, 3):
        source = write(tmp_path / "scale.cu", "FACTOR")
        assert (
            cli(
                "build", source, "-o", tmp_path / "libscale.so", "--cpu-only", f"-DFACTOR={factor}"
            )[0]
            == 0
        )
        assert opgraft.load(tmp_path / "libscale.so").scale(torch.ones(1)) == factor


def test_eight_processes_and_one_is_killed_while_compiling(tmp_path, own_cache):
    source = write(tmp_path / "scale.cu", "6")
    code = "import opgraft, sys; print(opgraft.load(sys.argv[1], cuda=False).path)"
    processes = [
        subprocess.Popen([sys.executable, "-c", code, source], stdout=subprocess.PIPE, text=True)
        for _ in range(8)
    ]

    def compiling():
        tasks = [
            (each, file)
            for each in processes
            for file in Path(f"/proc/{each.pid}/task").glob("*/children")
        ]
        return next((each for each, file in tasks if file.exists() and file.read_text()), None)

    deadline = time.monotonic() + 120
    while not (list(own_cache.glob("*/draft-*/0.cpp")) and (victim := compiling())):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    victim.send_signal(signal.SIGKILL)

    outputs = [each.communicate(timeout=200)[0] for each in processes]
    assert sorted(each.returncode for each in processes) == [-signal.SIGKILL] + [0] * 7
    [library] = {output.strip() for output in outputs if output}
    assert [str(each) for each in own_cache.glob("*/entry-*/*.so")] == [library]
    assert factor_of(source) == 6
