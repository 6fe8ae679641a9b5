"""Saving and loading detectors. A saved model is a directory with `config.json` and `model.safetensors`."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Final, cast

import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from jaxdet.atomic_files import replace_atomically, write_atomically
from jaxdet.detectors import METHODS, Detector, Settings
from jaxdet.detectors.base import get_module_structure, replace_settings, validate_classes
from jaxdet.detectors.held_out import HeldOut
from jaxdet.errors import InputError, add_error_context
from jaxdet.store.abstract_modules import build_abstract_detector
from jaxdet.store.config import is_detector_config, make_config, read_config
from jaxdet.store.hub import (
    CONFIG_FILENAME,
    MODEL_FILENAMES,
    WEIGHTS_FILENAME,
    find_config_file,
    find_weights_file,
    is_in_hub_cache,
)
from jaxdet.store.importers.torchvision import import_detector
from jaxdet.store.weights import encode_weights, is_detector_weights, read_weights, set_weights

PACKAGED_MODEL_DIRECTORY: Final = Path(__file__).with_name("packaged")
_CHECKPOINT_SUFFIXES = (".pth", ".pt", ".ckpt", ".safetensors")


def save_detector(
    detector: Detector, folder: str | Path, *, overwrite: bool = False, dtype: DTypeLike | None = None
) -> None:
    """Saves a detector for `load_detector`. An interrupted save never pairs new weights with an old config.

    Args:
        detector: The detector to save. One with custom modules must be loaded with `load_detector(folder, like=...)`.
        folder: The output directory, which is created if it does not exist.
        overwrite: Whether to replace an existing model in `folder`. Another program's files are never replaced.
        dtype: None saves the weights unchanged. "float16" halves the file size, and the model loads as float32;
            biases, BatchNorm statistics and tensors that exceed the range of float16 are not converted.

    Example:
        >>> save_detector(load_detector(), "my-model", dtype="float16")  # doctest: +SKIP
    """
    if dtype not in (None, "float16", np.float16):
        raise InputError(f'dtype must be "float16", or None to save the weights unchanged, not {dtype!r}')
    if not isinstance(detector, Detector):
        raise InputError(f"detector must be a jaxdet.detectors.Detector, not a {type(detector).__name__}")
    directory = Path(folder).expanduser()
    check_model_ownership(directory)
    if contains_model(directory) and not overwrite:
        raise InputError(f"{directory} already contains a model; choose another directory, or pass overwrite=True")
    write_model(detector, directory, as_float16=dtype is not None)


def write_model(
    detector: Detector, directory: Path, *, as_float16: bool = False, with_checkpoint: bool = False
) -> None:
    """Writes both files of a model, replacing existing ones. A symbolic link is replaced, not the file it points to.

    Both files are written before either is renamed. The weights are renamed first, so that their `config_id` rejects
    an old config, even one that has no id.
    """
    config = make_config(detector)
    weights_content = encode_weights(
        detector, cast(str, config.config_id), as_float16=as_float16, with_checkpoint=with_checkpoint
    )
    directory.mkdir(parents=True, exist_ok=True)
    with replace_atomically(directory / CONFIG_FILENAME, follow_symlinks=False) as config_path:
        config_path.write_bytes(config.encode_json())
        write_atomically(directory / WEIGHTS_FILENAME, weights_content, follow_symlinks=False)


def check_model_ownership(directory: Path) -> None:
    """Raises `InputError` if saving a model to `directory` would replace files that the user has not saved."""
    if directory.resolve().is_relative_to(PACKAGED_MODEL_DIRECTORY.resolve()):
        raise InputError(f"{directory} is the packaged model, which is part of jaxdet; choose another directory")
    if is_in_hub_cache(directory):
        raise InputError(f"{directory} is a snapshot in the Hugging Face cache; choose another directory")
    config_path = directory / CONFIG_FILENAME
    weights_path = directory / WEIGHTS_FILENAME
    if config_path.exists():
        foreign_path = None if is_detector_config(config_path) else config_path
    else:
        foreign_path = weights_path if weights_path.exists() and not is_detector_weights(weights_path) else None
    if foreign_path:
        raise InputError(f"{foreign_path} is not a file of a jaxdet detector; move it, or choose another directory")
    for path in (config_path, weights_path):
        if path.exists() and not path.is_symlink() and not os.access(path, os.W_OK):
            raise InputError(f"{path} is read-only; make it writable, or choose another directory")


def load_detector(
    source: str | Path | None = None,
    *,
    like: Detector | None = None,
    classes: Sequence[str] | None = None,
    **settings: Any,
) -> Detector:
    """Loads a model that `save_detector` or `train` saved, or a checkpoint of torchvision's ResNet-FPN Faster R-CNN.

    Args:
        source: A directory, a model name on the Hugging Face Hub, or a checkpoint file. Defaults to the packaged model.
        like: A detector with the same architecture, required if the model has a custom backbone or other custom
            modules. `like` is not modified and its weights are ignored: the result has the saved weights, classes and
            settings.
        classes: Replacement class names. For a checkpoint, "coco" selects the 90 COCO names.
        settings: Overrides for fields of the model's `Settings`, such as `image_size` or `max_detections`. A checkpoint
            also accepts `mean`, `std`, BatchNorm's `epsilon`, and `weights`, the key of one of its state dicts. Values
            that a checkpoint does not store default to torchvision's, and are listed in the result's `assumed`.

    Raises:
        InputError: The model is missing, damaged, unsupported or in a newer format, or requires `like`.

    Example:
        >>> detector = load_detector("model.pth", classes=["cat", "dog"], image_size=600)  # doctest: +SKIP
        >>> detector.assumed["max_size"]  # doctest: +SKIP
        1333
    """
    if source is None:
        source = PACKAGED_MODEL_DIRECTORY
    checkpoint_path = _find_checkpoint_file(source)
    if checkpoint_path is not None:
        if like is not None:
            raise InputError(f"`like` applies only to a model directory that jaxdet saved, but {source} is a file")
        return import_detector(checkpoint_path, classes, settings)

    detector = _load_saved_detector(source, like, settings)
    if classes is not None:
        detector.classes = validate_classes(classes, len(detector.classes))
    return detector


def _find_checkpoint_file(source: str | Path) -> Path | None:
    """Returns the path of the checkpoint that `source` names, or None if `source` refers to a jaxdet model."""
    path = Path(source).expanduser()
    if path.suffix.lower() in _CHECKPOINT_SUFFIXES and not path.exists():
        raise InputError(f"there is no file {source}")
    if path.name in MODEL_FILENAMES and all(path.with_name(filename).is_file() for filename in MODEL_FILENAMES):
        with suppress(InputError):  # The config next to a state dict can belong to another library.
            read_config(path.with_name(CONFIG_FILENAME))
            return None
    return path if path.is_file() else None


def load_detector_to_resume(directory: Path, like: Detector | None) -> Detector:
    """Loads the model of a training run even if a save was interrupted, since a checkpoint replaces its weights."""
    return _load_saved_detector(directory, like, {}, check_config_id=False)


def _load_saved_detector(
    source: str | Path, like: Detector | None, overrides: Mapping[str, Any], *, check_config_id: bool = True
) -> Detector:
    config_path = find_config_file(source)
    config = read_config(config_path)
    weights_path = find_weights_file(source, config_path)
    if like is None and config.architecture.backbone is None:
        raise InputError(
            f"{source} has a custom backbone or other custom modules, which jaxdet cannot build: "
            "build a detector with the same architecture, and call load_detector(source, like=detector)"
        )
    if like is not None and (not isinstance(like, Detector) or like.method != config.method):
        raise InputError(f"`like` must be a {config.method} detector to load {source}, not a {type(like).__name__}")

    with add_error_context(config_path):
        detector_class = config.get_detector_class() if like is None else type(like)
        saved_settings = config.parse_settings(detector_class)
        classes = validate_classes(config.classes)
    settings = saved_settings.of(**{**dataclasses.asdict(saved_settings), **overrides})
    if not _have_same_structure(config.method, saved_settings, settings):
        raise InputError(f"cannot override {' or '.join(overrides)}: the saved weights would not match the model")

    if like is None:
        with add_error_context(config_path):
            detector = config.build_detector(settings)
        mismatch_prefix = f"{weights_path} does not match its {CONFIG_FILENAME}"
    else:
        detector = nnx.clone(like)
        mismatch_prefix = f"{weights_path} does not match `like`{_format_differences(like.settings, settings)}"

    tensors, config_id = read_weights(weights_path)
    if check_config_id and config_id not in (None, config.config_id):
        raise InputError(
            f"{weights_path} was saved with another {CONFIG_FILENAME}: its config_id is {config_id}, but the config's "
            f"is {config.config_id}. A save was interrupted, or the files are from two models. Save or copy the model "
            "again, or resume its training run"
        )
    with add_error_context(mismatch_prefix):
        set_weights(detector, tensors)
        if detector.settings.neck_strides != settings.neck_strides:
            raise InputError(f"the neck has strides {detector.settings.neck_strides}; expected {settings.neck_strides}")
    detector.classes = classes
    detector.category_ids = config.category_ids
    detector.held_out = config.held_out
    replace_settings(detector, settings)
    return detector


def _have_same_structure(method: str, first: Settings, second: Settings) -> bool:
    """Returns whether `method` has the same layers and weight shapes under both settings.

    Custom modules cannot be rebuilt here, so this compares the built-in detector on the small backbone.
    """
    if first == second or method not in METHODS:
        return True
    detector_class = METHODS[method]

    def get_structure(settings: Settings) -> object:
        fields = {name: getattr(settings, name) for name in detector_class.Settings.get_field_names()}
        detector = build_abstract_detector(detector_class, "small", ["a"], detector_class.Settings(**fields))
        return get_module_structure(detector)

    return get_structure(first) == get_structure(second)


def _format_differences(actual: Settings, expected: Settings) -> str:
    """Returns a clause such as ", whose hidden is 8 instead of 32" for each field that differs."""
    clauses = []
    for name in expected.get_field_names():
        actual_value = getattr(actual, name)
        expected_value = getattr(expected, name)
        if actual_value != expected_value:
            clauses.append(f", whose {name} is {actual_value} instead of {expected_value}")
    return "".join(clauses)


def read_held_out(source: str | Path | None) -> HeldOut | None:
    """Returns the images that `train` held out for a model, if any.

    The packaged model and torchvision checkpoints have no such record.
    """
    if source is None or _find_checkpoint_file(source) is not None:
        return None
    return read_config(find_config_file(source)).held_out


def contains_model(directory: Path) -> bool:
    """Returns whether saving a model to `directory` would overwrite a file."""
    return any((directory / filename).exists() for filename in MODEL_FILENAMES)
