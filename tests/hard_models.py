"""Tiny models, with random weights, of kinds that need hand work elsewhere."""

import pytest
import torch
from torch import nn


class Whisper(nn.Module):
    """From samples to logits, with the log-mel spectrogram of OpenAI's front end."""

    def __init__(self):
        super().__init__()
        transformers = pytest.importorskip("transformers")
        sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
        config = transformers.WhisperConfig(
            **{f"{part}_{key}": x for part in ("encoder", "decoder") for key, x in sizes.items()},
            **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 0),
            vocab_size=50,
            num_mel_bins=8,
            d_model=16,
            max_source_positions=10,
            max_target_positions=8,
            decoder_start_token_id=1,
            init_std=0.2,
        )
        self.model = transformers.WhisperForConditionalGeneration(config)
        self.register_buffer("filters", torch.rand(8, 201) ** 8)

    def forward(self, audio, tokens):
        spectra = torch.stft(
            audio, 400, 160, window=torch.hann_window(400).to(audio), return_complex=True
        )
        levels = (self.filters @ spectra[..., :-1].abs() ** 2).clamp(min=1e-10).log10()
        features = (torch.maximum(levels, levels.max() - 8) + 4) / 4
        return self.model(features, decoder_input_ids=tokens, use_cache=False).logits


class FourierUnit(nn.Module):
    """As in LaMa: a convolution over the real and the imaginary parts of a spectrum."""

    def __init__(self):
        super().__init__()
        self.mix = nn.Sequential(nn.Conv2d(8, 8, 1, bias=False), nn.BatchNorm2d(8), nn.ReLU())

    def forward(self, x):
        spectrum = torch.fft.rfftn(x, dim=(-2, -1), norm="ortho")
        mixed = self.mix(torch.stack([spectrum.real, spectrum.imag], 2).flatten(1, 2))
        parts = mixed.unflatten(1, (-1, 2))
        spectrum = torch.complex(parts[:, :, 0], parts[:, :, 1])
        return torch.fft.irfftn(spectrum, s=x.shape[-2:], dim=(-2, -1), norm="ortho")


class GraphNetwork(nn.Module):
    """An edge convolution, whose messages are pooled as PyTorch Geometric does it."""

    def __init__(self):
        super().__init__()
        self.message = nn.Linear(8, 4)

    def forward(self, x, edges):
        source, target = x[edges[0]], x[edges[1]]
        messages = self.message(torch.cat([target, source - target], 1))
        index = edges[1].view(-1, 1).expand_as(messages)
        return torch.zeros_like(x).scatter_reduce_(0, index, messages, "amax", include_self=False)


class Dinov2(nn.Module):
    def __init__(self):
        super().__init__()
        transformers = pytest.importorskip("transformers")
        sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        config = transformers.Dinov2Config(**sizes, image_size=98, initializer_range=0.2)
        self.model = transformers.Dinov2Model(config)

    def forward(self, image):
        return self.model(image).last_hidden_state


class Sam(nn.Module):
    def __init__(self):
        super().__init__()
        transformers = pytest.importorskip("transformers")
        image, layers = (
            {"image_size": 48, "patch_size": 8},
            {"num_attention_heads": 2, "mlp_dim": 32},
        )
        vision = {"output_channels": 16, "num_pos_feats": 8, "window_size": 4}
        blocks = {"num_hidden_layers": 2, "global_attn_indexes": [1], "initializer_range": 0.2}
        config = transformers.SamConfig(
            vision_config={"hidden_size": 16, **image, **layers, **vision, **blocks},
            prompt_encoder_config={"hidden_size": 16, "mask_input_channels": 4, **image},
            mask_decoder_config={
                "hidden_size": 16,
                "num_hidden_layers": 1,
                "iou_head_hidden_dim": 16,
                **layers,
            },
        )
        self.model = transformers.SamModel(config)
        for weight in self.model.parameters():  # Some start as zeros, or nearly.
            nn.init.normal_(weight, std=0.3)

    def forward(self, image, points, labels):
        result = self.model(image, input_points=points, input_labels=labels)
        return result.pred_masks, result.iou_scores


def resnet(transformers):
    sizes = {"embedding_size": 8, "hidden_sizes": [8] * 4, "depths": [1] * 4}
    return transformers.ResNetConfig(**sizes, layer_type="basic", out_indices=[1, 2, 3, 4])


def swin(transformers, stages=2):
    """Only the second block of a stage shifts its windows."""
    sizes = {"depths": [2] + [1] * (stages - 1), "num_heads": [2] * stages, "window_size": 3}
    return transformers.SwinConfig(embed_dim=8, **sizes, out_indices=[*range(1, stages + 1)])


def with_random_layers(model):
    """Offsets, weights and heads start as constants, which would hide any mix-up."""
    for module in model.modules():
        if isinstance(module, nn.Linear):
            module.reset_parameters()
    return model


class GroundingDino(nn.Module):
    def __init__(self):
        super().__init__()
        transformers = pytest.importorskip("transformers")
        sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
        text = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 16}
        config = transformers.GroundingDinoConfig(
            **{f"{part}_{key}": x for part in ("encoder", "decoder") for key, x in sizes.items()},
            backbone_config=swin(transformers),
            text_config=transformers.BertConfig(**text, num_hidden_layers=1, vocab_size=1100),
            d_model=32,
            num_feature_levels=2,
            num_queries=5,
            max_text_len=8,
            decoder_bbox_embed_share=False,
        )
        self.model = with_random_layers(transformers.GroundingDinoForObjectDetection(config))

    def forward(self, image, tokens):
        result = self.model(image, tokens)
        return result.logits, result.pred_boxes


class Mask2Former(nn.Module):
    def __init__(self, backbone=resnet):
        super().__init__()
        transformers = pytest.importorskip("transformers")
        widths = ("feature_size", "mask_feature_size", "hidden_dim", "dim_feedforward")
        config = transformers.Mask2FormerConfig(
            **dict.fromkeys((*widths, "encoder_feedforward_dim"), 32),
            backbone_config=backbone(transformers),
            encoder_layers=1,
            decoder_layers=2,
            num_attention_heads=2,
            num_queries=5,
        )
        self.model = with_random_layers(transformers.Mask2FormerForUniversalSegmentation(config))

    def forward(self, image):
        result = self.model(image)
        return result.class_queries_logits, result.masks_queries_logits
