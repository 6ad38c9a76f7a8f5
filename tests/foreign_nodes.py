"""Other projects' custom nodes, each with inputs and its result by plain PyTorch or loops."""

import itertools
import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import torchvision
from torch import rand, randint, randn
from torchvision.transforms.functional import InterpolationMode, rotate

from opgraft import ops

CASES = {}


class Case(NamedTuple):
    inputs: list[torch.Tensor]
    outputs: Any
    attributes: Any = None


def case(node, *variants):
    """Registers a function that gives a `Case` of the node "domain::type" for each variant."""

    def register(function):
        for each in variants or [()]:
            arguments = each if isinstance(each, tuple) else (each,)
            CASES["-".join([node, *map(str, arguments)])] = node, function, arguments
        return function

    return register


@case("mmdeploy::Mark")
def marker():
    return Case([x := randn(2, 3)], x, {"func": "detector"})


@case("mmdeploy::Gelu")
def gelu():
    return Case([x := randn(2, 3)], F.gelu(x))


@case("mmdeploy::LayerNorm")
def layer_norm():
    x, scale, bias = randn(2, 3, 4), randn(3, 4), randn(3, 4)
    return Case([x, scale, bias], F.layer_norm(x, (3, 4), scale, bias, 0.5), {"epsilon": 0.5})


@case("mmdeploy::GatherTopk", (2,), (2, 4), (2, 4, 3))
def gather_topk(batch, *row):
    data, indices = randn(batch, 7, *row), randint(7, (batch, 3))
    return Case([data, indices], data[torch.arange(batch)[:, None], indices])


@case("mmdeploy::GridPriorsTRT")
def grid_priors():
    anchors = randn(2, 4)
    cells = itertools.product(range(0, 24, 8), range(0, 20, 4))
    wanted = torch.cat([anchors + torch.tensor([x, y, x, y]) for y, x in cells])
    return Case([anchors, randn(3), randn(5)], wanted, {"stride_h": 8, "stride_w": 4})


@case("mmdeploy::ScaledDotProductAttentionTRT", False, True)
def attention_with_weights(is_masked):
    query, key, value, mask = randn(2, 3, 4), randn(2, 5, 4), randn(2, 5, 6), randn(1, 3, 5)
    weights = (query @ key.mT / 2 + mask * is_masked).softmax(-1)
    return Case([query, key, value, mask][: 3 + is_masked], [weights @ value, weights])


@case("QKVTRT")
@case("QKVTRT2")
def attention():
    inputs = [randn(2, 3, 4), randn(2, 5, 4), randn(2, 5, 4)]
    return Case(inputs, F.scaled_dot_product_attention(*inputs))


@case("mmdeploy::TRTInstanceNormalization")
@case("MMCVInstanceNormalization")
def instance_norm():
    x, scale, bias = randn(2, 3, 9), randn(3), randn(3)
    wanted = F.instance_norm(x, weight=scale, bias=bias, eps=0.25)
    return Case([x, scale, bias], wanted, {"epsilon": 0.25})


@case("InstanceNormalization_TRT")
def instance_norm_with_attributes():
    x, scale, bias = randn(2, 3, 4, 5), randn(3), randn(3)
    attributes = {"scales": scale.numpy(), "bias": bias.tolist(), "relu": 1, "alpha": 0.25}
    return Case([x], F.leaky_relu(F.instance_norm(x, weight=scale, bias=bias), 0.25), attributes)


@case("trt.plugins::GroupNormalizationPlugin")
def group_norm():
    x, scale, bias = randn(2, 6, 4, 5), randn(6), randn(6)
    wanted = F.group_norm(x, 3, scale, bias, 0.25)
    return Case([x, scale, bias], wanted, {"num_groups": 3, "eps": 0.25})


@case("LayerNorm")
def nvidias_layer_norm():
    x, scale, bias = randn(2, 3, 4), randn(4), randn(4)
    return Case([x, scale, bias], F.layer_norm(x, (4,), scale, bias), {"axis": 2})


@case("GroupNorm", 0, 1)
def diffusion_group_norm(has_swish):
    x, scale, bias = randn(2, 64, 2, 3), randn(64), randn(64)
    y = F.group_norm(x, 32, scale, bias, 0.25)
    attributes = {"epsilon": 0.25, "bSwish": has_swish}
    return Case([x, scale, bias], F.silu(y) if has_swish else y, attributes)


@case("SplitGeLU")
def gated_gelu():
    return Case([x := randn(2, 3, 8)], x[..., :4] * F.gelu(x[..., 4:]))


@case("SeqLen2Spatial")
def tokens_to_image():
    x, bias, residual, image = randn(2, 6, 4), randn(4), randn(2, 6, 4), randn(2, 4, 2, 3)
    wanted = (x + bias + residual).view(2, 2, 3, 4).permute(0, 3, 1, 2)
    return Case([x, bias, residual, image], wanted)


def attend(*tensors):
    return F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in tensors)).transpose(1, 2)


@case("fMHA_V2")
def self_attention():
    return Case([x := randn(2, 5, 2, 3, 4)], attend(*x.unbind(3)))


@case("fMHCA")
def cross_attention():
    query, packed = randn(2, 5, 3, 4), randn(2, 7, 3, 2, 4)
    return Case([query, packed], attend(query, *packed.unbind(3)))


@case("CustomQKVToContextPluginDynamic", 0, 1)
def bert_attention(has_mask):
    x, lengths = randn(5, 2, 24, 1, 1), torch.tensor([[5 - 2 * has_mask], [5]], dtype=torch.int32)
    images = zip(*x.view(5, 2, 1, 2, 3, 4).movedim(0, 2).unbind(4), lengths, strict=True)
    wanted = torch.cat([attend(q, k[:, :n], v[:, :n]) for q, k, v, n in images]).transpose(0, 1)
    attributes = {"hidden_size": 8, "num_heads": 2, "has_mask": has_mask}
    return Case([x, lengths][: 1 + has_mask], wanted.reshape(5, 2, 8, 1, 1), attributes)


@case("CustomSkipLayerNormPluginDynamic")
def skip_layer_norm():
    x, skip, (gamma, beta, bias) = randn(3, 2, 6), randn(3, 2, 6), randn(3, 6)
    tensors = x, skip, F.layer_norm(x + skip + bias, (6,), gamma, beta, 0)
    *inputs, wanted = (each[..., None, None] for each in tensors)
    return Case(
        inputs, wanted, {"gamma": gamma.numpy(), "beta": beta.numpy(), "bias": bias.numpy()}
    )


@case("CustomFCPluginDynamic")
def fully_connected():
    x, weights = randn(3, 2, 4), randn(4, 5)
    attributes = {"W": weights.numpy(), "out_dims": 5}
    return Case([x[..., None, None]], (x @ weights)[..., None, None], attributes)


@case("ResizeNearest_TRT")
def nearest_upsampling():
    return Case([x := randn(2, 3, 4, 5)], F.interpolate(x, scale_factor=3), {"scale": 3.0})


@case("CropAndResizeDynamic", (3, 4), (1, 2))
def crop_and_resize(height, width):
    x = randn(2, 3, 5, 6)
    boxes = torch.tensor([[0, 0, 1, 1], [0.25, -0.5, 0.75, 0.75], [1, 0.5, 0.25, 1.25]])
    wanted = torch.zeros(2, 3, 3, height, width)
    for (box, (y1, x1, y2, x2)), i, j in itertools.product(
        enumerate(boxes.tolist()), range(height), range(width)
    ):
        row = 4 * (y1 + (y2 - y1) * (i / (height - 1) if height > 1 else 0.5))
        column = 5 * (x1 + (x2 - x1) * j / (width - 1))
        if 0 <= row <= 4 and 0 <= column <= 5:
            rows = x[:, :, math.floor(row)].lerp(x[:, :, math.ceil(row)], row % 1)
            left, right = rows[..., math.floor(column)], rows[..., math.ceil(column)]
            wanted[:, box, :, i, j] = left.lerp(right, column % 1)
    return Case([x, boxes.repeat(2, 1, 1)], wanted, {"crop_height": height, "crop_width": width})


@case("Clip_TRT")
def clip():
    return Case([x := randn(9)], x.clamp(-0.5, 1), {"clipMin": -0.5, "clipMax": 1})


@case("LReLU_TRT")
def leaky_relu():
    return Case([x := randn(9)], F.leaky_relu(x, 0.25), {"negSlope": 0.25})


@case("CustomGeluPluginDynamic", (), (1, 1))
def biased_gelu(*trailing):
    x, bias = randn(2, 3, 4, *trailing), randn(4, *trailing)
    return Case([x], F.gelu(x + bias, approximate="tanh"), {"bias": bias.numpy(), "type_id": 0})


@case("mmcv::cummax", (0, 1), (-1, 9), (1, 4))
def cummax(axis, length):
    x = randint(4, (length,) * 3).float()
    return Case([x], x.cummax(axis), {"dim": axis})


@case("mmcv::cummin")
def cummin():
    return Case([x := randint(4, (3, 17)).float()], x.cummin(1), {"dim": 1})


@case("mmcv::MMCVCornerPool", 0, 1, 2, 3)
def corner_pool(mode):
    x, axis = randn(2, 2, 5, 9), 2 + mode // 2
    wanted = x.cummax(axis)[0] if mode % 2 else x.flip(axis).cummax(axis)[0].flip(axis)
    return Case([x], wanted, {"mode": mode})


@case("mmcv::MMCVCARAFE", (3, 2, 2), (1, 1, 3))
@case("mmcv::MMCVCARAFENaive", (5, 1, 2))
def carafe(size, groups, scale):
    x, masks = randn(2, 4, 3, 5), randn(2, groups * size**2, 3 * scale, 5 * scale)
    around = F.unfold(x, size, padding=size // 2).view(2, groups, -1, size**2, 3, 5)
    around = around.repeat_interleave(scale, 4).repeat_interleave(scale, 5)
    wanted = (around * masks.unflatten(1, (groups, 1, -1))).sum(3).flatten(1, 2)
    attributes = {"kernel_size": size, "group_size": groups, "scale_factor": float(scale)}
    return Case([x, masks], wanted, attributes)


@case("mmcv::MMCVMaskedConv2d")
def masked_convolution():
    x, mask, weight, bias = randn(1, 2, 4, 5), randn(1, 4, 5), randn(3, 2, 3, 3), randn(3)
    wanted = F.conv2d(x, weight, bias, padding=1) * (mask > 0)
    return Case([x, mask, weight, bias], wanted, {"padding": 1, "stride": 1})


@case("InverseTRT", 1, 3, 4)
def inverse(size):
    x = torch.stack([4 * torch.eye(size)[torch.randperm(size)] for _ in range(6)])
    x[1:] += rand(5, size, size)  # The first has zeros on its diagonal.
    return Case([x := x.view(2, 3, size, size)], x.inverse())


@case("mmdeploy::bev_pool_v2", ("out", 1), ("output", 1), ("output", 2))
@case("BEVPoolV2TRT2", ("out", 1))
def bev_pool(prefix, layers):
    depth, features = rand(2, 2, 1, 2), rand(2, 1, 2, 3)
    ranks = torch.tensor([[0, 3, 5, 7], [0, 1, 3, 3], [1, 1, 4, 6 * layers - 1]], dtype=torch.int32)
    intervals = torch.tensor([[0, 2, 3], [2, 1, 1]], dtype=torch.int32)
    points = depth.view(-1, 1)[ranks[0]] * features.view(-1, 3)[ranks[1]]
    wanted = torch.zeros(6 * layers, 3).index_add(0, ranks[2], points).view(1, layers, 2, 3, 3)
    attributes = {f"{prefix}_height": 2, f"{prefix}_width": 3}
    attributes |= {"output_z": layers} if prefix == "output" else {}
    wanted = wanted[:, 0] if layers == 1 else wanted.movedim(4, 1)
    return Case([depth, features, *ranks, *intervals], wanted, attributes)


@case("GridSample3D", "renamed", "numbered")
def grid_sample_3d(form):
    x, grid = randn(1, 2, 3, 4, 5), randn(1, 2, 3, 4, 3)
    attributes = {"mode": "nearest", "padding_mode": "border"}
    wanted = F.grid_sample(x, grid, align_corners=True, **attributes)
    attributes = attributes if form == "renamed" else {"interpolation_mode": 1, "padding_mode": 1}
    return Case([x, grid], wanted, {"align_corners": 1, **attributes})


@case("GridSampler2DTRT", (4, 5))
@case("GridSampler3DTRT2", (3, 4, 5))
def scaled_grid(*extents):
    x, grid = randn(2, 3, *extents), 8 * randn(2, len(extents), *extents[::-1])
    wanted = F.grid_sample(x, grid.movedim(1, -1) / 10, padding_mode="border", align_corners=False)
    return Case([x, grid], wanted, {"interpolation_mode": 0, "padding_mode": 1, "align_corners": 0})


@case("RotateTRT", 0)
@case("RotateTRT2", 1)
def rotation(number):
    x, mode = randn(2, 6, 9), [InterpolationMode.BILINEAR, InterpolationMode.NEAREST][number]
    wanted = rotate(x, 33, mode, center=[3.25, 2.5])
    return Case(
        [x, torch.tensor(33.0), torch.tensor([3.25, 2.5])], wanted, {"interpolation": number}
    )


@case("ModulatedDeformableConv2dTRT")
def deformable_convolution():
    x, offset, mask, weight = (
        randn(1, 2, 5, 5),
        randn(1, 18, 3, 3),
        rand(1, 9, 3, 3),
        randn(3, 2, 3, 3),
    )
    wanted = torchvision.ops.deform_conv2d(x, offset, weight, stride=2, padding=1, mask=mask)
    attributes = {
        "stride": [2],
        "padding": 1,
        "dilation": [1, 1],
        "groups": [1],
        "deform_groups": 1,
    }
    return Case([x, offset, mask, weight], wanted, attributes)


@case("MultiScaleDeformableAttnTRT", 1, 2)
def attention_with_anchors(anchors):
    value, sizes = randn(2, 18, 2, 4), torch.tensor([[3, 4], [2, 3]], dtype=torch.int32)
    references, offsets, logits = rand(2, 5, 1, 2 * anchors), randn(2, 5, 2, 16), randn(2, 5, 2, 8)
    wanted, levels = torch.zeros(2, 5, 2, 4), value.split([12, 6], 1)
    for head, level, point in itertools.product(range(2), range(2), range(4)):
        image = levels[level][:, :, head].mT.unflatten(2, sizes[level].tolist())
        offset = offsets.view(2, 5, 2, 2, 4, 2)[:, :, head, level, point] / sizes[level].flip(0)
        at = references.view(2, 5, anchors, 2)[:, :, point % anchors] + offset
        taps = F.grid_sample(image, 2 * at[:, None] - 1, align_corners=False)[:, :, 0].mT
        wanted[:, :, head] += taps * logits.softmax(-1)[:, :, head, 4 * level + point, None]
    return Case([value, sizes, references, offsets, logits], wanted)


def sample(image, x, y):
    """As RoIAlign does, from an image [C, H, W]."""
    box = torch.tensor([[x, y, x, y]]) + 0.5
    return torchvision.ops.roi_align(image[None], [box], 1, 1, 1, aligned=True).flatten()


@case("mmcv::MMCVBorderAlign")
def border_align():
    x, corners = randn(2, 8, 3, 4), 6 * rand(2, 12, 2) - 2
    boxes, wanted = torch.cat([corners, corners + 3 * rand(2, 12, 2)], 2), torch.empty(2, 2, 12, 4)
    for image, box, side in itertools.product(range(2), range(12), range(4)):
        left, top, right, bottom = boxes[image, box].tolist()
        across, down = torch.linspace(left, right, 4), torch.linspace(top, bottom, 4)
        xs, ys = [
            (across, [top] * 4),
            ([left] * 4, down),
            (across, [bottom] * 4),
            ([right] * 4, down),
        ][side]
        samples = [sample(x[image].chunk(4)[side], *at) for at in zip(xs, ys, strict=True)]
        wanted[image, :, box, side] = torch.stack(samples).amax(0)
    return Case([x, boxes], wanted, {"pool_size": 3})


@case("mmcv::MMCVRotatedFeatureAlign", 1, 5)
def rotated_feature_align(points):
    x, boxes = randn(2, 2, 3, 4), 8 * rand(2, 3, 4, 5)
    wanted = x.clone()
    for image, row, column in itertools.product(range(2), range(3), range(4)):
        y0, x0, width, height, angle = boxes[image, row, column].tolist()
        for u, v in [(0, 0), (1, 1), (-1, 1), (-1, -1), (1, -1)][:points]:
            turned = complex(u * width, v * height) / 2 * complex(math.cos(angle), math.sin(angle))
            at = (complex(x0, y0) + turned) / 2
            wanted[image, :, row, column] += sample(x[image], at.real, at.imag)
    return Case([x, boxes], wanted, {"spatial_scale": 0.5, "points": points})


@case("mmcv::MMCVDeformRoIPool", (False, 0), (True, 0), (True, 2))
def deformable_roi_pool(has_offsets, ratio):
    x, offsets = randn(2, 3, 8, 9), randn(2, 2, 2, 3) * has_offsets
    rois, wanted = torch.tensor([[1, 1, 2, 14.5, 11], [0, 3, 0, 8, 7]]), torch.empty(2, 3, 2, 3)
    for index, row, column in itertools.product(range(2), range(2), range(3)):
        roi = rois[[index]]
        roi[0, 1:] += (0.25 * (roi[0, 3:] - roi[0, 1:3]) * offsets[index, :, row, column]).repeat(2)
        pooled = torchvision.ops.roi_align(x, roi, (2, 3), 0.5, ratio, aligned=True)
        wanted[index, :, row, column] = pooled[0, :, row, column]
    attributes = {"pooled_height": 2, "pooled_width": 3, "spatial_scale": 0.5, "gamma": 0.25}
    inputs = [x, rois, offsets][: 2 + has_offsets]
    return Case(inputs, wanted, {**attributes, "sampling_ratio": float(ratio)})


@case("mmdeploy::MMCVMultiLevelRotatedRoiAlign")
def multilevel_rotated():
    maps = [randn(2, 3, size, size) for size in (16, 8, 4)]
    sizes = torch.tensor([[0.5, 3], [4, 4], [6, 6], [6, 7], [30, 9], [90, 90]])
    rois = torch.cat([randint(2, (6, 1)), 32 * rand(6, 2), sizes, randn(6, 1)], 1)
    wanted = []
    for roi, level in zip(rois.clone(), [0, 0, 1, 1, 2, 2], strict=True):
        roi[3:5] = (1.5 * roi[3:5]).clamp(min=2 << level)
        options = {"spatial_scale": 0.5 / 2**level, "sampling_ratio": 2, "clockwise": True}
        wanted.append(ops.roi_align_rotated(maps[level], roi[None], (2, 3), **options))
    attributes = {"output_height": 2, "output_width": 3, "aligned": 1, "clockwise": 1}
    attributes |= {"finest_scale": 3, "roi_scale_factor": 1.5, "featmap_strides": [2.0, 4.0, 8.0]}
    return Case([rois, *maps], torch.cat(wanted), attributes)


def crowded(*leading):
    corners = 8 * rand(*leading, 2)
    return torch.cat([corners, corners + 1 + 4 * rand(*leading, 2)], -1)


@case("mmcv::NonMaxSuppression", 0, 1)
def mmcv_nms(offset):
    boxes, scores = crowded(40), rand(40)
    wanted = torchvision.ops.nms(boxes + torch.tensor([0, 0, offset, offset]), scores, 0.25)
    return Case([boxes, scores], wanted, {"iou_threshold": 0.25, "offset": offset})


@case("mmdeploy::NMSRotated")
def rotated_nms():
    boxes, scores = crowded(2, 20), rand(2, 3, 20)
    rows = [
        (image, label, box)
        for image, label in itertools.product(range(2), range(3))
        for box in torchvision.ops.nms(boxes[image], scores[image, label], 0.25).tolist()
        if scores[image, label, box] > 0.5
    ]
    # Each is turned by a right angle, with its width and height swapped.
    first, second = boxes.chunk(2, -1)
    turned = [(first + second) / 2, (second - first).flip(-1), torch.full((2, 20, 1), math.pi / 2)]
    attributes = {"iou_threshold": 0.25, "score_threshold": 0.5}
    return Case([torch.cat(turned, -1), scores], torch.tensor(rows), attributes)


@case("BatchedNMS_TRT", (1, 1), (1, 1, 8, 20))
@case("BatchedNMSDynamic_TRT", (3, 0))
def batched_nms(per_box, is_normalized, top=10, keep=10):
    boxes, scores = crowded(2, 12, per_box) / (10 if is_normalized else 1), rand(2, 12, 3)
    counts, kept = torch.zeros(2, dtype=torch.int32), torch.zeros(2, keep, 6)
    kept[..., 5] = -1
    for image in range(2):
        rows = []
        for label in (0, 2):
            own, best = boxes[image, :, label % per_box], scores[image, :, label].topk(top)
            compared = own[best.indices] + torch.tensor([0, 0, 1, 1]) * (1 - is_normalized)
            for index in torchvision.ops.nms(compared, best.values, 0.25):
                rows += [[*own[best.indices[index]], best.values[index], label]]
        rows = sorted((row for row in rows if row[4] > 0.5), key=lambda row: -row[4])[:keep]
        counts[image], kept[image, : len(rows)] = len(rows), torch.tensor(rows)
    corners = kept[..., :4].clamp(0, 1) if is_normalized else kept[..., :4]
    attributes = {"shareLocation": int(per_box == 1), "backgroundLabelId": 1, "numClasses": 3}
    attributes |= {"topK": top, "keepTopK": keep, "scoreThreshold": 0.5, "iouThreshold": 0.25}
    attributes |= {"isNormalized": is_normalized, "clipBoxes": is_normalized}
    counts = counts if is_normalized else counts[:, None]
    return Case([boxes, scores], [counts, corners, kept[..., 4], kept[..., 5]], attributes)


@case("autoware::Argsort")
def autoware_argsort():
    return Case([codes := torch.randperm(9) * 2**40], codes.argsort())


@case("autoware::CustomUnique", (), 1)
def autoware_unique(*count_shape):
    values, inverse, counts = torch.unique(codes := randint(4, (9,)) * 2**40, True, True, True)
    return Case([codes], [values, inverse, counts, torch.full(count_shape, len(values))])


@case("autoware::SegmentCSR", "sum", "mean", "max")
def autoware_segment_csr(reduce):
    src, indptr = randn(7, 3), torch.tensor([0, 1, 5, 7])
    return Case(
        [src, indptr], torch.segment_reduce(src, reduce, offsets=indptr), {"reduce": reduce}
    )


@case("mmcv::SoftNonMaxSuppression", (0, 0), (1, 1), (2, 0))
def soft_nms(method, offset):
    boxes, given = crowded(30), rand(30)
    overlaps = torchvision.ops.box_iou(*[boxes + torch.tensor([0, 0, offset, offset])] * 2)
    scores, rows, indices = dict(enumerate(given.tolist())), [], []
    while scores:
        indices += [best := max(scores, key=scores.get)]
        rows += [[*boxes[best], scores.pop(best)]]
        for index, iou in ((each, overlaps[best, each].item()) for each in scores):
            is_near = iou >= 0.25
            scores[index] *= [1 - is_near, 1 - iou * is_near, math.exp(-2 * iou**2)][method]
        scores = {index: score for index, score in scores.items() if score >= 0.125}
    attributes = {"iou_threshold": 0.25, "sigma": 0.5, "min_score": 0.125}
    attributes |= {"method": method, "offset": offset}
    return Case([boxes, given], [torch.tensor(rows), torch.tensor(indices)], attributes)


@case("mmcv::MMCVPSAMask", (0, 3, 4), (1, 5, 2))
def psa_mask(kind, height, width):
    x, maps = randn(2, height * width, 3, 4), torch.zeros(2, 3, 4, 3, 4)
    for row, column, i, j in itertools.product(*map(range, (3, 4, height, width))):
        other_row, other_column = row + i - (height - 1) // 2, column + j - (width - 1) // 2
        if other_row in range(3) and other_column in range(4):
            maps[:, other_row, other_column, row, column] = x[:, i * width + j, row, column]
    wanted = (maps.permute(0, 3, 4, 1, 2) if kind else maps).flatten(1, 2)
    return Case([x], wanted, {"psa_type": kind, "mask_size": [height, width]})


@case("mmcv::PrRoIPool")
def precise_roi_pool():
    """The integrals are taken as means of many samples, on maps with a border of zeros."""
    x = randn(2, 2, 5, 6)
    rois = torch.tensor([[1, 1, 2.5, 9.25, 7], [0, -3, -1, 13, 4], [1, 4, 2, 3, 6]])
    shifted = rois + torch.tensor([0, 7, 7, 7, 7])  # By the border, and by half a pixel.
    wanted = torchvision.ops.roi_align(F.pad(x, [3] * 4), shifted, (2, 3), 0.5, 256, aligned=True)
    wanted[2] = 0
    return Case([x, rois], wanted, {"pooled_height": 2, "pooled_width": 3, "spatial_scale": 0.5})


@case("CustomEmbLayerNormPluginDynamic")
def bert_embedding():
    words, segments = randint(7, (5, 2), dtype=torch.int32), randint(2, (5, 2), dtype=torch.int32)
    mask = torch.tensor([[1, 1, 0, 1, 0], [1] * 5], dtype=torch.int32).T.contiguous()
    word, segment, position, (gamma, beta) = randn(7, 4), randn(2, 4), randn(6, 4), randn(2, 4)
    y = F.layer_norm(word[words] + segment[segments] + position[:5, None], (4,), gamma, beta, 0)
    tables = {"word": word, "token_type": segment, "position": position}
    tables = {f"{name}_embeddings": x for name, x in tables.items()}
    tables |= {"layernorm_gamma": gamma, "layernorm_beta": beta}
    attributes = {f"bert_embeddings_{name}": x.numpy() for name, x in tables.items()}
    lengths = torch.tensor([[2], [5]], dtype=torch.int32)
    return Case([words, segments, mask], [y[..., None, None], lengths], attributes)


@case("DisentangledAttention_TRT")
def disentangled_attention():
    logits, (by_query, by_key) = randn(2, 64, 64), randn(2, 2, 64, 16)
    wanted = logits.clone()
    for query, key in itertools.product(range(64), repeat=2):
        bucket = abs(query - key)
        if bucket > 4:
            bucket = 4 + math.ceil(3 * (math.log(bucket / 4) / math.log(63 / 4)))
        index = 8 + (bucket if query > key else -bucket)
        wanted[:, query, key] += by_query[:, query, index] + by_key[:, key, index]
    return Case([logits, by_query, by_key], wanted / 4, {"span": 8, "factor": 0.25})
