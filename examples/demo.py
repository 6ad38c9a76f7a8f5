"""Puts a custom op and a rotation in front of ResNet-18, and runs it in every available runtime."""

import argparse
import math
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import skimage.data
import timm
import torch
from timm.data import ImageNetInfo
from torch.nn import functional

import onnxruntime
import opgraft
from opgraft.pytorch.compile import why_not_tensorrt
from opgraft.pytorch.hosted import HostedOp

Function = Callable[..., torch.Tensor]
MODEL = "resnet18.a1_in1k"
SIZES = [(224, 336), (300, 451)]
TOLERANCE = 1e-4
SAVED_ENGINE = "TensorRT, new process"


def gamma_reference(x: torch.Tensor, *, exponent: float) -> torch.Tensor:
    return x.clamp(min=0) ** exponent


class Classifier(torch.nn.Module):
    def __init__(self, resnet: torch.nn.Module, gamma: Function, sample: Function) -> None:
        super().__init__()
        self.resnet, self.gamma, self.sample = resnet, gamma, sample
        self.eval()

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        cos, sin = math.cos(0.15), math.sin(0.15)
        height, width = image.shape[2:]
        y = (torch.arange(height, device=image.device)[:, None] * 2 + 1) / height - 1
        x = (torch.arange(width, device=image.device)[None, :] * 2 + 1) / width - 1
        grid = torch.stack([cos * x - sin * y, sin * x + cos * y], -1)[None]
        rotated = self.sample(
            self.gamma(image, exponent=0.9), grid, "bilinear", "reflection", False
        )
        logits: torch.Tensor = self.resnet((rotated - 0.45) / 0.225)
        return logits


def load_resnet(folder: Path | None) -> torch.nn.Module:
    overlay = None if folder is None else {"file": str(folder / "model.safetensors")}
    if folder is not None and not (folder / "model.safetensors").is_file():
        sys.exit(f"{folder} must hold the model.safetensors of timm/{MODEL}")
    resnet: torch.nn.Module = timm.create_model(
        MODEL, pretrained=True, pretrained_cfg_overlay=overlay
    )
    return resnet


def on_gpu(model: torch.nn.Module) -> Function:
    return lambda image: model.cuda()(image.cuda()).cpu()


def runtimes(
    model: Classifier, gamma: opgraft.Op, images: list[torch.Tensor]
) -> Iterator[tuple[str, Function | str]]:
    """Yields each runtime's name, with a function that runs the model or the reason it cannot."""
    shapes = {
        "image": {
            2: torch.export.Dim("height", min=64, max=1024),
            3: torch.export.Dim("width", min=64, max=1024),
        }
    }
    yield "PyTorch, CPU", model
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "classifier.onnx")
        opgraft.export(model, images[0], path, dynamic_shapes=shapes)
        sessions = {
            "ONNX Runtime, CPU": opgraft.session(path, providers=["CPUExecutionProvider"]),
            "ONNX Runtime, no library": onnxruntime.InferenceSession(
                path, providers=["CPUExecutionProvider"]
            ),
        }
        if (
            "CUDAExecutionProvider" in onnxruntime.get_available_providers()
            and torch.cuda.is_available()
        ):
            sessions["ONNX Runtime, CUDA"] = opgraft.session(
                path, providers=[("CUDAExecutionProvider", {"use_tf32": 0})]
            )
        else:
            yield "ONNX Runtime, CUDA", "needs a GPU and onnxruntime-gpu"
    for name, session in sessions.items():
        yield (
            name,
            lambda image, run=session.run: torch.from_numpy(run(None, {"image": image.numpy()})[0]),
        )

    has_kernels = all("cuda" in op.schema.devices for op in (gamma, opgraft.ops.grid_sample))
    obstacle = (
        "needs a GPU" if not torch.cuda.is_available() else None if has_kernels else "needs nvcc"
    )
    if absent := why_not_tensorrt() or obstacle:
        yield "TensorRT", absent
    else:
        # Level 0 builds in seconds. Leave it out for the fastest engine.
        engine = opgraft.compile(
            model, images[0], "tensorrt", dynamic_shapes=shapes, optimization_level=0
        )
        yield "TensorRT", engine
        with tempfile.TemporaryDirectory() as folder:
            engine.save(path := Path(folder, "classifier.engine"))
            yield SAVED_ENGINE, lambda image: run_in_new_process(path, gamma, image)
    yield "PyTorch, CUDA", obstacle or on_gpu(model)
    yield "Plugin host, CUDA", obstacle or on_gpu(with_plugins(model, gamma, images))


def run_in_new_process(engine: Path, gamma: opgraft.Op, image: torch.Tensor) -> torch.Tensor:
    """Runs the engine without PyTorch. Only TensorRT 8.5, which cannot embed, needs the library."""
    given, result = engine.with_name("image.npy"), engine.with_name("logits.npy")
    np.save(given, image.numpy())
    words = ["run", engine, given, "-o", result, "--trusted", "--library", gamma.library_path]
    subprocess.run(
        [sys.executable, "-m", "opgraft", *map(str, words)], check=True, stdout=subprocess.DEVNULL
    )
    return torch.from_numpy(np.load(result))


def milliseconds(run: Function, image: torch.Tensor) -> float:
    start = time.perf_counter()
    for _ in range(5):
        run(image)
    return (time.perf_counter() - start) * 200


def with_plugins(model: Classifier, gamma: opgraft.Op, images: list[torch.Tensor]) -> Classifier:
    """Both ops run through the TensorRT plugin interface, and PyTorch runs the rest."""
    grids = [torch.empty(1, *image.shape[2:], 2) for image in images]
    hosted_gamma = HostedOp(gamma, [[image] for image in images], {"exponent": 0.9})
    hosted_sample = HostedOp(
        opgraft.ops.grid_sample,
        list(zip(images, grids, strict=True)),
        {"padding_mode": "reflection"},
    )
    return Classifier(
        model.resnet, lambda x, **_: hosted_gamma(x), lambda x, grid, *_: hosted_sample(x, grid)
    )


@torch.no_grad()
def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--weights", type=Path, help="a folder with model.safetensors, instead of a download"
    )
    resnet = load_resnet(parser.parse_args().weights)
    torch.backends.cudnn.allow_tf32 = False  # TF32's error would hide the error of the ops.

    print("Compiling examples/gamma.cu")
    gamma = opgraft.load(Path(__file__).with_name("gamma.cu")).gamma
    opgraft.reference(gamma)(gamma_reference)

    photograph = torch.from_numpy(skimage.data.chelsea()).permute(2, 0, 1)[None] / 255
    images = [
        functional.interpolate(photograph, size, mode="bilinear", antialias=True).contiguous()
        for size in SIZES
    ]
    expected = list(map(Classifier(resnet, gamma_reference, functional.grid_sample), images))

    print("A photograph of a cat. Errors are relative to stock PyTorch ops on the CPU.")
    all_agree = True
    for name, run in runtimes(Classifier(resnet, gamma, opgraft.ops.grid_sample), gamma, images):
        if isinstance(run, str):
            print(f"{name:26}absent: {run}")
            continue
        for (height, width), image, wanted in zip(SIZES, images, expected, strict=True):
            logits = run(image)
            timing = "" if name == SAVED_ENGINE else f"  {milliseconds(run, image):6.1f} ms"
            label = ImageNetInfo().index_to_description(int(logits.argmax())).split(",")[0]
            error = opgraft.relative_error(logits, wanted)
            all_agree &= error < (1e-2 if name.startswith("TensorRT") else TOLERANCE)
            print(f"{name:26}{height}x{width}  {label:14} error {error:.1e}{timing}")
    return 0 if all_agree else 1


if __name__ == "__main__":
    sys.exit(main())
