"""Sessions and compiled modules take their op libraries along."""

import pickle
import shutil

import pytest
import torch
from support import EXAMPLES, ROOT, Lambda, run_python, run_session

import onnxruntime
import opgraft
from opgraft import ops
from opgraft.base import library_pickling

X = torch.linspace(0, 1, 6).view(2, 3)


def elsewhere(tmp_path, code, *objects):
    """In a process with no compiler and an empty cache."""
    (tmp_path / "pickle").write_bytes(pickle.dumps(objects))
    prelude = "import pickle, sys, numpy\nit, x, y = pickle.load(open(sys.argv[1], 'rb'))\n"
    run_python(
        prelude + code, tmp_path / "pickle", OPGRAFT_CACHE_DIR=tmp_path / "cache", CXX="none"
    )


@pytest.fixture
def model():
    gamma = opgraft.load(EXAMPLES / "gamma.cu").gamma
    return Lambda(lambda x: ops.silu(gamma(x, exponent=0.5)))


@pytest.fixture
def path(tmp_path, model):
    torch.onnx.export(model, (X,), tmp_path / "m.onnx", input_names=["x"], dynamo=False)
    return tmp_path / "m.onnx"


def test_a_session(tmp_path, path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = opgraft.session(path, options=options)
    code = """
numpy.testing.assert_array_equal(it.run(None, {"x": x})[0], y)
assert it.get_session_options().intra_op_num_threads == 1
numpy.testing.assert_array_equal(pickle.loads(pickle.dumps(it)).run(None, {"x": x})[0], y)
"""
    elsewhere(tmp_path, code, session, X.numpy(), run_session(session, X).numpy())
    path.unlink()
    with pytest.raises(opgraft.Error, match="was changed or deleted"):
        pickle.dumps(session)


def test_a_session_keeps_the_library_that_it_started_with(tmp_path, model, path):
    session, expected = opgraft.session(path, providers=["CPUExecutionProvider"]), model(X).numpy()
    edited = shutil.copy(EXAMPLES / "gamma.cu", tmp_path / "gamma.cu")
    edited.write_text(edited.read_text().replace("return ", "return 1 + "))
    opgraft.load(edited, cuda=False)
    elsewhere(
        tmp_path, "assert (it.run(None, {'x': x})[0] == y).all()", session, X.numpy(), expected
    )


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*no function body")
def test_a_compiled_module(tmp_path, model):
    compiled = opgraft.compile(model, X, "onnxruntime")
    elsewhere(tmp_path, "assert it(x).equal(y)", compiled, X, compiled(X))
    torch.testing.assert_close(compiled(X), model(X))


def test_pickles_of_format_1_still_open():
    session, module = pickle.loads((ROOT / "tests/fixtures/pickles_v1.pkl").read_bytes())
    expected = torch.nn.functional.silu(X)
    torch.testing.assert_close(run_session(session, X), expected)
    torch.testing.assert_close(module(X), expected)


def test_a_newer_format_is_refused():
    with pytest.raises(opgraft.Error, match="newer opgraft"):
        library_pickling.unpack((library_pickling.FORMAT_VERSION + 1, []))
