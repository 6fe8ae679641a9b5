"""Converting any dataset to training examples: each image is decoded once, and its size and objects are recorded."""

import functools
import hashlib
import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from jaxdet.data import find_unreadable
from jaxdet.data.dataset import load_example_pixels
from jaxdet.data.ignored_objects import find_ignored_classes
from jaxdet.data.problems import raise_or_warn
from jaxdet.detectors import Census
from jaxdet.errors import DataWarning, InputError
from jaxdet.evaluation.columns import GroundTruth, GroundTruthColumns
from jaxdet.evaluation.interfaces import DatasetLike
from jaxdet.images.conversion import as_stored_pixels
from jaxdet.images.white_level import WhiteLevel, get_declared_white_level, resolve_white_level
from jaxdet.numpy_boxes import convert_xywh_to_corners
from jaxdet.text import format_list, normalize_name


class TrainingExample(NamedTuple):
    """One image and its `N` objects. The pixels are not held in memory.

    Attributes:
        name: The name of the image in messages.
        shape: The `(height, width)` of the image.
        boxes: `[N, 4]` float32 boxes in pixels of the image, clipped to it.
        labels: `[N]` class indices.
        ignored: `[N]` booleans, true for crowds and difficult objects.
        read_image: A function that decodes the image. uint16 values are not yet scaled by a white level.
        white_level: The white level that a uint16 image declares or that its values suggest, otherwise None.
    """

    name: str
    shape: tuple[int, int]
    boxes: np.ndarray
    labels: np.ndarray
    ignored: np.ndarray
    read_image: Callable[[], np.ndarray]
    white_level: int | None = None


class _ImageReader(NamedTuple):
    """The part of an example that `find_unreadable` uses."""

    dataset_index: int
    read_image: Callable[[], np.ndarray]


def load_examples(dataset: DatasetLike, *, max_count: int | None = None) -> list[TrainingExample]:
    """Returns the examples of `dataset`. Decodes every image, so that one error names all damaged ones before training.

    Args:
        dataset: The dataset to read.
        max_count: If given, only a deterministic random sample of this size is read, and it may be without objects.
    """
    ground_truth = GroundTruth(dataset, require_objects=max_count is None)
    names = ground_truth.names
    indices = np.sort(np.random.default_rng(0).permutation(len(names))[:max_count]).tolist()

    def read_image(index: int) -> np.ndarray:
        return as_stored_pixels(load_example_pixels(dataset[index], names[index]), f"image {names[index]}")

    readers = [_ImageReader(index, functools.partial(read_image, index)) for index in indices]
    shapes, white_levels = _scan_images(readers)

    is_sampled = np.isin(ground_truth.objects.images, indices)
    objects = GroundTruthColumns(*(column[is_sampled] for column in ground_truth.objects))
    boxes = _convert_and_clip_boxes(objects.xywh, [shapes[index] for index in objects.images])
    has_area = (boxes[:, 2:] > boxes[:, :2]).all(axis=1)
    if not has_area.all():
        image_names = ground_truth.format_image_names(objects.images[~has_area])
        message = f"{(~has_area).sum():,} boxes have no area inside their image and are dropped, in {image_names}"
        warnings.warn(message, DataWarning, stacklevel=3)

    if max_count is None:
        source = format_list(getattr(dataset, "files", ()), format_value=str, max_count=3) or "the training set"
        raise_or_warn(
            find_ignored_classes(ground_truth.classes, objects.labels, objects.crowd, objects.difficult, source)
        )

    ignored = objects.crowd | objects.difficult
    image_starts = np.searchsorted(objects.images[has_area], indices[1:])
    per_image_columns = [np.split(column[has_area], image_starts) for column in (boxes, objects.labels, ignored)]
    return [
        TrainingExample(
            names[index], shapes[index], image_boxes, image_labels, image_ignored, read, white_levels.get(index)
        )
        for (index, read), image_boxes, image_labels, image_ignored in zip(readers, *per_image_columns, strict=True)
    ]


def _scan_images(readers: Sequence[_ImageReader]) -> tuple[dict[int, tuple[int, int]], dict[int, int]]:
    """Returns each image's `(height, width)`, and each uint16 image's white level, by dataset index.

    Raises:
        InputError: An image is unreadable.
    """
    shapes = {}
    white_levels = {}

    def record_image(reader: _ImageReader, pixels: np.ndarray | None) -> None:
        if pixels is None:
            return
        shapes[reader.dataset_index] = pixels.shape[:2]
        if pixels.dtype == np.uint16:
            white_levels[reader.dataset_index] = resolve_white_level([pixels], get_declared_white_level(pixels), "auto")

    raise_or_warn(find_unreadable(readers, on_image=record_image))
    return shapes, white_levels


def _convert_and_clip_boxes(xywh: np.ndarray, image_shapes: Sequence[tuple[int, int]]) -> np.ndarray:
    """Converts `[N, 4]` `[x, y, width, height]` boxes to float32 corners, each clipped to its image's shape."""
    corners = convert_xywh_to_corners(xywh)
    upper_bounds = np.reshape([(width, height, width, height) for height, width in image_shapes], (-1, 4))
    return corners.clip(0, upper_bounds).astype(np.float32)


def compute_dataset_statistics(
    examples: Sequence[TrainingExample], image_size: int | None, max_size: int | None = None
) -> Census:
    """Computes the statistics of the objects that are not ignored, at `image_size` or else at a derived size."""
    boxes = [example.boxes[~example.ignored] for example in examples]
    labels = [example.labels[~example.ignored] for example in examples]
    if not any(map(len, boxes)):
        raise InputError("the dataset has no object inside an image; boxes are [x1, y1, x2, y2] in pixels")
    return Census.of([example.shape for example in examples], boxes, labels, image_size=image_size, max_size=max_size)


def derive_white_level(examples: Sequence[TrainingExample], setting: WhiteLevel = "auto") -> WhiteLevel:
    """Returns the highest white level among `examples` and `setting`, or else "auto". "dtype" is returned as is."""
    if setting == "dtype":
        return setting
    levels = [example.white_level for example in examples] + [setting]
    return max((level for level in levels if isinstance(level, int)), default=setting)


def compute_fingerprint(examples: Sequence[TrainingExample]) -> str:
    """Hashes the images' sizes, objects and order. Paths are excluded, so that a dataset can be moved."""
    digest = hashlib.sha256()
    for example in examples:
        values = np.concatenate([example.shape, example.boxes.ravel(), example.labels, example.ignored])
        digest.update(values.tobytes())
    return digest.hexdigest()


def remap_labels(
    examples: Sequence[TrainingExample], dataset_classes: Sequence[str], detector_classes: Sequence[str]
) -> list[TrainingExample]:
    """Converts labels that index `dataset_classes` to labels that index `detector_classes`, matching by name."""
    unknown_classes = find_unknown_classes(examples, dataset_classes, detector_classes)
    if unknown_classes:
        raise InputError(
            f"the dataset has objects of {format_list(unknown_classes)}, "
            f"but the detector only has the classes {format_list(detector_classes)}"
        )
    labels_by_name = {normalize_name(name): label for label, name in enumerate(detector_classes)}
    labels_by_name |= {name: label for label, name in enumerate(detector_classes)}  # An exact match takes precedence.
    label_map = np.array(
        [labels_by_name.get(name, labels_by_name.get(normalize_name(name), -1)) for name in dataset_classes]
    )
    return [example._replace(labels=label_map[example.labels]) for example in examples]


def find_unknown_classes(
    examples: Sequence[TrainingExample], dataset_classes: Sequence[str], detector_classes: Sequence[str]
) -> list[str]:
    """Returns the `dataset_classes` that have objects in `examples` but are missing from `detector_classes`."""
    known_names = set(map(normalize_name, detector_classes))
    used_labels = {label for example in examples for label in example.labels.tolist()}
    used_names = [dataset_classes[label] for label in sorted(used_labels)]
    return [name for name in used_names if normalize_name(name) not in known_names]
