"""Which inputs of opgraft's ops `--fp16` narrows."""

import onnx_ir as ir
import pytest
import torch
from fusion_checks import exported, run_model
from sampling_models import MmcvPack
from torch import nn

import opgraft
from opgraft import ops
from opgraft.base.accuracy import relative_error
from opgraft.graph.builder import Builder
from opgraft.graph.graft import graft_model
from opgraft.graph.precision import reduce_precision

FP16, FP32 = ir.DataType.FLOAT16, ir.DataType.FLOAT
WEIGH = """
#include <opgraft/opgraft.h>
using namespace opgraft;
struct Weigh {
  static constexpr auto schema = op("narrowing::weigh").inputs("x", "weight").outputs("y");
  Shape shape(Rule&, Shape x, Shape) const { return x; }
  template <class T>
  static void run(Cpu ctx, const Weigh&, In<T> x, In<T> weight, Out<T> y) {
    ctx.for_each(y.numel(), [=](int64_t i) { y[i] = T(x[i] * weight[0]); });
  }
};
OPGRAFT_REGISTER(Weigh);
"""


def narrowed_inputs(op, shapes, from_products=(), **attributes):
    """The indices of the inputs that become fp16. Those in `from_products` come from a MatMul."""
    inputs = [ir.val(f"x{index}", FP32, shape) for index, shape in enumerate(shapes)]
    builder = Builder(20)
    given = [builder.MatMul(x, x) if i in from_products else x for i, x in enumerate(inputs)]
    outputs = builder.call(op, given, **attributes)
    for value in outputs:
        value.dtype = FP32
    imports = {"": 20, op.name.domain: 1}
    graph = ir.Graph(inputs, outputs, nodes=builder.nodes, opset_imports=imports, name="g")
    reduce_precision(ir.Model(graph, ir_version=10), "fp16")
    [node] = [node for node in graph if node.domain]
    return [index for index, x in enumerate(node.inputs[: len(shapes)]) if x.dtype == FP16]


@pytest.mark.parametrize(("from_products", "expected"), [((), [0, 2, 3]), ((1,), [0, 1, 2, 3])])
def test_a_deformable_convolution_is_narrowed_but_not_its_offsets(from_products, expected):
    shapes = [(1, 4, 5, 5), (1, 18, 3, 3), (6, 4, 3, 3), (6,)]
    assert narrowed_inputs(ops.deform_conv2d, shapes, from_products) == expected


@pytest.mark.parametrize(("from_products", "expected"), [((), []), ((0,), []), ((1,), [1])])
def test_the_data_need_not_be_the_first_input(from_products, expected):
    shapes = [(1, 2, 2, 2), (4, 1, 3, 3)]
    assert narrowed_inputs(ops.correlation_lookup, shapes, from_products) == expected


@pytest.mark.parametrize(
    ("weight", "from_products", "expected"),
    [((3, 3), (0,), [0, 1]), ((3, 3), (), []), ((3,), (0,), [])],
)
def test_an_own_op_has_only_a_matrix_of_weights_narrowed(tmp_path, weight, from_products, expected):
    (source := tmp_path / "weigh.cpp").write_text(WEIGH)
    assert narrowed_inputs(opgraft.load(source).weigh, [(3, 3), weight], from_products) == expected


@pytest.mark.slow
def test_a_narrowed_dcn_block_stays_close():
    block, x = MmcvPack(after=[nn.ReLU()]).eval(), torch.randn(1, 8, 9, 11)
    model = graft_model(exported(block, (x,), dynamo=True))[0]
    reduce_precision(model, "fp16")
    [node] = [node for node in model.graph if node.op_type == "modulated_deform_conv2d"]
    assert {value.dtype for value in node.inputs} == {FP16}
    assert 0 < relative_error(run_model(model, x), block(x).detach()) < 2e-3
