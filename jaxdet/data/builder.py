"""Validates boxes and builds examples. All formats share this code, which is vectorized over a dataset's boxes."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from jaxdet.data.annotations import (
    AREA,
    CROWD,
    DIFFICULT,
    HEIGHT,
    LABEL,
    ROTATION,
    SOURCE_INDEX,
    WIDTH,
    XYWH,
    Annotations,
    ImageRecord,
    make_row,
    stack_rows,
)
from jaxdet.data.example import Dropped, Example
from jaxdet.data.problems import Problem
from jaxdet.errors import InputError
from jaxdet.images.conversion import as_stored_pixels
from jaxdet.text import escape_file_name

# How a message locates an object in each format, given the annotation path and the SOURCE_INDEX column.
_LOCATION_TEMPLATES = {"voc": "{}, object {}", "coco": "{}, annotations[{}]", "yolo": "{}, line {}", "arrays": "{}[{}]"}

_MAX_COORDINATE = 2**31
_MAX_NORMALIZED_COORDINATE = 1.01

# Exporters round to two decimals of a pixel or four decimals of a fraction. Clipping by that much is not reported.
_ABSOLUTE_CLIP_TOLERANCE = 0.011
_RELATIVE_CLIP_TOLERANCE = 1e-4


class BuildResult(NamedTuple):
    """One example per record, and the distinct problems of both reading and box validation."""

    examples: tuple[Example, ...]
    problems: tuple[Problem, ...]


class _BoxTable:
    """The objects of all records in one array, with the context that a message about a box needs.

    Attributes:
        rows: `[N, 10]` float64, the concatenated `ImageRecord.rows`. Validation modifies them.
        record_indices: `[N]` ascending, the index of each row's record.
        image_extents: `[N, 2]` float64, the width and height of each row's image, or infinity if unknown.
        problems: The problems that validation has recorded.
    """

    def __init__(self, annotations: Annotations, sizes: Sequence[tuple[int, int] | None]) -> None:
        records = annotations.records
        self.rows = np.concatenate([stack_rows([]), *(record.rows for record in records)])
        self.record_indices = np.repeat(np.arange(len(records)), [len(record.rows) for record in records])
        extents = [size[::-1] if size else (np.inf, np.inf) for size in sizes]
        self.image_extents = np.array(extents, np.float64).reshape(-1, 2)[self.record_indices]
        self.problems: list[Problem] = []
        self._records = records
        self._sizes = sizes
        self._original_xywh = self.rows[:, XYWH].copy()
        self._location_template = _LOCATION_TEMPLATES[annotations.format]

    def add_problems(self, summary: str, mask: np.ndarray, *, fatal: bool = False) -> None:
        """Records one problem for each row where the `[N]` `mask` is true."""
        for row_index in np.flatnonzero(mask):
            record_index = int(self.record_indices[row_index])
            record = self._records[record_index]
            size = self._sizes[record_index]
            location = self._location_template.format(record.annotation_path, int(self.rows[row_index, SOURCE_INDEX]))
            image = f"{record.name}, {size[1]}x{size[0]}" if size else record.name
            x, y, width, height = self._original_xywh[row_index].tolist()
            detail = f"{location}: [{x:g}, {y:g}, {x + width:g}, {y + height:g}] in {image}"
            self.problems.append(Problem(summary, detail, fatal))


def build_examples(
    annotations: Annotations, sizes: Sequence[tuple[int, int] | None], images: Sequence[np.ndarray] | None = None
) -> BuildResult:
    """Drops invalid boxes, clips the others to their images, and builds the examples. Problems are not raised.

    Args:
        annotations: The records, with boxes in pixels of the upright image.
        sizes: The actual `(height, width)` of each record's image, or None if the image was not read.
        images: The pixels of each record's image, for a dataset in memory.
    """
    records = annotations.records
    table = _BoxTable(annotations, sizes)
    boxes, is_valid = _validate_boxes(table)

    # COCO boxes stay unclipped in `xywh`, and its invalid boxes are retained, so that scores equal pycocotools'.
    is_coco = annotations.format == "coco"
    rows = table.rows
    if not is_coco:
        rows[:, XYWH] = np.concatenate([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]], axis=1)
    rows[:, AREA] = np.where(np.isnan(rows[:, AREA]), rows[:, WIDTH] * rows[:, HEIGHT], rows[:, AREA])
    dropped_by_record = _group_dropped_boxes(table, np.flatnonzero(~is_valid)) if is_coco else {}

    rows = rows[is_valid]
    boxes = boxes[is_valid].astype(np.float32)
    record_indices = table.record_indices[is_valid]
    if annotations.format != "yolo" and _are_boxes_normalized(boxes):
        summary = "All boxes lie within the first pixel: are they fractions of the image, not pixels?"
        table.problems.append(Problem(summary, records[record_indices[0]].annotation_path))

    labels, xywh, area, crowd = _extract_evaluation_columns(rows)
    difficult = rows[:, DIFFICULT] != 0
    offsets = [0, *np.bincount(record_indices, minlength=len(records)).cumsum().tolist()]
    examples = []
    for index, (record, size) in enumerate(zip(records, sizes, strict=True)):
        row_slice = slice(offsets[index], offsets[index + 1])
        example = Example(
            name=escape_file_name(record.name),
            path=Path(record.image_paths[0]) if size and record.image_paths else None,
            size=size or (record.declared_size if record.declared_size != (0, 0) else None),
            boxes=boxes[row_slice],
            labels=labels[row_slice],
            crowd=crowd[row_slice],
            difficult=difficult[row_slice],
            area=area[row_slice],
            xywh=xywh[row_slice],
            image_id=record.image_id,
            dropped=dropped_by_record.get(index),
            pixels=None if images is None else images[index],
        )
        examples.append(example)
    problems = dict.fromkeys([*annotations.problems, *table.problems])
    return BuildResult(tuple(examples), tuple(problems))


def build_examples_from_arrays(
    images: Sequence[np.ndarray] | np.ndarray,
    boxes: Sequence[np.ndarray] | np.ndarray,
    labels: Sequence[np.ndarray] | np.ndarray,
    classes: Sequence[str],
) -> BuildResult:
    """Validates the arguments of `Dataset.from_arrays` and builds the examples."""
    if not len(images) == len(boxes) == len(labels):
        raise InputError(f"{len(images)} images, but boxes for {len(boxes)} and labels for {len(labels)}")
    class_names = tuple(map(str, classes))
    if isinstance(classes, str) or len(set(class_names)) < len(class_names):
        raise InputError(f"classes must be a sequence of distinct names, not {classes!r}")
    rgb_images = [as_stored_pixels(image, f"images[{index}]") for index, image in enumerate(images)]
    records = []
    for index, (image_boxes, image_labels) in enumerate(zip(boxes, labels, strict=True)):
        rows = _convert_arrays_to_rows(image_boxes, image_labels, index, len(class_names))
        records.append(ImageRecord(name=str(index), annotation_path=f"boxes[{index}]", image_paths=(), rows=rows))
    sizes = [(image.shape[0], image.shape[1]) for image in rgb_images]
    return build_examples(Annotations("arrays", records, class_names), sizes, rgb_images)


def _convert_arrays_to_rows(boxes: ArrayLike, labels: ArrayLike, image_index: int, class_count: int) -> np.ndarray:
    """Converts one image's `[N, 4]` corner boxes and `[N]` labels to `ImageRecord.rows`."""
    boxes_name = f"boxes[{image_index}]"
    labels_name = f"labels[{image_index}]"
    try:
        corners = np.array(boxes, np.float64)
        label_array = np.array(labels, np.float64)
    except (TypeError, ValueError):
        raise InputError(f"{boxes_name} and {labels_name} must be arrays of numbers; labels index classes") from None
    if not corners.size:
        corners = corners.reshape(0, 4)
    if label_array.ndim != 1 or corners.shape != (len(label_array), 4):
        raise InputError(
            f"{boxes_name} has shape {corners.shape} and {labels_name} {label_array.shape}; expected [N, 4] and [N]"
        )
    invalid_labels = label_array[~np.isin(label_array, np.arange(class_count))]
    if invalid_labels.size:
        raise InputError(
            f"{labels_name} contains {invalid_labels[0]:g}, "
            f"but {class_count} classes have the labels 0..{class_count - 1}"
        )
    rows = []
    for box_index, (box, label) in enumerate(zip(corners.tolist(), label_array.tolist(), strict=True)):
        x1, y1, x2, y2 = box
        rows.append(make_row((x1, y1, x2 - x1, y2 - y1), label, box_index))
    return stack_rows(rows)


def _validate_boxes(table: _BoxTable) -> tuple[np.ndarray, np.ndarray]:
    """Returns the `[N, 4]` float64 corner boxes, clipped to their images, and an `[N]` mask of the valid ones."""
    is_valid = _check_box_sizes(table)
    _enclose_rotated_boxes(table, is_valid)

    origins = table.rows[:, :2]
    corners = np.concatenate([origins, origins + table.rows[:, 2:4]], axis=1)
    upper_bounds = np.tile(table.image_extents, 2)
    boxes = np.where(np.isinf(upper_bounds), corners, np.clip(corners, 0, upper_bounds))

    # Compare in float32, the dtype of `Example.boxes`.
    has_area = (boxes[:, 2:].astype(np.float32) > boxes[:, :2].astype(np.float32)).all(axis=1)
    table.add_problems("Boxes with no area inside the image, dropped", is_valid & ~has_area)
    is_valid &= has_area

    tolerance = np.maximum(_ABSOLUTE_CLIP_TOLERANCE, _RELATIVE_CLIP_TOLERANCE * upper_bounds)
    is_clipped = (np.abs(boxes - corners) > tolerance).any(axis=1)
    table.add_problems("Boxes past the image's edge, clipped", is_valid & is_clipped)
    return boxes, is_valid


def _check_box_sizes(table: _BoxTable) -> np.ndarray:
    """Returns an `[N]` mask of the finite boxes with positive width and height. Zeroes non-finite boxes in `table`."""
    rows = table.rows
    is_finite = (np.abs(rows[:, XYWH]) < _MAX_COORDINATE).all(axis=1) & ~np.isinf(rows[:, AREA])
    table.add_problems("Coordinates that are not finite, or past any image", ~is_finite, fatal=True)
    rows[~is_finite, XYWH] = 0

    is_inverted = (rows[:, WIDTH] < 0) | (rows[:, HEIGHT] < 0)
    if 2 * is_inverted.sum() > len(rows):
        summary = "Most boxes are inverted: are x, y, w, h and the corners x1, y1, x2, y2 confused?"
        table.add_problems(summary, is_inverted, fatal=True)
    else:
        table.add_problems("Inverted boxes, dropped", is_inverted)

    has_area = (rows[:, WIDTH] > 0) & (rows[:, HEIGHT] > 0)
    table.add_problems("Boxes of zero area, dropped", is_finite & ~has_area & ~is_inverted)
    return has_area


def _enclose_rotated_boxes(table: _BoxTable, is_valid: np.ndarray) -> None:
    """Replaces each valid rotated rectangle in `table` with its axis-aligned bounding box."""
    rows = table.rows
    is_rotated = is_valid & (rows[:, ROTATION] % 180 != 0)
    table.add_problems("Rotated rectangles, replaced by the enclosing box", is_rotated)
    angles = np.radians(rows[is_rotated, ROTATION, None])
    box_sizes = rows[is_rotated, 2:4]
    enclosing_sizes = box_sizes * np.abs(np.cos(angles)) + box_sizes[:, ::-1] * np.abs(np.sin(angles))
    rows[is_rotated, :2] += (box_sizes - enclosing_sizes) / 2
    rows[is_rotated, 2:4] = enclosing_sizes


def _are_boxes_normalized(boxes: np.ndarray) -> bool:
    """Returns whether `[N, 4]` boxes appear to be in fractions of the image size instead of pixels."""
    return bool(boxes.max(initial=0) <= _MAX_NORMALIZED_COORDINATE and (boxes % 1).any())


def _extract_evaluation_columns(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Returns copies of `labels`, `xywh`, `area` and `crowd`, the fields that `Example` and `Dropped` share."""
    return rows[:, LABEL].astype(np.int32), rows[:, XYWH].copy(), rows[:, AREA].copy(), rows[:, CROWD] != 0


def _group_dropped_boxes(table: _BoxTable, dropped_indices: np.ndarray) -> dict[int, Dropped]:
    """Groups the rows at the ascending `dropped_indices` by record index."""
    record_indices, group_starts = np.unique(table.record_indices[dropped_indices], return_index=True)
    groups = np.split(dropped_indices, group_starts[1:])
    dropped_by_record = {}
    for record_index, row_indices in zip(record_indices.tolist(), groups, strict=False):
        first_row_index = np.searchsorted(table.record_indices, record_index)
        columns = _extract_evaluation_columns(table.rows[row_indices])
        dropped_by_record[record_index] = Dropped(*columns, row_indices - first_row_index)
    return dropped_by_record
