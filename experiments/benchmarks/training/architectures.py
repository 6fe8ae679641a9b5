"""Faster R-CNN architectures, built with the same layers and ImageNet weights in jaxdet and in torchvision."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import timm
import torch
from flax import nnx
from torch import nn
from torchvision.models import detection
from torchvision.ops import MultiScaleRoIAlign

import jaxdet
from experiments.benchmarks.common.networks import HUB_NAMES
from jaxdet.detectors import FasterRCNN
from jaxdet.nn import Backbone

CLASS_COUNT = 20
MAX_POOLED_STRIDE = 32


@dataclass(frozen=True)
class Architecture:
    """A detector and the size of its training images.

    Attributes:
        description: The text of the architecture's table row.
        hub_name: The pretrained classifier of the backbone.
        image_size: The height and width of the images.
        frozen_stride: Layers up to this stride are not trained.
        frozen_prefixes: The prefixes of timm's names for the same layers.
        settings: The settings of `FasterRCNN` that differ from its defaults.
    """

    description: str
    hub_name: str
    image_size: tuple[int, int]
    frozen_stride: int
    frozen_prefixes: tuple[str, ...]
    settings: Mapping[str, object] = field(default_factory=dict)


ARCHITECTURES = {
    "mobilenet": Architecture(
        description="jaxdet's default: MobileNetV3, one map, 128 regions, 384x288",
        hub_name=HUB_NAMES["MobileNetV3"],
        image_size=(288, 384),
        frozen_stride=8,
        frozen_prefixes=("conv_stem", "blocks.0", "blocks.1", "blocks.2"),
    ),
    "resnet18": Architecture(
        description="torchvision's default: ResNet-18 FPN, 512 regions, 512x384",
        hub_name=HUB_NAMES["ResNet-18"],
        image_size=(384, 512),
        frozen_stride=4,
        frozen_prefixes=("conv1", "layer1"),
        settings={
            "strides": (4, 8, 16, 32, 64),
            "anchor_sizes": (32, 64, 128, 256, 512),
            "channels": 256,
            "norm": False,
            "candidates": 2000,
            "proposals": 2000,
            "regions": 512,
            "pooled_size": 7,
            "hidden": 1024,
        },
    ),
}


def build_jaxdet_backbone(architecture: Architecture) -> Backbone:
    return Backbone.of(jaxdet.load_classifier(architecture.hub_name), frozen_stride=architecture.frozen_stride)


def build_jaxdet_detector(architecture: Architecture) -> FasterRCNN:
    classes = [str(label) for label in range(CLASS_COUNT)]
    return FasterRCNN(build_jaxdet_backbone(architecture), classes, rngs=nnx.Rngs(0), **architecture.settings)


def build_torch_trunk(architecture: Architecture) -> nn.Module:
    """Returns timm's feature extractor, with the same frozen layers as jaxdet's and with frozen BatchNorm."""
    trunk = timm.create_model(f"hf-hub:{architecture.hub_name}", pretrained=True, features_only=True).eval()
    for name, parameter in trunk.named_parameters():
        parameter.requires_grad = not name.startswith(architecture.frozen_prefixes)
    for layer in trunk.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.requires_grad_(False)
    return trunk


def get_trainable_parameters(model: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


class TorchFeatureExtractor(nn.Module):
    """jaxdet's backbone and neck in PyTorch. With several strides, the neck is torchvision's feature pyramid."""

    def __init__(self, architecture: Architecture, detector: FasterRCNN) -> None:
        super().__init__()
        settings = detector.settings
        width = settings.channels
        self.strides = settings.strides
        self.out_channels = width
        self.trunk = build_torch_trunk(architecture)
        input_widths = [info["num_chs"] for info in self.trunk.feature_info if info["reduction"] >= self.strides[0]]
        self.laterals = nn.ModuleList(nn.Conv2d(input_width, width, 1) for input_width in input_widths)
        self.norms = nn.ModuleList(nn.LayerNorm(width) if settings.norm else nn.Identity() for _ in input_widths)
        self.outputs = nn.ModuleList(nn.Conv2d(width, width, 3, padding=1) for _ in self.strides[: len(input_widths)])

    def forward(self, images: torch.Tensor) -> dict[str, torch.Tensor]:
        trunk_maps = self.trunk(images)[-len(self.laterals) :]
        merged_maps: list[torch.Tensor] = []
        for trunk_map, lateral, norm in zip(trunk_maps[::-1], self.laterals[::-1], self.norms[::-1], strict=True):
            level = norm(lateral(trunk_map).permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
            if merged_maps:
                level = level + nn.functional.interpolate(merged_maps[0], level.shape[2:])
            merged_maps.insert(0, level)
        levels = [output(level) for output, level in zip(self.outputs, merged_maps, strict=False)]
        while len(levels) < len(self.strides):
            levels.append(levels[-1][:, :, ::2, ::2])
        return {str(stride): level for stride, level in zip(self.strides, levels, strict=True)}


def build_torch_detector(architecture: Architecture, detector: FasterRCNN) -> detection.FasterRCNN:
    """Returns torchvision's detector with the layers and the settings of `detector`."""
    settings = detector.settings
    anchor_sizes = np.reshape(settings.anchor_sizes, (len(settings.strides), -1)).tolist()
    pooled_levels = [str(stride) for stride in settings.strides if stride <= MAX_POOLED_STRIDE]
    return detection.FasterRCNN(
        TorchFeatureExtractor(architecture, detector),
        min_size=min(architecture.image_size),
        max_size=max(architecture.image_size),
        rpn_anchor_generator=detection.rpn.AnchorGenerator(anchor_sizes, [settings.aspect_ratios] * len(anchor_sizes)),
        rpn_pre_nms_top_n_train=settings.candidates,
        rpn_post_nms_top_n_train=settings.proposals,
        box_roi_pool=MultiScaleRoIAlign(pooled_levels, settings.pooled_size, sampling_ratio=2),
        box_head=detection.faster_rcnn.TwoMLPHead(settings.channels * settings.pooled_size**2, settings.hidden),
        box_predictor=detection.faster_rcnn.FastRCNNPredictor(settings.hidden, CLASS_COUNT + 1),
        box_batch_size_per_image=settings.regions,
    )
