"""Times eager calls of growing size, stock and redirected to an op, to find where the op gains."""

import argparse
import functools
from collections.abc import Callable

import torch
import torchvision
from grafting import in_turns
from torch import Tensor
from torch.nn import functional

import opgraft
from opgraft.bundled.nms.cases import clustered_boxes
from opgraft.pytorch.export import AsModule

Call = tuple[Callable[..., Tensor], tuple[Tensor, ...]]
_SIDE = 64


def _image(elements: int) -> Tensor:
    return torch.randn(1, 8, elements >> 12, 512)


def _images(elements: int, channels: int) -> Tensor:
    return torch.randn(max(elements // (channels * _SIDE**2), 1), channels, _SIDE, _SIDE)


def enlarging(mode: str, size: int) -> Call:
    """One large image of few channels, on which PyTorch's kernels do best."""
    x = torch.randn(1, 8, size >> 18, 64, 64) if mode == "trilinear" else _image(size // 4)
    return functools.partial(functional.interpolate, scale_factor=2, mode=mode), (x,)


def shrinking(mode: str, size: int) -> Call:
    options = {"scale_factor": 0.375, "mode": mode, "antialias": mode != "area"}
    return functools.partial(functional.interpolate, **options), (_image(size),)


def warp(channels: int, size: int) -> Call:
    x = _images(size // 2, channels)
    grid = functional.affine_grid(0.9 * torch.eye(2, 3)[None], [1, *x.shape[1:]], False)
    function = functools.partial(functional.grid_sample, align_corners=False)
    return function, (x, grid.repeat(len(x), 1, 1, 1))


def regions(size: int) -> Call:
    function = functools.partial(
        torchvision.ops.roi_align, output_size=8, spatial_scale=0.1, sampling_ratio=2
    )
    with torch.device("cpu"):
        boxes = functional.pad(clustered_boxes(size // (256 * 8 * 8), 3)[0], (1, 0))
    return function, (_images(0, 256), boxes)


def deformed(size: int) -> Call:
    x = torch.randn(1, 64, max(size // (18 * 64 * _SIDE), 1), _SIDE)
    inputs = x, torch.randn(1, 18, *x.shape[2:]), torch.randn(64, 64, 3, 3)
    return functools.partial(torchvision.ops.deform_conv2d, padding=(1, 1)), inputs


def suppression(size: int) -> Call:
    with torch.device("cpu"):
        inputs = clustered_boxes(size, 10)[0], torch.rand(size)
    return functools.partial(torchvision.ops.nms, iou_threshold=0.5), inputs


# The op, the call, and the exponents of the sizes. A size counts what the op's `BreakEven` does.
LADDERS: dict[str, tuple[str, Callable[[int], Call], range]] = {
    **{
        mode: ("interpolate", functools.partial(enlarging, mode), range(22, 28))
        for mode in ("nearest", "bilinear", "bicubic", "trilinear")
    },
    "area": ("interpolate", functools.partial(shrinking, "area"), range(22, 28)),
    "antialias": ("interpolate", functools.partial(shrinking, "bilinear"), range(22, 28)),
    "grid_sample, 2 channels": ("grid_sample", functools.partial(warp, 2), range(20, 29)),
    "grid_sample, 64 channels": ("grid_sample", functools.partial(warp, 64), range(20, 29)),
    "roi_align": ("roi_align", regions, range(18, 26)),
    "deform_conv2d": ("deform_conv2d", deformed, range(20, 28)),
    "nms": ("nms", suppression, range(6, 14)),
}


@torch.no_grad()
def speed_up(op: str, call: Call, args: argparse.Namespace) -> float:
    model = AsModule(call[0])
    inputs = tuple(x.to(args.device, getattr(torch, args.dtype)) for x in call[1])
    models = model, opgraft.graft(model, inputs, ops=[op])
    stock, grafted = in_turns([functools.partial(each, *inputs) for each in models], args)
    return stock / grafted


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="only the calls with one of these in their name")
    parser.add_argument("--dtype", choices=("float16", "float32"), default="float16")
    parser.set_defaults(device="cuda", threads=1)
    args = parser.parse_args()
    print("The speed-up at each size of 2^n")
    for name, (op, make, exponents) in LADDERS.items():
        if args.words and not any(word in name for word in args.words):
            continue
        print(f"{name:26}", end="")
        for exponent in exponents:
            with torch.device(args.device):
                call = make(1 << exponent)
            print(f"  {exponent}: {speed_up(op, call, args):5.2f}", end="", flush=True)
        print()


if __name__ == "__main__":
    main()
