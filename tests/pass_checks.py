"""Runs a model file before and after a pass, on ONNX Runtime, and compares the results."""

import numpy as np
import onnx
import onnx_ir as ir

from opgraft.graph.files import load_model, save_model
from opgraft.graph.graft import graft_model
from opgraft.graph.lower import lower
from opgraft.runtimes import ort
from opgraft.runtimes.fold import fold


def run_pass(name, model):
    """Returns the new model, and how many nodes the pass replaced."""
    if name == "graft":
        model, decisions = graft_model(model, "onnxruntime", ["all"])
        return model, sum(each.grafted for each in decisions)
    return model, sum({"fold": fold, "lower": lower}[name](model).values())


def apply(name, source, target):
    """Does what the command of that name does, and returns how many nodes it replaced."""
    model, count = run_pass(name, load_model(source))
    save_model(model, target)
    return count


def results(path, feeds):
    return ort.run(ort.session_from_bytes(path.read_bytes()), feeds)


def interface(model):
    graph = model.graph
    return list(graph.input), [(x.name, x.type.WhichOneof("value")) for x in graph.output]


def assert_same(found, expected, tolerance=1e-4):
    assert type(found) is type(expected)
    if isinstance(expected, list):
        assert len(found) == len(expected)
        for pair in zip(found, expected, strict=True):
            assert_same(*pair, tolerance)
    elif isinstance(expected, np.ndarray):
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
        if ir.DataType.from_numpy(expected.dtype).is_floating_point():
            tolerance = max(tolerance, 2e-3 * (expected.itemsize == 2))
            found, expected = found.astype(np.float64), expected.astype(np.float64)
            np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance)
        else:
            assert found.tolist() == expected.tolist()
    else:
        assert found == expected


def assert_passes_keep(path, *all_feeds, passes=("graft", "fold", "lower")):
    """Applies the passes in turn, and returns how many nodes each replaced."""
    expected, counts = [results(path, feeds) for feeds in all_feeds], {}
    source = path
    for name in passes:
        counts[name] = apply(name, source, target := path.with_name(f"after_{name}.onnx"))
        assert interface(onnx.load(target)) == interface(onnx.load(path)), name
        assert_same([results(target, feeds) for feeds in all_feeds], expected)
        source = target
    return counts
