"""Validating the arguments of `train`, and merging them with those of the checkpoint that a run resumes from."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from flax import linen, nnx

from jaxdet.detectors import METHODS, Detector
from jaxdet.errors import InputError
from jaxdet.evaluation.interfaces import check_dataset
from jaxdet.training.checkpoints import CheckpointMetadata
from jaxdet.training.options import Options
from jaxdet.validation import check_argument, check_setting_names, is_number_between

DEFAULT_BACKBONE = "timm/mobilenetv3_large_100.ra_in1k"
"""The pretrained classifier that `train` uses as the backbone by default."""
DEFAULT_METHOD = "faster-rcnn"
_DEFAULT_MINUTES = 5
_MAX_RUN_LENGTH = 10**9  # In minutes or epochs.
_MAX_START_TIME = 1e12


class RunConfig(NamedTuple):
    """The validated configuration of a run.

    Attributes:
        detector_class: The class of the detector to train.
        backbone_name: The backbone's name or directory, or the class name of a custom module.
        options: The training hyperparameters.
        settings: The detector settings that were passed to this call or are stored in the resumed checkpoint.
        explicit_settings: The detector settings that were passed to this call.
    """

    detector_class: type[Detector]
    backbone_name: str
    options: Options
    settings: dict[str, Any]
    explicit_settings: dict[str, Any]

    @classmethod
    def from_arguments(
        cls,
        method: str | Detector | None,
        backbone: str | Path | nnx.Module | None,
        overrides: Mapping[str, Any],
        resume_metadata: CheckpointMetadata | None,
        parameter_names: Sequence[str],
    ) -> Self:
        """Validates the arguments of `train`, and takes omitted ones from `resume_metadata` if that is given.

        The error for an unknown name in `overrides` also suggests `parameter_names`, the named parameters of `train`.
        """
        if isinstance(method, Detector) and backbone is not None:
            raise InputError("backbone cannot be set when method is a detector that is already built")
        names: dict[str, Any] = {}
        if method is not None:
            names["method"] = method.method if isinstance(method, Detector) else method
        if backbone is not None:
            names["backbone"] = str(backbone) if isinstance(backbone, str | Path) else type(backbone).__name__
        if resume_metadata:
            check_unchanged_on_resume(names, resume_metadata)
        values = (resume_metadata.choices if resume_metadata else {}) | names | dict(overrides)
        method_name = values.pop("method", DEFAULT_METHOD)
        backbone_name = values.pop("backbone", DEFAULT_BACKBONE)
        if isinstance(method, Detector):
            detector_class = type(method)
            base_settings = dataclasses.asdict(method.settings)
        else:
            detector_class = get_detector_class(method_name)
            base_settings = {}

        option_names = Options.get_field_names()
        valid_names = [*parameter_names, *option_names, *detector_class.Settings.get_field_names()]
        check_setting_names(overrides, valid_names, f"training {method_name}")
        options = Options(**{name: value for name, value in values.items() if name in option_names})
        settings = {name: value for name, value in values.items() if name not in option_names}
        validated_settings = detector_class.Settings.of(**base_settings | settings)
        if resume_metadata:
            validated_values = vars(options) | vars(validated_settings)
            check_unchanged_on_resume({name: validated_values[name] for name in overrides}, resume_metadata)
        explicit_settings = {name: value for name, value in settings.items() if name in overrides}
        return cls(detector_class, backbone_name, options, settings, explicit_settings)


def check_train_arguments(
    dataset: object, method: object, backbone: object, validation: object, out: object, progress: object
) -> None:
    """Raises `InputError` if one of these arguments of `train` has the wrong type."""
    check_dataset(dataset, "dataset")
    if validation is not None and validation is not False:
        check_dataset(validation, "validation")
    if method is not None and not isinstance(method, Detector):
        get_detector_class(method)
    is_backbone = isinstance(backbone, str | Path | nnx.Module | linen.Module | None)
    check_argument(is_backbone, "backbone", backbone, "a name or directory for load_classifier, or a Flax module")
    is_path = isinstance(out, str | os.PathLike) and "\0" not in str(out)
    check_argument(out is None or is_path, "out", out, "the path of a directory")
    check_argument(progress is None or callable(progress), "progress", progress, "a function or None")


def check_flags(**flags: object) -> None:
    """Raises `InputError` unless each value is a bool. A string such as "false" would count as true."""
    for name, value in flags.items():
        check_argument(isinstance(value, bool | np.bool_), name, value, "True or False")


def check_run_length(minutes: float | None, epochs: int | None, started: float | None) -> None:
    """Raises `InputError` if one of these arguments of `train` is invalid, or if both lengths are set."""
    if minutes is not None and epochs is not None:
        raise InputError("give minutes or epochs, not both")
    if minutes is not None:
        is_valid = is_number_between(minutes, 0, _MAX_RUN_LENGTH) and minutes > 0
        check_argument(is_valid, "minutes", minutes, f"a positive number of at most {_MAX_RUN_LENGTH:,}")
    if epochs is not None:
        is_valid = isinstance(epochs, int | np.integer) and is_number_between(epochs, 1, _MAX_RUN_LENGTH)
        check_argument(is_valid, "epochs", epochs, f"a positive integer of at most {_MAX_RUN_LENGTH:,}")
    is_valid = started is None or is_number_between(started, -_MAX_START_TIME, _MAX_START_TIME)
    check_argument(is_valid, "started", started, "a value of time.monotonic()")


def get_detector_class(method: object) -> type[Detector]:
    """Returns the detector class for the name of a built-in method."""
    description = f"an instance of jaxdet.detectors.Detector or one of {', '.join(METHODS)}"
    check_argument(isinstance(method, str) and method in METHODS, "method", method, description)
    return METHODS[str(method)]


def resolve_run_length(
    minutes: float | None, epochs: int | None, resume_metadata: CheckpointMetadata | None
) -> tuple[float | None, int | None]:
    """Returns `(minutes, epochs)` with exactly one set: from the arguments, else the checkpoint, else the default."""
    if minutes is not None:
        return float(minutes), None
    if epochs is not None:
        return None, int(epochs)
    if resume_metadata:
        return resume_metadata.minutes, resume_metadata.epochs
    return _DEFAULT_MINUTES, None


def check_unchanged_on_resume(values: Mapping[str, Any], resume_metadata: CheckpointMetadata) -> None:
    """Raises `InputError` if one of `values` differs from the value stored in the checkpoint."""
    for name, value in values.items():
        if name not in resume_metadata.choices:
            continue
        saved_value = resume_metadata.choices[name]
        if np.ravel(value).tolist() != np.ravel(saved_value).tolist():
            raise InputError(f"cannot resume with {name} {value}: the run began with {saved_value}")
