"""The C++ tests and examples, built by CMake under AddressSanitizer and UBSan."""

import os
import re
import subprocess

import pytest
from filelock import FileLock
from support import ROOT, run_python

import opgraft


def run(*command, **environment):
    result = subprocess.run(
        command, env={**os.environ, **environment}, capture_output=True, errors="replace"
    )
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-4000:]
    return result.stdout


@pytest.fixture(scope="module")
def build(shared_folder):
    folder = shared_folder / "native"
    flags = "-fsanitize=address,undefined -fno-sanitize-recover=all -Werror"
    options = ["TESTS=ON", "EXAMPLES=ON", "CUDA=OFF", "BUNDLED_OPS=OFF"]
    with FileLock(shared_folder / "native.lock"):
        run(
            "cmake",
            "-S",
            ROOT,
            "-B",
            folder,
            "-DCMAKE_BUILD_TYPE=None",
            f"-DCMAKE_CXX_FLAGS={flags}",
            *(f"-DOPGRAFT_{option}" for option in options),
        )
        run("cmake", "--build", folder, "--parallel", str(os.cpu_count()))
    return folder


@pytest.mark.slow
def test_cpp_tests_pass(build):
    if "GTest_DIR-NOTFOUND" in (build / "CMakeCache.txt").read_text():
        pytest.skip("needs GoogleTest, such as Debian's libgtest-dev")
    output = run("ctest", "--test-dir", build, "--output-on-failure", CUDA_VISIBLE_DEVICES="")
    count = len(list((ROOT / "tests/cpp").glob("*_test.cpp")))
    assert len(re.findall(r"Test +#\d+: \w+ \.+ +Passed", output)) == count


@pytest.mark.gpu
def test_host_example_runs_grid_sample(build):
    # CUDA maps memory where AddressSanitizer would otherwise forbid it.
    settings = "protect_shadow_gap=0:detect_leaks=0"
    output = run(
        build / "examples/cpp/host_grid_sample", opgraft.library_path(), ASAN_OPTIONS=settings
    )
    assert output.count("largest error") == 3


@pytest.mark.parametrize("which", ["bundled", "built from source"])
def test_library_stands_alone(samples, which):
    path = opgraft.library_path() if which == "bundled" else samples.path
    needed = re.findall(r"NEEDED.*\[(.*?)\.so", run("readelf", "-d", path))
    system = {"libstdc++", "libgcc_s", "libc", "libm", "libdl", "librt", "libpthread"}
    assert "libc" in needed
    assert [name for name in needed if name not in system and not name.startswith("ld-")] == []

    exported = {line.split()[-1] for line in run("nm", "-D", "--defined-only", path).splitlines()}
    assert exported == {
        "RegisterCustomOps",
        "getCreators",
        "getPluginCreators",
        "setLoggerFinder",
        "opgraft_library",
        "opgraft_register_plugins",
        f"opgraft_keep_{path.stem.removeprefix('lib')}",
    }


def test_the_bundled_library_reads_the_cap_on_the_instruction_set():
    """`run_under_isa` asks a library of its own, so this shows that the cap reaches this one."""
    code = "import opgraft, torch; opgraft.ops.silu(torch.ones(64))"
    result = run_python(code, check=False, OPGRAFT_CPU_ISA="mmx")
    assert 'OPGRAFT_CPU_ISA must be baseline, avx2 or avx512, got "mmx"' in result.stderr
