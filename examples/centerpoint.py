"""CenterPoint with random weights, from points to boxes as one engine and one CUDA graph.

    python examples/centerpoint.py               # TensorRT, at nuScenes' size
    python examples/centerpoint.py --small       # a small scene, which suits a CPU

Without TensorRT it runs on ONNX Runtime. docs/point-clouds.md explains it.
"""

import argparse
import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

import opgraft
import opgraft.sparse as spconv
from opgraft import ops
from opgraft.bundled.common.lidar import lidar_points
from opgraft.tools.bench.timing import time_on_gpu

VOXEL_SIZE = (0.075, 0.075, 0.2)
STRIDE = 8  # Voxels in a cell of the bird's-eye view, along x and y.
CLASSES_PER_TASK = (1, 2, 2, 1, 2, 2)
REGRESSIONS = {"offset": 2, "height": 1, "size": 3, "rotation": 2, "velocity": 2}
SCORE_THRESHOLD, IOU_THRESHOLD, MAX_BOXES = 0.1, 0.2, 83


class Scene(NamedTuple):
    reach: float
    """Metres from the sensor to each side of the grid."""
    points: int
    voxels: int
    """The capacity of `voxelize`, and of each sparse layer."""


NUSCENES, SMALL = Scene(54.0, 300_000, 160_000), Scene(7.2, 3000, 12_000)


def normed(conv: Any) -> spconv.SparseSequential:
    return spconv.SparseSequential(conv, nn.BatchNorm1d(conv.out_channels, 1e-3), nn.ReLU())


class ResidualBlock(spconv.SparseModule):
    def __init__(self, channels: int, key: str) -> None:
        super().__init__()
        self.first = normed(spconv.SubMConv3d(channels, channels, 3, indice_key=key))
        self.conv = spconv.SubMConv3d(channels, channels, 3, indice_key=key)
        self.norm = nn.BatchNorm1d(channels, 1e-3)

    def forward(self, x: spconv.SparseConvTensor) -> spconv.SparseConvTensor:
        y: spconv.SparseConvTensor = self.conv(self.first(x))
        return y.replace_feature(torch.relu(self.norm(y.features) + x.features))


def sparse_backbone() -> spconv.SparseSequential:
    def stage(entry: Any, key: str) -> spconv.SparseSequential:
        blocks = (ResidualBlock(entry.out_channels, key) for _ in range(2))
        return spconv.SparseSequential(normed(entry), *blocks)

    return spconv.SparseSequential(
        stage(spconv.SubMConv3d(5, 16, 3, bias=False, indice_key="res0"), "res0"),
        stage(spconv.SparseConv3d(16, 32, 3, 2, 1, bias=False), "res1"),
        stage(spconv.SparseConv3d(32, 64, 3, 2, 1, bias=False), "res2"),
        stage(spconv.SparseConv3d(64, 128, 3, 2, (0, 1, 1), bias=False), "res3"),
        normed(spconv.SparseConv3d(128, 128, (3, 1, 1), (2, 1, 1), bias=False)),
    )


def normed_2d(conv: nn.Conv2d | nn.ConvTranspose2d) -> nn.Sequential:
    return nn.Sequential(conv, nn.BatchNorm2d(conv.out_channels, 1e-3), nn.ReLU())


def conv_block(channels: int, out_channels: int, stride: int = 1) -> nn.Sequential:
    return normed_2d(nn.Conv2d(channels, out_channels, 3, stride, 1, bias=False))


class Neck(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.fine = nn.Sequential(conv_block(256, 128), *(conv_block(128, 128) for _ in range(5)))
        self.coarse = nn.Sequential(
            conv_block(128, 256, stride=2), *(conv_block(256, 256) for _ in range(5))
        )
        self.from_fine = normed_2d(nn.Conv2d(128, 256, 1, bias=False))
        self.from_coarse = normed_2d(nn.ConvTranspose2d(256, 256, 2, 2, bias=False))

    def forward(self, x: Tensor) -> Tensor:
        fine = self.fine(x)
        return torch.cat([self.from_fine(fine), self.from_coarse(self.coarse(fine))], 1)


class CentreHeads(nn.Module):
    """Each task has a branch of two convolutions for each regression, and one for its heat map.

    The branches run side by side, as groups of 3 channels, of which some are unused.
    """

    def __init__(self) -> None:
        super().__init__()
        branches = len(CLASSES_PER_TASK) * (len(REGRESSIONS) + 1)
        self.hidden = nn.Sequential(conv_block(512, 64), conv_block(64, 64 * branches))
        self.last = nn.Conv2d(64 * branches, 3 * branches, 3, padding=1, groups=branches)

    def forward(self, x: Tensor) -> Tensor:
        """Returns fp32 [tasks, branches, H * W, 3]. The last branch has the heat map's logits."""
        y: Tensor = self.last(self.hidden(x)).float()
        return y.view(len(CLASSES_PER_TASK), len(REGRESSIONS) + 1, 3, -1).mT


class Detections(NamedTuple):
    kept: Tensor
    """For each task, the rows in use of the next three."""
    boxes: Tensor
    """[tasks, MAX_BOXES, 9]: x, y, z, length, width, height, yaw, and the velocity's x and y."""
    scores: Tensor
    labels: Tensor
    maps: Tensor
    """The heads' results, from which the boxes were decoded."""
    sites: Tensor
    """The backbone's last count. It is negative if any capacity was too small for the frame."""


class CenterPoint(nn.Module):
    centres: Tensor
    is_class: Tensor
    first_label: Tensor

    def __init__(self, scene: Scene) -> None:
        super().__init__()
        self.scene, self.side = scene, round(2 * scene.reach / VOXEL_SIZE[0])
        self.backbone, self.neck, self.heads = sparse_backbone(), Neck(), CentreHeads()
        spconv.set_capacity(self.backbone, scene.voxels)
        cells = torch.arange(self.side // STRIDE, dtype=torch.int32)
        self.register_buffer("centres", torch.cartesian_prod(cells, cells).flip(1))
        classes = torch.tensor(CLASSES_PER_TASK, dtype=torch.int32)
        self.register_buffer("is_class", torch.arange(2) < classes[:, None, None])
        self.register_buffer("first_label", (classes.cumsum(0) - classes).int()[:, None])

    def forward(self, points: Tensor, point_count: Tensor) -> Detections:
        reach = self.scene.reach
        limits = [-reach, -reach, -5, reach, reach, 3]
        means, indices, _, count, _ = ops.voxelize(
            points, VOXEL_SIZE, limits, 10, self.scene.voxels,
            point_count=point_count, mean=True, padded=True,
        )  # fmt: skip
        means, grid = means.to(self.heads.last.weight.dtype), [41, self.side, self.side]
        if self.training:  # The norms' statistics must not include the padding.
            x = spconv.SparseConvTensor(means[: int(count)], indices[: int(count)], grid, 1)
        else:
            x = spconv.SparseConvTensor(means, indices, grid, 1, count=count)
        x = self.backbone(x)
        return self.decode(self.heads(self.neck(x.dense().flatten(1, 2))), x.count)

    def heat(self, maps: Tensor) -> Tensor:
        """Returns [tasks, H * W, 2]: the score of each cell, for each of a task's classes."""
        return maps[:, -1, :, :2].sigmoid() * self.is_class

    def decode(self, maps: Tensor, sites: Tensor) -> Detections:
        """The tasks are a batch for NMS, which also does the work of the usual top-k."""
        offset, height, size, rotation, velocity, _ = maps.unbind(1)
        xy = (self.centres + offset[..., :2]) * (STRIDE * VOXEL_SIZE[0]) - self.scene.reach
        size, yaw = size.exp(), torch.atan2(rotation[..., :1], rotation[..., 1:2])
        count, _, scores, classes, cells = ops.detection_nms(
            torch.cat([xy, size[..., :2], yaw], 2),
            self.heat(maps),
            score_threshold=SCORE_THRESHOLD,
            iou_threshold=IOU_THRESHOLD,
            max_detections=MAX_BOXES,
            best_class_only=True,
            class_agnostic=True,
        )
        boxes = torch.cat([xy, height[..., :1], size, yaw, velocity[..., :2]], 2)
        boxes = boxes.gather(1, cells.clamp(min=0).long()[..., None].expand(-1, -1, 9))
        return Detections(count, boxes, scores, classes + self.first_label, maps, sites)


def make_frame(scene: Scene, share: float, seed: int, device: str) -> tuple[Tensor, Tensor]:
    """Every frame has the same shape. Its count says how many rows are points."""
    points = lidar_points(int(share * scene.points), seed, reach=1.3 * scene.reach)
    count = torch.tensor([len(points)], dtype=torch.int32)
    return pad(points, (0, 0, 0, scene.points - len(points))).to(device), count.to(device)


@torch.no_grad()
def random_model(scene: Scene, device: str) -> CenterPoint:
    """Fits the norms and the heat maps' bias to one frame, so that there are boxes to compare."""
    torch.manual_seed(0)
    model, frame = CenterPoint(scene).to(device), make_frame(scene, 0.9, 0, device)
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm1d | nn.BatchNorm2d):
            norm.momentum = 1.0
    best = model.heat(model(*frame).maps).amax(2).topk(MAX_BOXES // 2).values[:, -1]
    assert model.heads.last.bias is not None
    biases = model.heads.last.bias.view(len(CLASSES_PER_TASK), -1, 3)
    biases[:, -1] += (torch.tensor(SCORE_THRESHOLD).logit() - best.logit())[:, None]
    return model.eval()


def count_matches(found: Detections, expected: Detections, tolerance: float) -> int:
    """Rounding can change the boxes' order, so each expected box is looked for among all."""
    ours, theirs = (
        torch.cat([x.boxes, x.scores[..., None], x.labels[..., None]], 2)[x.scores > 0]
        for x in (found, expected)
    )
    is_near = torch.isclose(ours[:, None], theirs, rtol=tolerance, atol=tolerance).all(2)
    return int(is_near.any(0).sum())


def maps_error(found: Detections, expected: Detections) -> float:
    """Returns the relative error of the worst branch."""
    ours, theirs = (x.maps.cpu().unbind(1) for x in (found, expected))
    return max(map(opgraft.relative_error, ours, theirs))


def compare(model: CenterPoint, found: Detections, expected: Detections, tolerance: float) -> None:
    """Exits unless the network and the decoding each equal PyTorch's.

    The decoding is given the same maps in both, since the layers' rounding changes which boxes pass
    a threshold. The boxes that match from end to end are only counted.
    """
    if found.sites != expected.sites or found.sites < 0:
        raise SystemExit("The sites differ, or a capacity is too small.")
    error = maps_error(found, expected)
    print(
        f"{int(found.sites):6} sites: {int(found.kept.sum()):3} boxes, "
        f"{count_matches(found, expected, 2 * tolerance)} of PyTorch's {int(expected.kept.sum())}; "
        f"the maps' error is {error:.1e}, of {tolerance:.1e} allowed"
    )
    if error > tolerance:
        raise SystemExit("The heads' maps differ from PyTorch's.")
    decoded = model.decode(found.maps, found.sites)
    boxes = max(int(x.kept.sum()) for x in (found, decoded))
    if count_matches(found, decoded, 1e-4) < 0.99 * boxes:  # A score may tie in its last bit.
        raise SystemExit("The boxes differ from those that PyTorch decodes from the same maps.")


@torch.no_grad()
def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="a scene of 14 by 14 metres")
    parser.add_argument("--fp16", action="store_true", help="for the layers; points stay fp32")
    parser.add_argument("--backend", default="auto", choices=["auto", "tensorrt", "onnxruntime"])
    parser.add_argument("--optimization-level", type=int, help="TensorRT's, from 0 to 5")
    args = parser.parse_args(arguments)
    scene, device = (
        SMALL if args.small else NUSCENES,
        "cuda" if torch.cuda.is_available() else "cpu",
    )
    reference = random_model(scene, device)
    model = copy.deepcopy(reference).half() if args.fp16 else reference
    frames = [make_frame(scene, share, 0, device) for share in (0.9, 0.3, 1.0, 0.6, 0.0)]

    options = {"optimization_level": args.optimization_level, "cuda_graphs": True}
    compiled = opgraft.compile(model, frames[0], args.backend, **options)
    print(compiled.description)
    for frame in frames:
        print(f"{int(frame[1]):7} points", end=", ")
        found, expected = Detections(*(x.to(device) for x in compiled(*frame))), reference(*frame)
        tolerance = 2.5e-2 if device == "cuda" else 5e-4  # A GPU's fp32 layers use TF32.
        if args.fp16:  # Random weights amplify rounding, in PyTorch's own fp16 too.
            tolerance = max(tolerance, 2 * maps_error(model(*frame), expected))
        compare(model, found, expected, tolerance)
    if compiled.backend == "tensorrt":
        print(f"CUDA graphs: {compiled.runner.num_graphs}")
        for name, function in {"TensorRT": compiled, "PyTorch": model}.items():
            times = (f"{time_on_gpu(function, [frame] * 2):.0f}" for frame in frames)
            print(f"{name}, microseconds for each frame: {', '.join(times)}")


if __name__ == "__main__":
    main()
