"""The real registries of TensorRT 10 and 11 find the plugins, however the library is loaded.

Each test is a new process that reaches the registry by ctypes or C++, with no help from opgraft.
"""

import shutil

import pytest
from support import EXAMPLES, run_python, tensorrt_file

import opgraft

PRELUDE = """
import ctypes, sys
from ctypes import c_char_p, c_int32, c_void_p
runtime_path, major, library = sys.argv[1], int(sys.argv[2]), sys.argv[3]
LOAD_LIBRARY, GET_CREATOR = (10, 14) if major == 10 else (6, 10)

def call(target, slot, result, *args):
    table = ctypes.cast(target, ctypes.POINTER(ctypes.POINTER(c_void_p)))[0]
    return ctypes.CFUNCTYPE(result, c_void_p, *map(type, args))(table[slot])(target, *args)

def load_tensorrt():
    runtime = ctypes.CDLL(runtime_path)
    runtime.getPluginRegistry.restype = c_void_p
    assert runtime.getInferLibVersion() // 10000 == major
    return runtime.getPluginRegistry()

def find(registry, name, namespace):
    return call(registry, GET_CREATOR, c_void_p, *map(c_char_p, (name, b"1", namespace)))

def creates(registry, name=b"grid_sample", namespace=b"opgraft"):
    creator = find(registry, name, namespace)
    assert creator, "not found"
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


@pytest.fixture(params=[10, 11])
def runtime(request):
    return tensorrt_file(f"libnvinfer_lean.so.{request.param}"), request.param


@pytest.mark.parametrize("way", WAYS)
def test_ways_of_loading(runtime, way):
    code = PRELUDE + WAYS[way] + "creates(registry); creates(registry, b'silu')"
    run_python(code, *runtime, opgraft.library_path())


@pytest.mark.parametrize("found_by", ["site-packages", "setting"])
def test_ld_preload_where_tensorrt_loads_later(runtime, found_by):
    library = opgraft.library_path()
    settings = {"OPGRAFT_TENSORRT_LIBRARY": runtime[0]} if found_by == "setting" else {}
    run_python(
        PRELUDE + "creates(load_tensorrt())", *runtime, library, LD_PRELOAD=library, **settings
    )


def test_a_bare_name_has_the_empty_namespace(runtime):
    library = opgraft.load(EXAMPLES / "silu.cu").path
    run_python(PRELUDE + WAYS["loadLibrary"] + "creates(registry, b'SiLU', b'')", *runtime, library)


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
assert not call(creator, 4, c_void_p, c_char_p(b""), c_void_p(), c_int32(1))
"""
    result = run_python(PRELUDE + WAYS["loadLibrary"] + code, *runtime, opgraft.library_path())
    assert "opgraft::silu: the saved fields are missing" in result.stderr
