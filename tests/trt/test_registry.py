"""The real registries of TensorRT 8, 10 and 11 find the plugins, however the library is loaded.

Each test is a new process that reaches the registry by ctypes or C++, with no help from opgraft.
"""

import shutil
import subprocess
import sys

import pytest
from support import EXAMPLES, run_python, tensorrt_file

import opgraft
from opgraft.base.jit.toolchain import find_cxx
from opgraft.tools.doctor.machine import ask_registry

PRELUDE = """
import ctypes, sys
from ctypes import c_char_p, c_int32, c_void_p
runtime_path, major, library = sys.argv[1], int(sys.argv[2]), sys.argv[3]
LOAD_LIBRARY, GET_CREATOR = {8: (10, 2), 10: (10, 14), 11: (6, 10)}[major]

def call(target, slot, result, *args):
    table = ctypes.cast(target, ctypes.POINTER(ctypes.POINTER(c_void_p)))[0]
    return ctypes.CFUNCTYPE(result, c_void_p, *map(type, args))(table[slot])(target, *args)

def load_tensorrt():
    global LOAD_LIBRARY
    runtime = ctypes.CDLL(runtime_path)
    runtime.getPluginRegistry.restype = c_void_p
    version = runtime.getInferLibVersion()
    assert version // (1000 if major == 8 else 10000) == major
    LOAD_LIBRARY = 5 if version == 8600 else LOAD_LIBRARY
    return runtime.getPluginRegistry()

def find(registry, name, namespace):
    return call(registry, GET_CREATOR, c_void_p, *map(c_char_p, (name, b"1", namespace)))

def creates(registry, name=b"grid_sample", namespace=b"opgraft"):
    creator = find(registry, name, namespace)
    assert creator, "not found"
    if major == 8:
        plugin = call(creator, 4, c_void_p, c_char_p(b"layer"), c_void_p())
        assert call(plugin, 0, c_int32) == 3 << 24 | ctypes.CDLL(runtime_path).getInferLibVersion()
        assert call(plugin, 1, c_char_p) == name and call(plugin, 16, c_char_p) == namespace
        return
    plugin = call(creator, 4, c_void_p, c_char_p(b"layer"), c_void_p(), c_int32(0))
    core = call(plugin, 4, c_void_p, c_int32(0))
    assert call(core, 4, c_char_p) == name and call(core, 6, c_char_p) == namespace
"""

WAYS = {
    "loadLibrary": """
registry = load_tensorrt()
assert not find(registry, b"grid_sample", b"opgraft")
assert call(registry, LOAD_LIBRARY, c_void_p, c_char_p(library.encode()))
""",
    "dlopen": """
registry = load_tensorrt()
ctypes.CDLL(library)
""",
    "dlopen, then dlclose": """
import _ctypes
registry = load_tensorrt()
_ctypes.dlclose(ctypes.CDLL(library)._handle)
""",
    "dlopen, then loadLibrary": """
registry = load_tensorrt()
ctypes.CDLL(library)
call(registry, LOAD_LIBRARY, c_void_p, c_char_p(library.encode()))
""",
    "dlopen before TensorRT": """
import opgraft
assert "nvinfer" not in open("/proc/self/maps").read()
registry = load_tensorrt()
ours = ctypes.CDLL(library)
assert ours.opgraft_register_plugins() == ours.opgraft_register_plugins() == 1
""",
    "Polygraphy, which imports TensorRT last": """
from polygraphy.backend.trt import LoadPlugins
registry = LoadPlugins([library], load_tensorrt)()
""",
}


@pytest.fixture(params=[8, 10, 11])
def runtime(request):
    name = "libnvinfer.so.8" if request.param == 8 else f"libnvinfer_lean.so.{request.param}"
    return tensorrt_file(name), request.param


def is_in_site_packages(runtime):
    return runtime[0].is_relative_to(sys.prefix)


@pytest.mark.parametrize("way", WAYS)
def test_ways_of_loading(runtime, way):
    if (
        "loadLibrary" in way
        and runtime[1] == 8
        and "8.5" in ask_registry(str(runtime[0]), []).runtime
    ):
        pytest.skip("TensorRT 8.5 has no loadLibrary")
    code = PRELUDE + WAYS[way] + "creates(registry); creates(registry, b'silu')"
    settings = {} if is_in_site_packages(runtime) else {"OPGRAFT_TENSORRT_LIBRARY": runtime[0]}
    run_python(code, *runtime, opgraft.library_path(), **settings)


@pytest.mark.parametrize("found_by", ["site-packages", "setting"])
def test_ld_preload_where_tensorrt_loads_later(runtime, found_by):
    if found_by == "site-packages" and not is_in_site_packages(runtime):
        pytest.skip("needs this TensorRT in the interpreter's own packages")
    library = opgraft.library_path()
    settings = {"OPGRAFT_TENSORRT_LIBRARY": runtime[0]} if found_by == "setting" else {}
    run_python(
        PRELUDE + "creates(load_tensorrt())", *runtime, library, LD_PRELOAD=library, **settings
    )


def test_a_bare_name_has_the_empty_namespace(runtime):
    library = opgraft.load(EXAMPLES / "silu.cu").path
    run_python(PRELUDE + WAYS["dlopen"] + "creates(registry, b'SiLU', b'')", *runtime, library)


def test_the_newest_build_takes_the_name(runtime, tmp_path):
    newer = shutil.copy(opgraft.library_path(), tmp_path / "libnewer.so")
    code = """
first = find(registry, b"silu", b"opgraft")
ctypes.CDLL(sys.argv[4])
assert find(registry, b"silu", b"opgraft") not in (first, None)
creates(registry)
"""
    run_python(PRELUDE + WAYS["dlopen"] + code, *runtime, opgraft.library_path(), newer)


def test_an_error_without_a_logger_goes_to_standard_error(runtime):
    code = """
creator = find(registry, b"silu", b"opgraft")
# From nothing, as deserializePlugin, or as createPlugin for the runtime.
assert not call(creator, 5 if major == 8 else 4, c_void_p, c_char_p(b""), c_void_p(), c_int32(1))
"""
    result = run_python(PRELUDE + WAYS["dlopen"] + code, *runtime, opgraft.library_path())
    assert "opgraft::silu: the saved fields are " in result.stderr


def test_the_doctor_asks_the_registry(runtime):
    registry = ask_registry(str(runtime[0]), [opgraft.library_path()])
    assert f" {runtime[1]}." in registry.runtime
    assert all(registry.has(op.name) for op in opgraft.load(opgraft.library_path()))


@pytest.mark.parametrize("major", [10, 11])
def test_later_versions_never_get_the_creators_for_8(major):
    code = "assert not ctypes.CDLL(library).getPluginCreators(ctypes.byref(c_int32()))"
    runtime = tensorrt_file(f"libnvinfer_lean.so.{major}")
    run_python(PRELUDE + WAYS["loadLibrary"] + code, runtime, major, opgraft.library_path())


def test_two_preloaded_libraries_each_serve_their_own_ops(runtime):
    first, second = opgraft.library_path(), opgraft.load(EXAMPLES / "gamma.cu").path
    code = "creates(registry := load_tensorrt()); creates(registry, b'gamma', b'demo')"
    settings = {"LD_PRELOAD": f"{first}:{second}", "OPGRAFT_TENSORRT_LIBRARY": runtime[0]}
    run_python(PRELUDE + code, *runtime, first, **settings)


def test_one_call_registers_every_linked_library(runtime, tmp_path):
    libraries = [opgraft.library_path(), opgraft.load(EXAMPLES / "gamma.cu").path]
    (source := tmp_path / "main.cpp").write_text("""
        #include <dlfcn.h>
        extern "C" int opgraft_register_plugins();
        int main(int, char** argv) {
          void* registry = ((void* (*)())dlsym(dlopen(argv[1], RTLD_LAZY), "getPluginRegistry"))();
          using Find = void* (*)(void*, const char*, const char*, const char*);
          const Find find = (*(Find**)registry)[argv[2][0] - 'a'];
          opgraft_register_plugins();
          return !find(registry, "silu", "1", "opgraft") +
                 2 * !find(registry, "gamma", "1", "demo");
        }""")
    program = tmp_path / "main"
    libraries += [f"-Wl,-rpath,{library.parent}" for library in libraries]
    subprocess.run(
        [find_cxx(), source, "-Wl,--no-as-needed", *libraries, "-ldl", "-o", program], check=True
    )
    slot = {8: 2, 10: 14, 11: 10}[runtime[1]]
    assert subprocess.run([program, runtime[0], chr(ord("a") + slot)]).returncode == 0
