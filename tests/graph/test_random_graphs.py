"""Seeded random graphs give the same results after the passes, in any order."""

import collections
import os
import random

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from pass_checks import assert_passes_keep

COUNT = 25 * int(os.environ.get("OPGRAFT_FUZZ_SCALE", "1"))
IMAGE = (2, 4, 4)  # Every value that steps exchange is [batch or 1, *IMAGE], in fp32.


def tensor(name, dtype=TensorProto.FLOAT, shape=None):
    return helper.make_tensor_value_info(name, dtype, shape)


class Graph:
    """One graph or subgraph under construction. Each `step_` method adds a value made from `x`."""

    def __init__(self, maker, values, depth=0):
        self.maker, self.random, self.depth = maker, maker.random, depth
        self.values, self.nodes, self.weights, self.sparse = list(values), [], [], []

    def node(self, op_type, *inputs, domain=None, **attributes):
        domain = domain or self.random.choice(["", "", "ai.onnx"] if self.depth == 0 else [""])
        output = self.maker.name()
        self.nodes.append(helper.make_node(op_type, inputs, [output], domain=domain, **attributes))
        return output

    def constant(self, array, dtype=np.float32):
        array, name = np.asarray(array, dtype), self.maker.name()
        form = self.random.choice(["node", "weight", "weight", "sparse", "default"])
        if form == "node":
            return self.node("Constant", value=numpy_helper.from_array(array))
        if form == "sparse" and array.ndim == 4 and dtype == np.float32:
            indices = np.flatnonzero(array)
            parts = (
                numpy_helper.from_array(array.ravel()[indices], name),
                numpy_helper.from_array(indices),
            )
            self.sparse.append(helper.make_sparse_tensor(*parts, array.shape))
            return name
        self.weights.append(numpy_helper.from_array(array, name))
        if form == "default" and self.depth == 0 and array.ndim == 4 and dtype == np.float32:
            self.maker.defaults[name] = array
        return name

    def image(self):
        return self.constant(self.maker.numbers.uniform(-1, 1, (1, *IMAGE)).round(1))

    def grow(self, count):
        steps = sorted(name for name in dir(self) if name.startswith("step_"))
        for _ in range(count):
            x = self.random.choice(self.values) if self.random.random() < 0.75 else self.image()
            self.values.append(getattr(self, self.random.choice(steps))(x))
        return self.values[-1]

    def finished(self, inputs, outputs):
        if self.depth == 0:
            self.random.shuffle(self.nodes)
        return helper.make_graph(
            self.nodes, self.maker.name(), inputs, outputs, self.weights,
            sparse_initializer=self.sparse,
        )  # fmt: skip

    def body(self, inputs, x, first_outputs=lambda inner: []):
        """Returns a subgraph that may read outer values, and whose result has the shape of `x`."""
        inner = Graph(self.maker, [*self.values, x], self.depth + 1)
        last = inner.grow(2 if self.depth < 2 else 0)
        mean = inner.node("ReduceMean", last, inner.constant([0], np.int64))
        return inner.finished(inputs, [*first_outputs(inner), tensor(inner.node("Add", x, mean))])

    def step_arithmetic(self, x):
        op_type = self.random.choice(["Add", "Sub", "Max"])
        return self.node("Tanh", self.node(op_type, x, self.random.choice(self.values)))

    def step_silu(self, x):
        return self.node("Mul", self.node("Sigmoid", x), x)

    def step_resize(self, x):
        mode = self.random.choice(["nearest", "linear", "cubic"])
        factor = self.random.choice([1.125, 1.5, 2])
        big = self.node("Resize", x, "", self.constant([1, 1, factor, factor]), mode=mode)
        return self.node("Resize", big, "", "", self.node("Shape", x), mode="linear")

    def step_grid_sample(self, x):
        grid = self.node("Transpose", self.node("Sin", x), perm=[0, 2, 3, 1])
        padding = self.random.choice(["zeros", "border", "reflection"])
        return self.node("GridSample", x, grid, padding_mode=padding)

    def step_shapes(self, x):
        shape = self.node("Shape", x)
        batch = self.node("Gather", shape, self.constant([0], np.int64))
        target = self.node("Concat", batch, self.constant([-1], np.int64), axis=0)
        return self.node("Reshape", self.node("Softmax", self.node("Reshape", x, target)), shape)

    def step_narrow_weights(self, x):
        dtype = self.random.choice([TensorProto.INT4, TensorProto.FLOAT8E4M3FN, TensorProto.INT8])
        numbers = self.maker.numbers.integers(-4, 4, 16).tolist()
        self.weights.append(helper.make_tensor(name := self.maker.name(), dtype, [4, 4], numbers))
        turned = self.node("Transpose", name)
        return self.node("Add", x, self.node("DequantizeLinear", turned, self.constant(0.25)))

    def step_strings(self, x):
        text = self.node("Constant", value_strings=["0.5", "-1", "2", "0"])
        return self.node("Add", x, self.node("Cast", text, to=TensorProto.FLOAT))

    def step_sequence(self, x):
        item = self.maker.name()
        body = helper.make_graph(
            [helper.make_node("Neg", [item], [f"{item}_"])],
            item,
            [tensor(item)],
            [tensor(f"{item}_")],
        )
        mapped = self.node(
            "SequenceMap", self.node("SequenceConstruct", self.image(), x), body=body
        )
        return self.node("SequenceAt", mapped, self.constant(self.random.choice([0, 1]), np.int64))

    def step_optional(self, x):
        return self.node("OptionalGetElement", self.node("Optional", x))

    def step_vendor(self, x):
        return self.node("Gelu", x, domain="com.microsoft")

    def step_function(self, x):
        return self.node("Gated", x, domain="local", alpha=self.random.random())

    def step_if(self, x):
        return self.node("If", "flag", then_branch=self.body([], x), else_branch=self.body([], x))

    def step_loop(self, x):
        index, going, carried = (self.maker.name() for _ in range(3))
        inputs = [tensor(index, TensorProto.INT64, []), tensor(going, TensorProto.BOOL, [])]
        body = self.body(
            [*inputs, tensor(carried, shape=[None, *IMAGE])],
            carried,
            lambda inner: [tensor(inner.node("Identity", going), TensorProto.BOOL, [])],
        )
        return self.node("Loop", self.constant(2, np.int64), "", x, body=body)


class ModelMaker:
    FUNCTION = """<domain: "local", opset_import: ["": 21]> Gated <alpha> (a) => (d) {
        b = LeakyRelu<alpha: float = @alpha>(a) c = Sigmoid(b) d = Mul(b, c) }"""

    def __init__(self, seed):
        self.random, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.defaults, self.count = {}, 0

    def name(self):
        self.count += 1
        return f"v_{self.count}"

    def model(self):
        graph = Graph(self, ["x"])
        graph.grow(6)
        inputs = [tensor("x", shape=["batch", *IMAGE]), tensor("flag", TensorProto.BOOL, [])]
        inputs += [tensor(name, shape=array.shape) for name, array in self.defaults.items()]
        imports = {self.random.choice(["", "ai.onnx"]): 21, "com.microsoft": 1, "local": 1}
        return helper.make_model(
            graph.finished(inputs, list(map(tensor, graph.values[-3:]))),
            opset_imports=list(map(helper.make_opsetid, imports, imports.values())),
            functions=[onnx.parser.parse_function(self.FUNCTION)],
            ir_version=10,
        )

    def feeds(self):
        """Two calls: one with the defaults, and one with other values and another batch size."""
        one, three = (self.numbers.normal(size=(n, *IMAGE)).astype(np.float32) for n in (1, 3))
        overridden = {name: -array for name, array in self.defaults.items()}
        return {"x": one, "flag": np.array(True)}, {
            "x": three,
            "flag": np.array(False),
            **overridden,
        }


@pytest.mark.slow
def test_results_stay_the_same(tmp_path):
    replaced = collections.Counter()
    for seed in range(COUNT):
        maker = ModelMaker(seed)
        onnx.save(maker.model(), path := tmp_path / "m.onnx")
        passes = maker.random.sample(["graft", "fold", "lower"], 3)
        print("seed", seed, passes)
        replaced.update(assert_passes_keep(path, *maker.feeds(), passes=passes))
    assert min(replaced.values()) > COUNT / 2
