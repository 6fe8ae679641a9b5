"""The structural types of the datasets and detectors that evaluation accepts, and their validation."""

import os
from collections.abc import Sequence, Sized
from typing import Protocol

import numpy as np

from jaxdet.errors import InputError
from jaxdet.structures import Detections
from jaxdet.validation import check_argument, format_value


class DatasetLike(Protocol):
    """A sequence of examples with class names. The attributes of an example are validated when it is read."""

    @property
    def classes(self) -> Sequence[str]: ...

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> object: ...


class DetectorLike(Protocol):
    """A detector whose labels index `classes`. It may also have `detect_many(images, threshold)`."""

    @property
    def classes(self) -> Sequence[str]: ...

    def detect(self, image: np.ndarray, /, *, threshold: float) -> Detections: ...


def check_dataset(dataset: object, name: str) -> None:
    """Raises `InputError` unless the argument `name` is a sequence with `classes`. Its examples are not read."""
    if isinstance(dataset, str | os.PathLike):
        raise InputError(
            f"{name} must be a dataset, not a path; pass jaxdet.read_dataset({format_value(str(dataset))})"
        )
    is_sequence = isinstance(dataset, Sized) and hasattr(dataset, "__getitem__")
    check_argument(is_sequence and hasattr(dataset, "classes"), name, dataset, "a sequence of examples with .classes")


def check_detector(detector: object) -> None:
    """Raises `InputError` unless the argument `detector` has a method that detects objects."""
    can_detect = hasattr(detector, "detect") or hasattr(detector, "detect_many")
    description = "an object with `classes` and `detect`, such as the result of jaxdet.load_detector"
    check_argument(can_detect and not isinstance(detector, type), "detector", detector, description)
