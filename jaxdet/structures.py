"""The containers that pass between jaxdet's packages. All are pytrees."""

from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from jaxdet.errors import InputError

if TYPE_CHECKING:  # reading datasets and scoring detections must not import JAX
    import jax

type Array = jax.Array | np.ndarray

type PyTree = Any
"""A nest of containers that `jax.tree` can flatten."""


class Detections(NamedTuple):
    """The objects detected in one image, as NumPy arrays without padding.

    Attributes:
        boxes: `[N, 4]` float32 `[x1, y1, x2, y2]`, in continuous pixels of the original image.
        scores: `[N]` floats.
        labels: `[N]` integers in `0..K-1`.
    """

    boxes: np.ndarray
    scores: np.ndarray
    labels: np.ndarray


class Predictions(NamedTuple):
    """The output of a detector's `predict` for one image, by descending score and zero-padded to a length `D`.

    Attributes:
        boxes: `[D, 4]` in pixels of the image that `predict` was given.
        scores: `[D]` in [0, 1].
        labels: `[D]` integers in `0..K-1`.
        valid: `[D]` booleans, false for padding.
    """

    boxes: Array
    scores: Array
    labels: Array
    valid: Array


class Objects(NamedTuple):
    """The ground truth of one image, padded to a fixed length `M`.

    Attributes:
        boxes: `[M, 4]` `[x1, y1, x2, y2]` in pixels.
        labels: `[M]` integers in `0..K-1`.
        valid: `[M]` booleans, false for padding.
        ignored: `[M]` booleans for crowds and difficult objects, which losses treat as neither object nor background.
    """

    boxes: Array
    labels: Array
    valid: Array
    ignored: Array

    @classmethod
    def padded(cls, boxes: ArrayLike, labels: ArrayLike, capacity: int, *, ignored: ArrayLike = False) -> Self:
        """Pads `[N, 4]` boxes and `[N]` labels to `capacity` rows.

        >>> Objects.padded([[0, 0, 9, 9]], [2], capacity=3).valid.tolist()
        [True, False, False]
        """
        padded_boxes, valid = Proposals.padded(boxes, capacity)
        box_count = int(valid.sum())
        labels = np.asarray(labels, np.int32)
        if labels.shape != (box_count,):
            raise InputError(f"{box_count} boxes, but labels of shape {list(labels.shape)}")
        ignored = np.broadcast_to(np.asarray(ignored, bool), labels.shape)
        return cls(padded_boxes, _pad_rows(labels, capacity), valid, _pad_rows(ignored, capacity))


class Proposals(NamedTuple):
    """Region proposals of one image, padded to a fixed length `R`.

    Attributes:
        boxes: `[R, 4]` `[x1, y1, x2, y2]` in pixels.
        valid: `[R]` booleans, false for padding.
    """

    boxes: Array
    valid: Array

    @classmethod
    def padded(cls, boxes: ArrayLike, capacity: int) -> Self:
        """Pads `[N, 4]` boxes to `capacity` rows."""
        boxes = np.asarray(boxes, np.float32)
        if boxes.size and (boxes.ndim != 2 or boxes.shape[1] != 4):
            raise InputError(f"boxes must have shape [N, 4], not {list(boxes.shape)}")
        if len(boxes) > capacity:
            raise InputError(f"{len(boxes):,} boxes do not fit a capacity of {capacity:,}")
        return cls(_pad_rows(boxes.reshape(-1, 4), capacity), np.arange(capacity) < len(boxes))


class Batch(NamedTuple):
    """The arguments of a detector's `loss` for `B` images, stacked along a leading axis.

    Attributes:
        images: `[B, H, W, 3]` pixels, padded at the bottom and the right.
        sizes: `[B, 2]` height and width of each image before padding.
        objects: `Objects` with fields `[B, M, ...]`.
        proposals: `Proposals` with fields `[B, R, ...]`, for R-CNN and Fast R-CNN.
    """

    images: Array
    sizes: Array
    objects: Objects
    proposals: Proposals | None = None


def _pad_rows(rows: np.ndarray, capacity: int) -> np.ndarray:
    padding = np.zeros((capacity - len(rows), *rows.shape[1:]), rows.dtype)
    return np.concatenate([rows, padding])
