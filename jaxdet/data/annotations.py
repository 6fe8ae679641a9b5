"""The format-independent output of the annotation readers, before validation against the images."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from jaxdet.data.problems import Problem
from jaxdet.text import normalize_name

# The columns of `ImageRecord.rows`. AREA is NaN if the file gives none. ROTATION is in degrees about the box center.
# SOURCE_INDEX locates the object in its file: a YOLO line number, a VOC object number or a COCO annotation index.
X, Y, WIDTH, HEIGHT, LABEL, CROWD, DIFFICULT, AREA, ROTATION, SOURCE_INDEX = range(10)
XYWH = slice(X, HEIGHT + 1)
_COLUMN_COUNT = SOURCE_INDEX + 1

# In `1,234` the comma may be a decimal or a thousands separator.
_AMBIGUOUS_COMMA_PATTERN = re.compile(r"\s*-?[1-9]\d{0,2},\d{3}\s*")


@dataclass(slots=True)
class ImageRecord:
    """The annotation of one image.

    Attributes:
        name: The image name that the annotation gives.
        annotation_path: The file that the record was read from.
        image_paths: The image files that match `name`. A valid record has exactly one.
        rows: `[N, 10]` float64, one row per object, with the columns `X` to `SOURCE_INDEX`.
        declared_size: The `(height, width)` that the annotation declares, if any.
        splits: The names of the splits that contain the image.
        image_id: The COCO image id, if any.
        is_upright: Whether the boxes are known to refer to the upright image, regardless of `declared_size`.
    """

    name: str
    annotation_path: str
    image_paths: Sequence[str]
    rows: np.ndarray
    declared_size: tuple[int, int] | None = None
    splits: tuple[str, ...] = ()
    image_id: int | str | None = None
    is_upright: bool = False


@dataclass
class Annotations:
    """The records of one split or of all splits, with the classes of the entire dataset.

    Attributes other than `records` have the same meaning as in `Dataset`.
    """

    format: str
    records: list[ImageRecord] = field(default_factory=list)
    classes: tuple[str, ...] = ()
    category_ids: tuple[int | str | None, ...] | None = None
    problems: list[Problem] = field(default_factory=list)
    odd_annotation_ids: bool = False

    @property
    def has_fatal_problem(self) -> bool:
        return any(problem.fatal for problem in self.problems)

    def add_problem(self, summary: str, detail: object, *, fatal: bool = False) -> None:
        """Records a `Problem` whose `kind` is `summary`."""
        self.problems.append(Problem(summary, str(detail), fatal))


class AnnotationReader(Protocol):
    """The reader of one format. Its `splits` are available before any box is parsed."""

    splits: tuple[str, ...]

    def read(self, split: str | None, *, require_images: bool) -> Annotations:
        """Returns the annotations of `split`, or of all splits if `split` is None."""


def make_row(
    xywh: Sequence[float], label: int, source_index: int, *, difficult: bool = False, rotation: float = 0.0
) -> tuple[float, ...]:
    """Returns one row of `ImageRecord.rows`, for an object that is not a crowd and declares no area."""
    return (*xywh, label, False, difficult, np.nan, rotation, source_index)


def stack_rows(rows: Sequence[Sequence[float]] | Sequence[float]) -> np.ndarray:
    """Converts a sequence of rows, or their concatenated values, to an `[N, 10]` float64 array."""
    return np.array(rows, np.float64).reshape(-1, _COLUMN_COUNT)


def compute_polygon_bounds(coordinates: Sequence[float]) -> tuple[float, float, float, float]:
    """Returns the `[x, y, width, height]` box that encloses the vertices `x1, y1, x2, y2, ...`."""
    xs = coordinates[0::2]
    ys = coordinates[1::2]
    return min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)


def round_declared_size(height: float | None, width: float | None) -> tuple[int, int] | None:
    """Returns `(height, width)` as ints, None if either is missing, or `(0, 0)` if either is out of range."""
    if height is None or width is None:
        return None
    if 1 <= height < 2**31 and 1 <= width < 2**31:
        return round(height), round(width)
    return 0, 0


def parse_number(text: str) -> float | None:
    """Parses a finite number with a decimal point or comma. Returns None otherwise, and for the ambiguous `1,234`."""
    if "," in text and not _AMBIGUOUS_COMMA_PATTERN.fullmatch(text):
        text = text.replace(",", ".")
    try:
        value = float(text)
    except ValueError:
        return None
    return value if math.isfinite(value) else None


def parse_rotation(value: object) -> float:
    """Returns CVAT's `rotation` in degrees, or 0 for a non-numeric value: a custom attribute may have that name."""
    return parse_number(str(value).replace(",", ".")) or 0.0


def make_class_names_unique[K](raw_names: dict[K, str], path: str, annotations: Annotations) -> dict[K, str]:
    """Normalizes the class names of the file `path`, and records a problem for each empty or repeated name.

    An empty name becomes the class id. A repeated name gets the class id appended, except at its first occurrence.
    """
    names = {class_id: normalize_name(_join_surrogates(name)) for class_id, name in raw_names.items()}
    for class_id, name in names.items():
        if not name:
            annotations.add_problem("Classes without a name, named by number", f"{path}: {class_id}")
            names[class_id] = str(class_id)

    first_id_by_name: dict[str, K] = {}
    for class_id, name in names.items():
        first_id = first_id_by_name.setdefault(name, class_id)
        if first_id != class_id:
            detail = f"{path}: {name!r} has ids {first_id} and {class_id}"
            annotations.add_problem("Classes that share a name, not merged", detail)
            names[class_id] = f"{name} ({class_id})"
    return names


def _join_surrogates(name: str) -> str:
    """Joins the surrogate pairs that YAML's `\\u` escapes produce, and replaces each lone surrogate with U+FFFD."""
    return name.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
