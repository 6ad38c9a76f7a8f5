"""More cases for `foreign_nodes.CASES`: NVIDIA's plugins for Caffe and TensorFlow detectors."""

import itertools
import math

import torch
import torch.nn.functional as F
import torchvision
from foreign_nodes import Case, case, crowded
from torch import rand, randn, tensor

LAST_PIXEL, VARIANCES = tensor([0, 0, 1.0, 1]), [0.1, 0.15, 0.2, 0.25]


@case("BatchTilePlugin_TRT")
def batch_tile():
    x = randn(1, 1, 2, 3, 4).repeat(2, 1, 1, 1, 1)
    return Case([randn(2, 3, 1, 1), x], x[:, 0])


@case("CoordConvAC")
def with_coordinates():
    x, line = randn(2, 3, 5, 5), torch.linspace(-1, 1, 5)
    grid = torch.stack(torch.meshgrid(line, line, indexing="ij"))
    return Case([x], torch.cat([x, grid.expand(2, -1, -1, -1)], 1))


@case("FlattenConcat_TRT")
def flatten_and_join():
    inputs = [randn(2, 3, 4, 2), randn(2, 1, 4, 2)]
    return Case(inputs, torch.cat(inputs, 1).view(2, -1, 1, 1), {"axis": 1, "ignoreBatch": 0})


@case("Normalize_TRT", (0, 3), (1, 1), (1, 3))
def l2_norm(is_across, count):
    x, weights = randn(2, 3, 4, 5), 0.5 + rand(count)
    norms = (x.square().sum([1, 2, 3] if is_across else 1, keepdim=True) + 0.25).sqrt()
    attributes = {"acrossSpatial": is_across, "channelShared": int(count == 1), "eps": 0.25}
    attributes |= {"weights": weights.tolist(), "nbWeights": 1}
    scales = 1 / weights if is_across and count > 1 else weights
    return Case([x], x / norms * scales[:, None, None], attributes)


@case("Reorg_TRT")
def reorg():
    x = randn(2, 8, 4, 6)
    parts = [x.view(2, 2, 8, 12)[..., i::2, j::2] for i in range(2) for j in range(2)]
    return Case([x], torch.cat(parts, 1).view(2, 32, 2, 3), {"stride": 2})


@case("Region_TRT")
def region():
    x = randn(2, 2, 8, 3, 4)
    centre, size, objectness, logits = x.split([2, 2, 1, 3], 2)
    y = torch.cat([centre.sigmoid(), size, objectness.sigmoid(), logits.softmax(2)], 2)
    return Case([x.flatten(1, 2)], y.flatten(1, 2), {"num": 2, "coords": 4, "classes": 3})


@case("SpecialSlice_TRT")
def boxes_of_detections():
    return Case([x := randn(2, 5, 6)], x[..., :4])


def box_at(x, y, width, height):
    return tensor([x - width / 2, y - height / 2, x + width / 2, y + height / 2])


def with_variances(boxes):
    return torch.stack([boxes, tensor(VARIANCES).expand_as(boxes)]).view(1, 2, -1, 1)


@case("PriorBox_TRT", 0, 1)
def prior_boxes(is_given):
    extent, step = ((50, 40), (9, 11)) if is_given else ((36, 20), (12, 10))
    sizes = [(8, 8), (12, 12), (16, 4), (4, 16)] if is_given else [(8, 8), (16, 4), (6, 6), (12, 3)]
    boxes = [
        box_at((x + 0.25) * step[0], (y + 0.25) * step[1], *size) / tensor(extent * 2)
        for y, x, size in itertools.product(range(2), range(3), sizes)
    ]
    boxes = torch.stack(boxes).clamp(0, 1) if is_given else torch.stack(boxes)
    attributes = {"minSize": [8.0, 6.0], "aspectRatios": [1.0, 4.0], "variance": VARIANCES}
    attributes |= {"imgW": 0, "imgH": 0, "stepW": 0.0, "stepH": 0.0, "offset": 0.25}
    attributes |= {"flip": is_given, "clip": is_given, "maxSize": torch.zeros(0).numpy()}
    if is_given:
        attributes |= {"minSize": [8.0], "maxSize": [18.0]}
        attributes |= {"imgW": 50, "imgH": 40, "stepW": 9.0, "stepH": 11.0}
    return Case([randn(1, 2, 2, 3), randn(1, 3, 20, 36)], with_variances(boxes), attributes)


@case("GridAnchor_TRT", (3, 3))
@case("GridAnchorRect_TRT", (2, 3))
def grid_anchors(rows, columns):
    first = [(0.1, 0.1), (0.5, 0.125), (0.125, 0.5)]
    last = [(0.64, 0.64), (1.28, 0.32), (0.32, 1.28), (0.8, 0.8)]
    boxes = [
        box_at((x + 0.5) / columns, (y + 0.5) / rows, *size)
        for y, x, size in itertools.product(range(rows), range(columns), first)
    ]
    layers = [boxes, [box_at(0.5, 0.5, *size) for size in last]]
    attributes = {"numLayers": 2, "minSize": 0.25, "maxSize": 0.64, "variance": VARIANCES}
    attributes["aspectRatios"] = [1.0, 4.0, 0.25]
    attributes["featureMapShapes"] = [3, 1] if rows == columns else [rows, columns, 1, 1]
    return Case([randn(1, 3, 1, 1)], [with_variances(torch.stack(x)) for x in layers], attributes)


def moved(anchors, deltas):
    first, second = anchors.chunk(2, -1)
    centres, sizes = (first + second) / 2, second - first
    centres, sizes = centres + deltas[..., :2] * sizes, sizes * deltas[..., 2:].exp()
    return torch.cat([centres - sizes / 2, centres + sizes / 2], -1)


def greedy(boxes, scores, threshold, candidates=None):
    """Returns the indices that NMS keeps."""
    best = scores.argsort(descending=True, stable=True)[:candidates]
    best = best[scores[best] > threshold]
    return best[torchvision.ops.nms(boxes[best], -torch.arange(len(best)).float(), 0.3)].tolist()


def detections(boxes, scores, threshold, labels, candidates=None, per_class=None):
    """From one image's [boxes, classes or 1, 4]: rows (box, class, score, index), best first."""
    rows = [
        [*own[index], label, scores[index, label], index]
        for label in labels
        for own in [boxes[:, label % boxes.shape[1]]]
        for index in greedy(own, scores[:, label], threshold, candidates)[:per_class]
    ]
    return tensor(sorted(rows, key=lambda row: -row[5])).view(-1, 7)


def filled(rows, count, unused=(0, 0, 0, 0, -1, 0, 0)):
    return torch.cat([rows, tensor(unused)[: rows.shape[1]].expand(count, -1)])[:count]


@case("NMS_TRT", (0, 1, 0), (1, 0, 0), (3, 1, 0))
@case("NMSDynamic_TRT", (1, 1, 1), (2, 0, 0))
def ssd(coding, is_shared, is_encoded):
    anchors, logits = crowded(12, 1) / 12, randn(2, 12, 3)
    deltas = randn(2, 12, 1 if is_shared else 3, 4) / 4
    scaled = deltas[..., [1, 0, 3, 2]] if coding == 3 else deltas
    scaled = scaled if is_encoded else scaled * tensor(VARIANCES)
    sides = (anchors[..., 2:] - anchors[..., :2]).repeat(1, 1, 2) if coding == 2 else 1
    boxes = moved(anchors, scaled) if coding % 2 else anchors + scaled * sides
    found = [detections(*x, 0.7, (0, 2), 10) for x in zip(boxes, logits.sigmoid(), strict=True)]
    rows = torch.stack([filled(each, 10) for each in found])
    images = torch.arange(2.0).view(2, 1, 1).expand(2, 10, 1)
    rows = torch.cat([images, rows[..., 4:6], rows[..., :4].clamp(0, 1)], 2)
    counts = tensor([min(len(each), 10) for each in found], dtype=torch.int32)
    attributes = {"shareLocation": is_shared, "varianceEncodedInTarget": is_encoded, "topK": 10}
    attributes |= {"backgroundLabelId": 1, "numClasses": 3, "keepTopK": 10, "codeType": coding}
    attributes |= {"confidenceThreshold": 0.7, "nmsThreshold": 0.3, "inputOrder": [0, 2, 1]}
    attributes |= {"confSigmoid": 1, "isNormalized": 1}
    priors = with_variances(anchors).repeat(2, 1, 1, 1)
    inputs = [deltas.view(2, -1, 1, 1), priors, logits.view(2, -1, 1, 1)]
    return Case(inputs, [rows[:, None], counts.view(2, 1, 1, 1).view(torch.float32)], attributes)


@case("EfficientNMS_Explicit_TF_TRT", (1, 0, (2, 1)), (3, 1, (2, 1)))
@case("EfficientNMS_Implicit_TF_TRT", (1, 1, (2,)))
def combined_nms(per_box, pads, count_shape):
    boxes, scores, limit = crowded(2, 12, per_box) / 10, rand(2, 12, 3), 9 if pads else 10
    found = [detections(*x, 0.7, range(3), per_class=3) for x in zip(boxes, scores, strict=True)]
    rows = torch.stack([filled(each, limit, [0] * 7) for each in found])
    counts = tensor(list(map(len, found)), dtype=torch.int32).view(count_shape)
    kept = rows[..., :4].clamp(0, 1) if pads else rows[..., :4]
    attributes = {"max_output_size_per_class": 3, "max_total_size": 10, "iou_threshold": 0.3}
    attributes |= {"score_threshold": 0.7, "pad_per_class": pads, "clip_boxes": pads}
    return Case([boxes, scores], [counts, kept, rows[..., 5], rows[..., 4].int()], attributes)


@case("EfficientNMS_ONNX_TRT", 1, 3)
def nms_indices(images):
    boxes, scores = crowded(images, 12, 1), rand(images, 12, 2)
    rows = [
        [image, row[4], row[6]]
        for image in range(images)
        for row in detections(boxes[image], scores[image], 0.8, range(2))[:6]
    ]
    attributes = {"max_output_boxes_per_class": 6, "iou_threshold": 0.3, "score_threshold": 0.8}
    wanted = tensor(rows + rows[-1:] * (6 * images - len(rows))).int()
    return Case([boxes[:, :, 0], scores], wanted, attributes | {"center_point_box": 0})


def proposals(deltas, scores, sizes, offset, least_side):
    """For a map of 3 by 4 cells with a stride of 8. Returns 20 boxes of an image of 24 by 32."""
    cells = itertools.product(sizes, range(3), range(4))
    anchors = torch.stack([box_at(8 * x + offset, 8 * y + offset, *size) for size, y, x in cells])
    boxes = moved(anchors, deltas.view(len(sizes), 4, -1).mT.flatten(0, 1))
    boxes = boxes.clamp(min=0).minimum(tensor([31, 23] * 2))
    is_large = (boxes[:, 2:] - boxes[:, :2] > least_side).all(1)
    kept = greedy(boxes + LAST_PIXEL, scores.flatten().where(is_large, -1), -2, 30)
    return filled(boxes[kept], 20)


@case("Proposal")
@case("ProposalDynamic")
def tao_proposals():
    scores, deltas = rand(2, 4, 3, 4), randn(2, 16, 3, 4) / 4
    sizes = [(6, 6), (12, 3), (10, 10), (20, 5)]
    boxes = torch.stack([proposals(*x, sizes, 4, 3) for x in zip(deltas, scores, strict=True)])
    attributes = {"input_height": 24, "input_width": 32, "rpn_stride": 8, "roi_min_size": 3.0}
    attributes |= {"nms_iou_threshold": 0.3, "pre_nms_top_n": 30, "post_nms_top_n": 20}
    attributes |= {"anchor_sizes": [6.0, 10.0], "anchor_ratios": [1.0, 4.0]}
    wanted = (boxes / tensor([31, 23] * 2))[..., [1, 0, 3, 2], None]
    return Case([scores, deltas], wanted, attributes)


@case("RPROI_TRT")
def caffe_proposals():
    scores, deltas, features = rand(2, 8, 3, 4), randn(2, 16, 3, 4) / 4, randn(2, 2, 3, 4)
    sizes = [(11, 6), (22, 12), (8, 8), (16, 16)]
    boxes = [proposals(*x, sizes, 3.5, 5) for x in zip(deltas, scores[:, 4:], strict=True)]
    pooled = torchvision.ops.roi_pool(features, boxes, (2, 3), 0.125).unflatten(0, (2, 20))
    attributes = {"poolingH": 2, "poolingW": 3, "featureStride": 8, "spatialScale": 0.125}
    attributes |= {"preNmsTop": 30, "nmsMaxOut": 20, "iouThreshold": 0.3, "minBoxSize": 3.0}
    attributes |= {"anchorsRatioCount": 2, "anchorsScaleCount": 2}
    attributes |= {"anchorsRatios": [0.5, 1.0], "anchorsScales": [1.0, 2.0]}
    info = tensor([24.0, 32, 2]).repeat(2, 1, 1, 1)
    return Case([scores, deltas, features, info], [torch.stack(boxes)[:, None], pooled], attributes)


IMAGE, STRIDES, DEVIATIONS = (64, 96), (4, 8, 16, 32, 64), tensor([0.1, 0.1, 0.2, 0.2])
LIMITS = tensor(IMAGE * 2) - 1
MASK_RCNN = {"image_size": [3, *IMAGE], "keep_topk": 20, "iou_threshold": 0.3}


def pyramid_anchors(stride, start, shapes):
    cells = itertools.product(*(range(start, side, stride) for side in IMAGE), shapes)
    return torch.stack([box_at(y, x, 8 * stride * h, 8 * stride * w) for y, x, (h, w) in cells])


def moved_in_pixels(anchors, deltas):
    return (moved(anchors + LAST_PIXEL, deltas) - LAST_PIXEL).clamp(min=0).minimum(LIMITS)


@case("ProposalLayer_TRT")
def matterport_proposals():
    shapes = [(2**0.5, 0.5**0.5), (1, 1), (0.5**0.5, 2**0.5)]
    anchors = (torch.cat([pyramid_anchors(x, 0, shapes) for x in STRIDES]) - LAST_PIXEL) / LIMITS
    scores, deltas = rand(2, len(anchors), 2), randn(2, len(anchors), 4)
    boxes = moved(anchors, deltas * DEVIATIONS).clamp(0, 1)
    wanted = [
        filled(x[greedy(x, y, 0, 50)], 20) for x, y in zip(boxes, scores[..., 1], strict=True)
    ]
    inputs = [scores[..., None], deltas[..., None]]
    return Case(inputs, torch.stack(wanted), MASK_RCNN | {"prenms_topk": 50})


@case("MultilevelProposeROI_TRT")
def multilevel_proposals():
    inputs, rows = [], []
    for stride in STRIDES:
        anchors = pyramid_anchors(stride, stride // 2, [(1, 1), (0.7, 1.4), (1.4, 0.7)])
        deltas, scores = randn(len(anchors), 4) / 4, rand(len(anchors), 1)
        rows += [detections(moved_in_pixels(anchors, deltas)[:, None], scores, 0.5, [0], 10)]
        inputs += [deltas[None, ..., None], scores[None, ..., None]]
    rows = torch.cat(rows)
    wanted = filled(rows[rows[:, 5].argsort(descending=True), :4], 20)[None]
    return Case(inputs, wanted, MASK_RCNN | {"prenms_topk": 10, "fg_threshold": 0.5})


@case("DetectionLayer_TRT", True)
@case("GenerateDetection_TRT", False)
def mask_rcnn_detections(is_matterport):
    rois = crowded(2, 30) * (1 / 12 if is_matterport else 6)
    deltas, scores = randn(2, 30, 3, 4), randn(2, 30, 3).softmax(2)
    decode = (lambda *x: moved(*x).clamp(0, 1)) if is_matterport else moved_in_pixels
    boxes = decode(rois[:, :, None], deltas * DEVIATIONS)
    best = scores[..., 0 if is_matterport else 1 :].amax(2, keepdim=True)
    found = [
        detections(*x, 0.35, (1, 2)) for x in zip(boxes, scores * (scores == best), strict=True)
    ]
    inputs = [deltas.view(2, 30, 12, 1, 1), scores.view(2, 30, 3, 1, 1), rois]
    attributes = MASK_RCNN | {"num_classes": 3, "score_threshold": 0.35}
    return Case(inputs, torch.stack([filled(x[:, :6], 20) for x in found]), attributes)


def sampled(image, xs, ys):
    """Bilinear samples of [C, H, W] at each of these rows and columns, which stay inside it."""
    grid = torch.stack(torch.meshgrid(xs, ys, indexing="xy"), -1)
    grid = 2 * grid / (tensor(image.shape[:0:-1]) - 1) - 1
    return F.grid_sample(image[None], grid[None], padding_mode="border", align_corners=True)[0]


def boxes_of_each_level(extent):
    """(x1, y1, x2, y2) for two images, with sides from 3% to 90% of the extent."""
    sides = tensor([0.03, 0.1, 0.15, 0.3, 0.45, 0.9])[:, None] * (0.9 + rand(2, 6, 2) / 10)
    corners = rand(2, 6, 2) * (1 - sides)
    return torch.cat([corners, corners + sides], 2) * extent


@case("PyramidROIAlign_TRT", (2, 0), (1, 2), (0, 2), (-1, 1))
def pyramid_roi_align(transform, ratio):
    maps, rois = [randn(2, 2, side, side) for side in (32, 16, 8, 4)], boxes_of_each_level(1)
    is_legacy, wanted = transform == -1, torch.empty(2, 6, 2, 3, 3)
    for image, index in itertools.product(range(2), range(6)):
        start, end = rois[image, index].chunk(2)
        side = (end - start).prod().sqrt() * (1024 / 224 * 2**0.5 if is_legacy else 4)
        x = maps[min(max(math.ceil(math.log2(side)) + 1, 0), 3)][image]
        start, end = (
            each * (x.shape[1] - is_legacy) - 0.5 * (transform == 2) for each in (start, end)
        )
        counts = [ratio or math.ceil(each / 3) for each in end - start]
        lines = [
            a + (b - a) * (torch.arange(3 * n) + 0.5 * (transform > 0)) / (3 * n - is_legacy)
            for a, b, n in zip(start, end, counts, strict=True)
        ]
        wanted[image, index] = F.avg_pool2d(sampled(x, *lines), counts[::-1])
    attributes = {"pooled_size": 3, "image_size": [128, 128], "fpn_scale": 32}
    attributes |= {"roi_coords_transform": transform, "sampling_ratio": ratio}
    if is_legacy:
        return Case([rois[..., [1, 0, 3, 2]], *maps], wanted, {"pooled_size": 3, "legacy": 1})
    return Case([rois * 128, *maps], wanted, attributes)


@case("MultilevelCropAndResize_TRT")
def multilevel_crop():
    # Smooth maps, since fp16 rounds these boxes by up to a sixteenth of a pixel.
    maps = [F.interpolate(randn(2, 1, 8, 8), 1024 // x, mode="bilinear") for x in STRIDES]
    rois, wanted = boxes_of_each_level(1024), torch.empty(2, 6, 1, 3, 3)
    for image, index in itertools.product(range(2), range(6)):
        start, end = rois[image, index].chunk(2)
        level = min(max(math.ceil(math.log2((end - start).prod().sqrt() / 112)), 0), 4)
        lines = (start + (end - start) * (torch.arange(3)[:, None] + 0.5) / 3) / STRIDES[level]
        wanted[image, index] = sampled(maps[level][image], *lines.T)
    attributes = {"pooled_size": 3, "image_size": [3, 1024, 1024]}
    return Case([rois[..., [1, 0, 3, 2]], *maps], wanted, attributes)
