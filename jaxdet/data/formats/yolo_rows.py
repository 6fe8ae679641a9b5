"""Parses the rows of YOLO label files: boxes, polygons and poses, each with an optional score and track id."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import islice
from typing import NamedTuple

import numpy as np

from jaxdet.data.annotations import Annotations, compute_polygon_bounds, make_row, stack_rows
from jaxdet.data.formats.yolo_config import MAX_CLASSES
from jaxdet.data.parsers import read_lines
from jaxdet.errors import InputError

_BOX_VALUE_COUNT = 4
_MIN_POLYGON_VALUE_COUNT = 6
_EXTRA_VALUE_COUNTS = (0, 1, 2)  # A row may end with a score, a track id, or both.
_MIN_PIXEL_COORDINATE = 2  # Smaller values are normalized coordinates, possibly outside the image.
_VISIBLE_FLAG = 2  # A keypoint's visibility is 0, 1 or 2.
_FLAG_SLICE = slice(_BOX_VALUE_COUNT + 2, None, 3)

_MAX_SAMPLED_ROWS = 1000
_POSITION_TOLERANCE = 0.01
_MIN_INSIDE_FRACTION = 0.9
_MIN_OUTLINE_FRACTION = 0.9


class _RowLayout(NamedTuple):
    """The meaning of a dataset's rows that have enough values to be polygons.

    Attributes:
        box_value_count: The number of values after the class in rows that start with a box, if they are consistent.
        has_track_ids: Whether every row with an even number of values ends with a score and a track id.
    """

    box_value_count: int | None = None
    has_track_ids: bool = False


class LabelFileParser:
    """Parses the label files of one dataset. The form of a row that is ambiguous by itself follows the other rows.

    Args:
        paths: All label files of the dataset.
        keypoint_value_count: As in `YoloConfig`.
        annotations: Receives a problem if the form of the rows remains ambiguous.
    """

    def __init__(self, paths: Sequence[str], keypoint_value_count: int | None, annotations: Annotations) -> None:
        self._paths = paths
        self._keypoint_value_count = keypoint_value_count
        self._annotations = annotations

    def read_rows(self, path: str) -> np.ndarray:
        """Returns the `[N, 10]` rows of a label file. Raises at the first invalid line; later ones are often alike."""
        rows = []
        for line_number, line in read_lines(path):
            fields = _split_fields(line)
            if not fields:
                continue
            try:
                class_id, values = _parse_fields(fields)
                rows.append(make_row(self._compute_box(values, path), class_id, line_number))
            except ValueError as error:
                raise InputError(f"{path}, line {line_number}: {error}: {line[:80]!r}") from None
        return stack_rows(rows)

    def _compute_box(self, values: list[float], path: str) -> tuple[float, ...]:
        """Returns the normalized `[x, y, width, height]` of the values after the class in a row of `path`."""
        coordinates = values[: self._count_coordinates(values)]
        if not math.isfinite(sum(coordinates)):
            raise ValueError("a coordinate is not a finite number")
        if max(map(abs, coordinates)) >= _MIN_PIXEL_COORDINATE:
            raise ValueError("the values look like pixels, but YOLO's are fractions of the image's width and height")
        if len(coordinates) > _BOX_VALUE_COUNT:
            may_have_track_id = len(values) == _MIN_POLYGON_VALUE_COUNT and values[-1] == 1
            if may_have_track_id and _are_boxes_inside_image(np.array([values])):
                summary = "Rows that may be a box with a score and a track id, read as triangles"
                self._annotations.add_problem(summary, path)
            return compute_polygon_bounds(coordinates)
        center_x, center_y, width, height = coordinates
        return center_x - width / 2, center_y - height / 2, width, height

    def _count_coordinates(self, values: list[float]) -> int:
        """Returns the number of leading `values` that define the object's extent: 4 for a box, more for a polygon."""
        value_count = len(values)
        if value_count < _MIN_POLYGON_VALUE_COUNT:
            return _BOX_VALUE_COUNT
        keypoint_value_count = self._keypoint_value_count
        if keypoint_value_count and value_count - _BOX_VALUE_COUNT - keypoint_value_count in _EXTRA_VALUE_COUNTS:
            return _BOX_VALUE_COUNT
        if value_count == self._layout.box_value_count or _has_visible_keypoint(values):
            return _BOX_VALUE_COUNT
        if value_count % 2:
            return value_count - 1
        has_track_id = self._layout.has_track_ids or (values[-1] >= _MIN_PIXEL_COORDINATE and values[-1].is_integer())
        return value_count - 2 if has_track_id else value_count

    @cached_property
    def _layout(self) -> _RowLayout:
        """The layout of a sample of rows. It is inferred on first use, so a dataset of plain boxes is read once."""
        rows = [values for _, values in islice(self._iterate_long_rows(), _MAX_SAMPLED_ROWS)]
        has_equal_lengths = len(set(map(len, rows))) == 1  # Only polygons vary in length.
        if has_equal_lengths and self._infer_box_rows(rows):
            return _RowLayout(box_value_count=len(rows[0]))
        return _RowLayout(has_track_ids=self._infer_track_ids(rows))

    def _infer_box_rows(self, rows: list[list[float]]) -> bool:
        """Returns whether `rows` of one length start with a box, and reports them if that is uncertain."""
        has_flags = all(map(_get_visibility_flags, rows))
        if has_flags and any(map(_has_visible_keypoint, rows)):
            return True
        table = np.array(rows)
        if not _are_boxes_inside_image(table):
            return False
        if len(rows[0]) == _MIN_POLYGON_VALUE_COUNT and _end_with_integers(rows):
            if table[:, -1].max() < _MIN_PIXEL_COORDINATE:
                self._report_ambiguity("Rows that may be triangles, read as a box with a score and a track id")
            return True
        if self._keypoint_value_count or not (has_flags or _has_keypoints_inside_boxes(table)):
            return False

        # A small polygon also lies inside the box that its first two vertices would define. Its second vertex then does
        # too, whereas the width and height of a true box are unrelated to its position.
        may_be_small_polygons = not has_flags and _are_inside_boxes(table[:, None, 2:4], table).all()
        if may_be_small_polygons and np.mean(list(map(_is_outline, rows))) >= _MIN_OUTLINE_FRACTION:
            return False
        if self._keypoint_value_count is None and not may_be_small_polygons:
            self._report_ambiguity("Rows that may be polygons, read as a box with keypoints; add a data.yaml to decide")
            return True
        self._report_ambiguity("Rows that may have keypoints, read as polygons; for poses, set kpt_shape in data.yaml")
        return False

    def _infer_track_ids(self, rows: list[list[float]]) -> bool:
        """Returns whether polygon `rows` end with a score and a track id, and reports them if that is uncertain."""
        rows = [values for values in rows if len(values) % 2 == 0]
        if not _end_with_integers(rows):
            return False
        if any(values[-1] >= _MIN_PIXEL_COORDINATE for values in rows):
            return True
        # A polygon that the top or bottom of the image cuts off has at least two vertices on that edge.
        if all(values[-1] in values[1:-2:2] or len(values) == _MIN_POLYGON_VALUE_COUNT for values in rows):
            return False
        self._report_ambiguity("Polygons that all end in 0 or 1, read as ending with a score and a track id")
        return True

    def _iterate_long_rows(self) -> Iterator[tuple[str, list[float]]]:
        """Yields the file and the values of each row that could be a polygon. `read_rows` reports invalid files."""
        for path in self._paths:
            with suppress(InputError, ValueError):
                for _, line in read_lines(path):
                    fields = _split_fields(line)
                    if len(fields) > _MIN_POLYGON_VALUE_COUNT:
                        yield path, _parse_fields(fields)[1]

    def _report_ambiguity(self, summary: str) -> None:
        for path in dict.fromkeys(path for path, _ in self._iterate_long_rows()):
            self._annotations.add_problem(summary, path)


def _split_fields(line: str) -> list[str]:
    """Splits a row at whitespace, commas or semicolons. Converts decimal commas, as in `0;0,5;0,5;0,2;0,2`."""
    line = line.partition("#")[0].replace('"', " ")
    if "," not in line and ";" not in line:
        return line.split()
    line = line.strip().rstrip(",; \t")
    has_decimal_commas = "." not in line and re.search(r"\d[\s;]", line)
    if has_decimal_commas:
        line = line.replace(",", ".")
    return re.split(r"\s*[,;]\s*|\s+", line) if line else []


def _parse_fields(fields: list[str]) -> tuple[int, list[float]]:
    """Returns a row's class id and its other values, of which there are at least four."""
    try:
        class_id, *values = map(float, fields)
    except ValueError:
        raise ValueError("expected numbers, `class cx cy width height`") from None
    if len(values) < _BOX_VALUE_COUNT:
        raise ValueError(f"{len(fields)} values, but `class cx cy width height` has 5")
    if not (0 <= class_id < MAX_CLASSES and class_id.is_integer()):
        raise ValueError(f"the class must be an integer from 0 to {MAX_CLASSES - 1:,}")
    return int(class_id), values


def _get_visibility_flags(values: list[float]) -> list[float]:
    """Returns the flags of a box followed by `x y visibility` triples, or an empty list if `values` are not that."""
    flags = values[_FLAG_SLICE]
    return flags if set(flags) <= {0, 1, _VISIBLE_FLAG} else []


def _has_visible_keypoint(values: list[float]) -> bool:
    """Returns whether a row has visibility flags, one of which is out of the range of polygon coordinates."""
    return _VISIBLE_FLAG in values[_FLAG_SLICE] and bool(_get_visibility_flags(values))


def _are_boxes_inside_image(rows: np.ndarray) -> bool:
    """Returns whether the first four columns of nearly all `[N, V]` rows are a box inside the image."""
    centers = rows[:, :2]
    sizes = rows[:, 2:4]
    is_inside = (sizes > 0) & (np.abs(centers - 0.5) + sizes / 2 <= 0.5 + _POSITION_TOLERANCE)
    return bool(is_inside.all(axis=1).mean() >= _MIN_INSIDE_FRACTION)


def _end_with_integers(rows: list[list[float]]) -> bool:
    return all(values[-1] >= 0 and values[-1].is_integer() for values in rows)


def _are_inside_boxes(points: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Returns whether each of `[N, K, 2]` points is inside the box that starts its row of `[N, V]`, as `[N, K]`."""
    return np.all(np.abs(points - rows[:, None, :2]) <= rows[:, None, 2:4] / 2 + _POSITION_TOLERANCE, axis=2)


def _is_outline(values: list[float]) -> bool:
    """Returns whether `x y` pairs of more than three vertices form one loop that starts on its convex hull.

    A box followed by keypoints rarely does: it starts at the object's center, among the keypoints, and its edges cross.
    """
    vertices = np.array(values[: len(values) // 2 * 2]).view(complex)
    edges = np.roll(vertices, -1) - vertices
    edges = edges[edges != 0]
    if len(vertices) <= 3 or not len(edges):
        return False
    loop_count = np.rint(np.angle(edges / np.roll(edges, 1)).sum() / math.tau)
    directions = np.sort(np.angle(vertices[vertices != vertices[0]] - vertices[0]))
    max_gap = np.diff(directions, append=directions[0] + math.tau).max()
    return bool(abs(loop_count) == 1 and max_gap >= math.pi)


def _has_keypoints_inside_boxes(rows: np.ndarray) -> bool:
    """Returns whether `[N, V]` rows are boxes followed by `x y` or `x y confidence` of points inside those boxes."""
    for stride in (2, 3):
        keypoint_count = (rows.shape[1] - _BOX_VALUE_COUNT) // stride
        keypoint_values = rows[:, _BOX_VALUE_COUNT : _BOX_VALUE_COUNT + keypoint_count * stride]
        points = keypoint_values.reshape(len(rows), keypoint_count, stride)[..., :2]
        is_labeled = points.any(axis=2)  # An unlabeled keypoint is at (0, 0).
        if is_labeled.any() and _are_inside_boxes(points, rows)[is_labeled].mean() >= _MIN_INSIDE_FRACTION:
            return True
    return False
