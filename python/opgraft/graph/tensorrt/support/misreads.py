"""The nodes that TensorRT's parser accepts, and turns into layers that compute something else."""

from dataclasses import replace

import onnx_ir as ir

from opgraft.graph.tensorrt.support import conditions as c
from opgraft.graph.tensorrt.support import sources
from opgraft.graph.tensorrt.support.alternatives import GRAFT, OWN_OP
from opgraft.graph.tensorrt.support.refusals import REDUCTIONS
from opgraft.graph.tensorrt.support.row import AFTER_8, PREPARE, Row
from opgraft.graph.tensorrt.support.sources import OPERATOR_TABLE, PARSER, PARSER_8, release_notes

Type = ir.DataType
_NEWER_REDUCTIONS = REDUCTIONS.replace("ReduceLogSum ", "").replace("ReduceSum ", "")

# fmt: off
_ALWAYS_WRONG = [
    Row("GridSample", c.attribute_is("mode", "linear", "cubic"),
        "it reads {} as nearest", PREPARE, sources.PARSER_TO_11, "misread",
        until=(11, 2), in_rtx=False),
    Row("RoiAlign", c.lacks_attribute("sampling_ratio"),
        "it takes 1 for an absent sampling_ratio, where ONNX has 0", PREPARE, sources.PARSER_TO_11,
        "misread"),
    Row("Trilu", c.lacks_attribute("upper"),
        "it takes 0 for an absent upper, where ONNX has 1", PREPARE, PARSER, "misread"),
    Row("GRU LSTM RNN", c.attribute_is_not("layout", 0),
        "it ignores {}", "put the sequence axis first, and transpose around it", PARSER, "misread"),
    Row("Loop", c.scans_until_condition,
        "it gives a scan output the length of the trip count, wherever the loop ends",
        "run a fixed number of steps, and mask the late ones", OPERATOR_TABLE, "misread"),
    Row("GroupNormalization", lambda site: site.opset >= 21,
        "it reads scale and bias per group, as before opset 21", "export at opset 20",
        release_notes(10, 9), "misread", since=AFTER_8, until=(10, 9), in_rtx=False),
    Row("AveragePool MaxPool", c.has_window_in_padding,
        "with ceil_mode it keeps a last window that starts in the padding",
        "slice the last row and column off", sources.ENGINES_8_6, "misread", since=AFTER_8),
    Row("QuantizeLinear", lambda site: site.inference[site.node.outputs[0]].dtype == Type.UINT8,
        "it quantises to int8 in place of uint8", "quantise symmetrically to int8", sources.RTX,
        "misread"),
    Row("", c.has_attribute_after(24),
        "it knows opsets up to 24, and ignores {}", "export at an older opset", OPERATOR_TABLE,
        "misread", since=AFTER_8),
]

_WRONG_IN_8 = [
    Row(_NEWER_REDUCTIONS, lambda site: (axes := site.values(1)) is not None and axes.size,
        "it ignores the input axes, and reduces all", PREPARE, PARSER_8, "misread"),
    Row(_NEWER_REDUCTIONS, c.input_is_not_known(1),
        "it ignores the input axes, and reduces all", "make the axes constant", PARSER_8,
        "misread"),
    Row("ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceSumSquare", c.reduces_no_axis,
        "it lacks noop_with_empty_axes=1", "leave the reduction out", PARSER_8, "misread"),
    Row("ReduceMax ReduceMean ReduceMin ReduceProd", c.reduces_no_axis,
        "it ignores noop_with_empty_axes=1", PREPARE, PARSER_8, "misread"),
    Row("Shape", lambda site: site.attributes.get("start") or "end" in site.attributes,
        "it ignores start and end", PREPARE, PARSER_8, "misread"),
    Row("Constant", lambda site: {"value_int", "value_ints"} & site.attributes.keys(),
        "it reads value_int and value_ints as floats", PREPARE, PARSER_8, "misread"),
    Row("Split", c.splits_unevenly,
        "it drops the remainder of an uneven split", PREPARE, PARSER_8, "misread"),
    Row("ScatterElements ScatterND", c.attribute_is_not("reduction", "none"),
        "it ignores {}, and overwrites", OWN_OP, PARSER_8, "misread", has_bundled_op=True),
    Row("TopK", c.type_is(Type.INT32, Type.INT64),
        "it ranks integers in fp32, which is exact up to 2^24", "keep the integers below that",
        PARSER_8, "risk", has_bundled_op=True),
    Row("Resize", c.attribute_is_not("antialias", 0), "it ignores {}", GRAFT, PARSER_8, "misread"),
    Row("Resize", c.attribute_is_not("keep_aspect_ratio_policy", "stretch"),
        "it ignores {}", "compute the sizes in the model", PARSER_8, "misread"),
    Row("Resize", lambda site: "axes" in site.attributes,
        "it ignores the attribute axes", "give a size or scale for each axis", PARSER_8, "misread"),
    Row("Cast DequantizeLinear QuantizeLinear", c.has_attribute_after(17),
        "it ignores {}", "export at opset 17", PARSER_8, "misread"),
    Row("LpPool", c.attribute_is_not("ceil_mode", 0),
        "it ignores {}", "pad the input", PARSER_8, "misread"),
    Row("AveragePool MaxPool", c.has_window_in_padding,
        "with ceil_mode it keeps a last window that starts in the padding", PREPARE,
        sources.ENGINES_8_6, "misread"),
    Row("AveragePool", lambda site: site.attributes.get("ceil_mode")
        and site.attributes.get("count_include_pad"),
        "with ceil_mode it also counts what lies beyond the padding", PREPARE, sources.ENGINES_8_6,
        "misread"),
    Row("GroupNormalization", c.attribute_is("num_groups", 1),
        "with {} it normalises each channel alone", PREPARE, PARSER_8, "misread"),
    Row("Mod", c.type_is(Type.INT32, Type.INT64),
        "it computes in fp32, which is exact up to 2^24", PREPARE, sources.ENGINES_8_6, "risk"),
    Row("InstanceNormalization", c.type_is(Type.FLOAT16),
        "it reads fp16 weights as fp32", PREPARE, PARSER_8, "misread"),
]

_WRONG_AT_TIMES = [
    Row("Resize", c.rounds_scaled_extent,
        "if a scaled extent is rounded, it samples by the ratio of extents, not by the scale",
        "give a size, or recompute_scale_factor=True", sources.HEADERS, "risk"),
    Row("RandomNormal RandomNormalLike RandomUniform RandomUniformLike",
        lambda site: "seed" in site.attributes,
        "it ignores the seed", "pass the random numbers as an input", OPERATOR_TABLE, "risk"),
]

# `prepare` rewrites these for TensorRT 8. For later versions the fix is an edit.
_WRONG_AT_EXTREMES = [
    Row("Trilu", c.is_floating,
        "it takes x * 0 for zero, so an infinity that is masked out gives NaN",
        "use torch.where with a mask of bools", PARSER, "risk", in_rtx=False),
    Row("LogSoftmax", c.always,
        "it takes the logarithm of a softmax, which may underflow to -inf",
        "subtract the maximum and then the logarithm of the sum", PARSER, "risk"),
    Row("ReduceLogSumExp", c.always,
        "it does not subtract the maximum first, so large inputs overflow",
        "subtract the maximum before it, and add it after", PARSER, "risk", in_rtx=False),
    Row("NonMaxSuppression", c.lacks_input(4),
        "without a score threshold it drops the boxes whose score is not positive",
        "make the scores positive", PARSER, "risk"),
]
# fmt: on

ROWS = [
    *_ALWAYS_WRONG,
    *_WRONG_AT_TIMES,
    *(replace(row, until=AFTER_8, in_rtx=False) for row in _WRONG_IN_8),
    *(replace(row, until=AFTER_8, in_rtx=False, fix=PREPARE) for row in _WRONG_AT_EXTREMES),
    *(replace(row, since=AFTER_8) for row in _WRONG_AT_EXTREMES),
]
