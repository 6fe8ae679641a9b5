"""Creating the detector that a run starts from: new, adapted for fine-tuning, or loaded to resume."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from flax import nnx

from jaxdet.detectors import Detector
from jaxdet.evaluation.interfaces import DatasetLike, check_dataset
from jaxdet.nn import Backbone
from jaxdet.store import load_classifier
from jaxdet.store.detectors import load_detector_to_resume
from jaxdet.training.arguments import DEFAULT_METHOD, RunConfig, check_unchanged_on_resume, get_detector_class
from jaxdet.training.fine_tuning import adapt_detector
from jaxdet.training.output_directory import OutputDirectory
from jaxdet.training.pipeline.examples import (
    TrainingExample,
    compute_dataset_statistics,
    derive_white_level,
    load_examples,
)
from jaxdet.training.pipeline.split import DatasetSplit


def settings_for(
    dataset: DatasetLike, method: str | type[Detector] = DEFAULT_METHOD, **overrides: Any
) -> dict[str, Any]:
    """Returns the settings that `train` would derive from `dataset`, as keyword arguments for a detector class.

    Args:
        dataset: A dataset, as for `train`. Each image is decoded once.
        method: A method's name, its class, or a subclass of that.
        overrides: Settings to keep as given. The derived settings depend on them, as the anchors do on `image_size`.

    Example:
        >>> import jaxdet, numpy as np
        >>> data = jaxdet.Dataset.from_arrays([np.zeros((200, 300), np.uint8)], [[[0, 0, 40, 40]]], [[0]], ["cat"])
        >>> settings = settings_for(data, "faster-rcnn", image_size=100)
        >>> settings["anchor_sizes"], settings["strides"]
        ((20.0,), (8,))
    """
    detector_class = method if isinstance(method, type) and issubclass(method, Detector) else get_detector_class(method)
    check_dataset(dataset, "dataset")
    detector_class.Settings.of(**overrides)  # Rejects invalid settings before the images are read.
    return _derive_settings(detector_class, load_examples(dataset), overrides)


def create_initial_detector(
    method: str | Detector | None,
    backbone: str | Path | nnx.Module | None,
    config: RunConfig,
    split: DatasetSplit,
    output_directory: OutputDirectory | None,
    category_ids: Sequence[int | str] | None,
) -> Detector:
    """Returns the detector before the first step.

    Args:
        method: The `method` argument of `train`.
        backbone: The `backbone` argument of `train`.
        config: The validated configuration.
        split: The training examples and their classes.
        output_directory: The directory that holds the saved model, if the run is resumed.
        category_ids: The dataset's COCO id of each class, if it has any.
    """
    rngs = nnx.Rngs(config.options.seed)
    detector = None
    if isinstance(method, Detector):
        is_resumed = output_directory is not None and output_directory.resume_metadata is not None
        detector = adapt_detector(
            method,
            split.train_classes,
            split.train_examples,
            _omit_white_level(config.explicit_settings),
            rngs,
            resumed_settings=config.settings if is_resumed else None,
        )

    if output_directory and output_directory.resume_metadata:
        if detector is not None:
            adapted_settings = _omit_white_level(dataclasses.asdict(detector.settings))
            check_unchanged_on_resume(adapted_settings, output_directory.resume_metadata)
        elif not isinstance(backbone, str | Path | None):  # A custom module cannot be rebuilt from config.json.
            detector = config.detector_class(backbone, split.train_classes, rngs=rngs, **config.settings)
        return load_detector_to_resume(output_directory.files.directory, detector)

    if detector is None:
        settings = _derive_settings(config.detector_class, split.train_examples, config.settings)
        backbone_module = _create_backbone(config.backbone_name if backbone is None else backbone, rngs)
        detector = config.detector_class(backbone_module, split.train_classes, rngs=rngs, **settings)
    is_new_with_dataset_classes = detector is not method and detector.classes == tuple(split.train_classes)
    if is_new_with_dataset_classes and category_ids and None not in category_ids:
        detector.category_ids = tuple(category_ids)
    return _update_white_level(detector, config, split.train_examples)


def _omit_white_level(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Drops the setting that `_update_white_level` applies. It affects no layer, so it needs no rebuilt detector."""
    return {name: value for name, value in settings.items() if name != "white_level"}


def _update_white_level(detector: Detector, config: RunConfig, examples: Sequence[TrainingExample]) -> Detector:
    """Returns `detector`, or a copy with the white level that the user passed or that `examples` need."""
    derived_level = derive_white_level(examples, detector.settings.white_level)
    settings = dataclasses.replace(detector.settings, white_level=config.settings.get("white_level", derived_level))
    if settings != detector.settings:
        detector = nnx.clone(detector)
        detector.settings = settings
    return detector


def _create_backbone(backbone: str | Path | nnx.Module, rngs: nnx.Rngs) -> nnx.Module:
    if not isinstance(backbone, str | Path):
        return backbone
    return Backbone.small(rngs=rngs) if backbone == "small" else load_classifier(backbone)


def _derive_settings(
    detector_class: type[Detector], examples: Sequence[TrainingExample], overrides: Mapping[str, Any]
) -> dict[str, Any]:
    validated = detector_class.Settings.of(**overrides)
    image_size = validated.image_size if "image_size" in overrides else None
    statistics = compute_dataset_statistics(examples, image_size, getattr(validated, "max_size", None))
    fixed_settings = {"white_level": derive_white_level(examples), **overrides}
    return dataclasses.asdict(detector_class.Settings.of(statistics, **fixed_settings))
