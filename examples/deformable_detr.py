"""Times transformers' Deformable DETR on a GPU, as it is and after `opgraft.graft`."""

import functools
import importlib.util
import os
from typing import Any
from unittest import mock

import torch
import transformers

import opgraft
from opgraft.tools.bench.timing import time_on_gpu

# transformers checks sizes on the host, which no CUDA graph can capture.
os.environ["TRANSFORMERS_DISABLE_TORCH_CHECK"] = "1"


def make_model() -> torch.nn.Module:
    stages: dict[str, Any] = {"out_features": ["stage2", "stage3", "stage4"]}
    backbone = transformers.ResNetConfig(**stages)
    model = transformers.DeformableDetrModel(
        transformers.DeformableDetrConfig(backbone_config=backbone)
    )
    for name, parameter in model.named_parameters():
        if name.endswith("sampling_offsets.weight"):
            torch.nn.init.normal_(parameter, std=0.1)  # Points move by a few pixels, as if trained.
    return model.eval().to("cuda", torch.float16)  # type: ignore[no-any-return, unused-ignore]


@torch.no_grad()
def milliseconds(model: torch.nn.Module, image: torch.Tensor) -> float:
    # A CUDA graph cannot capture the upload of the level sizes, so the first upload is reused.
    upload = functools.cache(torch.as_tensor)
    with mock.patch("torch.as_tensor", lambda data, **options: upload(tuple(data), **options)):
        return time_on_gpu(model, [(image,)] * 2) / 1e3


def without_sampling(
    value: Any, shapes: Any, _: Any, starts: Any, locations: Any, *rest: Any
) -> Any:
    """Skips the sampling, to measure how long the rest of the model takes."""
    return value.flatten(2)[:, : locations.shape[1]]


def with_deformops(value: Any, shapes: Any, _: Any, starts: Any, locations: Any, *rest: Any) -> Any:
    from deformops.registry import msda

    return msda(value, shapes, starts, locations, rest[0])


def main() -> None:
    if not torch.cuda.is_available():
        raise SystemExit("This needs a GPU.")
    model, image = make_model(), torch.rand(1, 3, 800, 1333, device="cuda", dtype=torch.float16)
    print(torch.cuda.get_device_name())
    print(f"stock       {milliseconds(model, image):6.2f} ms")
    print(f"opgraft     {milliseconds(opgraft.graft(model, image), image):6.2f} ms")
    others = {"no sampling": without_sampling}
    if importlib.util.find_spec("deformops"):
        others["deformops"] = with_deformops
    for name, attention in others.items():
        for module in model.modules():
            if type(module).__name__ == "MultiScaleDeformableAttention":
                module.forward = attention
        print(f"{name:12}{milliseconds(model, image):6.2f} ms")


if __name__ == "__main__":
    main()
