"""nms against torchvision, and detection_nms against the reference, torchvision and shapely."""

import math
import random

import pytest
import torch
import torchvision
from support import Lambda, op_types, run_session, unaligned
from torch.export import Dim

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
