"""The passes keep whatever ONNX Runtime runs, or refuse it by name."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from pass_checks import apply, assert_passes_keep, assert_same, results
from support import HAS_OLD_RUNTIME, op_types, text_model

import opgraft
from opgraft.graph.files import load_model

X = np.arange(16, dtype=np.float32).reshape(1, 1, 4, 4)
# Each pass has work to do on these nodes, whatever else is in the model.
WORK = """ones = Constant<value = float[4] {1, 1, 1, 1}>()
    scales = Constant<value = float[4] {0, 0, 1, 1}>()
    doubling = Add(ones, scales)
    gate = Sigmoid(x)
    gated = Mul(x, gate)
    big = Resize(gated,, doubling)"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "m.onnx"


def write(path, nodes, outputs="float[] y", inputs="", weights="", opset=21, imports=(), rest=""):
    head = f"g (float[1, 1, 4, 4] x{inputs}) => (float[] big, {outputs}) <{weights}>"
    model = onnx.load(text_model(path, f"{head} {{ {WORK} {nodes} }} {rest}", opset))
    model.opset_import.extend(helper.make_opsetid(*each) for each in imports)
    onnx.save(model, path)
    return model


def assert_kept(path, model=None, *more_feeds, **feeds):
    """Returns the model as the last pass wrote it."""
    if model is not None:
        onnx.save(model, path)
    all_feeds = [{"x": X, **each} for each in (feeds, *more_feeds)]
    assert all(assert_passes_keep(path, *all_feeds).values())
    return onnx.load(path.with_name("after_lower.onnx"))


def sparse(name, indices, shape=(4, 4)):
    values = numpy_helper.from_array(np.float32([5, 7]), name)
    return helper.make_sparse_tensor(values, numpy_helper.from_array(np.int64(indices)), shape)


BRANCHES = """yes = Constant<value = bool {1}>()
    y = If(yes) <then_branch = a () => (float[] p) { q = Add(gate, w) p = Neg(q) },
                 else_branch = b () => (float[] r) { r = Abs(gated) }>"""


def branch_of(model):
    return next(node for node in model.graph.node if node.op_type == "If").attribute[0].g


def test_nodes_in_any_order(path):
    model = write(path, BRANCHES, weights="float w = {2}")
    model.graph.node.reverse()
    assert_kept(path, model)


@pytest.mark.parametrize("imports", [["ai.onnx"], ["", "ai.onnx"]])
def test_the_long_name_of_the_default_domain(path, imports):
    model = write(path, "y = Softmax(w)", weights="float[1, 2, 2] w = {1, 2, 3, 4}")
    del model.opset_import[:]
    model.opset_import.extend(helper.make_opsetid(name, 21) for name in imports)
    for node in model.graph.node[::2]:
        node.domain = "ai.onnx"
    assert_kept(path, model)


@pytest.mark.parametrize("indices", [[1, 14], [[0, 1], [3, 2]]], ids=["flat", "coordinates"])
def test_sparse_weights_stay_sparse(path, indices):
    model = write(path, "a = Add(x, w) b = Neg(folded) c = Add(a, b) y = Add(c, k)")
    model.graph.sparse_initializer.extend([sparse("w", indices), sparse("folded", indices)])
    constant = helper.make_node("Constant", [], ["k"], sparse_value=sparse("k", indices))
    model.graph.node.insert(0, constant)
    after = assert_kept(path, model).graph
    assert list(after.sparse_initializer) == [sparse("w", indices)]
    assert after.node[0].attribute == constant.attribute
    assert "Neg" not in [node.op_type for node in after.node]


def test_sparse_weights_in_a_subgraph_beside_external_data(path):
    model = write(path, f"{BRANCHES} z = Add(x, dense)", "float[] y, float[] z")
    branch_of(model).sparse_initializer.append(sparse("w", [1, 14]))
    model.graph.initializer.append(numpy_helper.from_array(np.tile(X, (99, 1, 1, 1)), "dense"))
    onnx.save(model, path, save_as_external_data=True)
    apply("fold", path, folded := path.with_name("folded.onnx"))
    assert_same(*(opgraft.session(file).run(None, {"x": X}) for file in (folded, path)))
    assert branch_of(onnx.load(folded)).sparse_initializer


@pytest.mark.parametrize("dtype", ["FLOAT8E4M3FN", "FLOAT8E5M2", "INT4", "UINT4"])
def test_narrow_types_are_folded_as_what_they_are(path, dtype):
    nodes = """turned = Transpose(w)
        y = DequantizeLinear(turned, scale)
        z = DequantizeLinear(w, scale)"""
    model = write(path, nodes, "float[] y, float[] z", weights="float scale = {0.5}")
    numbers = [1, 2, 3, 4, 6, 7, 0, 1, 2]  # An odd count leaves half a byte unused.
    model.graph.initializer.append(
        helper.make_tensor("w", getattr(TensorProto, dtype), [3, 3], numbers)
    )
    after = assert_kept(path, model).graph
    assert {x.name: x.data_type for x in after.initializer}["turned"] == getattr(TensorProto, dtype)
    assert opgraft.verify(path.with_name("after_fold.onnx"), [X], original=path).passed


def test_a_cast_to_an_8_bit_float(path):
    write(path, "y = Cast<to = 17>(w)", "float8e4m3fn[] y", weights="float[2] w = {1.5, -3}")
    assert "Cast" not in [node.op_type for node in assert_kept(path).graph.node]
    y = results(path.with_name("after_fold.onnx"), {"x": X})[1]
    assert (y.dtype, y.tolist()) == (ml_dtypes.float8_e4m3fn, [1.5, -3])


MODELS = {
    "strings": {
        "nodes": 'k = Constant<value_strings = ["é", ""]>() y = Concat<axis = 0>(w, k)',
        "outputs": "string[] y",
        "weights": 'string[2] w = {"a", "größer"}',
    },
    "a mapped sequence": {
        "nodes": """list = SequenceConstruct(x, x)
            mapped = SequenceMap<body = f (float[] i) => (float[] o) { o = Neg(i) }>(list)
            y = ConcatFromSequence<axis = 0>(mapped)""",
    },
    "a constant sequence": {
        "nodes": "y = SequenceConstruct(ones, scales)",
        "outputs": "seq(float[]) y",
    },
    "an optional": {"nodes": "maybe = Optional(ones) y = OptionalGetElement(maybe)"},
    "omitted outputs": {
        "nodes": 'unused, "", "", y = Unique(scales)',
        "outputs": "int64[] y",
    },
    "integers that wrap": {
        "nodes": "a = ConstantOfShape<value = uint8[1] {200}>(two) y = Add(a, a)",
        "outputs": "uint8[] y",
        "weights": "int64[1] two = {2}",
    },
    "a map": {
        "nodes": "y = ai.onnx.ml.ZipMap<classlabels_int64s = [3, 5]>(w)",
        "outputs": "seq(map(int64, float)) y",
        "weights": "float[1, 2] w = {1, 2}",
        "imports": [("ai.onnx.ml", 3)],
    },
    "nodes of ONNX Runtime": {
        "nodes": "a = com.microsoft.Gelu(x) y = SimplifiedLayerNormalization(a, ones)",
        "imports": [("com.microsoft", 1)],
    },
    "a domain that only a function uses": {
        "nodes": "y = local.Smooth(x)",
        "imports": [("com.microsoft", 1), ("local", 1)],
        "rest": """<domain: "local", opset_import: ["com.microsoft": 1]>
            Smooth (a) => (b) { b = com.microsoft.Gelu(a) }""",
    },
    "a function of another opset, called with an omitted output": {
        "nodes": '"", y = local.Both(x)',
        "imports": [("local", 1)],
        "rest": """<domain: "local", opset_import: ["": 20]>
            Both (a) => (b, d) { b = Neg(a) c = Sigmoid(b) d = Mul(b, c) }""",
    },
    "a stale declared shape": {
        "nodes": "found = NonZero(x) y = Shape(found)",
        "outputs": "int64[] y",
        "weights": "int64[4, 7] found",
    },
    "a loop whose value outgrows its declared shape": {
        "nodes": """last, y = Loop(twice,, x) <body = f (int64 i, bool go, float[1, 1, 4, 4] a)
            => (bool on, float[] b, int64[] size) {
            on = Identity(go) b = Concat<axis = 0>(a, a) size = Shape(a) }>""",
        "outputs": "int64[] y",
        "weights": "int64 twice = {2}",
    },
    "outputs that are inputs, weights or repeated": {
        "nodes": "",
        "outputs": "float[1, 1, 4, 4] x, float[1] w, float[] doubling, float[] doubling",
        "weights": "float[1] w = {1}",
    },
}


@pytest.mark.parametrize("name", MODELS)
def test_a_model_with(path, name):
    if HAS_OLD_RUNTIME and name == "integers that wrap":
        pytest.skip("this ONNX Runtime cannot add uint8")
    model = write(path, **MODELS[name])
    after = assert_kept(path)
    assert {x.domain for x in after.opset_import} >= {node.domain for node in after.graph.node}
    if name == "a map":
        assert after.graph.output[1] == model.graph.output[1]


def test_a_map_as_input(path):
    nodes = "y = ai.onnx.ml.DictVectorizer<int64_vocabulary = [3, 5]>(table)"
    write(path, nodes, inputs=", map(int64, float) table", imports=[("ai.onnx.ml", 3)])
    assert_kept(path, table={5: 2.0})


def test_a_model_without_the_default_domain(path):
    graph = "g () => (float[2] y) <float[2] w = {-1, 1}> { y = ai.onnx.ml.Binarizer(w) }"
    model = onnx.load(text_model(path, graph, domains=["ai.onnx.ml"]))
    del model.opset_import[0]
    onnx.save(model, path)
    assert assert_passes_keep(path, {})["fold"] == 1
    onnx.checker.check_model(path.with_name("after_fold.onnx"))


def test_inputs_with_defaults_can_still_be_fed(path):
    write(
        path,
        "y = Resize(x,, factors) z = Shape(open) n = Shape(only_measured)",
        "float[] y, int64[] z, int64[] n",
        ", float[4] factors, float[] open, float[1] only_measured",
        "float[4] factors = {1, 1, 2, 2}, float[1] open = {1}, float[1] only_measured = {1}",
    )
    given = {"factors": np.float32([1, 1, 3, 3]), "open": X, "only_measured": np.float32([2])}
    assert_kept(path, None, given)


@pytest.mark.parametrize("name", ["graft", "fold"])
def test_any_attributes_of_an_unknown_node(path, name):
    model = write(path, "y = acme.Thing(x)", imports=[("acme", 1)])
    attributes = {
        "one": sparse("s", [1, 2]),
        "many": [sparse("s", [1, 2])],
        "blobs": [b"\xff\xfe", b"text"],
        "kind": helper.make_map_type_proto(7, helper.make_tensor_type_proto(1, [])),
    }
    thing = model.graph.node[-1]
    thing.attribute.extend(map(helper.make_attribute, attributes, attributes.values()))
    onnx.save(model, path)
    assert apply(name, path, path)
    assert onnx.load(path).graph.node[-1] == thing
    assert op_types(path) != [node.op_type for node in model.graph.node]


@pytest.mark.parametrize(
    ("nodes", "message"),
    [("y = Neg(nothing)", "'nothing'"), ("y = Neg(z) z = Neg(y)", "cycle")],
)
def test_a_broken_graph_is_refused(path, nodes, message):
    write(path, nodes)
    with pytest.raises(opgraft.Error, match=message):
        load_model(path)


def test_training_info_is_not_dropped(path):
    model = write(path, "y = Neg(x)")
    model.training_info.add().algorithm.name = "step"
    onnx.save(model, path)
    with pytest.raises(opgraft.Error, match="training_info"):
        apply("fold", path, path)
    assert onnx.load(path) == model
