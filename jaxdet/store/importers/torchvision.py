"""Importing torchvision's Faster R-CNN, with torchvision's defaults for values that a state dict does not store."""

import hashlib
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from flax.core import FrozenDict

from jaxdet.detectors import FasterRCNN
from jaxdet.detectors.base import validate_classes
from jaxdet.errors import InputError
from jaxdet.nn import Classifier
from jaxdet.store.abstract_modules import build_abstract_detector
from jaxdet.store.importers.coco_classes import COCO_CLASSES
from jaxdet.store.importers.torchvision_keys import Architecture, find_state_dicts, infer_architecture
from jaxdet.store.importers.torchvision_weights import load_weights
from jaxdet.store.torch_format.reader import MAX_EXPANSION_RATIO, LazyTensor, open_tensors
from jaxdet.validation import Fraction, Means, Stds, ValidatedDataclass

_SUPPORTED_FORMATS_HINT = (
    "jaxdet loads a directory that jaxdet saved, or the state dict of a torchvision Faster R-CNN with a ResNet-FPN "
    "backbone (v1 or v2, alone or in a training checkpoint, from torch.save or as safetensors)"
)

_TORCHVISION_DEFAULTS: dict[str, Any] = {
    "image_size": 800,
    "max_size": 1333,
    "mean": Classifier.mean,
    "std": Classifier.std,
    "epsilon": 1e-5,
    "anchor_sizes": (32, 64, 128, 256, 512),
    "aspect_ratios": (0.5, 1, 2),
    "candidates": 1000,
    "proposals": 1000,
    "proposal_iou": 0.7,
    "min_score": 0.05,
    "nms_iou": 0.5,
    "max_detections": 100,
}
# Maps keywords of torchvision's `FasterRCNN` to their equivalents in jaxdet.
_KEYWORD_ALIASES = {
    "min_size": "image_size",
    "image_mean": "mean",
    "image_std": "std",
    "rpn_pre_nms_top_n_test": "candidates",
    "rpn_post_nms_top_n_test": "proposals",
    "rpn_nms_thresh": "proposal_iou",
    "box_score_thresh": "min_score",
    "box_nms_thresh": "nms_iou",
    "box_detections_per_img": "max_detections",
}
IMPORT_KEYWORDS = {*_TORCHVISION_DEFAULTS, *_KEYWORD_ALIASES, "weights"}
"""The keywords of `load_detector` that supply values that a checkpoint does not store."""

# The BatchNorm epsilon that torchvision uses with each official file. A name ends in a prefix of the file's SHA-256.
_OFFICIAL_EPSILONS = {"fasterrcnn_resnet50_fpn_coco-258fb6c6": 0.0, "fasterrcnn_resnet50_fpn_v2_coco-dd69338a": 1e-5}
_BACKGROUND_NAME_PATTERN = re.compile(r"_*(background|bg)_*", re.IGNORECASE)
_AVERAGED_WEIGHTS_PATTERN = re.compile(r"(?<![a-z])(ema|swa|average)", re.IGNORECASE)


@dataclass(frozen=True)
class _Normalization(ValidatedDataclass):
    """The import keywords that are not detector settings: the pixel statistics and BatchNorm's epsilon."""

    mean: Means
    std: Stds
    epsilon: Fraction


class _ArgumentError(InputError):
    """An argument of `load_detector` is invalid, not the file, so the message does not list the supported formats."""


def import_detector(path: Path, classes: Sequence[str] | None, overrides: Mapping[str, Any]) -> FasterRCNN:
    """Imports the Faster R-CNN in a checkpoint. Its `assumed` lists the values that were taken from defaults."""
    overrides = {_KEYWORD_ALIASES.get(name, name): value for name, value in overrides.items()}
    try:
        with open_tensors(path) as tensors:
            return _convert_checkpoint(path, tensors, classes, overrides)
    except _ArgumentError as error:
        raise InputError(f"cannot load {path}: {error}") from error
    except InputError as error:
        raise InputError(f"cannot load {path}: {error}. {_SUPPORTED_FORMATS_HINT}") from error


def _convert_checkpoint(
    path: Path, tensors: Mapping[str, LazyTensor], classes: Sequence[str] | None, overrides: dict[str, Any]
) -> FasterRCNN:
    defaults = dict(_TORCHVISION_DEFAULTS)
    state_dicts = find_state_dicts(tensors)
    # The default is the first state dict that is not a moving average.
    default_key = min(state_dicts, key=lambda key: bool(_AVERAGED_WEIGHTS_PATTERN.search(key)))
    if len(state_dicts) > 1:
        defaults["weights"] = default_key
    key = str(overrides.get("weights", default_key))
    if key not in state_dicts:
        raise _ArgumentError(f"weights must be one of {list(state_dicts)}, not {key!r}")
    state_dict = state_dicts[key]
    _check_element_count(state_dict, path.stat().st_size)

    architecture = infer_architecture(state_dict)
    official_epsilon = _find_official_epsilon(path, architecture)
    if official_epsilon is not None:
        defaults["epsilon"] = official_epsilon
    if classes is None:
        if official_epsilon is None:
            classes = tuple(f"class {index + 1}" for index in range(architecture.class_count))
        else:
            classes = _parse_class_names(COCO_CLASSES, architecture.class_count)
        defaults["classes"] = classes

    settings = {name: value for name, value in (defaults | overrides).items() if name not in ("weights", "classes")}
    try:
        normalization = _Normalization(**{name: settings.pop(name) for name in _Normalization.get_field_names()})
        class_names = _parse_class_names(classes, architecture.class_count)
        detector = _build_detector(architecture, class_names, normalization, settings)
    except InputError as error:
        raise _ArgumentError(error) from error

    load_weights(detector, state_dict, normalization.epsilon)
    detector.category_ids = tuple(range(1, architecture.class_count + 1))
    detector.assumed = FrozenDict({name: value for name, value in defaults.items() if name not in overrides})
    return detector


def _check_element_count(state_dict: Mapping[str, LazyTensor], file_size: int) -> None:
    """Rejects tensors that are far larger than their file, as broadcast views of a small storage can be."""
    element_count = sum(math.prod(tensor.shape) for tensor in state_dict.values())
    if element_count > MAX_EXPANSION_RATIO * file_size:
        raise InputError(
            f"the tensors have {element_count:,} elements, far more than a file of {file_size:,} bytes can store"
        )


def _build_detector(
    architecture: Architecture, classes: Sequence[str], normalization: _Normalization, requested: dict[str, Any]
) -> FasterRCNN:
    """Returns an abstract detector with the `requested` settings and those that `architecture` determines."""
    conflicting_names = requested.keys() & {*architecture.settings, "context"}
    if conflicting_names:
        raise InputError(f"{min(conflicting_names)} cannot be set, because the weight shapes determine its value")
    fields: dict[str, Any] = {"torchvision": True, "regions": 512} | requested | architecture.settings
    # torchvision nests the anchor sizes by level.
    fields["anchor_sizes"] = np.array(fields["anchor_sizes"], object).ravel().tolist()
    settings = FasterRCNN.Settings.of(**fields)

    level_count = len(settings.strides)
    size_count = len(settings.anchor_sizes)
    ratio_count = len(settings.aspect_ratios)
    sizes_per_level, remainder = divmod(size_count, level_count)
    if remainder or sizes_per_level * ratio_count != architecture.anchors_per_cell:
        raise InputError(
            f"the model has {level_count} levels with {architecture.anchors_per_cell} anchors per cell, which does not "
            f"match {size_count} anchor_sizes and {ratio_count} aspect_ratios; set both to the values used in "
            "training, with the sizes of all levels in one list"
        )
    return build_abstract_detector(
        FasterRCNN,
        architecture.backbone,
        classes,
        settings,
        frozen_stride=4,  # As in torchvision, fine-tuning does not update the stem and the first stage.
        mean=normalization.mean,
        std=normalization.std,
    )


def _parse_class_names(classes: Sequence[str], class_count: int) -> tuple[str, ...]:
    """Returns `class_count` distinct names from "coco" or from a torchvision-style list.

    Such a list can start with a background name, which is dropped, and can repeat "N/A", which gets its label appended.
    """
    if isinstance(classes, str) and classes == "coco":
        classes = COCO_CLASSES
    if isinstance(classes, list | tuple):
        names = [str(name) for name in classes]
        if len(names) == class_count + 1 and _BACKGROUND_NAME_PATTERN.fullmatch(names[0]):
            names = names[1:]
        classes = [f"N/A {label}" if name == "N/A" else name for label, name in enumerate(names, start=1)]
    return validate_classes(classes, class_count)


def _find_official_epsilon(path: Path, architecture: Architecture) -> float | None:
    """Returns the epsilon of an official torchvision file, identified by name or SHA-256, or None for other files."""
    if architecture.backbone != "resnet50" or architecture.class_count != len(COCO_CLASSES):
        return None
    for name, epsilon in _OFFICIAL_EPSILONS.items():
        if path.name.startswith(name):
            return epsilon
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    for name, epsilon in _OFFICIAL_EPSILONS.items():
        if digest.startswith(name.rpartition("-")[2]):
            return epsilon
    return None
