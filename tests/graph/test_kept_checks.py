"""A grafted node fails where the original failed, and agrees with it at the edges."""

import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper
from pass_checks import apply, assert_same, results
from support import Lambda, op_types, text_model

import opgraft
from opgraft.bundled.ms_deform_attn.cases import per_level_form

INF = np.inf
BOXES = np.float32([[[0, 0, 1, 1], [5, 5, 6, 6], [0, 0, 1, 1.1]]])


def noise(*shape):
    return np.random.default_rng(0).random(shape, np.float32)


def write(path, op_type, feeds, constants=(), fixed=None, opset=20, **attributes):
    """Writes one node. Its fed inputs have dynamic extents, except as `fixed` gives them."""
    inputs = [
        helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(x.dtype), (fixed or {}).get(name, [None] * x.ndim)
        )
        for name, x in feeds.items()
    ]
    names = ["" if x is None else f"c{index}" for index, x in enumerate(constants)]
    weights = [numpy_helper.from_array(x, n) for x, n in zip(constants, names, strict=True) if n]
    node = helper.make_node(op_type, [*feeds, *names], ["y"], **attributes)
    y = helper.make_tensor_value_info("y", 7 if op_type == "NonMaxSuppression" else 1, None)
    graph = helper.make_graph([node], "g", inputs, [y], weights)
    imports = [helper.make_opsetid("", opset)]
    onnx.save(helper.make_model(graph, opset_imports=imports, ir_version=10), path)


def nms(boxes=BOXES, scores=((3, 2, 1),), limit=9, iou=0.5, **rest):
    scores = scores if isinstance(scores, np.ndarray) else np.float32([scores])
    constants = [np.int64([limit]), np.float32([iou])]
    return "NonMaxSuppression", {"boxes": boxes, "scores": scores}, {"constants": constants, **rest}


def one_list(**rest):
    return nms(limit=2**40, fixed={"scores": [1, 1, None]}, **rest)


def roi_align(image=0, **rest):
    feeds = {"x": noise(2, 2, 5, 6), "rois": np.float32([[0, 0, 3, 3]]), "i": np.int64([image])}
    return "RoiAlign", feeds, rest


def deform_conv(channels=4, offsets=8, **rest):
    feeds = {"x": noise(1, 4, 4, 4), "w": noise(2, channels, 2, 2), "o": noise(1, offsets, 3, 3)}
    return "DeformConv", feeds, rest


def resize(*scales, sizes=None, **rest):
    constants = [
        None,
        np.float32(scales) if scales else None,
        *([np.int64(sizes)] if sizes else []),
    ]
    return "Resize", {"x": noise(1, 1, 4, 4)}, {"constants": constants, "mode": "linear", **rest}


FAILING = {
    "nms of other batches": nms(noise(2, 3, 4), noise(3, 1, 2)),
    "nms of five numbers": nms(noise(1, 3, 5)),
    "nms above an IoU of 1": nms(iou=1.5),
    "nms of an unknown box format": nms(center_point_box=2),
    "one list of a batch": one_list(boxes=noise(3, 1, 4)),
    "one list of five numbers": one_list(boxes=noise(1, 3, 5)),
    "a box past the batch": roi_align(2),
    "a box before the batch": roi_align(-1),
    "a negative sampling ratio": roi_align(sampling_ratio=-1),
    "more groups than stated": deform_conv(channels=2),
    "more groups than stated, with fixed weights": deform_conv(2, fixed={"w": [2, 2, 2, 2]}),
    "fewer groups than stated": deform_conv(group=2),
    "more offset groups than stated": deform_conv(offsets=16),
    "another kernel shape": deform_conv(kernel_shape=[3, 3]),
    "one stride": deform_conv(strides=[1]),
    "scales and sizes": resize(1, 1, 2, 2, sizes=[1, 1, 3, 3]),
    "a size of 0": resize(sizes=[1, 1, 0, 3]),
    "an axis twice": resize(2, 3, axes=[2, 2]),
}


def optimized_results(path, feeds):
    """With graph optimisations. On the CPU, since the CUDA provider's own nodes differ at edges."""
    return opgraft.session(path, providers=["CPUExecutionProvider"]).run(None, feeds)


@pytest.mark.parametrize("name", FAILING)
def test_what_failed_still_fails(tmp_path, name):
    op_type, feeds, rest = FAILING[name]
    write(path := tmp_path / "m.onnx", op_type, feeds, **rest)
    try:
        results(path, feeds)
        pytest.skip("this ONNX Runtime does not make the check")
    except opgraft.Error:
        pass
    for step in ("graft", "fold", "lower"):
        apply(step, path, path)
        with pytest.raises(opgraft.Error):
            results(path, feeds)
        with pytest.raises(Exception, match="ONNXRuntimeError"):
            optimized_results(path, feeds)


TIES = np.float32(np.random.default_rng(0).integers(-12, 12, (1, 9, 9, 2)) / 4)
REFLECTED = {"mode": "nearest", "padding_mode": "reflection"}
# Each has the case, and whether it is grafted.
EDGES = {
    "a score of -inf": (nms(scores=[(1, -INF, -INF)]), True),
    "the lowest score": (nms(scores=[(1, np.finfo(np.float32).min, 0)]), True),
    "one list with -inf": (one_list(scores=[(1, -INF, 0)]), True),
    "no classes": (nms(scores=noise(1, 0, 3)), True),
    "no classes, of fixed boxes": (
        nms(scores=noise(1, 0, 3), fixed={"boxes": [1, 3, 4], "scores": [1, None, 3]}),
        True,
    ),
    "no boxes": (nms(noise(2, 0, 4), noise(2, 2, 0)), True),
    "no images": (nms(noise(0, 3, 4), noise(0, 2, 3)), True),
    "the last image": (roi_align(1), True),
    "a scale that keeps the length": (resize(1, 1, 1.125, 1.125), False),
    "one of two scales keeps it": (resize(1, 1, 1.125, 2), True),
    "and with antialiasing": (resize(1, 1, 1.125, 2, antialias=1), False),
    "a small scale of a fixed length": (resize(1, 1, 1.25, 1, fixed={"x": [1, 1, 4, 4]}), True),
    "reflected ties": (("GridSample", {"x": noise(1, 1, 4, 4), "g": TIES}, REFLECTED), False),
}


@pytest.mark.parametrize("name", EDGES)
def test_edge_results_stay_the_same(tmp_path, name):
    (op_type, feeds, rest), is_grafted = EDGES[name]
    write(path := tmp_path / "m.onnx", op_type, feeds, **rest)
    expected = results(path, feeds)
    for step in ("graft", "lower"):
        assert apply(step, path, path) == is_grafted
        assert_same(results(path, feeds), expected)
        assert_same(optimized_results(path, feeds), expected)


@pytest.mark.ort_cuda
@pytest.mark.parametrize("name", [name for name, (_, is_grafted) in EDGES.items() if is_grafted])
def test_the_cuda_kernels_give_the_same_edge_results(tmp_path, name):
    (op_type, feeds, rest), _ = EDGES[name]
    write(path := tmp_path / "m.onnx", op_type, feeds, **rest)
    expected = results(path, feeds)
    assert apply("graft", path, path)
    assert_same(opgraft.session(path).run(None, feeds), expected)


@pytest.mark.parametrize(
    "node",
    [
        'grid_sample<mode = "nearest", padding_mode = "reflection">(x, grid)',
        """interpolate<mode = "linear", scale_factor = [1.125, 1.125],
            coordinate_transformation_mode = "half_pixel">(x)""",
    ],
    ids=["reflected ties", "a scale that keeps the length"],
)
def test_lowering_keeps_the_ops_result_where_onnx_runtime_differs(tmp_path, node):
    graph = (
        f"g (float[1, 1, 4, 4] x, float[1, 9, 9, 2] grid) => (float[] y) {{ y = opgraft.{node} }}"
    )
    path = text_model(tmp_path / "m.onnx", graph, domains=["opgraft"])
    expected = results(path, feeds := {"x": noise(1, 1, 4, 4), "grid": TIES})
    assert apply("lower", path, path)
    assert_same(results(path, feeds), expected)


@pytest.mark.parametrize(("op_type", "width"), [("TRTBatchedNMS", 5), ("TRTBatchedRotatedNMS", 4)])
def test_upright_and_rotated_boxes_are_not_mistaken(tmp_path, op_type, width):
    graph = f"""g (float[1, 3, 1, n] boxes, float[1, 3, 1] scores) => (float[] a, int32[] b) {{
        a, b = mmdeploy.{op_type}<keep_topk = 2>(boxes, scores) }}"""
    path = text_model(tmp_path / "m.onnx", graph, domains=["mmdeploy"])
    assert apply("graft", path, path)
    results(path, {"boxes": noise(1, 3, 1, 9 - width), "scores": noise(1, 3, 1)})
    with pytest.raises(opgraft.Error):
        results(path, {"boxes": noise(1, 3, 1, width), "scores": noise(1, 3, 1)})


@pytest.mark.parametrize("pixels", [19, 21, 40])
def test_attention_with_frozen_levels_fails_at_another_size(tmp_path, pixels):
    model = Lambda(lambda value, *rest: per_level_form(value, [(4, 4), (2, 2)], *rest))
    feeds = {"v": noise(1, 20, 2, 8), "at": noise(1, 5, 2, 2, 3, 2), "w": noise(1, 5, 2, 2, 3)}
    torch.onnx.export(
        model,
        tuple(map(torch.tensor, feeds.values())),
        path := tmp_path / "m.onnx",
        input_names=list(feeds),
        dynamic_axes={"v": {1: "pixels"}},
        dynamo=False,
    )
    expected = results(path, feeds)
    for step in (None, "graft", "fold", "lower"):
        if step:
            apply(step, path, path)
        assert ("ms_deform_attn" in op_types(path)) == (step in ("graft", "fold"))
        assert_same(results(path, feeds), expected)
        with pytest.raises(opgraft.Error):
            results(path, {**feeds, "v": noise(1, pixels, 2, 8)})
