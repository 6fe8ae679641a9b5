"""Training torchvision's Faster R-CNN ResNet-18 FPN for a fixed time, with jaxdet's optimizer and schedule."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import timm
import torch
from torchvision.models.detection import FasterRCNN, backbone_utils
from torchvision.ops import FrozenBatchNorm2d

import jaxdet
from experiments.benchmarks.common.networks import HUB_NAMES
from experiments.benchmarks.common.torchvision_models import convert_to_tensor, run_torchvision_detector

BATCH_SIZE = 2
PEAK_LEARNING_RATE = 3e-4
WARMUP_STEP_COUNT = 10
WEIGHT_DECAY = 0.05
MAX_GRADIENT_NORM = 5

type TrainingExample = tuple[torch.Tensor, dict[str, torch.Tensor]]


@dataclass(frozen=True)
class TorchvisionDetector:
    """A torchvision model with the interface that `jaxdet.evaluate` needs."""

    model: torch.nn.Module
    classes: Sequence[str]

    def detect(self, image: np.ndarray, threshold: float) -> jaxdet.Detections:
        """Returns the detections above the model's `box_score_thresh`. `threshold` is ignored."""
        return run_torchvision_detector(self.model, image)


def build_model(class_count: int, image_size: int) -> torch.nn.Module:
    backbone = backbone_utils.resnet_fpn_backbone(backbone_name="resnet18", weights=None, norm_layer=FrozenBatchNorm2d)
    state_dict = timm.create_model(f"hf-hub:{HUB_NAMES['ResNet-18']}", pretrained=True).state_dict()
    missing_keys = backbone.body.load_state_dict(state_dict, strict=False).missing_keys
    if missing_keys:
        raise AssertionError(f"timm's ResNet-18 has no tensors {missing_keys}")
    model = FasterRCNN(backbone, class_count + 1, min_size=image_size, box_score_thresh=0.001)
    return model.to(memory_format=torch.channels_last)


def generate_examples(dataset: jaxdet.Dataset) -> Iterator[TrainingExample]:
    """Yields shuffled epochs without end, with random horizontal flips."""
    rng = np.random.default_rng(0)
    while True:
        for index in rng.permutation(len(dataset)).tolist():
            example = dataset[index]
            image = example.read_image()
            boxes = example.boxes.copy()
            if rng.random() < 0.5:
                image = image[:, ::-1]
                boxes[:, [0, 2]] = image.shape[1] - boxes[:, [2, 0]]
            target = {"boxes": torch.tensor(boxes).float(), "labels": torch.tensor(example.labels + 1).long()}
            yield convert_to_tensor(image), target


def train_torchvision(dataset: jaxdet.Dataset, image_size: int, minutes: float) -> tuple[TorchvisionDetector, int]:
    """Trains for `minutes`, or for one step if that takes longer. Returns the detector and the number of steps."""
    start_time = time.perf_counter()
    model = build_model(len(dataset.classes), image_size)
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, weight_decay=WEIGHT_DECAY, fused=True)
    examples = generate_examples(dataset)
    step_count = 0
    elapsed_fraction = 0.0
    while elapsed_fraction < 1:
        images, targets = zip(*(next(examples) for _ in range(BATCH_SIZE)), strict=True)
        step_count += 1
        warmup_factor = min(step_count / WARMUP_STEP_COUNT, 1)
        optimizer.param_groups[0]["lr"] = PEAK_LEARNING_RATE * warmup_factor * (1 - elapsed_fraction)
        optimizer.zero_grad()
        sum(model(list(images), list(targets)).values()).backward()
        torch.nn.utils.clip_grad_norm_(parameters, MAX_GRADIENT_NORM)
        optimizer.step()
        elapsed_fraction = (time.perf_counter() - start_time) / (60 * minutes)
    return TorchvisionDetector(model.eval(), dataset.classes), step_count
