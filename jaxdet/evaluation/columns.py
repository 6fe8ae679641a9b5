"""The objects and detections of a dataset as validated, flat arrays.

Boxes are float64 `[x, y, width, height]` here, as in COCO files, so that every IoU rounds as in pycocotools.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence, Sized
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from jaxdet.errors import InputError, warn_about_data
from jaxdet.evaluation.interfaces import DatasetLike
from jaxdet.structures import Detections
from jaxdet.text import format_list, normalize_name

ImageId = int | str


class GroundTruthColumns(NamedTuple):
    """The `G` ground-truth objects of a dataset.

    Attributes:
        images: `[G]` indices of the images in the dataset.
        labels: `[G]` class indices.
        xywh: `[G, 4]` boxes.
        area: `[G]` areas in square pixels, which determine the area range.
        crowd: `[G]` booleans, COCO's `iscrowd`.
        difficult: `[G]` booleans, PASCAL VOC's `difficult`.
    """

    images: np.ndarray
    labels: np.ndarray
    xywh: np.ndarray
    area: np.ndarray
    crowd: np.ndarray
    difficult: np.ndarray

    @property
    def required(self) -> np.ndarray:
        """`[G]` booleans: whether an object counts toward recall. Crowds and difficult objects do not."""
        return ~(self.crowd | self.difficult)

    def select_rows(self, rows: np.ndarray) -> GroundTruthColumns:
        """Returns the objects that an array of indices or a boolean mask selects."""
        return GroundTruthColumns(*(column[rows] for column in self))


class DetectionColumns(NamedTuple):
    """The `N` detections in all images of a dataset.

    Attributes:
        images: `[N]` indices of the images in the dataset.
        labels: `[N]` class indices.
        xywh: `[N, 4]` boxes.
        scores: `[N]` confidence scores.
    """

    images: np.ndarray
    labels: np.ndarray
    xywh: np.ndarray
    scores: np.ndarray

    def select_rows(self, indices: np.ndarray) -> DetectionColumns:
        """Returns the detections at integer `indices`."""
        return DetectionColumns(*(column.take(indices, axis=0) for column in self))


class GroundTruth:
    """The annotations of a dataset, collected in one pass. Examples need only `boxes` and `labels`.

    Args:
        dataset: The dataset to read.
        require_objects: Whether to raise `InputError` if the dataset has no object that counts toward recall.
        with_dropped: Whether to include the boxes that the dataset reader dropped from a COCO file.

    Attributes:
        classes: The class names.
        names: The name of each image, falling back to its path and then to its index.
        ids: The COCO id of each image, or None if any image has no id.
        objects: All objects, sorted by image.
    """

    def __init__(self, dataset: DatasetLike, *, require_objects: bool = True, with_dropped: bool = False) -> None:
        self.classes = get_class_names(dataset, "dataset")
        if len(set(self.classes)) < len(self.classes):
            duplicates = {name for name in self.classes if self.classes.count(name) > 1}
            raise InputError(f"the dataset has several classes called {format_list(sorted(duplicates))}")

        self.names: list[str] = []
        ids: list[ImageId] = []
        per_image_columns = []
        dropped_by_image = {}
        for index in range(len(dataset)):
            example = dataset[index]
            name = str(getattr(example, "name", None) or getattr(example, "path", None) or index)
            self.names.append(name)
            per_image_columns.append(_read_object_columns(example, f"image {name}"))
            if (image_id := getattr(example, "image_id", None)) is not None:
                ids.append(image_id)
            if with_dropped and (dropped := getattr(example, "dropped", None)) is not None:
                dropped_by_image[index] = dropped
        self.ids = ids if len(ids) == len(self.names) else None

        images, (labels, xywh, area, crowd, difficult) = _concatenate_columns(per_image_columns)
        self._reject_rows(~np.isfinite(xywh).all(axis=1), images, "a box is not finite")
        self._reject_rows((xywh[:, 2:] < 0).any(axis=1), images, "a box is inverted; expected [x1, y1, x2, y2]")
        labels = self._validate_labels(labels, images, len(self.classes), "a label")
        self.objects = GroundTruthColumns(images, labels, xywh, area, crowd.astype(bool), difficult.astype(bool))
        if dropped_by_image:
            self._insert_dropped_boxes(dropped_by_image)
        if require_objects and not self.objects.required.any():
            raise InputError("the dataset has no object to detect (crowds and difficult objects do not count)")

    def concatenate_detections(self, detections: Sequence[Detections], classes: Sequence[str]) -> DetectionColumns:
        """Validates and concatenates one `Detections` per image, whose labels index `classes`."""
        self.check_length(detections, "detections")
        per_image_columns = []
        for name, image_detections in zip(self.names, detections, strict=True):
            context = f"the detections of image {name}"
            xywh = as_xywh(_get_attribute(image_detections, "boxes", context), context)
            labels = _read_column(image_detections, "labels", len(xywh), context)
            scores = _read_column(image_detections, "scores", len(xywh), context)
            per_image_columns.append((labels, xywh, scores))
        images, (labels, xywh, scores) = _concatenate_columns(per_image_columns)
        labels = self._validate_labels(labels, images, len(classes), "a detection's label")
        return DetectionColumns(images, labels, xywh, scores)

    def resolve_class_names(self, names: Iterable[object]) -> list[str]:
        """Replaces each name by the dataset's spelling if the two differ only in outer whitespace or Unicode form."""
        spellings = {normalize_name(name): name for name in self.classes} | {name: name for name in self.classes}
        return [spellings.get(name, spellings.get(normalize_name(name), name)) for name in map(str, names)]

    def find_labels(self, class_names: Iterable[str]) -> np.ndarray:
        """Returns the dataset's label of each of `class_names`, or -1 for a name that the dataset lacks."""
        label_by_name = {name: label for label, name in enumerate(self.classes)}
        return np.array([label_by_name.get(name, -1) for name in class_names], np.intp)

    def check_length(self, items: Sized, name: str) -> None:
        """Raises `InputError` unless `items`, the argument called `name`, has one entry per image."""
        if len(items) != len(self.names):
            raise InputError(f"{name} must have one entry for each of the {len(self.names)} images, not {len(items)}")

    def format_image_names(self, images: np.ndarray) -> str:
        """Formats the names of the images with the indices `images` for a message, without repetitions."""
        return format_list(np.unique(images).tolist(), format_value=self.names.__getitem__)

    def _insert_dropped_boxes(self, dropped_by_image: dict[int, object]) -> None:
        """Inserts dropped boxes at their original indices, because the order of objects breaks ties in IoU."""
        per_image_columns = []
        for index, dropped in dropped_by_image.items():
            context = f"image {self.names[index]}"
            original_indices = _get_attribute(dropped, "original_indices", context)
            insertion_offsets = original_indices - np.arange(len(original_indices))
            per_image_columns.append((insertion_offsets, *_read_object_columns(dropped, context)))
        positions, (insertion_offsets, *columns) = _concatenate_columns(per_image_columns)
        images = np.array(list(dropped_by_image))[positions]
        rows = np.searchsorted(self.objects.images, images) + insertion_offsets
        column_pairs = zip(self.objects, (images, *columns), strict=True)
        self.objects = GroundTruthColumns(*(np.insert(column, rows, values, axis=0) for column, values in column_pairs))
        image_names = self.format_image_names(images)
        warn_about_data(f"dropped boxes ({len(images):,}) still count as objects, as in pycocotools, in {image_names}")

    def _validate_labels(self, labels: np.ndarray, images: np.ndarray, class_count: int, subject: str) -> np.ndarray:
        """Returns float `labels` as integers, after checking that each is a class index."""
        is_invalid = ~np.isin(labels, np.arange(class_count))
        self._reject_rows(is_invalid, images, f"{subject} is outside 0..{class_count - 1}")
        return labels.astype(np.intp)

    def _reject_rows(self, is_invalid: np.ndarray | np.bool_, images: np.ndarray, reason: str) -> None:
        if is_invalid.any():
            raise InputError(f"image {self.format_image_names(images[is_invalid])}: {reason}")


def get_class_names(owner: object, owner_name: str) -> list[str]:
    """Returns the `classes` of a dataset or detector as strings. Errors refer to `owner` as "the `owner_name`"."""
    return [str(name) for name in _get_attribute(owner, "classes", f"the {owner_name}")]


def as_xywh(boxes: ArrayLike, context: str) -> np.ndarray:
    """Converts `[N, 4]` `[x1, y1, x2, y2]`, or an empty list, to float64 `[x, y, width, height]`.

    `context` is the prefix of error messages.
    """
    xywh = np.array(boxes, np.float64)
    if xywh.size == 0:
        return np.zeros((0, 4))
    if xywh.ndim != 2 or xywh.shape[1] != 4:
        raise InputError(f"{context}: boxes must have shape [N, 4], not {list(xywh.shape)}")
    with np.errstate(invalid="ignore"):  # Callers reject infinite boxes, with the name of their image.
        xywh[:, 2:] -= xywh[:, :2]
    return xywh


def _read_object_columns(example: object, context: str) -> tuple[np.ndarray, ...]:
    """Returns the float64 `labels`, `xywh`, `area`, `crowd` and `difficult` of one example."""
    xywh = getattr(example, "xywh", None)
    if xywh is None:
        xywh = as_xywh(_get_attribute(example, "boxes", context), context)
    box_count = len(xywh)
    labels = _read_column(example, "labels", box_count, context)
    area = _read_column(example, "area", box_count, context, default=xywh[:, 2] * xywh[:, 3])
    crowd = _read_column(example, "crowd", box_count, context, default=np.zeros(box_count))
    difficult = _read_column(example, "difficult", box_count, context, default=np.zeros(box_count))
    return labels, xywh, area, crowd, difficult


def _read_column(
    owner: object, attribute: str, box_count: int, context: str, *, default: np.ndarray | None = None
) -> np.ndarray:
    """Returns an attribute as float64 `[box_count]`. With a `default`, the attribute may be missing or None."""
    if default is not None and getattr(owner, attribute, None) is None:
        return default
    values = _get_attribute(owner, attribute, context)
    try:
        column = np.array(values, np.float64)
    except (TypeError, ValueError):
        raise InputError(f"{context}: {attribute} must be numbers") from None
    if column.shape != (box_count,):
        raise InputError(f"{context}: {box_count} boxes, but {attribute} of shape {list(column.shape)}")
    return column


def _get_attribute(owner: object, attribute: str, context: str) -> Any:
    if not hasattr(owner, attribute):
        raise InputError(f"{context}: expected an object with .{attribute}, got a {type(owner).__name__}")
    return getattr(owner, attribute)


def _concatenate_columns(per_image_columns: Sequence[Iterable[np.ndarray]]) -> tuple[np.ndarray, list[np.ndarray]]:
    """Returns the index in `per_image_columns` of each row, and the columns concatenated over images."""
    if not per_image_columns:
        raise InputError("the dataset has no images")
    columns = list(zip(*per_image_columns, strict=True))
    row_counts = [len(rows) for rows in columns[0]]
    images = np.repeat(np.arange(len(per_image_columns)), row_counts)
    return images, [np.concatenate(column) for column in columns]
