"""Reading COCO results files and the output of `jaxdet detect --json`."""

import os
from collections import defaultdict
from itertools import chain, count
from typing import NamedTuple

import msgspec
import numpy as np

from jaxdet.data.parsers import read_json
from jaxdet.errors import InputError, add_error_context, warn_about_data
from jaxdet.evaluation.category_numbering import verify_category_numbering
from jaxdet.evaluation.columns import DetectionColumns, GroundTruth, ImageId
from jaxdet.evaluation.interfaces import DatasetLike
from jaxdet.evaluation.result_ids import CategoryId, resolve_category_ids, resolve_image_ids
from jaxdet.text import format_list

_ROWS_PER_CHUNK = 4096
_MAX_COORDINATE = 2**31
_MIN_ROWS_FOR_FORMAT_WARNING = 20


class _CocoRow(msgspec.Struct, gc=False):
    image_id: ImageId
    category_id: CategoryId
    bbox: tuple[float, float, float, float]
    score: float
    category_name: str | None = None


class _DetectCommandRow(msgspec.Struct, gc=False):
    """A row that `jaxdet detect --json` writes."""

    image: str
    label: str
    box: tuple[float, float, float, float]
    score: float

    def to_coco_row(self) -> _CocoRow:
        x1, y1, x2, y2 = self.box
        return _CocoRow(self.image, self.label, (x1, y1, x2 - x1, y2 - y1), self.score, self.label)


class _Image(msgspec.Struct):
    id: ImageId
    file_name: str


class _Category(msgspec.Struct):
    id: CategoryId
    name: str


class _CocoDocument[Row](msgspec.Struct):
    """Results in the layout of a COCO dataset, whose `images` and `categories` define the ids."""

    annotations: list[Row]
    images: list[_Image] = []
    categories: list[_Category] = []


class _DecodedRows(NamedTuple):
    """The rows of a results file.

    Attributes:
        detections: The detections, whose `images` index `image_ids` and whose `labels` index `category_ids`.
        image_ids: The distinct image ids, in order of first appearance.
        category_ids: The distinct category ids, in order of first appearance.
        category_names: The `category_name` values of the rows, by the string form of their category id.
    """

    detections: DetectionColumns
    image_ids: list[ImageId]
    category_ids: list[CategoryId]
    category_names: dict[str, str]


class Results(NamedTuple):
    """The content of a results file.

    Attributes:
        detections: The detections, whose `images` index the dataset and whose `labels` index `class_names`.
        class_names: The class name of each distinct category id.
        is_detect_output: Whether the rows have the layout of `jaxdet detect --json`.
    """

    detections: DetectionColumns
    class_names: list[str]
    is_detect_output: bool


def read_results(
    path: str | os.PathLike[str], dataset: DatasetLike, ground_truth: GroundTruth, first_category: int | None
) -> Results:
    """Reads a results file, and resolves its ids to the images and classes of `dataset`."""
    if os.fspath(path).endswith(".partial"):
        raise InputError(f"{path} has the partial results of a stopped `jaxdet detect`; run it again to completion")
    content = read_json(path, list[msgspec.Raw] | _CocoDocument[msgspec.Raw])
    document = _CocoDocument(content) if isinstance(content, list) else content
    first_row = bytes(document.annotations[0]) if document.annotations else b""
    row_type = _DetectCommandRow if b'"box"' in first_row and b'"bbox"' not in first_row else _CocoRow
    try:
        rows = _decode_rows(document.annotations, row_type)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        # This raises too, with the position of the error in the file instead of in the chunk.
        read_json(path, list[row_type] | _CocoDocument[row_type])  # type: ignore[valid-type]
        raise

    file_names = {str(image.id): image.file_name for image in document.images}
    category_names = {str(category.id): category.name for category in document.categories} or rows.category_names
    with add_error_context(path):
        image_indices = resolve_image_ids(rows.image_ids, file_names, ground_truth)
        class_names = resolve_category_ids(rows.category_ids, category_names, dataset, ground_truth, first_category)
    detections = rows.detections._replace(images=np.array(image_indices, np.intp)[rows.detections.images])
    _check_values(detections, ground_truth, path)
    if first_category is None and not category_names:
        class_names = verify_category_numbering(detections, rows.category_ids, class_names, dataset, ground_truth)
    return Results(detections, class_names, is_detect_output=row_type is _DetectCommandRow)


def _decode_rows(raw_rows: list[msgspec.Raw], row_type: type[_CocoRow | _DetectCommandRow]) -> _DecodedRows:
    """Decodes JSON rows into arrays, in chunks: as Python objects, all rows would take four times the file's size."""
    row_count = len(raw_rows)
    images = np.empty(row_count, np.intp)
    labels = np.empty(row_count, np.intp)
    xywh = np.empty((row_count, 4))
    scores = np.empty(row_count)
    # These assign consecutive indices to ids on first access.
    image_indices: defaultdict[ImageId, int] = defaultdict(count().__next__)
    category_indices: defaultdict[CategoryId, int] = defaultdict(count().__next__)
    names_by_id: dict[CategoryId, str] = {}
    decoder = msgspec.json.Decoder(list[row_type], strict=False)  # type: ignore[valid-type]
    for start in range(0, row_count, _ROWS_PER_CHUNK):
        chunk = slice(start, start + _ROWS_PER_CHUNK)
        decoded = decoder.decode(b"[%b]" % b",".join(raw_rows[chunk]))
        rows: list[_CocoRow] = decoded if row_type is _CocoRow else list(map(_DetectCommandRow.to_coco_row, decoded))
        images[chunk] = [image_indices[row.image_id] for row in rows]
        labels[chunk] = [category_indices[row.category_id] for row in rows]
        coordinates = chain.from_iterable([row.bbox for row in rows])
        xywh[chunk] = np.fromiter(coordinates, float).reshape(-1, 4)
        scores[chunk] = [row.score for row in rows]
        names_by_id |= {row.category_id: row.category_name for row in rows if row.category_name is not None}
    return _DecodedRows(
        detections=DetectionColumns(images, labels, xywh, scores),
        image_ids=list(image_indices),
        category_ids=list(category_indices),
        category_names={str(category_id): name for category_id, name in names_by_id.items()},
    )


def _check_values(detections: DetectionColumns, ground_truth: GroundTruth, path: str | os.PathLike[str]) -> None:
    """Rejects boxes and scores that are out of range, and warns if the boxes appear to be corners."""
    is_valid = (np.abs(detections.xywh) < _MAX_COORDINATE).all(axis=1) & np.isfinite(detections.scores)
    if not is_valid.all():
        invalid_rows = np.flatnonzero(~is_valid)
        raise InputError(
            f"{path}: a box exceeds {_MAX_COORDINATE:,} pixels, or a box or score is not finite, "
            f"in {ground_truth.format_image_names(detections.images[invalid_rows])}, "
            f"at index {format_list(invalid_rows.tolist())}"
        )
    if (
        len(detections.scores) >= _MIN_ROWS_FOR_FORMAT_WARNING
        and _could_be_corners(detections.xywh)
        and not _could_be_corners(ground_truth.objects.xywh)
    ):
        warn_about_data(
            f"{path}: every bbox could be [x1, y1, x2, y2], but COCO results are read as [x, y, width, height]"
        )


def _could_be_corners(xywh: np.ndarray) -> bool:
    return bool((xywh[:, 2] >= xywh[:, 0]).all() and (xywh[:, 3] >= xywh[:, 1]).all())
