"""The sizes and the number formats that TensorRT's layers stop at."""

import math

import onnx_ir as ir

from opgraft.graph.tensorrt.support import conditions as c
from opgraft.graph.tensorrt.support.alternatives import GRAFT
from opgraft.graph.tensorrt.support.row import AFTER_8, Row
from opgraft.graph.tensorrt.support.site import Site
from opgraft.graph.tensorrt.support.sources import HEADERS, OPERATOR_TABLE, PARSER, PARSER_8, RTX
from opgraft.graph.tensorrt.top_k import MAX_K, grows_past_limit
from opgraft.graph.tensorrt.types8 import overflows_int32

Type = ir.DataType
MAX_CANDIDATES = 5000
MAX_RANK = 8
MAX_WINDOW = 99_999
_TAKE_UINT8 = ("Cast", "CastLike", "Equal", "Identity", "QuantizeLinear", "Shape", "Size")
_SMALLER_K = "select fewer, or select in rounds and mask what has been taken"


def _grows_past_max_k(site: Site) -> bool:
    extent = site.extent(site.attributes.get("axis", -1))
    return grows_past_limit(site.input(1), extent, site.inference)


def _may_pass_max_k(site: Site) -> bool:
    extent = site.extent(site.attributes.get("axis", -1))
    is_bounded = c.top_k(site) is not None or (extent is not None and extent <= MAX_K)
    return not is_bounded and not _grows_past_max_k(site)


def _holds_inner_uint8(site: Site) -> bool:
    [output] = site.node.outputs
    return site.inference[output].dtype == Type.UINT8 and not output.is_graph_output()


def _computes_on_uint8(site: Site) -> bool:
    """The parser widens stored uint8 tensors, so those do not count."""
    passes_through = site.node.op_type in _TAKE_UINT8
    return not passes_through and any(
        site.dtype(index) == Type.UINT8 and not site.is_stored(index) and not _is_quantised(x)
        for index, x in enumerate(site.node.inputs)
    )


def _is_quantised(value: ir.Value | None) -> bool:
    producer = None if value is None else value.producer()
    return producer is not None and producer.op_type == "QuantizeLinear"


def _enters_float64(site: Site) -> bool:
    """True where a Cast makes it or an input brings it, and not for every node after that."""
    if site.node.op_type == "Cast":
        return bool(site.attributes.get("to") == Type.DOUBLE != site.dtype())
    inputs = (x for x in site.node.inputs if x is not None and x.producer() is None)
    return any(site.inference[x].dtype == Type.DOUBLE for x in inputs)


# fmt: off
ROWS = [
    Row("TopK", lambda site: (k := c.top_k(site) or 0) > MAX_K and k,
        f"K is {{}}, and it takes at most {MAX_K}", _SMALLER_K, HEADERS, "limit",
        has_bundled_op=True),
    Row("TopK", _grows_past_max_k,
        f"K is dynamic, and the engine fails above {MAX_K}", _SMALLER_K, HEADERS, "risk",
        has_bundled_op=True),
    Row("TopK", _may_pass_max_k,
        f"K is computed, and the engine fails above {MAX_K}", _SMALLER_K, HEADERS, "risk"),
    Row("NonMaxSuppression", lambda site: (n := c.nms_candidates(site) or 0) > MAX_CANDIDATES and n,
        f"an image has {{}} candidates, and it silently keeps only the best {MAX_CANDIDATES}",
        GRAFT, HEADERS, "limit"),
    Row("NonMaxSuppression", lambda site: c.nms_candidates(site) is None,
        f"of more than {MAX_CANDIDATES} candidates in an image, it silently keeps only the best",
        GRAFT, HEADERS, "risk"),
    Row("AveragePool MaxPool",
        lambda site: (n := math.prod(site.attributes.get("kernel_shape", ()))) > MAX_WINDOW and n,
        f"its window has {{}} elements, and it takes at most {MAX_WINDOW}",
        "pool one axis at a time, or reduce over the axes", RTX, "limit"),
    Row("", lambda site: (rank := c.largest_rank(site)) > MAX_RANK and rank,
        f"its output has {{}} axes, and a tensor has at most {MAX_RANK}",
        "merge neighbouring axes", HEADERS, "limit"),
    Row("", lambda site: (count := c.largest_volume(site)) >= 2**31 and count,
        "its output has {} elements, and a tensor has fewer than 2^31",
        "split the batch", HEADERS, "limit", until=AFTER_8, in_rtx=False),
    Row("", lambda site: site.node.op_type != "Slice"
        and any(map(overflows_int32, site.node.inputs)),
        "it has no int64, and a constant does not fit int32", "use smaller numbers", PARSER_8,
        "limit", until=AFTER_8, in_rtx=False),
    Row("Cast CastLike Identity", _holds_inner_uint8,
        "it has uint8 only for the model's inputs and outputs", "use bool or int32", PARSER),
    Row("", _computes_on_uint8,
        "it can only cast uint8", "cast the input to float first", OPERATOR_TABLE),
    Row("", _enters_float64,
        "it computes float64 in fp32", "check that fp32 is enough", OPERATOR_TABLE, "risk"),
]
# fmt: on
