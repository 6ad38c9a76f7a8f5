"""nms and detection_nms against references, torchvision and shapely, and the nodes replaced."""

import math
import random
import runpy

import onnx
import pytest
import torch
import torchvision
from support import (
    EXAMPLES,
    Lambda,
    graft_and_run,
    op_types,
    plain_session,
    run_session,
    text_model,
    unaligned,
)
from torch.export import Dim
from torchvision.ops import batched_nms, box_convert

import opgraft
from opgraft import _core, ops
from opgraft.bundled.nms.cases import clustered_boxes
from opgraft.pytorch.hosted import HostedOp
from opgraft.pytorch.oracle import exact_outputs


def plain_problem(count, per_cluster=10, ties=False):
    boxes, scores = clustered_boxes(count, per_cluster)[0], torch.randn(count)
    return ((boxes / 16).round(), (2 * scores).round()) if ties else (boxes, scores)


def torchvisions(boxes, scores, threshold):
    return torchvision.ops.nms(boxes.cpu().float(), scores.cpu().float(), threshold).tolist()


@pytest.mark.parametrize("count", [0, 1, 2, 31, 33, 1000, 1024, 1025, 5000])
def test_nms_equals_torchvision(device, dtype, count):
    choice = random.Random(count).choice
    for _ in range(6):
        problem = plain_problem(count, choice([1, 5, 200]), ties=choice([False, True]))
        boxes, scores = (
            problem[0].to(device, choice([dtype, torch.float32])),
            problem[1].to(device, dtype),
        )
        threshold = choice([0, 0.1, 1 / 3, 0.5, 0.7, 1])
        keep = ops.nms(boxes, scores, threshold)
        assert (keep.dtype, keep.tolist()) == (torch.int64, torchvisions(boxes, scores, threshold))


@pytest.mark.parametrize("ties", [False, True])
def test_nms_of_30000_boxes(device, ties):
    boxes, scores = plain_problem(30_000, 3, ties)
    assert ops.nms(boxes.to(device), scores.to(device), 0.4).tolist() == torchvisions(
        boxes, scores, 0.4
    )


def test_a_chain_in_which_each_box_decides_the_next(device):
    left = torch.arange(3000.0, device=device)
    boxes = torch.stack([left, 0 * left, left + 4, 0 * left + 1], 1)
    assert ops.nms(boxes, -left, 0.5).tolist() == list(range(0, 3000, 2))


def test_nan_and_inverted_boxes(device):
    boxes, scores = plain_problem(300, 30)
    scores[::7], scores[1], scores[2], boxes[3::11, 2], boxes[4::9] = (
        math.nan,
        math.inf,
        -math.inf,
        math.nan,
        boxes[4::9].flip(1),
    )
    keep = ops.nms(boxes.to(device), scores.to(device), 0.3).tolist()
    assert keep == ops.nms.reference(boxes, scores, iou_threshold=0.3)[0].tolist()
    assert keep[0] == 0
    assert {*range(3, 300, 11)} <= {*keep}
    count, *_, indices = ops.detection_nms(boxes[None].to(device), scores[None, :, None].to(device))
    assert not scores[indices[0, :count].cpu()].isnan().any()


def detection_problem(images, size, classes, numbers=4, per_class=False, ties=False):
    boxes = clustered_boxes(images * size * (classes if per_class else 1), 12 * images)[0] / 4
    if numbers == 5:
        sides = boxes[:, 2:] - boxes[:, :2]
        boxes = torch.cat([boxes[:, :2] + sides / 2, sides, 0.3 * torch.randn(len(boxes), 1)], 1)
    scores = torch.rand(images, size, classes)
    boxes = boxes.view(images, size, *[classes] * per_class, numbers)
    return boxes, (scores * 8).round() / 8 if ties else scores


def check(found, boxes, scores, **attributes):
    expected = exact_outputs(ops.detection_nms, [boxes.cpu(), scores.cpu()], attributes)
    types = [torch.int32, boxes.dtype, scores.dtype, torch.int32, torch.int32]
    for ours, theirs, kind in zip(found, expected, types, strict=True):
        torch.testing.assert_close(ours.cpu(), theirs.to(kind), rtol=0, atol=0, msg=str(attributes))


def random_attributes(choice):
    flags = ("class_agnostic", "best_class_only", "center_boxes")
    return {name: choice([False, False, True]) for name in flags} | {
        "score_threshold": choice([-1, 0.25, 0.9, 2]),
        "iou_threshold": choice([0, 0.3, 0.6]),
        "max_detections": choice([0, 1, 20, 100, -1]),
        "background_class": choice([-1, -1, 0, 2]),
        "candidates_per_class": choice([-1, -1, 0, 7]),
    }


def test_random_detections(device):
    choice = random.Random(0).choice
    for _ in range(150):
        sizes = [choice(x) for x in ([1, 3], [0, 1, 9, 40], [1, 3, 8], [4, 4, 5])]
        boxes, scores = detection_problem(*sizes, choice([False, True]), choice([False, True]))
        dtype = choice([torch.float32, torch.float16, torch.bfloat16])
        boxes, scores = boxes.to(device, choice([dtype, torch.float32])), scores.to(device, dtype)
        attributes, scores = random_attributes(choice), choice([scores, unaligned(scores)])
        check(ops.detection_nms(boxes, scores, **attributes), boxes, scores, **attributes)


# More candidates than a CUDA block sorts at once.
LARGE = {
    "most_are_never_reached": ((2, 2001, 9), {"max_detections": 300}),
    "all_are_reached": (
        (2, 2001, 3),
        {"max_detections": -1, "class_agnostic": True, "iou_threshold": 0.2},
    ),
    "tied": ((1, 1504, 4, 4, False, True), {"max_detections": 2000, "iou_threshold": 0.1}),
    "quota": (
        (1, 3000, 2),
        {"max_detections": -1, "candidates_per_class": 1500, "iou_threshold": 0.1},
    ),
    "rotated": ((1, 700, 2, 5), {"max_detections": 400, "iou_threshold": 0.1}),
}


@pytest.mark.parametrize("name", LARGE)
def test_large_detections(launch, name):
    sizes, attributes = LARGE[name]
    boxes, scores = (x.to(launch.device) for x in detection_problem(*sizes))
    check(launch(ops.detection_nms, boxes, scores, **attributes), boxes, scores, **attributes)


@pytest.mark.parametrize("ties", [False, True])
def test_detections_among_30000_boxes_equal_torchvisions(device, ties):
    boxes, scores = plain_problem(30_000, 100, ties)
    inputs = boxes[None].to(device), scores[None, :, None].to(device)
    count, *_, indices = ops.detection_nms(*inputs, score_threshold=-math.inf, max_detections=-1)
    assert indices[0, :count].tolist() == torchvisions(boxes, scores, 0.5)


def test_rotated_iou_equals_shapelys(device):
    shapely = pytest.importorskip("shapely")
    pairs = torch.rand(400, 2, 5) * torch.tensor([4, 4, 5, 5, 7]) + torch.tensor(
        [900, 0, 0.1, 0.1, -3]
    )
    pairs[:40, 1] = pairs[:40, 0]  # Identical, and then the same but for a turn.
    pairs[20:40, 1, 4] += math.pi * torch.arange(20) / 2
    pairs[40:80, 1, 2:] = pairs[40:80, 0, 2:]  # Touching along a side, and then sharing two.
    direction = torch.stack([pairs[40:80, 0, 4].cos(), pairs[40:80, 0, 4].sin()], 1)
    pairs[40:80, 1, :2] = pairs[40:80, 0, :2] + direction * pairs[40:80, 0, 2:3] / (
        1 + torch.arange(40)[:, None] // 20
    )
    pairs[80:100, 0, 2] = pairs[90:110, 1, 3] = 0

    def polygon(x, y, width, height, angle):
        upright = shapely.box(x - width / 2, y - height / 2, x + width / 2, y + height / 2)
        return shapely.affinity.rotate(upright, angle, (x, y), use_radians=True)

    def iou(a, b):
        common = shapely.intersection(a, b, grid_size=1e-9).area if a.area * b.area > 1e-9 else 0
        return common and common / (a.area + b.area - common)

    exact = torch.tensor([iou(polygon(*a), polygon(*b)) for a, b in pairs.tolist()])
    scores = torch.tensor([[[0.9], [0.8]]], device=device)
    for pair, wanted in zip(pairs.to(device), exact.tolist(), strict=True):
        for margin in [1e-5] + [-1e-5] * (wanted > 1e-5):
            count, *_ = ops.detection_nms(pair[None], scores, iou_threshold=wanted + margin)
            assert count.item() == (2 if margin > 0 else 1), (pair, wanted)


@pytest.mark.parametrize(
    ("boxes", "attributes", "message"),
    [
        ((2, 5, 6), {}, "boxes must be"),
        ((2, 4, 4), {}, "boxes must be"),
        ((2, 5, 2, 4), {}, "boxes must be"),
        ((2, 5, 4), {"iou_threshold": -0.1}, "iou_threshold must be at least 0"),
        ((2, 5, 4), {"score_threshold": math.nan}, "score_threshold must be a number"),
        ((2, 5, 4), {"max_detections": -2}, "max_detections must be"),
    ],
)
def test_refusals(boxes, attributes, message):
    with pytest.raises(opgraft.Error, match=message):
        ops.detection_nms(torch.ones(boxes), torch.ones(2, 5, 3), **attributes)


@pytest.mark.nvcc
@pytest.mark.parametrize("op", [ops.nms, ops.detection_nms], ids=str)
def test_memory_grows_as_the_boxes_do(op):
    def workspace(size):
        shapes = [(size, 4), (size,)] if op is ops.nms else [(1, size, 4), (1, size, 80)]
        inputs = [_core.HostInput(1, shape, shape, shape, False, False) for shape in shapes]
        return _core.Layer(
            _core.find_creator(str(op.library_path), op.name.qualified, ""), [], inputs
        ).workspace_size

    assert 0 < workspace(32_000) <= 10 * workspace(3200) <= 100 * workspace(320)


def test_opcheck(device):
    torch.library.opcheck(torch.ops.opgraft.nms.default, [x.to(device) for x in plain_problem(20)])
    inputs = [x.to(device) for x in detection_problem(2, 9, 3)]
    torch.library.opcheck(torch.ops.opgraft.detection_nms.default, inputs)


def test_the_standard_form_of_detections(cli, tmp_path):
    choice, path = random.Random(1).choice, tmp_path / "m.onnx"
    for _ in range(12):
        attributes, per_class = random_attributes(choice), choice([False, True])
        model = Lambda(lambda *x, attributes=attributes: ops.detection_nms(*x, **attributes))
        axes = {"boxes": [0, 1], "scores": [0, 1]}
        example = detection_problem(2, 9, 3, 4, per_class)
        torch.onnx.export(
            model, example, path, input_names=list(axes), dynamic_axes=axes, dynamo=False
        )
        assert cli("lower", path, "-o", path)[0] == 0
        inputs = detection_problem(3, 40, 3, 4, per_class, ties=True)
        check(run_session(opgraft.session(path), *inputs), *inputs, **attributes)


def test_nms_into_roi_align_with_boxes_and_without(cli, tmp_path):
    def pipeline(x, boxes, scores, nms=ops.nms, roi_align=ops.roi_align):
        keep = nms(boxes, scores, 0.5)
        return keep + 2**40, roi_align(x, [boxes[keep]], 7, 1 / 64)

    x, size, path = torch.randn(1, 3, 10, 10), Dim("size"), tmp_path / "m.onnx"
    opgraft.export(Lambda(pipeline), (x, *plain_problem(9)), path, (({}, {0: size}, {0: size}),))
    assert {"nms", "roi_align"} <= set(op_types(path))
    cli("lower", path, "-o", lowered := tmp_path / "lowered.onnx")
    for session in map(opgraft.session, (path, lowered)):
        for count in (5, 0, 5):
            inputs = (x, *plain_problem(count, 2))
            expected = pipeline(*inputs, torchvision.ops.nms, torchvision.ops.roi_align)
            torch.testing.assert_close(run_session(session, *inputs), expected)


@pytest.mark.gpu
def test_contexts_of_two_sizes_in_four_threads():
    from concurrent.futures import ThreadPoolExecutor

    problems = [[x.cuda() for x in plain_problem(count)] for count in (16, 4096) * 2]
    plugins = [HostedOp(ops.nms, [problem]) for problem in problems]
    torch.cuda.synchronize()

    def run(plugin, problem):
        with torch.cuda.stream(torch.cuda.Stream()):
            return {tuple(plugin(*problem)[0].tolist()) for _ in range(20)}

    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(run, plugins, problems))
    assert found == [{tuple(torchvisions(*problem, 0.5))} for problem in problems]


@pytest.mark.gpu
def test_detections_through_the_plugin_interface(dtype):
    calls = [
        [x.to("cuda", dtype) for x in detection_problem(n, size, 3)]
        for n, size in [(3, 700), (1, 2), (2, 33)]
    ]
    calls[2][1][0] = 0  # An image with no candidate, after one with many.
    plugin = HostedOp(ops.detection_nms, calls)
    for inputs in calls:
        check(plugin(*inputs), *inputs)


FLOAT, INT32 = onnx.TensorProto.FLOAT, onnx.TensorProto.INT32


def detections(boxes, scores, threshold, most):
    """By torchvision, from boxes [B, C, 4]: the boxes, scores, classes and indices."""
    index, label = (scores > threshold).nonzero().unbind(1)
    keep = batched_nms(boxes[index, label], scores[index, label], label, 0.4)[:most]
    return (
        boxes[index, label][keep],
        scores[index, label][keep],
        label[keep].int(),
        index[keep].int(),
    )


def padded(tensor, rows, value=0):
    return torch.cat([tensor, tensor.new_full((rows - len(tensor), *tensor.shape[1:]), value)])


def head(per_class=1):
    scores = torch.rand(2, 30, 3) * torch.tensor([1, 0.55])[:, None, None]
    return clustered_boxes(60 * per_class, 20)[0].view(2, 30, per_class, 4) / 600, scores


@pytest.mark.parametrize("form", ["corners", "centres", "anchors", "logits"])
def test_efficient_nms(cli, tmp_path, form):
    boxes, scores = head()
    centres, anchors = box_convert(boxes[:, :, 0], "xyxy", "cxcywh"), torch.rand(1, 30, 4) + 0.5
    shifts, growths = (centres[..., :2] - anchors[..., :2]), (centres / anchors)[..., 2:].log()
    inputs = {
        "corners": [boxes[..., [2, 1, 0, 3]], scores],
        "centres": [centres, scores],
        "anchors": [torch.cat([shifts / anchors[..., 2:], growths], 2), scores, anchors],
        "logits": [boxes[:, :, 0], scores.logit()],
    }[form]
    (count, *found), _ = graft_and_run(
        cli,
        tmp_path / "m.onnx",
        "EfficientNMS_TRT",
        "TRT",
        inputs,
        [INT32, FLOAT, FLOAT, INT32],
        score_threshold=0.5,
        iou_threshold=0.4,
        max_output_boxes=12,
        background_class=1,
        score_activation=int(form == "logits"),
        box_coding=int(form in ("centres", "anchors")),
    )
    scores[..., 1] = 0
    for image in range(2):
        expected = detections(boxes[image].expand(-1, 3, -1), scores[image], 0.5, 12)
        assert count[image].tolist() == [len(expected[0])]
        torch.testing.assert_close([x[image] for x in found], [padded(x, 12) for x in expected[:3]])
    assert count.dtype == torch.int32
    assert 0 < count[1] < 12


BATCHED = {"score_threshold": 0.5, "iou_threshold": 0.4, "keep_topk": 12, "background_label_id": -1}


@pytest.mark.parametrize("per_class", [1, 3])
def test_mmdeploys_batched_nms(cli, tmp_path, per_class):
    boxes, scores = head(per_class)
    node = (
        tmp_path / "m.onnx",
        "TRTBatchedNMS",
        "mmdeploy",
        [boxes, scores],
        [FLOAT, INT32, INT32],
    )
    found, _ = graft_and_run(cli, *node, topk=6, return_index=1, **BATCHED)
    scores[scores < scores.topk(6, dim=1).values[:, -1:]] = 0
    for image in range(2):
        kept, best, labels, index = detections(
            boxes[image].expand(-1, 3, -1), scores[image], 0.5, 12
        )
        index = index + 30 * labels * (per_class > 1)
        expected = [padded(torch.cat([kept.clamp(0, 1), best[:, None]], 1), 12)]
        expected += [padded(each, 12, -1) for each in (labels, index)]
        torch.testing.assert_close([each[image] for each in found], expected)


def test_mmdeploys_rotated_nms(cli, tmp_path):
    boxes = torch.tensor([[[[9, 9, 8, 2, 0.0]], [[9, 9, 2, 8, 1.5]], [[9, 9, 8, 2, 1.5]]]])
    inputs = [boxes, torch.tensor([[[0.9], [0.8], [0.7]]])]
    node = (tmp_path / "m.onnx", "TRTBatchedRotatedNMS", "mmdeploy", inputs, [FLOAT, INT32])
    (rows, labels), _ = graft_and_run(cli, *node, clip_boxes=0, **BATCHED)
    expected = torch.tensor([[9, 9, 8, 2, 0, 0.9], [9, 9, 8, 2, 1.5, 0.7]])
    torch.testing.assert_close(rows[0], padded(expected, 12))
    assert labels.tolist() == [[0, 0] + [-1] * 10]


def test_standard_nms_equals_onnx_runtimes(cli, tmp_path):
    choice, path = random.Random(0).choice, tmp_path / "m.onnx"
    for _ in range(20):
        most, classes = choice([0, 2, 99, 10**9, 2**63 - 1]), choice([1, 3])
        images, threshold = choice([1, 2]), choice(["", ", score"])
        graph = f"""g (float[{images}, b, 4] boxes, float[{images}, {classes}, b] scores)
            => (int64[?, 3] y)
            <int64[1] most = {{{most}}}, float[1] iou = {{0.4}}, float[1] score = {{0.5}}> {{
            y = NonMaxSuppression <center_point_box = {choice([0, 0, 1])}>
                (boxes, scores, most, iou{threshold}) }}"""
        original = plain_session(text_model(path, graph, choice([11, 20])))
        cli("graft", path, "-o", path)
        assert "NonMaxSuppression" not in op_types(path)
        for size in (30, 0):
            inputs = (
                head()[0][:images, :size, 0, choice([[0, 1, 2, 3], [2, 1, 0, 3]])],
                torch.rand(images, classes, size),
            )
            assert torch.equal(
                run_session(opgraft.session(path), *inputs), run_session(original, *inputs)
            )


def test_a_threshold_that_is_an_input_stays(cli, tmp_path):
    graph = """g (float[1, b, 4] x, float[1, 1, b] s, int64[1] most) => (int64[?, 3] y) {
        y = NonMaxSuppression(x, s, most) }"""
    [decision] = cli("graft", text_model(path := tmp_path / "m.onnx", graph), "-o", path)[1][
        "nodes"
    ]
    assert (decision["grafted"], "only at run time" in decision["why"]) == (False, True)


def test_the_yolo_example(tmp_path, monkeypatch):
    graph = "g (float[n, 84, 8400] x) => (float[n, 84, 8400] y) { y = Relu(x) }"
    source, target = text_model(tmp_path / "yolo.onnx", graph), tmp_path / "nms.onnx"
    monkeypatch.setattr("sys.argv", ["yolo_nms.py", str(source), str(target)])
    runpy.run_path(EXAMPLES / "yolo_nms.py", run_name="__main__")
    onnx.checker.check_model(target, full_check=True)

    centres = box_convert(clustered_boxes(8400, 50)[0], "xyxy", "cxcywh").relu()
    scores = torch.rand(8400, 80) * (torch.rand(8400, 80) < 0.005)
    best = scores * (scores == scores.amax(1, keepdim=True))
    index, label = (best > 0.25).nonzero().unbind(1)
    corners = box_convert(centres, "cxcywh", "xyxy")[index]
    keep = batched_nms(corners, best[index, label], label, 0.45)[:100]
    for session in (opgraft.session(target), plain_session(target)):
        count, boxes, _, classes, _ = run_session(session, torch.cat([centres, scores], 1).T[None])
        assert (count.tolist(), classes[0].tolist()) == ([100], label[keep].tolist())
        torch.testing.assert_close(boxes[0], corners[keep])
