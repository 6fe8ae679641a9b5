"""Recognizing an image that was copied or saved again, so that a score can exclude training images."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import PureWindowsPath
from typing import cast

import numpy as np

from jaxdet.data.dataset import get_file_size, load_example_pixels
from jaxdet.data.duplicates import find_duplicate_images
from jaxdet.data.example import Example
from jaxdet.errors import InputError
from jaxdet.evaluation.interfaces import DatasetLike
from jaxdet.images.conversion import as_pixels
from jaxdet.images.pixels import as_floats
from jaxdet.images.resizing import resize_image
from jaxdet.text import casefold_name

_THUMBNAIL_SHAPE = (6, 6)
_MAX_THUMBNAIL_DISTANCE = 6  # In 8-bit levels. Compressing and resizing an image change its thumbnail by less.
_SIGNATURE_LENGTH = 16
_MAX_SIGNATURE_DISTANCE = 6  # In 8-bit levels, as the root mean square of the difference between two thumbnails.
_PROJECTION_SEED = b"jaxdet image signature"  # Saved models depend on it.
_MAX_IMAGES_WITH_SAME_BOXES = 32  # Boxes that more images have, such as a full-image box, do not indicate a copy.


class _ConcatenatedExamples:
    """The examples of two datasets. They are not stored, since a user's dataset may decode an image on each access."""

    def __init__(self, first: DatasetLike, second: DatasetLike) -> None:
        self._first = first
        self._second = second
        self.classes = first.classes

    def __len__(self) -> int:
        return len(self._first) + len(self._second)

    def __getitem__(self, index: int) -> object:
        return self._first[index] if index < len(self._first) else self._second[index - len(self._first)]


def _compute_thumbnail(example: object) -> bytes:
    """Returns an example's image as 6x6 8-bit RGB pixels, or no bytes if the image cannot be read."""
    with suppress(OSError, InputError):
        pixels = as_pixels(load_example_pixels(example, ""), "image")
        return (255 * as_floats(resize_image(pixels, _THUMBNAIL_SHAPE))).round().astype(np.uint8).tobytes()
    return b""


def _compute_thumbnail_distance(first: bytes, second: bytes) -> float:
    """Returns the largest difference between two thumbnails, which is infinite if one is missing."""
    if not first or len(first) != len(second):
        return np.inf
    return np.abs(np.frombuffer(first, np.uint8).astype(int) - np.frombuffer(second, np.uint8)).max()


def compute_signature(example: object) -> bytes:
    """Returns 16 bytes that change little when an example's image is saved again, or no bytes if it cannot be read.

    They are pseudorandom projections of the image's thumbnail, modulo 256. A model stores them instead of the
    thumbnail, so that publishing it does not publish a picture.
    """
    thumbnail = np.frombuffer(_compute_thumbnail(example), np.uint8)
    if not thumbnail.size:
        return b""
    # Unlike NumPy's random generators, a hash function has the same output in every release.
    random_bytes = hashlib.shake_128(_PROJECTION_SEED).digest(_SIGNATURE_LENGTH * thumbnail.size)
    signs = np.where(np.frombuffer(random_bytes, np.int8) < 0, -1, 1).reshape(_SIGNATURE_LENGTH, thumbnail.size)
    projections = np.rint(signs @ thumbnail / np.sqrt(thumbnail.size))
    return (projections % 256).astype(np.uint8).tobytes()


def _compute_signature_distance(first: bytes, second: bytes) -> float:
    """Estimates the root-mean-square difference between two images' thumbnails. Infinite if a signature is missing."""
    if not first or len(first) != len(second):
        return np.inf
    differences = np.frombuffer(first, np.int8) - np.frombuffer(second, np.int8)  # This wraps modulo 256.
    return float(np.sqrt(np.mean(differences.astype(float) ** 2)))


def group_image_copies(dataset: DatasetLike) -> np.ndarray:
    """Returns `[N]` group ids: for each example, the index of the first example with the same image.

    Two images are the same if their content is identical, or if they have the same boxes and nearly equal thumbnails.
    """
    group_ids = np.arange(len(dataset))
    for indices in find_duplicate_images(cast(Sequence[object], dataset)):
        group_ids[indices] = indices[0]
    original_indices = np.arange(len(dataset))
    for indices in _group_by_boxes(dataset, np.unique(group_ids).tolist()):
        thumbnails = {index: _compute_thumbnail(dataset[index]) for index in indices}
        for position, index in enumerate(indices):
            for earlier_index in indices[:position]:
                if _compute_thumbnail_distance(thumbnails[earlier_index], thumbnails[index]) <= _MAX_THUMBNAIL_DISTANCE:
                    original_indices[index] = original_indices[earlier_index]
                    break
    return original_indices[group_ids]


def _group_by_boxes(dataset: DatasetLike, indices: Sequence[int]) -> Iterator[list[int]]:
    """Yields each group of `indices` whose examples have the same one or more boxes, in whole pixels."""
    indices_by_boxes = defaultdict(list)
    for index in indices:
        boxes = np.asarray(getattr(dataset[index], "boxes", ()), float).round()
        indices_by_boxes[boxes.tobytes()].append(index)
    for boxes_key, group in indices_by_boxes.items():
        if boxes_key and 1 < len(group) <= _MAX_IMAGES_WITH_SAME_BOXES:
            yield group


def find_shared_images(dataset: DatasetLike, training_set: DatasetLike) -> list[int]:
    """Returns the indices of the examples of `dataset` whose image `training_set` has too."""
    group_ids = group_image_copies(_ConcatenatedExamples(training_set, dataset))
    return np.flatnonzero(group_ids[len(training_set) :] < len(training_set)).tolist()


def find_recorded_images(
    examples: Sequence[Example], names: Sequence[str], file_sizes: Sequence[int], signatures: Sequence[bytes]
) -> list[int]:
    """Returns the sorted indices of the `examples` that show the recorded images.

    Args:
        examples: The examples to search.
        names: The name of each recorded image. An example's directory and suffix may differ.
        file_sizes: The size in bytes of each image, which identifies it, with its exact name, if `signatures` is empty.
        signatures: The result of `compute_signature` for each image. Early models have none.
    """
    if not signatures:
        keys = set(zip(names, file_sizes, strict=True))
        return [index for index, example in enumerate(examples) if (example.name, get_file_size(example)) in keys]

    indices_by_stem = defaultdict(list)
    for index, example in enumerate(examples):
        indices_by_stem[_get_stem(example.name)].append(index)
    matched_indices = []
    for name, signature in zip(names, signatures, strict=True):
        candidates = indices_by_stem[_get_stem(name)]
        same_directory_candidates = [
            index
            for index in candidates
            if PureWindowsPath(examples[index].name).parent == PureWindowsPath(name).parent
        ]
        distances = {
            index: _compute_signature_distance(signature, compute_signature(examples[index]))
            for index in same_directory_candidates or candidates
        }
        if min(distances.values(), default=np.inf) <= _MAX_SIGNATURE_DISTANCE:
            nearest_index = min(distances, key=distances.__getitem__)
            candidates.remove(nearest_index)
            matched_indices.append(nearest_index)
    return sorted(matched_indices)


def _get_stem(name: str) -> str:
    return casefold_name(PureWindowsPath(name).stem)
