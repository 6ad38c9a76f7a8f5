"""Expands common nodes that TensorRT 8's parser lacks into nodes that it supports."""

import math
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from opgraft._core import Error
from opgraft.graph.bodies import standard_opset
from opgraft.graph.builder import FLOAT, Builder
from opgraft.graph.inference import Inference
from opgraft.graph.tensorrt.rewriting import Rule, known_dtype, known_rank


def _number_like(value: ir.Value | None, inference: Inference) -> Callable[[float], np.ndarray]:
    dtype = known_dtype(value, inference).numpy()
    return lambda number: np.array(number, dtype)


def _cast_like(node: ir.Node, graph: Builder, inference: Inference) -> list[ir.Value]:
    return [graph.Cast(node.inputs[0], to=int(known_dtype(node.inputs[1], inference)))]


def _gelu(node: ir.Node, graph: Builder, inference: Inference) -> list[ir.Value]:
    x, number = node.inputs[0], _number_like(node.inputs[0], inference)
    if node.attributes.get_string("approximate") == "tanh":
        cubic = graph.Add(x, graph.Mul(graph.Pow(x, number(3)), number(0.044715)))
        step = graph.Tanh(graph.Mul(cubic, number(math.sqrt(2 / math.pi))))
    else:
        step = graph.Erf(graph.Div(x, number(math.sqrt(2))))
    return [graph.Mul(graph.Mul(x, number(0.5)), graph.Add(step, number(1)))]


def _mish(node: ir.Node, graph: Builder, _: Inference) -> list[ir.Value]:
    return [graph.Mul(node.inputs[0], graph.Tanh(graph.Softplus(node.inputs[0])))]


def _swish(node: ir.Node, graph: Builder, inference: Inference) -> list[ir.Value]:
    x, alpha = node.inputs[0], node.attributes.get_float("alpha", 1.0)
    return [graph.Mul(x, graph.Sigmoid(graph.Mul(x, _number_like(x, inference)(alpha))))]


def _is_inf(node: ir.Node, graph: Builder, inference: Inference) -> list[ir.Value]:
    x, number = node.inputs[0], _number_like(node.inputs[0], inference)
    # NaN equals nothing, so it turns one side off.
    high = math.inf if node.attributes.get_int("detect_positive", 1) else math.nan
    low = -math.inf if node.attributes.get_int("detect_negative", 1) else math.nan
    return [graph.Or(graph.Equal(x, number(high)), graph.Equal(x, number(low)))]


def _standardized(
    node: ir.Node, graph: Builder, x: ir.Value | None, axes: list[int], dtype: ir.DataType
) -> ir.Value:
    """Normalises `x` to mean 0 and variance 1, computing in fp32."""
    wide = graph.Cast(x, to=FLOAT)
    centred = graph.Sub(wide, graph.ReduceMean(wide, axes=axes))
    variance = graph.ReduceMean(graph.Mul(centred, centred), axes=axes)
    spread = graph.Sqrt(graph.Add(variance, node.attributes.get_float("epsilon", 1e-5)))
    return graph.Cast(graph.Div(centred, spread), to=int(dtype))


def _layer_normalization(node: ir.Node, graph: Builder, inference: Inference) -> list[ir.Value]:
    x, scale, *bias = (value for value in node.inputs if value is not None)
    if any(value.uses() or value.is_graph_output() for value in node.outputs[1:]):
        raise Error("its parser lacks the outputs Mean and InvStdDev")
    node.resize_outputs(1)
    axis = node.attributes.get_int("axis", -1)
    axes = list(range(axis, 0 if axis < 0 else known_rank(x, inference)))
    y = graph.Mul(_standardized(node, graph, x, axes, known_dtype(x, inference)), scale)
    return [graph.Add(y, *bias) if bias else y]


def _group_normalization(node: ir.Node, graph: Builder, inference: Inference) -> list[ir.Value]:
    """Scale and bias are per group in opset 18, and per channel from opset 21."""
    x, scale, bias = node.inputs
    grouped = graph.Reshape(x, [0, node.attributes.get_int("num_groups"), -1])
    y = _standardized(node, graph, grouped, [2], known_dtype(x, inference))

    def affine(value: ir.Value, rank: int) -> ir.Value:
        shape = [1, -1] + [1] * (rank - 2)
        return graph.Add(graph.Mul(value, graph.Reshape(scale, shape)), graph.Reshape(bias, shape))

    if standard_opset(inference.model) < 21:
        return [graph.Reshape(affine(y, 3), graph.Shape(x))]
    return [affine(graph.Reshape(y, graph.Shape(x)), known_rank(x, inference))]


def _instance_normalization(node: ir.Node, graph: Builder, inference: Inference) -> list[ir.Value]:
    """The parser's plugin for it needs cuDNN, and reads fp16 weights as if they were fp32."""
    x, rank = node.inputs[0], known_rank(node.inputs[0], inference)
    scale, bias = (graph.Reshape(each, [1, -1] + [1] * (rank - 2)) for each in node.inputs[1:])
    y = _standardized(node, graph, x, list(range(2, rank)), known_dtype(x, inference))
    return [graph.Add(graph.Mul(y, scale), bias)]


EXPANSIONS: dict[str, Rule] = {
    "CastLike": _cast_like,
    "Gelu": _gelu,
    "GroupNormalization": _group_normalization,
    "InstanceNormalization": _instance_normalization,
    "Mish": _mish,
    "Swish": _swish,
}
EXPANSIONS_FOR_8_5: dict[str, Rule] = {"IsInf": _is_inf, "LayerNormalization": _layer_normalization}
