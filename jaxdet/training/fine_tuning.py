"""Adapting a trained detector to other classes or settings, keeping every weight whose meaning is unchanged."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx

from jaxdet.detectors import Detector
from jaxdet.detectors.base import get_module_structure, set_compute_dtype
from jaxdet.errors import InputError
from jaxdet.text import format_list, normalize_name
from jaxdet.training.pipeline.examples import TrainingExample, compute_dataset_statistics, find_unknown_classes
from jaxdet.training.weight_transfer import match_class_names, transfer_weights

_CAPACITY_SETTINGS = ("max_detections", "proposals", "regions", "candidates")
_MIN_CAPACITY_PER_OBJECT = 2
_MAX_ANCHOR_MISMATCH = 1.5  # The ratio in size or aspect ratio that box regression can correct.
_MAX_LONG_SIDE = 8192  # The upper bound of the setting `max_size`.


def adapt_detector(
    detector: Detector,
    classes: Sequence[str],
    examples: Sequence[TrainingExample],
    overrides: Mapping[str, Any],
    rngs: nnx.Rngs,
    *,
    resumed_settings: Mapping[str, Any] | None = None,
) -> Detector:
    """Returns a detector for `classes` with the settings in `overrides`, initialized from `detector`.

    If `detector` already has those settings and classes, in any order, it is returned itself. If `examples` have
    objects of a class that `detector` knows, the result detects that class as `detector` does: the image size, strides
    and anchors are kept. Otherwise they follow the data.

    Args:
        detector: The trained detector.
        classes: The names that the labels of `examples` index.
        examples: The training examples.
        overrides: The settings that the user passed.
        rngs: The source of the weights that are not transferred.
        resumed_settings: The settings of a run that is resumed. They replace those that would be derived.
    """
    old_settings = dataclasses.asdict(detector.settings)
    settings = dataclasses.asdict(detector.Settings.of(**old_settings | dict(overrides)))
    overrides = {name: settings[name] for name in overrides}
    has_same_settings = settings == old_settings
    has_same_classes = set(map(normalize_name, detector.classes)) == set(map(normalize_name, classes))
    if has_same_classes and has_same_settings:
        return detector

    if not _can_rebuild(detector):
        if not has_same_settings:
            requested_changes = f"other values of {', '.join(overrides)}"
        elif find_unknown_classes(examples, classes, detector.classes):
            requested_changes = f"the dataset's classes ({format_list(classes)})"
        else:
            return detector
        raise InputError(f"the detector has custom modules, so only your code can build it with {requested_changes}")

    if has_same_classes:
        classes = detector.classes
    else:
        changes = _select_setting_changes(detector, classes, examples, overrides, resumed_settings)
        settings = old_settings | changes | overrides
    backbone = nnx.clone(detector.backbone)
    if old_settings["precision"] != "float32":
        set_compute_dtype("float32", backbone)  # The constructor applies the new detector's precision.
    adapted_detector = type(detector)(backbone, classes, rngs=rngs, **settings)
    adapted_detector.category_ids = detector.category_ids if has_same_classes else None
    transfer_weights(detector, adapted_detector)
    return adapted_detector


def find_changed_settings(source: Detector, detector: Detector) -> dict[str, tuple[object, object]]:
    """Returns the value in `source` and the value in `detector` of each setting that differs."""
    old_settings = dataclasses.asdict(source.settings)
    settings = dataclasses.asdict(detector.settings)
    return {name: (old_settings[name], value) for name, value in settings.items() if value != old_settings[name]}


def suggest_settings(
    detector: Detector, examples: Sequence[TrainingExample], overrides: Mapping[str, Any]
) -> dict[str, object]:
    """Returns the image size, strides and anchors that suit `examples`, where they differ from `detector`'s."""
    settings = dataclasses.asdict(detector.settings)
    changes = _derive_setting_changes(detector, examples, {name: settings[name] for name in overrides})
    return {
        name: value
        for name, value in changes.items()
        if value != settings[name] and name not in overrides and name not in _CAPACITY_SETTINGS
    }


def _can_rebuild(detector: Detector) -> bool:
    """Returns whether the standard constructor reproduces the module structure of `detector`."""
    if type(detector).__init__ is not Detector.__init__:
        return False

    def build_detector(backbone: nnx.Module) -> Detector:
        return type(detector)(backbone, detector.classes, rngs=nnx.Rngs(0), **dataclasses.asdict(detector.settings))

    abstract_detector = jax.eval_shape(build_detector, detector.backbone)
    return get_module_structure(abstract_detector) == get_module_structure(detector)


def _select_setting_changes(
    detector: Detector,
    classes: Sequence[str],
    examples: Sequence[TrainingExample],
    overrides: dict[str, Any],
    resumed_settings: Mapping[str, Any] | None,
) -> dict[str, Any]:
    """Returns the settings that change when `detector` gets other `classes`. The arguments are `adapt_detector`'s."""
    changes = _derive_setting_changes(detector, examples, overrides)
    if resumed_settings is not None:
        return {name: resumed_settings[name] for name in (*changes, "background_logits") if name in resumed_settings}

    is_shared = match_class_names(detector.classes, classes) >= 0
    if any(is_shared[example.labels[~example.ignored]].any() for example in examples):
        min_capacity = _MIN_CAPACITY_PER_OBJECT * max(np.count_nonzero(~example.ignored) for example in examples)
        changes = {
            name: value
            for name, value in changes.items()
            if name in _CAPACITY_SETTINGS and getattr(detector.settings, name) < min_capacity
        }
    if is_shared.any():
        removed_count = len(detector.classes) - np.count_nonzero(is_shared)
        changes["background_logits"] = detector.settings.background_logits + removed_count
    return changes


def _derive_setting_changes(
    detector: Detector, examples: Sequence[TrainingExample], overrides: dict[str, Any]
) -> dict[str, Any]:
    """Returns the settings that suit `examples`.

    The image size and the capacities only grow. Anchors, windows and strides stay if they cover the objects.
    """
    old_settings = dataclasses.asdict(detector.settings)
    old_image_size = old_settings["image_size"]
    image_size = overrides.get("image_size")
    if not image_size:
        image_size = max(old_image_size, compute_dataset_statistics(examples, None).image_size)
    max_size = old_settings.get("max_size")
    if max_size:
        max_size = min(max_size * max(image_size, old_image_size) // old_image_size, _MAX_LONG_SIDE)
    statistics = compute_dataset_statistics(examples, image_size, overrides.get("max_size", max_size))

    strides = old_settings.get("strides", ())
    keep_strides = len(strides) > 1 or (len(strides) == 1 and strides[0] <= statistics.stride)
    fixed_settings = {"strides": strides} if keep_strides else {}
    derived_settings = detector.Settings.fitted(statistics, fixed_settings | overrides) | fixed_settings
    covers_objects = all(
        _covers_range(old_settings[name], values)
        for name, values in derived_settings.items()
        if isinstance(values, tuple)
    )

    changes = {"image_size": image_size} if covers_objects else dict(derived_settings)
    for name in _CAPACITY_SETTINGS:
        if name in derived_settings:
            changes[name] = max(old_settings[name], derived_settings[name])
    if max_size:
        changes["max_size"] = max_size
    return changes


def _covers_range(values: Sequence[float], required_values: Sequence[float]) -> bool:
    covers_minimum = min(values) <= _MAX_ANCHOR_MISMATCH * min(required_values)
    covers_maximum = max(required_values) <= _MAX_ANCHOR_MISMATCH * max(values)
    return covers_minimum and covers_maximum
