"""What the detection ops stand in for, with the outputs, types and padding of the originals."""

import random
import runpy

import onnx
import onnx_ir as ir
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
)
from torchvision.ops import batched_nms, box_convert

import opgraft
from opgraft import ops
from opgraft.bundled.nms.cases import clustered_boxes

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


SIZES = {"output_height": 2, "output_width": 3}


def test_roi_align_nodes(cli, tmp_path):
    x, path = torch.randn(2, 3, 20, 20), tmp_path / "m.onnx"
    rois = torch.tensor([[1, 2.2, 3.1, 17.7, 30.3], [0, 9.4, 1.2, 11.9, 8.1]])
    expected = torchvision.ops.roi_align(x, rois, (2, 3), 0.5, aligned=True)
    for op_type, domain, inputs in [
        ("MMCVRoiAlign", "mmcv", [x, rois]),
        ("ROIAlign_TRT", "", [x, rois[:, 1:], rois[:, 0].int()]),
    ]:
        y, _ = graft_and_run(cli, path, op_type, domain, inputs, spatial_scale=0.5, **SIZES)
        torch.testing.assert_close(y, expected)

    turned = torch.cat([rois, torch.tensor([[0.3], [-1]])], 1)
    y, _ = graft_and_run(
        cli, path, "MMCVRoIAlignRotated", "mmdeploy", [x, turned], clockwise=1, **SIZES
    )
    torch.testing.assert_close(y, ops.roi_align_rotated(x, turned, (2, 3), clockwise=True))

    maps = [x, torch.randn(2, 3, 10, 10)]
    options = {"featmap_strides": [2.0, 4.0], "finest_scale": 8, "pool_mode": 1, **SIZES}
    y, _ = graft_and_run(cli, path, "MMCVMultiLevelRoiAlign", "mmdeploy", [rois, *maps], **options)
    levels = [torchvision.ops.roi_align(maps[i], rois, (2, 3), 0.5 / 2**i, 2) for i in (0, 1)]
    torch.testing.assert_close(y, torch.stack([levels[1][0], levels[0][1]]))


def test_torchvisions_calls():
    def pipeline(x, boxes, scores):
        keep = batched_nms(boxes, scores, torch.arange(len(boxes)) % 2, 0.5)
        return torchvision.ops.roi_align(x, [boxes[keep]], 3, 1 / 64, aligned=True)

    args = (torch.randn(1, 3, 10, 10), clustered_boxes(40, 10)[0], torch.rand(40))
    grafted = opgraft.graft(Lambda(pipeline), args)
    assert {x.op for x in grafted.graft_report if x.grafted} == {
        "opgraft::nms",
        "opgraft::roi_align",
    }
    torch.testing.assert_close(grafted(*args), pipeline(*args))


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


def test_mask_r_cnn(cli, tmp_path):
    from torchvision.models.detection import MaskRCNN, backbone_utils

    model = MaskRCNN(
        backbone_utils.resnet_fpn_backbone(backbone_name="resnet18", weights=None),
        num_classes=3,
        min_size=96,
        max_size=128,
        rpn_post_nms_top_n_test=20,
        box_detections_per_img=5,
        box_score_thresh=0.0,
    ).eval()
    original, grafted = tmp_path / "m.onnx", tmp_path / "grafted.onnx"
    torch.onnx.export(
        model, ([image := torch.rand(3, 96, 128)],), original, opset_version=17, dynamo=False
    )
    cli("graft", original, "-o", grafted, "--target", "onnxruntime")
    kinds = {node.op_type for node in ir.load(grafted).graph.all_nodes()}
    assert kinds & {"NonMaxSuppression", "RoiAlign", "nms", "roi_align"} == {"nms", "roi_align"}
    assert len(run_session(opgraft.session(grafted), image)[0]) == 5
    report = opgraft.verify(grafted, [image], original=original)
    assert report.passed, str(report)
