"""The plugins that NVIDIA's tools put into BERT, DeBERTa and Stable Diffusion."""

import math

import numpy as np
import onnx_ir as ir

from opgraft.base.mappings import Inexact
from opgraft.graph.builder import FLOAT, INT32, INT64, Builder
from opgraft.graph.foreign.layers import exact_gelu, grouped_norm, in_type_of, normalised
from opgraft.graph.inference import Inference
from opgraft.graph.node_reading import (
    attribute,
    known_rank,
    positive_attribute,
    required_attribute,
    typed_inputs,
)

_DIFFUSION_GROUPS = 32
_BERT_EPSILON = 1e-12  # The plugin has none, and gives NaN for a constant row.
_INT8 = 2  # As a type_id.
_PACKED_MASK = "outside fp32, its mask has a layout that depends on the GPU"
_BELOW_ONE = 1 - 1e-6  # So that rounding does not move the largest distance to the next bucket.


def _check_bert_form(node: ir.Node, inference: Inference, versions: tuple[str, ...]) -> None:
    """BERT's tensors are [sequence, batch, hidden, 1, 1], but for the packed versions."""
    if (version := attribute(node, "plugin_version", "1")) not in versions:
        raise Inexact(f"its plugin_version must be {' or '.join(versions)}, got {version}")
    if attribute(node, "type_id", 0) == _INT8:
        raise Inexact("it computes in int8")
    if (rank := known_rank(inference, node.inputs[0])) != 5:
        raise Inexact(f"its input must have 5 axes, got {rank}")


def skip_layer_norm(node: ir.Node, g: Builder, inference: Inference) -> list[ir.Value]:
    x, skip = typed_inputs(node, inference, 2)
    _check_bert_form(node, inference, ("1", "2"))

    def by_channel(numbers: list[float]) -> ir.Value:
        return g.constant(np.array(numbers, np.float32).reshape(-1, 1, 1))

    gamma, beta = (by_channel(required_attribute(node, name, [])) for name in ("gamma", "beta"))
    total = g.Add(g.Add(g.widened(x), g.widened(skip)), by_channel(attribute(node, "bias", [0.0])))
    y = g.Add(g.Mul(normalised(g, total, [2], _BERT_EPSILON), gamma), beta)
    return in_type_of(x, y, g, inference)


def fully_connected(node: ir.Node, g: Builder, inference: Inference) -> list[ir.Value]:
    [x] = typed_inputs(node, inference, 1)
    _check_bert_form(node, inference, ("1",))
    weights = np.array(required_attribute(node, "W", []), np.float32)
    if (width := required_attribute(node, "out_dims", 0)) < 1 or weights.size % width:
        raise Inexact(f"its out_dims must divide its {weights.size} weights, got {width}")
    y = g.MatMul(g.squeezed(g.widened(x), [3, 4]), weights.reshape(-1, width))
    return in_type_of(x, g.unsqueezed(y, [3, 4]), g, inference)


def embedding(node: ir.Node, g: Builder, inference: Inference) -> list[ir.Value]:
    """The inputs are [sequence, batch]. The second output counts the tokens before a masked one."""
    words, segments, mask = typed_inputs(node, inference, 3, outputs=2)
    if (version := attribute(node, "plugin_version", "1")) != "1":
        raise Inexact(f"its plugin_version must be 1, got {version}")
    if attribute(node, "full_mask", 0) or attribute(node, "mha_type_id", 0):
        raise Inexact(_PACKED_MASK)

    def table(name: str, width: int = -1) -> np.ndarray:
        numbers = np.array(required_attribute(node, f"bert_embeddings_{name}", []), np.float32)
        if not numbers.size or numbers.size % width:
            raise Inexact(f"its {name} must have whole rows, got {numbers.size} numbers")
        return numbers.reshape(-1, width) if width > 0 else numbers

    gamma, beta = table("layernorm_gamma"), table("layernorm_beta")
    positions = g.unsqueezed(g.positions(words, 0), [1])
    word, segment, position = (
        g.Gather(table(f"{name}_embeddings", gamma.size), index)
        for name, index in (("word", words), ("token_type", segments), ("position", positions))
    )
    y = normalised(g, g.Add(g.Add(word, segment), position), [2], _BERT_EPSILON)
    y = g.unsqueezed(g.Add(g.Mul(y, gamma), beta), [3, 4])
    is_masked = g.Equal(g.Cast(mask, to=INT64), 0)
    ends = g.Cast(g.Where(is_masked, positions, g.extents(words, 0)), to=INT32)
    dtype = ir.DataType.FLOAT16 if attribute(node, "output_fp16", 0) else ir.DataType.FLOAT
    return [g.Cast(y, to=int(dtype)), g.unsqueezed(g.reduced("Min", ends, [0]), [1])]


def _attend(
    g: Builder, query: ir.Value, key: ir.Value, value: ir.Value, *, lengths: ir.Value | None = None
) -> ir.Value:
    """Each tensor is [batch, sequence, heads, channels]. Keys beyond `lengths` are left out."""
    query = g.Div(query, g.Sqrt(g.Cast(g.extents(query, 3), to=FLOAT)))
    logits = g.MatMul(g.Transpose(query, perm=[0, 2, 1, 3]), g.Transpose(key, perm=[0, 2, 3, 1]))
    if lengths is not None:
        ends = g.Reshape(g.Cast(lengths, to=INT64), [-1, 1, 1, 1])
        logits = g.Where(g.Less(g.positions(key, 1), ends), logits, -3e38)
    y = g.MatMul(g.Softmax(logits, axis=3), g.Transpose(value, perm=[0, 2, 1, 3]))
    return g.Transpose(y, perm=[0, 2, 1, 3])


def _unpacked(g: Builder, packed: ir.Value, count: int) -> list[ir.Value]:
    wide = g.widened(packed)
    return [g.Gather(wide, index, axis=3) for index in range(count)]


def bert_attention(node: ir.Node, g: Builder, inference: Inference) -> list[ir.Value]:
    has_mask = bool(attribute(node, "has_mask", 0))
    if has_mask and attribute(node, "type_id", 0):
        raise Inexact(_PACKED_MASK)
    x, *mask = typed_inputs(node, inference, 1 + has_mask)
    _check_bert_form(node, inference, ("1",))
    heads = positive_attribute(node, "num_heads")
    packed = g.Transpose(g.Reshape(x, [0, 0, heads, 3, -1]), perm=[1, 0, 2, 3, 4])
    y = _attend(g, *_unpacked(g, packed, 3), lengths=next(iter(mask), None))
    y = g.Transpose(y, perm=[1, 0, 2, 3])
    return in_type_of(x, g.Reshape(y, [0, 0, -1, 1, 1]), g, inference)


def disentangled_logits(node: ir.Node, g: Builder, inference: Inference) -> list[ir.Value]:
    """DeBERTa's: adds the terms that a query and a key have for the bucket of their distance.

    The buckets are logarithmic beyond half of the span.
    """
    inputs = typed_inputs(node, inference, 3)
    logits, by_query, by_key = map(g.widened, inputs)
    if (middle := (span := required_attribute(node, "span", 0)) // 2) < 1:
        raise Inexact(f"its span must be at least 2, got {span}")
    positions = g.widened(g.positions(logits, 1))
    distance = g.Sub(g.unsqueezed(positions, [1]), positions)
    logs = g.Sub(g.Log(g.Max(g.Abs(distance), 1.0)), math.log(middle))
    fraction = g.Div(logs, g.reduced("Max", logs, [0, 1]))
    far = g.Mul(
        g.Add(g.Ceil(g.Mul(fraction, (middle - 1) * _BELOW_ONE)), float(middle)), g.Sign(distance)
    )
    bucket = g.Where(g.Greater(g.Abs(distance), float(middle)), far, distance)
    index = g.Cast(g.Clip(g.Add(bucket, float(span)), 0.0, 2.0 * span - 1), to=INT64)
    query, key = (
        g.GatherElements(x, g.Expand(each, g.Shape(logits)), axis=2)
        for x, each in ((by_query, index), (by_key, g.Transpose(index)))
    )
    total = g.Add(g.Add(logits, query), g.Transpose(key, perm=[0, 2, 1]))
    y = g.Mul(total, required_attribute(node, "factor", 0.0))
    return in_type_of(inputs[0], y, g, inference)


def self_attention(node: ir.Node, g: Builder, inference: Inference) -> list[ir.Value]:
    [packed] = typed_inputs(node, inference, 1)
    return in_type_of(packed, _attend(g, *_unpacked(g, packed, 3)), g, inference)


def cross_attention(node: ir.Node, g: Builder, inference: Inference) -> list[ir.Value]:
    query, packed = typed_inputs(node, inference, 2)
    y = _attend(g, g.widened(query), *_unpacked(g, packed, 2))
    return in_type_of(query, y, g, inference)


def diffusion_group_norm(node: ir.Node, g: Builder, inference: Inference) -> list[ir.Value]:
    x, scale, bias = typed_inputs(node, inference, 3)
    if "bSwish" not in node.attributes:
        raise Inexact("it lacks the attribute bSwish, so it is not NVIDIA's plugin")
    epsilon = attribute(node, "epsilon", 1e-5)
    y = grouped_norm(g, x, known_rank(inference, x), _DIFFUSION_GROUPS, epsilon, scale, bias)
    y = g.Mul(y, g.Sigmoid(y)) if attribute(node, "bSwish", 0) else y
    return in_type_of(x, y, g, inference)


def gated_gelu(node: ir.Node, g: Builder, inference: Inference) -> list[ir.Value]:
    """The second half of the channels gates the first."""
    [x] = typed_inputs(node, inference, 1)
    attributes = {"axis": -1, "num_outputs": 2} if g.opset >= 18 else {"axis": -1}
    value, gate = g.node("Split", [g.widened(x)], attributes, outputs=2)
    return in_type_of(x, g.Mul(value, exact_gelu(g, gate)), g, inference)


def tokens_to_image(node: ir.Node, g: Builder, inference: Inference) -> list[ir.Value]:
    """Adds a bias and a residual to [batch, pixels, channels]. The last input gives the shape."""
    x, bias, residual, image = typed_inputs(node, inference, 4)
    total = g.Add(g.Add(g.widened(x), g.widened(bias)), g.widened(residual))
    y = g.Reshape(g.Transpose(total, perm=[0, 2, 1]), g.Shape(image))
    return in_type_of(x, y, g, inference)
