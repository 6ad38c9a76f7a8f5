"""Times CenterPoint's sparse backbone on a GPU, from voxels to the dense output, beside spconv.

    python benchmarks/sparse_backbone.py [FRAME.npz] [--profile]

The file has `indices` [N, 4] in a grid of 41 x 1440 x 1440, and `features` [N, 5]. Without one, the
frame is simulated. The time includes building the neighbour maps.
"""

import argparse
import importlib
import importlib.util
import itertools
import statistics
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import opgraft
from opgraft import ops
from opgraft.bundled.common.lidar import lidar_points

SHAPE = [41, 1440, 1440]
CAPACITY = 160_000


class Backbone(nn.Module):
    """The norms are folded. `spconv` is opgraft.sparse, or spconv.pytorch with its activations."""

    def __init__(self, spconv: Any, relu: Any) -> None:
        super().__init__()
        self.tensor_type = spconv.SparseConvTensor

        def layer(*sizes: Any, **options: Any) -> Any:
            return spconv.conv.SparseConvolution(3, *sizes, act_type=relu, **options)

        firsts = [
            layer(5, 16, subm=True, indice_key="16"),
            layer(16, 32, 3, 2, 1),
            layer(32, 64, 3, 2, 1),
            layer(64, 128, 3, 2, (0, 1, 1)),
        ]
        self.stages: Any = nn.ModuleList(
            nn.ModuleList([first, *(layer(n, n, subm=True, indice_key=str(n)) for _ in range(4))])
            for first, n in zip(firsts, (16, 32, 64, 128), strict=True)
        )
        self.last = layer(128, 128, (3, 1, 1), (2, 1, 1))

    def forward(self, features: Tensor, indices: Tensor, count: Tensor | None = None) -> Any:
        x = self.tensor_type(
            features, indices, SHAPE, 1, **({} if count is None else {"count": count})
        )
        for first, *rest in self.stages:
            x = first(x)
            for inner, outer in (rest[:2], rest[2:]):
                x = outer(inner(x), x)
        return self.last(x).dense()


def as_exported(model: Backbone, features: Tensor, indices: Tensor, count: Tensor) -> Any:
    """Makes the calls that the model's export has: as in `forward`, but no padding is written."""

    def convolve(layer: Any, x: Tensor, residual: Tensor | None = None) -> Any:
        tensors = (x, layer.weight, neighbours, count, layer.bias, residual)
        return ops.sparse_conv(*tensors, negative_slope=0, fill_padding=False)

    grid = [1, *SHAPE]
    for first, *rest in (*model.stages, [model.last]):
        if not first.subm:
            sizes = {name: getattr(first, name) for name in ("kernel_size", "stride", "padding")}
            indices, count, neighbours = ops.sparse_output_sites(
                indices, count, grid=grid, **sizes, capacity=CAPACITY, fill_padding=False
            )
            axes = zip(grid[1:], *sizes.values(), strict=True)
            grid = [1, *((n + 2 * p - k) // s + 1 for n, k, s, p in axes)]
            features = convolve(first, features)
        if rest:
            sites = (indices, count) * 2
            neighbours = ops.sparse_neighbours(*sites, grid=grid, padding=1, fill_padding=False)
            features = convolve(first, features) if first.subm else features
            for inner, outer in (rest[:2], rest[2:]):
                features = convolve(outer, convolve(inner, features), features)
    return ops.sparse_to_dense(features, indices, count, grid)


def read_frame(path: str | None) -> tuple[Tensor, Tensor]:
    if path:
        with np.load(path) as frame:
            return torch.tensor(frame["features"]), torch.tensor(frame["indices"]).int()
    size, bounds = [0.075, 0.075, 0.2], [-54, -54, -5, 54, 54, 3]
    points, cells, counts = ops.voxelize(lidar_points(270_000), size, bounds, 10, CAPACITY)
    return points.sum(1) / counts[:, None], nn.functional.pad(cells, (1, 0)).int()


def random_backbone() -> Backbone:
    """Its weights keep the activations' scale from layer to layer."""
    torch.manual_seed(0)
    model = Backbone(opgraft.sparse, opgraft.sparse.Activation.ReLU).eval().requires_grad_(False)
    for parameter in model.parameters():
        parameter *= 2
    opgraft.sparse.set_capacity(model, CAPACITY)
    return model


def padded(features: Tensor, indices: Tensor) -> tuple[Tensor, ...]:
    rows = (0, 0, 0, CAPACITY - len(indices))
    count = indices.new_tensor([len(indices)])
    return nn.functional.pad(features, rows), nn.functional.pad(indices, rows), count


def elapsed_us(call: Callable[[], Any]) -> float:
    """The median of 30 calls. Before each, other data displaces the L2 cache."""
    times, filler = [], torch.empty(200_000_000, dtype=torch.uint8, device="cuda")
    for _ in range(30):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        filler.zero_()
        start.record()
        call()
        end.record()
        end.synchronize()
        times.append(1000 * start.elapsed_time(end))
    return statistics.median(times)


def kernel_times(call: Callable[[], Any]) -> list[tuple[str, float]]:
    """Each kernel's time. Where launches overlap, it counts from the end of the kernel before."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call()
        torch.cuda.synchronize()
    events = (x for x in profile.events() or () if x.device_type == torch.autograd.DeviceType.CUDA)
    spans = sorted((x.time_range.end, x.time_range.start, x.name) for x in events)
    ends = [0, *(end for end, _, _ in spans)]
    return [
        (name, end - max(start, last))
        for (end, start, name), last in zip(spans, ends, strict=False)
    ]


def captured(call: Callable[[], Tensor]) -> tuple[Callable[[], None], Tensor]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = call()
    graph.replay()
    return graph.replay, result


class ThenResidual(nn.Module):
    """spconv fuses a residual only in int8."""

    def __init__(self, conv: Any, no_activation: Any) -> None:
        super().__init__()
        self.conv, conv.act_type = conv, no_activation

    def forward(self, x: Any, residual: Any) -> Any:
        y = self.conv(x)
        return y.replace_feature((y.features + residual.features).relu_())


def spconv_backbone(model: Backbone) -> Backbone:
    activations = importlib.import_module("cumm.tensorview").gemm.Activation
    peer = Backbone(importlib.import_module("spconv.pytorch"), activations.ReLU)
    peer.load_state_dict(model.state_dict())
    for stage, index in itertools.product(peer.stages, (2, 4)):
        stage[index] = ThenResidual(stage[index], activations.None_)
    return peer.eval().cuda().half()


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("frame", nargs="?")
    parser.add_argument("--profile", action="store_true", help="also list the kernels' times")
    arguments = parser.parse_args()
    features, indices = (x.cuda() for x in read_frame(arguments.frame))
    features, model = features.half(), random_backbone().cuda().half()
    expected = model.float()(features.float(), indices).cpu()
    model.half()

    def report(name: str, result: Tensor, call: Callable[[], Any]) -> None:
        kernels, error = kernel_times(call), opgraft.relative_error(result.cpu(), expected)
        busy = sum(time for _, time in kernels)
        print(f"{name}: {elapsed_us(call):.0f} us, kernels {busy:.0f} us, error {error:.1e}")
        for kernel, time in kernels if arguments.profile else ():
            print(f"{time:8.1f} {kernel:.110}")

    print(f"{len(indices)} voxels, {torch.cuda.get_device_name()}, fp16")
    inputs = padded(features, indices)
    replay, result = captured(lambda: as_exported(model, *inputs))
    report("opgraft, one CUDA graph", result, replay)
    arguments.profile = False
    report("opgraft.sparse, eager", model(features, indices), lambda: model(features, indices))
    if importlib.util.find_spec("spconv"):
        peer = spconv_backbone(model)
        report("spconv", peer(features, indices), lambda: peer(features, indices))


if __name__ == "__main__":
    main()
