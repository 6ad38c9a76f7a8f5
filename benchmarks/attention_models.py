"""Models with deformable attention, with random weights: single layers, and whole detectors."""

import os
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from opgraft.bundled.ms_deform_attn.cases import Levels, per_level_form, pixel_centres

# transformers checks sizes on the host, which no exporter can trace.
os.environ["TRANSFORMERS_DISABLE_TORCH_CHECK"] = "1"

Workload = tuple[nn.Module, tuple[Tensor, ...]]
CHANNELS, HEADS, POINTS = 256, 8, 4


class Layer(nn.Module):
    """Deformable attention with its projections, two norms and a feed-forward network."""

    def __init__(self, levels: Levels) -> None:
        super().__init__()
        self.levels, points = levels, HEADS * len(levels) * POINTS
        self.value, self.output = nn.Linear(CHANNELS, CHANNELS), nn.Linear(CHANNELS, CHANNELS)
        self.offsets, self.logits = nn.Linear(CHANNELS, 2 * points), nn.Linear(CHANNELS, points)
        self.norms = nn.ModuleList(nn.LayerNorm(CHANNELS) for _ in range(2))
        self.feed_forward = nn.Sequential(
            nn.Linear(CHANNELS, 1024), nn.ReLU(), nn.Linear(1024, CHANNELS)
        )
        nn.init.normal_(self.offsets.bias, std=2)  # Points move by a few pixels, as if trained.

    def forward(self, query: Tensor, references: Tensor, memory: Tensor | None = None) -> Tensor:
        outer = (*query.shape[:2], HEADS)
        value = self.value(query if memory is None else memory)
        value = value.view(*value.shape[:2], HEADS, -1)
        offsets = self.offsets(query).view(*outer, -1, POINTS, 2)
        weights = self.logits(query).view(*outer, -1).softmax(-1).view(*outer, -1, POINTS)
        references = references[:, :, None, :, None]
        if references.shape[-1] == 2:
            locations = (
                references + offsets / torch.tensor([(w, h) for h, w in self.levels])[:, None]
            )
        else:
            locations = references[..., :2] + offsets / POINTS * references[..., 2:] * 0.5
        attended = self.output(per_level_form(value, self.levels, locations, weights))
        x = self.norms[0](query + attended)
        return self.norms[1](x + self.feed_forward(x))  # type: ignore[no-any-return]


def encoder_layer() -> Workload:
    """Deformable DETR's, for an image of 800x1333: each of 22,223 pixels is a query."""
    levels = [(100, 167), (50, 84), (25, 42), (13, 21)]
    references = pixel_centres(levels)[None, :, None].repeat(1, 1, len(levels), 1)
    return Layer(levels).eval(), (torch.randn(*references.shape[:2], CHANNELS), references)


def decoder_layer() -> Workload:
    """RT-DETR's, for an image of 640x640: 300 queries with boxes sample 8,400 pixels."""
    layer, boxes = Layer([(80, 80), (40, 40), (20, 20)]), torch.rand(1, 300, 1, 4)
    boxes[..., 2:] *= 0.5
    return layer.eval(), (torch.randn(1, 300, CHANNELS), boxes, torch.randn(1, 8400, CHANNELS))


class Detector(nn.Module):
    def __init__(self, model: nn.Module, image: Tensor) -> None:
        super().__init__()
        self.model = model.eval()
        # transformers starts many weights at or near zero. A builder may drop those, the scores
        # would tie, and the results would hardly depend on the attention.
        with torch.no_grad():
            for name, module in model.named_modules():
                if name.endswith("sampling_offsets"):
                    nn.init.normal_(module.weight, std=0.02)  # The bias has the points' pattern.
                elif isinstance(module, nn.Linear):
                    module.reset_parameters()
                elif isinstance(module, nn.BatchNorm2d):
                    module.reset_parameters()
                    module.train().momentum = 1.0
            if any(module.training for module in model.modules()):
                model(image)
        self.eval()

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor]:
        outputs = self.model(image)
        return outputs.logits, outputs.pred_boxes


def _backbone() -> Any:
    """A ResNet-10: the stages of a ResNet-18, with one block in each."""
    stages: dict[str, Any] = {"out_features": ["stage2", "stage3", "stage4"]}
    return transformers.ResNetConfig(
        hidden_sizes=[64, 128, 256, 512], depths=[1] * 4, layer_type="basic", **stages
    )


def deformable_detr(layers: int = 2, size: tuple[int, int] = (800, 1333)) -> Workload:
    """`layers` is the depth of the encoder and of the decoder. The published model has six."""
    config = transformers.DeformableDetrConfig(
        backbone_config=_backbone(), encoder_layers=layers, decoder_layers=layers
    )
    image = torch.rand(1, 3, *size)
    return Detector(transformers.DeformableDetrForObjectDetection(config), image), (image,)


def rt_detr(layers: int = 3, size: tuple[int, int] = (640, 640)) -> Workload:
    """With the hybrid encoder and the three decoder layers of RT-DETR-R18."""
    config = transformers.RTDetrConfig(
        backbone_config=_backbone(),
        encoder_in_channels=[128, 256, 512],
        hidden_expansion=0.5,
        decoder_layers=layers,
    )
    image = torch.rand(1, 3, *size)
    return Detector(transformers.RTDetrForObjectDetection(config), image), (image,)
