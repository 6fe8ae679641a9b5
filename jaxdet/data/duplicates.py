"""Finds the examples of a dataset whose images have identical content."""

import hashlib
from collections import defaultdict
from collections.abc import Hashable, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from jaxdet.data.dataset import get_file_size, load_example_pixels
from jaxdet.data.example import Example
from jaxdet.errors import InputError

_FILE_SAMPLE_BYTES = 4096
_PIXEL_SAMPLE_STRIDE = 16


def find_duplicate_images(examples: Sequence[object]) -> list[list[int]]:
    """Returns the ascending indices of each group of two or more examples with identical images, by first index.

    Files are compared by their bytes, and arrays by their shape, dtype and values, so a re-encoded copy is not found.
    The comparison uses the file size, then a small sample, then a hash of the entire content. Each stage reads only
    the images that the previous stages did not distinguish. A missing or unreadable image is in no group.

    Args:
        examples: A `Dataset`, or a sequence of user-defined examples with `read_image()`, `image` or `path`.

    Example:
        >>> from jaxdet.data import Dataset
        >>> images = [np.full((4, 4, 3), value, np.uint8) for value in (7, 8, 7)]
        >>> find_duplicate_images(Dataset.from_arrays(images, [[]] * 3, [[]] * 3, ["cat"]))
        [[0, 2]]
    """
    groups = [list(range(len(examples)))]
    for compute_key in (get_file_size, _hash_sample, _hash_content):
        indices_by_key: defaultdict[tuple[int, Hashable], list[int]] = defaultdict(list)
        for group_index, indices in enumerate(groups):
            for index in indices:
                with suppress(OSError, InputError):
                    indices_by_key[group_index, compute_key(examples[index])].append(index)
        groups = [indices for indices in indices_by_key.values() if len(indices) > 1]
    return sorted(groups)


def _hash_sample(example: object) -> Hashable:
    """Hashes the middle of the file, or a grid of pixels. Uncompressed files of one camera all have the same size."""
    path = _get_image_path(example)
    if path is None:
        return _hash_pixels(load_example_pixels(example, "")[::_PIXEL_SAMPLE_STRIDE, ::_PIXEL_SAMPLE_STRIDE])
    with path.open("rb") as file:
        file.seek(path.stat().st_size // 2)
        return hashlib.sha256(file.read(_FILE_SAMPLE_BYTES)).digest()


def _hash_content(example: object) -> Hashable:
    path = _get_image_path(example)
    if path is None:
        return _hash_pixels(load_example_pixels(example, ""))
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def _hash_pixels(pixels: np.ndarray) -> Hashable:
    return pixels.shape, pixels.dtype, hashlib.sha256(np.ascontiguousarray(pixels).data).digest()


def _get_image_path(example: object) -> Path | None:
    """Returns the file that is the example's image, or None if the example supplies its own pixels, such as a crop."""
    if isinstance(example, Example):
        return example.path if example.pixels is None else None
    if hasattr(example, "read_image") or getattr(example, "image", None) is not None:
        return None
    path = getattr(example, "path", None)
    return Path(path) if path else None
