"""Classification of each detection and object by error type, at one score threshold."""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from jaxdet.errors import InputError
from jaxdet.evaluation.columns import DetectionColumns, GroundTruthColumns
from jaxdet.evaluation.matching import DUPLICATE, IGNORED, UNMATCHED, match_detections
from jaxdet.evaluation.metrics import Metrics
from jaxdet.evaluation.protocols import get_protocol
from jaxdet.numpy_boxes import convert_xywh_to_corners

KINDS = ("right", "missed", "false alarm", "duplicate", "wrong class", "ignored")
"""The values of `Mistakes.kinds`."""

_PER_BOX_FIELDS = ("images", "kinds", "boxes", "labels", "true_labels", "scores")


@dataclass(frozen=True, eq=False)
class Mistakes:
    """The error types of `N` boxes: the detections at or above a score threshold, and the objects that none matches.

    Attributes:
        classes: The dataset's class names.
        threshold: The minimum score of a detection.
        images: `[N]` ascending indices of the images in the dataset.
        kinds: `[N]` strings. A detection is `"right"` (a true positive), a `"duplicate"` of a detection with a higher
            score, of the `"wrong class"` if it overlaps an otherwise unmatched object of another class, or else a
            `"false alarm"`. An unmatched object is `"missed"`. Crowds, difficult objects and the detections that match
            them are `"ignored"`.
        boxes: `[N, 4]` `[x1, y1, x2, y2]` in pixels.
        labels: `[N]` the predicted class of a detection, or -1 for an object.
        true_labels: `[N]` the class of an object, or of the object that a `"right"` or `"wrong class"` detection
            matches. It is -1 for other detections.
        scores: `[N]` the score of a detection, or NaN for an object.
        image_count: The number of evaluated images.
    """

    classes: tuple[str, ...] = field(repr=False)
    threshold: float
    images: np.ndarray = field(repr=False)
    kinds: np.ndarray = field(repr=False)
    boxes: np.ndarray = field(repr=False)
    labels: np.ndarray = field(repr=False)
    true_labels: np.ndarray = field(repr=False)
    scores: np.ndarray = field(repr=False)
    image_count: int = field(repr=False)

    def counts(self) -> dict[str, int]:
        """Returns the number of boxes of each error type."""
        return {error_type: int(np.count_nonzero(self.kinds == error_type)) for error_type in KINDS}

    def in_image(self, index: int) -> Self:
        """Returns the boxes of the dataset's example `index`."""
        if not 0 <= index < self.image_count:
            raise InputError(f"there is no image {index}; {self.image_count:,} images were evaluated")
        rows = slice(*np.searchsorted(self.images, [index, index + 1]))
        return replace(self, **{name: getattr(self, name)[rows] for name in _PER_BOX_FIELDS})

    def worst_first(self) -> list[int]:
        """Returns all image indices, by descending number of boxes that are neither `"right"` nor `"ignored"`."""
        is_error = ~np.isin(self.kinds, ("right", "ignored"))
        error_counts = np.bincount(self.images[is_error], minlength=self.image_count)
        return np.argsort(-error_counts, kind="stable").tolist()


def find_mistakes(metrics: Metrics, threshold: float = 0.5) -> Mistakes:
    """Classifies the evaluated detections and objects by error type, using the matches that determined AP50.

    The protocol's `max_detections` does not apply, so the detections are those that `detect` returns at `threshold`.

    Args:
        metrics: The result of `evaluate` or `evaluate_detections`.
        threshold: The minimum score of a detection.

    Example:
        >>> from jaxdet import Dataset, Detections, evaluation
        >>> image = np.zeros((40, 40, 3), np.uint8)
        >>> boxes = [[0, 0, 9, 9], [20, 20, 30, 30]]
        >>> dataset = Dataset.from_arrays([image], [boxes], [[0, 1]], ["cat", "dog"])
        >>> metrics = evaluation.evaluate_detections([Detections(boxes, [0.9, 0.6], [0, 0])], dataset)
        >>> find_mistakes(metrics).kinds.tolist(), find_mistakes(metrics, 0.7).kinds.tolist()
        (['right', 'wrong class'], ['right', 'missed'])
    """
    if np.isnan(threshold):
        raise InputError("threshold must be a number, not nan")
    objects = metrics.pairing.objects
    selected_rows = np.flatnonzero(metrics.pairing.detections.scores >= threshold)
    detections = metrics.pairing.detections.select_rows(selected_rows)
    matched_objects = metrics.pairing.matched_objects[selected_rows]
    error_types = np.select(
        [matched_objects >= 0, matched_objects == DUPLICATE, matched_objects == IGNORED],
        ["right", "duplicate", "ignored"],
        default="false alarm",
    )

    is_unmatched_object = np.ones(len(objects.labels), bool)
    is_unmatched_object[matched_objects[matched_objects >= 0]] = False
    confused_detections, confused_objects = _match_across_classes(
        detections,
        np.flatnonzero(matched_objects == UNMATCHED),
        objects,
        np.flatnonzero(is_unmatched_object & objects.required),
    )
    error_types[confused_detections] = "wrong class"
    matched_objects[confused_detections] = confused_objects
    is_unmatched_object[confused_objects] = False
    true_labels = np.where(matched_objects >= 0, objects.labels[matched_objects.clip(0)], -1)

    unmatched_objects = objects.select_rows(is_unmatched_object)
    unmatched_count = len(unmatched_objects.labels)
    images = np.concatenate([detections.images, unmatched_objects.images])
    xywh = np.concatenate([detections.xywh, unmatched_objects.xywh])
    order = np.argsort(images, kind="stable")
    return Mistakes(
        classes=tuple(metrics.classes),
        threshold=threshold,
        images=images[order],
        kinds=np.concatenate([error_types, np.where(unmatched_objects.required, "missed", "ignored")])[order],
        boxes=convert_xywh_to_corners(xywh)[order],
        labels=np.concatenate([detections.labels, np.full(unmatched_count, -1)])[order],
        true_labels=np.concatenate([true_labels, unmatched_objects.labels])[order],
        scores=np.concatenate([detections.scores, np.full(unmatched_count, np.nan)])[order],
        image_count=metrics.images,
    )


def _match_across_classes(
    detections: DetectionColumns, detection_rows: np.ndarray, objects: GroundTruthColumns, object_rows: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Matches `detection_rows` to `object_rows` at IoU 0.5 regardless of class, and returns the rows of each match."""
    ranking = detection_rows[np.argsort(-detections.scores[detection_rows], kind="stable")]
    matches = match_detections(
        detections._replace(labels=np.zeros_like(detections.labels)),
        ranking,
        objects.select_rows(object_rows)._replace(labels=np.zeros_like(object_rows)),
        is_counted=np.ones((len(object_rows), 1), bool),
        protocol=replace(get_protocol("voc12"), match_next_best=True),
    )
    has_object = matches.matched_objects >= 0
    return ranking[matches.positions[has_object]], object_rows[matches.matched_objects[has_object]]
