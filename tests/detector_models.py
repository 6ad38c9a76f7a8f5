"""torchvision's detectors and a YOLO, tiny and with random weights."""

import torch
from torch.nn import functional
from torchvision.models import detection
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.ops import Conv2dNormActivation, MultiScaleRoIAlign, box_convert, nms

SIZE = (64, 96)
CHANNELS = 8


class Pyramid(torch.nn.Module):
    out_channels = CHANNELS

    def __init__(self):
        super().__init__()
        self.levels = torch.nn.ModuleList(torch.nn.Conv2d(3, CHANNELS, n, n) for n in (8, 16))

    def forward(self, image):
        return {str(index): level(image) for index, level in enumerate(self.levels)}


def _common():
    return {"backbone": Pyramid(), "min_size": SIZE[0], "max_size": SIZE[1]}


def _anchors():
    return AnchorGenerator(((16,), (40,)), ((0.5, 2.0),) * 2)


def _pooler(size):
    return MultiScaleRoIAlign(["0", "1"], size, 2, canonical_scale=28)


def _two_stages():
    return {
        **_common(),
        "rpn_anchor_generator": _anchors(),
        "rpn_pre_nms_top_n_test": 30,
        "rpn_post_nms_top_n_test": 40,
        "rpn_nms_thresh": 0.3,
        "box_roi_pool": _pooler(2),
        "box_head": detection.faster_rcnn.TwoMLPHead(CHANNELS * 4, 16),
        "box_predictor": detection.faster_rcnn.FastRCNNPredictor(16, 3),
        "box_score_thresh": 0.33,
        "box_detections_per_img": 50,
    }


def faster_rcnn():
    return detection.FasterRCNN(**_two_stages())


def mask_rcnn():
    return detection.MaskRCNN(
        **_two_stages(),
        mask_roi_pool=_pooler(3),
        mask_head=detection.mask_rcnn.MaskRCNNHeads(CHANNELS, [CHANNELS], 1),
        mask_predictor=detection.mask_rcnn.MaskRCNNPredictor(CHANNELS, CHANNELS, 3),
    )


def retinanet():
    model = detection.RetinaNet(
        **_common(), num_classes=3, anchor_generator=_anchors(), score_thresh=0.5,
        topk_candidates=30, detections_per_img=50,
    )  # fmt: skip
    for head in (model.head.classification_head, model.head.regression_head):
        head.conv = torch.nn.Identity()
    return model


def _unit(inputs, outputs=CHANNELS, size=1, stride=1):
    return Conv2dNormActivation(inputs, outputs, size, stride, activation_layer=torch.nn.SiLU)


class YoloV8(torch.nn.Module):
    """One of each of its kinds of block, its head of distributions over distances, and NMS."""

    BINS, CLASSES, LIMIT = 4, 3, 60

    def __init__(self):
        super().__init__()
        self.stem, self.down = _unit(3, size=9, stride=8), _unit(CHANNELS, size=3, stride=2)
        self.bottleneck = _unit(CHANNELS // 2, CHANNELS // 2, 3)
        self.join, self.pooled = _unit(CHANNELS * 3 // 2), _unit(CHANNELS * 3)
        self.neck = _unit(CHANNELS * 2)
        self.head = torch.nn.Conv2d(CHANNELS, 4 * self.BINS + self.CLASSES, 1, bias=False)

    def levels(self, image):
        first, second = self.stem(image * 20 - 10).chunk(2, 1)
        fine = self.join(torch.cat([first, second, second + self.bottleneck(second)], 1))
        pools = [self.down(fine)]
        for _ in range(2):
            pools.append(functional.max_pool2d(pools[-1], 5, 1, 2))
        coarse = self.pooled(torch.cat(pools, 1))
        enlarged = functional.interpolate(coarse, scale_factor=2)
        return {8: self.neck(torch.cat([enlarged, fine], 1)), 16: coarse}

    def decoded(self, level, stride):
        cells = torch.meshgrid(*(torch.arange(n) + 0.5 for n in level.shape[:1:-1]), indexing="xy")
        centres = torch.stack(cells, -1).flatten(0, 1)
        bins, logits = (self.head(level) * 20)[0].flatten(1).T.split(4 * self.BINS, 1)
        distances = (bins.unflatten(1, (4, -1)).softmax(2) * torch.arange(self.BINS)).sum(2)
        before, after = distances.chunk(2, 1)
        boxes = torch.cat([centres + (after - before) / 2, before + after], 1) * stride
        return torch.cat([boxes, logits.sigmoid()], 1)

    def forward(self, image):
        """Returns LIMIT rows of a box, a score and a class, of which the last ones are zeros."""
        anchors = torch.cat([self.decoded(x, stride) for stride, x in self.levels(image).items()])
        scores, classes = anchors[:, 4:].max(1)
        boxes = box_convert(anchors[:, :4], "cxcywh", "xyxy")
        rows = torch.cat([boxes, scores[:, None], classes[:, None]], 1)[scores > 0.6]
        apart = rows[:, :4] + rows[:, 5:] * 2 * torch._shape_as_tensor(image).max()
        rows = rows[nms(apart, rows[:, 4], 0.45)[: self.LIMIT]]
        return functional.pad(rows, (0, 0, 0, self.LIMIT - rows.shape[0]))


def prepared(make):
    """With torchvision's own initial weights, all scores would nearly tie."""
    model = make().eval().requires_grad_(False)
    for module in model.modules():
        if isinstance(module, torch.nn.Conv2d):
            module.reset_parameters()
    return model
