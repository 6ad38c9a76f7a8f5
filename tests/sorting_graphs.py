"""Standard nodes that sort or scatter, each with the op that replaces it for TensorRT 8.6."""

import numpy as np
import onnx
from support import text_model

# The op, the inputs, and the rest of the graph. Its output is y.
GRAPHS = {
    "TopK above 3840": ("topk", "float[2,5000] x", "<int64[1] k = {4000}> { v, i = TopK <largest = 0> (x, k) y = GatherElements <axis = 1> (x, i) }"),
    "TopK of integers": ("topk", "int32[6,3] big", "<int64[1] k = {2}> { v, i = TopK <axis = 0> (big, k) y = Cast <to = 1> (i) }"),
    "a dynamic sort": ("sort", "float[N] x", "{ k = Shape(x) y, i = TopK(x, k) }"),
    "a K that follows a size": ("topk", "float[N] x", "<int64[1] m = {4096}> { n = Shape(x) k = Min(n, m) y, i = TopK(x, k) }"),
    "Unique": ("unique", "int64[3,5] i", "{ v, f, n, c = Unique(i) a = Concat <axis = 0> (v, f, n, c) y = Cast <to = 1> (a) }"),
    "Unique along an axis": ("unique", "int64[1,2,40] i", "{ v = Unique <axis = -1> (i) y = Cast <to = 1> (v) }"),
    "Unique's inverse": ("unique", "int64[20] i", '{ v, "", n = Unique(i) y = Cast <to = 1> (n) }'),
    "ScatterElements": ("scatter_reduce", "float[4,9] x, int64[3,7] i, float[3,7] u", '{ y = ScatterElements <axis = -1, reduction = "mul"> (x, i, u) }'),
    "an expanded index": ("scatter_reduce", "float[9,4] x, int64[7,1] i, float[7,4] u", '{ s = Shape(u) e = Expand(i, s) y = ScatterElements <reduction = "max"> (x, e, u) }'),
    "ScatterND of rows": ("scatter_reduce", "float[9,4] x, int64[7,1] i, float[7,4] u", '{ y = ScatterND <reduction = "add"> (x, i, u) }'),
    "ScatterND of slices": ("scatter_reduce", "float[3,4,2] x, int64[5,6,2] i, float[5,6,2] u", '{ y = ScatterND <reduction = "min"> (x, i, u) }'),
    "ScatterND of elements": ("scatter_reduce", "float[3,4] x, int64[30,2] i, float[30] u", '{ y = ScatterND <reduction = "add"> (x, i, u) }'),
    "in a function": ("scatter_reduce", "float[9] x, int64[7] i, float[7] u", '{ y = local.add(x, i, u) } <domain: "local", opset_import: ["": 18]> '
                      'add (a, b, c) => (d) { d = ScatterElements <reduction = "add"> (a, b, c) }'),
}  # fmt: skip


def model_and_feeds(folder, name):
    _, inputs, rest = GRAPHS[name]
    path = text_model(
        folder / "m.onnx", f"g ({inputs}) => (float[] y) {rest}", 18, domains=["local"]
    )
    random, feeds = np.random.default_rng(0), {}
    for value in onnx.load(path).graph.input:
        shape = [dim.dim_value or 4500 for dim in value.type.tensor_type.shape.dim]
        feeds[value.name] = {
            "i": random.integers(-3, 3, shape),
            "big": 2**30 + random.permutation(np.prod(shape)).reshape(shape).astype(np.int32),
        }.get(value.name, random.standard_normal(shape, np.float32))
    return path, feeds
