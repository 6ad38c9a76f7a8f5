import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from support import plain_session


class Models:
    """Writes and runs y = x * -a + b. Folding changes where each weight lies in the data file."""

    @staticmethod
    def write(path, a=1, b=5, data=None):
        nodes = [
            helper.make_node("Neg", ["a"], ["c"]),
            helper.make_node("Mul", ["x", "c"], ["d"]),
            helper.make_node("Add", ["d", "b"], ["y"]),
        ]
        x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [300]) for name in "xy")
        weights = [
            numpy_helper.from_array(np.full(300, value, np.float32), name)
            for name, value in (("a", a), ("b", b))
        ]
        model = helper.make_model(
            helper.make_graph(nodes, "test", [x], [y], weights),
            opset_imports=[helper.make_opsetid("", 17)],
            ir_version=8,
        )
        onnx.save(model, path, save_as_external_data=bool(data), location=data)

    @staticmethod
    def result(path):
        """b - a, from a session that knows nothing of opgraft."""
        [y] = plain_session(path).run(None, {"x": np.ones(300, np.float32)})
        [value] = set(y.tolist())
        return value


@pytest.fixture
def models(tmp_path, monkeypatch):
    """Also moves to a folder with in.onnx, which gives 4, its in.onnx.data and its input x.npy."""
    (folder := tmp_path / "work").mkdir()
    monkeypatch.chdir(folder)
    Models.write("in.onnx", data="in.onnx.data")
    np.save("x.npy", np.ones(300, np.float32))
    return Models


@pytest.fixture
def contents():
    """Gives the bytes of each file under a folder, without drafts."""

    def read(folder):
        files = (x for x in folder.rglob("*") if x.is_file() and ".opgraft-" not in str(x))
        return {str(file.relative_to(folder)): file.read_bytes() for file in files}

    return read
