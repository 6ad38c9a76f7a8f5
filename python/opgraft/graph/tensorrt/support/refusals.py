"""The forms of its own operators that TensorRT's parser or builder refuses."""

import onnx_ir as ir

from opgraft.graph.int32_biases import is_stored_bias
from opgraft.graph.tensorrt.support import conditions as c
from opgraft.graph.tensorrt.support import sources
from opgraft.graph.tensorrt.support.alternatives import GRAFT, OWN_OP
from opgraft.graph.tensorrt.support.row import AFTER_8, ONLY_RTX, PREPARE, Row
from opgraft.graph.tensorrt.support.site import Site
from opgraft.graph.tensorrt.support.sources import OPERATOR_TABLE, PARSER, PARSER_8, release_notes

Type = ir.DataType
_INTEGERS = (Type.INT32, Type.INT64)
_FLOATS = (Type.FLOAT, Type.FLOAT16, Type.BFLOAT16, Type.DOUBLE)
_CONSTANT = "make it a constant of the model"
_IN_FLOAT = "cast to float before it"
_EVAL = "call model.eval() before the export"
REDUCTIONS = (
    "ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd "
    "ReduceSum ReduceSumSquare"
)
_COORDINATES = (
    "half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric", "tf_half_pixel_for_nn",
)  # fmt: skip


def _is_no_bias(site: Site) -> bool:
    """`prepare` removes a bias's node, whatever else TensorRT would refuse in it."""
    return not is_stored_bias(site.node)


# fmt: off
_ATTRIBUTES = [
    Row("AveragePool LpPool MaxPool", c.is_dilated,
        "it has no dilated pooling", "pool each strided slice of the input", OPERATOR_TABLE),
    Row("BatchNormalization", c.attribute_is_not("training_mode", 0),
        "it lacks {}", _EVAL, PARSER),
    Row("Dropout", lambda site: c.input_is_nonzero(2)(site) or c.input_is_not_stored(2)(site),
        "it has no dropout in training mode", _EVAL, OPERATOR_TABLE),
    Row("Constant", lambda site: {"sparse_value", "value_string", "value_strings"}
        & site.attributes.keys(),
        "it has no sparse or string constants", "store a dense tensor", OPERATOR_TABLE),
    Row("Einsum", lambda site: any(map(str.isupper, site.attributes.get("equation", ""))),
        "it takes no capitals in an equation", "use lower-case subscripts", PARSER),
    Row("Einsum", lambda site: "." in site.attributes.get("equation", ""),
        "it takes no ellipsis in an equation", "name every axis", OPERATOR_TABLE,
        until=AFTER_8, in_rtx=False),
    Row("Einsum", lambda site: len(c.einsum_terms(site)) > 2,
        "it takes at most two operands", "contract two at a time", sources.HEADERS,
        until=AFTER_8, in_rtx=False),
    Row("Einsum", c.einsum_has_diagonal,
        "it takes no diagonals", "multiply by an identity matrix, and sum", OPERATOR_TABLE,
        until=AFTER_8, in_rtx=False),
    Row("Einsum", c.einsum_broadcasts,
        "it does not broadcast the operands", "expand them first", OPERATOR_TABLE,
        until=(8, 6), in_rtx=False),
    Row("Einsum", c.type_is(Type.INT32, Type.INT64),
        "it contracts only floats", "multiply with broadcasting, and sum", OPERATOR_TABLE),
    Row("Conv ConvTranspose", c.has_dynamic_weight_shape,
        "it needs a weight of a fixed shape", "fix the weight's extents", sources.RTX),
    Row("Loop", c.grows_carried_value,
        "it needs a carried value to keep its shape", "write into a tensor of the final size",
        sources.RTX),
    Row("DeformConv", c.has_uneven_pads,
        "it needs the same padding on both sides", GRAFT, OPERATOR_TABLE),
    Row("GRU LSTM RNN", c.activations_differ_by_direction,
        "both directions must have the same activations", "run each direction as its own layer",
        OPERATOR_TABLE),
    Row("LSTM", c.attribute_is_not("input_forget", 0), "it lacks {}", OWN_OP, OPERATOR_TABLE),
    Row("LpNormalization LpPool", c.attribute_is_not("p", 2, 1),
        "it lacks {}", "write the norm with pow and a sum", PARSER),
    Row("Mod", c.both(lambda site: not site.attributes.get("fmod"), c.type_is(*_FLOATS, Type.INT8)),
        "it takes {} only with fmod=1", "write x - floor(x / y) * y", PARSER),
    Row("Pad", c.attribute_is("mode", "wrap"),
        "it lacks {}", "concatenate slices of the input", release_notes(10, 0),
        until=AFTER_8, in_rtx=False),
    Row("Resize", c.attribute_is_not("coordinate_transformation_mode", *_COORDINATES),
        "it lacks {}", GRAFT, OPERATOR_TABLE),
    Row("Resize", c.attribute_is_not("antialias", 0),
        "it lacks {}", GRAFT, OPERATOR_TABLE, since=AFTER_8),
    Row("Resize", c.attribute_is_not("keep_aspect_ratio_policy", "stretch"),
        "it lacks {}", "compute the sizes in the model", OPERATOR_TABLE, since=AFTER_8),
    Row("ScatterElements", c.attribute_is_not("reduction", "none", "add", "mul", "max", "min"),
        "it lacks {}", OWN_OP, PARSER, since=AFTER_8, in_rtx=False),
    Row("ScatterElements", c.attribute_is_not("reduction", "none"),
        "{} needs a plugin, and it takes none", "sum with a one-hot matrix, or use full TensorRT",
        sources.RTX, since=ONLY_RTX),
    Row("ScatterND", c.attribute_is_not("reduction", "none"),
        "it lacks {}", "flatten the indices for scatter_reduce, which full TensorRT has",
        OPERATOR_TABLE, since=AFTER_8, has_bundled_op=True),
    Row("ScatterND", c.attribute_is("reduction", "none"),
        "it refuses the attribute even as {}", PREPARE, release_notes(10, 9),
        since=AFTER_8, until=(10, 9), in_rtx=False),
    Row("TensorScatter", c.attribute_is_not("mode", "linear"),
        "it lacks {}", "wrap the indices, and use index_copy", sources.RTX),
]

_OPERANDS = [
    Row(REDUCTIONS, c.input_is_not_stored(1),
        "its axes must be stored in the file", _CONSTANT, OPERATOR_TABLE,
        since=AFTER_8, in_rtx=False),
    Row(REDUCTIONS, c.input_is_not_known(1),
        "its axes must be constant", _CONSTANT, sources.RTX, since=ONLY_RTX),
    Row("ReduceLogSum ReduceSum", c.input_is_not_known(1),
        "its axes must be constant", _CONSTANT, PARSER_8, until=AFTER_8, in_rtx=False),
    Row("GroupNormalization", lambda site: site.opset >= 21
        and site.attributes["num_groups"] not in (1, site.extent(1)),
        "it needs a scale and a bias per group, as before opset 21", PREPARE, sources.ENGINES_8_6,
        until=AFTER_8, in_rtx=False),
    Row("InstanceNormalization", lambda site: not (site.is_stored(1) and site.is_stored(2)),
        "its scale and bias must be stored in the file", PREPARE, PARSER_8,
        until=AFTER_8, in_rtx=False),
    Row("RandomNormalLike RandomUniformLike", lambda site: site.is_stored(0),
        "it takes no stored tensor as the input", "use torch.rand or torch.randn with a shape",
        release_notes(10, 11), until=(10, 11), in_rtx=False),
    Row("CumSum", c.input_is_not_stored(1),
        "its axis must be stored in the file", _CONSTANT, release_notes(10, 8),
        until=(10, 8), in_rtx=False),
    Row("Pad", c.has_input(3),
        "it lacks the input axes", "give pads for every axis", PARSER_8,
        until=AFTER_8, in_rtx=False),
    Row("Pad", c.input_is_not_stored(3),
        "its axes must be stored in the file", _CONSTANT, release_notes(10, 4),
        since=AFTER_8, until=(10, 4), in_rtx=False),
    Row("Slice", c.input_is_not_known(3),
        "its axes must be constant", _CONSTANT, release_notes(10, 3), until=(10, 3), in_rtx=False),
    Row("Slice", c.slices_some_axes_unnamed,
        "it needs the axes, unless all are sliced", PREPARE, PARSER_8, until=AFTER_8, in_rtx=False),
    Row("Slice", c.slices_some_axes_unnamed,
        "it needs the axes, unless all are sliced", "give it the input axes", PARSER,
        since=AFTER_8),
    Row("Squeeze Unsqueeze", c.input_is_not_known(1),
        "its axes must be constant", _CONSTANT, OPERATOR_TABLE),
    Row("Squeeze", lambda site: site.input(1) is None and "axes" not in site.attributes
        and c.is_dynamic(site),
        "it cannot tell which dynamic extents are 1", "name the axis to squeeze", PARSER,
        in_rtx=False),
    Row("TopK", c.input_is_not_stored(1),
        "K must be stored in the file", _CONSTANT, sources.PARSER_8_5, until=(8, 6), in_rtx=False),
    Row("OneHot", c.input_is_not_known(1),
        "its depth must be constant", "give num_classes", OPERATOR_TABLE,
        since=AFTER_8, in_rtx=False),
    Row("STFT", lambda site: c.input_is_not_stored(1)(site) or c.input_is_not_stored(2)(site),
        "its step and its window must be stored in the file", "keep the window as a buffer",
        OPERATOR_TABLE),
    Row("Resize", lambda site: "axes" in site.attributes and not site.is_stored(2)
        and site.input(2) is not None,
        "with axes, its scales must be stored in the file", _CONSTANT, OPERATOR_TABLE,
        since=AFTER_8),
    Row(" ".join(c.SHAPE_OPERANDS), c.float_input_in_shape,
        "an extent depends on the elements of {}, and only inputs of integers can decide extents",
        "pass the size as an input of int32, or take it from a tensor's shape", sources.RTX),
    Row("LayerNormalization", c.has_more_outputs,
        "it lacks the outputs Mean and InvStdDev", "compute them with mean and var",
        OPERATOR_TABLE),
    Row("MaxPool", c.has_more_outputs,
        "it lacks the output Indices", "find the maxima with unfold and argmax", OPERATOR_TABLE),
]

_SHAPES = [
    Row("ArgMax ArgMin", lambda site: site.rank() == 1,
        "its input needs two axes or more", PREPARE, PARSER),
    Row("AveragePool Conv ConvTranspose LpPool MaxPool", c.rank_is_not(3, 4, 5),
        "it takes up to three spatial axes, and the input has rank {}", OWN_OP, PARSER),
    Row("DeformConv", c.rank_is_not(3, 4), "it takes no input of rank {}", OWN_OP, OPERATOR_TABLE),
    Row("EyeLike", c.is_dynamic,
        "its input's shape must be fixed", "compare two aranges", OPERATOR_TABLE),
    Row("Gemm", lambda site: {site.rank(0), site.rank(1)} - {2, None},
        "it takes matrices only", "use MatMul", PARSER),
    Row("MatMul", lambda site: site.rank(0) == 1 and (site.rank(1) or 0) > 2
        and site.extent(0, 1) != 1,
        "it cannot multiply a vector by a batch of matrices", "unsqueeze the vector", PARSER_8),
    Row("GridSample", c.rank_is_not(4),
        "it takes no input of rank {}", GRAFT, release_notes(11, 2), until=(11, 2), in_rtx=False),
    Row("GridSample", c.rank_is_not(4, 5),
        "it takes no input of rank {}", "add an axis of extent 1", release_notes(11, 2),
        since=(11, 2)),
    Row("Hardmax", lambda site: site.dims() and not site.extent(site.attributes.get("axis", -1)),
        "the extent of its axis must be fixed", "compare argmax with an arange", OPERATOR_TABLE,
        in_rtx=False),
    Row("If", c.branches_differ_in_rank,
        "its branches give tensors of different ranks",
        "replace squeeze(dim) on a dynamic axis by indexing, or give both branches one rank",
        OPERATOR_TABLE),
    Row("Resize", c.resizes_before_last(3, "linear"),
        "it resizes linearly on the last three axes only", "permute around it", sources.HEADERS),
    Row("Resize", c.both(lambda site: site.is_stored(2), c.resizes_before_last(2, "cubic")),
        "it resizes cubically on the last two axes only", "permute around it", PARSER),
    Row("Scatter ScatterElements", lambda site: site.attributes.get("reduction", "none") == "none"
        and c.has_more_indices_than_data(site),
        "it takes no more indices along an axis than the data has items",
        "pad the data, and slice the result", PARSER),
    Row("STFT", lambda site: site.rank() == 3 and site.extent(2) == 2,
        "it takes real signals only", "transform each part alone", OPERATOR_TABLE),
    Row("TensorScatter", c.rank_is_not(4), "it takes no cache of rank {}",
        "reshape it to four axes", OPERATOR_TABLE),
]

_ATTENTION_FIX = "export at opset 20, where the exporter writes attention with older operators"
_ATTENTION = [
    Row("Attention", lambda site: c.has_more_outputs(site) or site.input(4) is not None,
        "it lacks the cache and the further outputs", _ATTENTION_FIX, OPERATOR_TABLE),
    Row("Attention", c.attribute_is_not("softcap", 0), "it lacks {}", _ATTENTION_FIX,
        OPERATOR_TABLE),
    Row("Attention", c.attribute_is_not("softmax_precision", None), "it lacks {}", _ATTENTION_FIX,
        sources.RTX),
    Row("Attention", c.type_is(Type.FLOAT), "it has no kernel for {}", _ATTENTION_FIX, sources.RTX,
        since=ONLY_RTX),
    Row("Attention", c.rank_is_not(4), "it takes no query of rank {}", _ATTENTION_FIX,
        OPERATOR_TABLE, in_rtx=False),
    Row("Attention", c.has_input(6), "it lacks nonpad_kv_seqlen", _ATTENTION_FIX, OPERATOR_TABLE,
        in_rtx=False),
    Row("Attention", c.both(c.has_input(3), c.attribute_is("is_causal", 1)),
        "it takes a mask or is_causal, not both", "put the causal mask into the mask", sources.RTX),
    Row("Attention", lambda site: len({site.extent(-1, 1), site.extent(-1, 2)} - {None}) == 2,
        "keys and values must have the same head size", _ATTENTION_FIX, sources.RTX),
]

_TYPES = [
    Row("Gemm MatMul PRelu", c.type_is(*_INTEGERS), "it takes no {}", _IN_FLOAT, PARSER),
    Row("Pow", c.type_is(*_INTEGERS),
        "it takes no base of {}", _IN_FLOAT, release_notes(10, 12), until=(10, 12), in_rtx=False),
    Row("Pow", c.type_is(*_INTEGERS, index=1),
        "it takes no exponent of {}", "write the exponent as a float", release_notes(10, 8),
        until=(10, 8), in_rtx=False),
    Row("Relu", c.type_is(Type.INT32), "it takes no {}", _IN_FLOAT, PARSER, since=AFTER_8),
    Row("Relu Sign", c.type_is(*_INTEGERS),
        "it takes no {}", _IN_FLOAT, PARSER_8, until=AFTER_8, in_rtx=False),
    Row("TopK", c.type_is(*_INTEGERS),
        "it takes no {}", _IN_FLOAT, sources.PARSER_8_5, until=(8, 6), in_rtx=False),
    Row("Clip", c.type_is(Type.INT8), "it takes no {}", _IN_FLOAT, PARSER, in_rtx=False),
    Row("Clip", lambda site: site.dtype() == Type.INT8 and not site.is_stored(1),
        "it takes no int8", _IN_FLOAT, sources.RTX, since=ONLY_RTX),
    Row("DepthToSpace GridSample ReduceMax ReduceMin Resize SpaceToDepth", c.type_is(Type.BOOL),
        "it takes no {}", _IN_FLOAT, OPERATOR_TABLE),
    Row("Celu", c.type_is(Type.FLOAT16, Type.BFLOAT16), "it takes no {}", _IN_FLOAT, sources.RTX,
        since=ONLY_RTX),
    Row("Range", c.type_is(Type.FLOAT16, Type.BFLOAT16),
        "it takes no {}", "make the range in fp32, and cast it", PARSER),
]

_SYMMETRIC = "quantise symmetrically to int8"
_QUANTISATION = [
    Row("DequantizeLinear QuantizeLinear", c.both(_is_no_bias, c.input_is_nonzero(2)),
        "its zero point must be 0", _SYMMETRIC, OPERATOR_TABLE),
    Row("DequantizeLinear QuantizeLinear", c.both(_is_no_bias, c.lacks_input(2)),
        "it needs a zero point", "give it an int8 zero point of 0", PARSER_8,
        until=AFTER_8, in_rtx=False),
    Row("DequantizeLinear", c.both(c.type_is(Type.INT4, Type.FLOAT4E2M1), c.has_odd_volume),
        "it takes 4-bit tensors with an even number of elements only", "pad the tensor",
        sources.RTX, since=AFTER_8),
    Row("DequantizeLinear", lambda site: is_stored_bias(site.node),
        "it cannot dequantise int32", PREPARE, OPERATOR_TABLE),
    Row("DequantizeLinear", c.both(_is_no_bias, c.type_is(Type.INT32)),
        "it cannot dequantise {}", "leave biases in float", OPERATOR_TABLE),
]
# fmt: on

ROWS = [*_ATTRIBUTES, *_OPERANDS, *_SHAPES, *_ATTENTION, *_TYPES, *_QUANTISATION]
