"""opgraft check, on sound plugins and on ones with a planted defect."""

import subprocess

import pytest
import torch
from filelock import FileLock
from support import ROOT, tensorrt_file

import opgraft
from opgraft.base.jit.toolchain import cuda_library_dirs, find_cxx, find_nvcc
from opgraft.tools.check.worker import CHECKS

HAS_GPU = torch.cuda.is_available()
RUNNABLE = [check for check, (_, needs_gpu) in CHECKS.items() if HAS_GPU or not needs_gpu]


@pytest.fixture(scope="module")
def broken(shared_folder):
    library = shared_folder / "libbroken.so"
    compiler = [find_cxx(), "-fPIC", "-x", "c++"]
    if HAS_GPU:
        compiler = [
            nvcc := find_nvcc(),
            "-arch=native",
            "-Xcompiler=-fPIC",
            *(f"-L{each}" for each in cuda_library_dirs(nvcc)),
        ]
    with FileLock(shared_folder / "broken.lock"):
        if not library.exists():
            arguments = [
                "-std=c++17",
                "-shared",
                f"-I{ROOT / 'src'}",
                ROOT / "tests/trt/broken_plugins.cu",
                "-o",
                library,
            ]
            subprocess.run([*compiler, *arguments], check=True)
    return library


def with_status(result, status):
    return {
        each["check"]: each["detail"] for each in result["findings"] if each["status"] == status
    }


def on_gpu(*values):
    return pytest.param(*values, marks=pytest.mark.gpu)


@pytest.mark.parametrize(
    ("plugin", "check", "words"),
    [
        ("renamed", "build", "unlike its creator"),
        ("borrowed_fields", "fields copied", "once the fields given to createPlugin are freed"),
        ("lossy_clone", "clone", 'saves the field "factor" differently'),
        ("lossy_reload", "serialization", 'saves the field "factor" differently'),
        ("host_leak", "leaks", "bytes of host memory"),
        ("crashes", "clone", "the process crashed (Aborted)"),
        ("exits", "clone", "the process exited with status 0"),
        on_gpu("unsaved_state", "serialization", "computes another output 0"),
        on_gpu("gpu_leak", "leaks", "memory"),
        on_gpu("allocator_leak", "leaks", "2 allocations from the context's allocator"),
        on_gpu("short_shape", "shape rule", "gives output 0 192 elements, but enqueue writes 384"),
        on_gpu("stray_write", "output bounds", "1 elements before output 0"),
        on_gpu("workspace_overrun", "workspace bounds", "4 bytes outside its workspace of 64"),
        on_gpu("holes", "outputs written", "leaves 192 of the 384 elements"),
        on_gpu("accumulates", "outputs written", "output 0"),
        on_gpu("wrong_stream", "stream", "does not wait for the given stream"),
        on_gpu("synchronises", "graph capture", "breaks a graph capture"),
        on_gpu("wild_write", "fields copied", "illegal"),
    ],
)
def test_it_finds_the_defect(cli, broken, plugin, check, words):
    status, result, _ = cli("check", broken, "--plugin", plugin)
    failed = with_status(result, "failed")
    assert status == 1
    assert next(iter(failed)) == check, failed
    assert words in failed[check]
    assert [each["check"] for each in result["findings"]] == list(CHECKS)


def test_a_sound_plugin_passes_and_what_is_left_out_is_listed(cli, broken):
    status, result, _ = cli(
        "check", broken, "--plugin", "sound", "--field", "factor=1.5", "--input", "float32:3..100"
    )
    assert status == 0
    assert list(with_status(result, "passed")) == RUNNABLE
    assert with_status(result, "not run") == {
        check: "needs a GPU" for check in CHECKS if check not in RUNNABLE
    }


def test_inputs_that_a_stranger_refuses_are_no_defect_when_guessed_or_misspelt(cli, broken):
    status, _, error = cli("check", broken, "--plugin", "sound", "--input", "float33:2")
    assert status == 2
    assert "an input must look like float32:2x8" in error
    assert "has no plugin 'sund'" in cli("check", broken, "--plugin", "sund")[2]


@pytest.mark.slow
@pytest.mark.nvcc
def test_the_bundled_ops_pass(cli):
    status, result, _ = cli("check", opgraft.library_path())
    assert status == 0, with_status(result, "failed")
    passed = [each for each in result["findings"] if each["status"] == "passed"]
    assert len(passed) == len(RUNNABLE) * len(list(opgraft.load(opgraft.library_path())))


@pytest.mark.nvcc
@pytest.mark.parametrize(
    "name", ["lookup", "ramp", "reverse", "affine", "join", "tile", "positives"]
)
def test_every_feature_passes(cli, samples, name):
    status, result, _ = cli("check", samples.path, "--plugin", name, "--field", "table=[1.5,2.5]")
    assert (status, list(with_status(result, "passed"))) == (0, RUNNABLE), result


@pytest.mark.parametrize("major", [10, 11])
def test_nvidias_roi_align(cli, major):
    status, result, _ = cli("check", tensorrt_file(f"libnvinfer_vc_plugin.so.{major}"))
    assert status == 0, result
    assert list(with_status(result, "passed")) == (list(CHECKS) if HAS_GPU else [])
    assert HAS_GPU or "may need a GPU" in with_status(result, "not run")["build"]


@pytest.mark.nvcc
@pytest.mark.parametrize(
    "name", ["lookup", "reverse", "affine", "join", "tile", "positives", "opgraft::nms"]
)
def test_every_feature_passes_as_a_v2_plugin(cli, samples, name):
    library = opgraft.library_path() if "::" in name else samples.path
    words = ["--plugin", name, "--field", "table=[1.5,2.5]", "--interface", "v2"]
    status, result, _ = cli("check", library, *words)
    assert (status, list(with_status(result, "passed"))) == (0, RUNNABLE), result


@pytest.mark.slow
def test_plugins_that_register_themselves_in_tensorrt_8(cli, tmp_path):
    runtime, library = tensorrt_file("libnvinfer.so.8"), tmp_path / "libv2.so"
    flags = ["-std=c++17", "-shared", "-fPIC", f"-I{ROOT / 'src'}", f"-Wl,-rpath,{runtime.parent}"]
    source = ROOT / "tests/trt/broken_v2_plugins.cpp"
    subprocess.run([find_cxx(), *flags, source, runtime, "-o", library], check=True)
    status, result, _ = cli("check", library)
    first = {}
    for each in result["findings"]:
        if each["status"] != "passed" and each["detail"] != "needs a GPU":
            first.setdefault(each["subject"], f"{each['status']} {each['check']}: {each['detail']}")
    expected = {
        "lossy_clone": "failed clone: a clone that outlives its original saves",
        "lossy_reload": "failed serialization: the plugin made from the saved fields saves",
        "short_size": "serialize writes more than the 2 bytes of getSerializationSize",
        "never_freed": "failed leaks",
        "implicit_batch": "not run build: createPlugin failed: it is no IPluginV2DynamicExt",
    }
    assert (status, first.keys()) == (1, expected.keys()), first
    assert [first[name] for name in first if expected[name] not in first[name]] == []
