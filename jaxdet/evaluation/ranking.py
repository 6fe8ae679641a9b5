"""Ranking each class's detections by score, applying the `max_detections` limit, and matching classes in batches."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from jaxdet.evaluation.columns import DetectionColumns, GroundTruth
from jaxdet.evaluation.matching import Matches, enumerate_runs, match_detections
from jaxdet.evaluation.protocols import EvaluationProtocol

_DETECTIONS_PER_BATCH = 1 << 16


class ClassMatches(NamedTuple):
    """The matches of one class's `N` scored detections, by descending score. `C` of them are candidates of `Matches`.

    Attributes:
        is_in_area_range: `[N, A]` whether a detection's area lies in each range. An unmatched detection is a false
            positive only in those ranges.
        matches: The matches of the candidates, with positions among the `N` detections.
        image_ranks: `[C]` the rank of each candidate among the class's detections in its image.
        object_counts: `[A]` the number of objects that count toward recall in each area range.
        excess_images: The image index of each detection beyond `max_detections`. These are not among the `N`.
    """

    is_in_area_range: np.ndarray
    matches: Matches
    image_ranks: np.ndarray
    object_counts: np.ndarray
    excess_images: np.ndarray


class _ClassRanking(NamedTuple):
    """One class's detections by descending score.

    Attributes:
        rows: The rows of the detections within `max_detections`.
        image_ranks: The rank of each of `rows` within its image.
        excess_rows: The rows of the other detections.
    """

    rows: np.ndarray
    image_ranks: np.ndarray
    excess_rows: np.ndarray


def match_classes(
    detections: DetectionColumns, ground_truth: GroundTruth, protocol: EvaluationProtocol, matched_objects: np.ndarray
) -> Iterator[ClassMatches]:
    """Yields the matches of each class, in label order.

    Classes with few detections are matched in one batch, which saves calls. Classes with many are matched separately,
    which keeps the arrays in the CPU cache.

    Args:
        detections: The `N` detections, with labels that index the dataset's classes.
        ground_truth: The dataset's annotations.
        protocol: The evaluation protocol.
        matched_objects: An `[N]` output array, filled with `UNMATCHED`. It receives `Pairing.matched_objects`.
    """
    class_count = len(ground_truth.classes)
    objects = ground_truth.objects
    is_counted = _is_in_ranges(objects.area, protocol.area_ranges) & objects.required[:, None]
    counts_per_range = [np.bincount(objects.labels[mask], minlength=class_count) for mask in is_counted.T]
    object_counts = np.stack(counts_per_range, axis=1)
    tie_break_keys = _get_tie_break_keys(ground_truth)

    # NumPy's stable sort is a radix sort for narrow integers.
    class_order = np.argsort(detections.labels.astype(np.min_scalar_type(class_count)), kind="stable")
    class_offsets = np.r_[0, np.bincount(detections.labels, minlength=class_count).cumsum()]
    first_labels = np.flatnonzero(np.diff(class_offsets[:-1] // _DETECTIONS_PER_BATCH)) + 1
    for labels in np.split(np.arange(class_count), first_labels):
        offsets = class_offsets[labels[0] : labels[-1] + 2]
        detection_rows = class_order[offsets[0] : offsets[-1]]
        object_rows = np.flatnonzero((labels[0] <= objects.labels) & (objects.labels <= labels[-1]))
        batch = detections.select_rows(detection_rows)
        class_rankings = [
            _rank_detections(batch, slice(start, stop), tie_break_keys, protocol.max_detections)
            for start, stop in pairwise(offsets - offsets[0])
        ]

        # Excess detections are matched last, so they appear in `matched_objects` but do not affect AP.
        scored_rows = [class_ranking.rows for class_ranking in class_rankings]
        excess_rows = [class_ranking.excess_rows for class_ranking in class_rankings]
        ranking = np.concatenate(scored_rows + excess_rows)
        matches = match_detections(batch, ranking, objects.select_rows(object_rows), is_counted[object_rows], protocol)
        candidate_rows = detection_rows[ranking[matches.positions]]
        has_object = matches.matched_objects >= 0
        matched_objects[candidate_rows] = matches.matched_objects
        matched_objects[candidate_rows[has_object]] = object_rows[matches.matched_objects[has_object]]

        areas = batch.xywh[:, 2] * batch.xywh[:, 3]
        start = 0
        for label, class_ranking in zip(labels, class_rankings, strict=True):
            stop = start + len(class_ranking.rows)
            class_matches = _slice_matches(matches, start, stop)
            yield ClassMatches(
                is_in_area_range=_is_in_ranges(areas[class_ranking.rows], protocol.area_ranges),
                matches=class_matches,
                image_ranks=class_ranking.image_ranks[class_matches.positions],
                object_counts=object_counts[label],
                excess_images=batch.images[class_ranking.excess_rows],
            )
            start = stop


def _get_tie_break_keys(ground_truth: GroundTruth) -> np.ndarray:
    """Returns each image's rank among equal scores: by id as in pycocotools, or by index without comparable ids."""
    image_count = len(ground_truth.names)
    ids = ground_truth.ids
    image_order = list(range(image_count))
    if ids and len({isinstance(image_id, str) for image_id in ids}) == 1:
        image_order.sort(key=ids.__getitem__)
    return np.argsort(image_order).astype(np.min_scalar_type(image_count))


def _rank_detections(
    detections: DetectionColumns, class_rows: slice, tie_break_keys: np.ndarray, max_detections: int | None
) -> _ClassRanking:
    """Sorts the `class_rows` of `detections` by descending score, and splits them at `max_detections` per image."""
    image_keys = tie_break_keys[detections.images[class_rows]]
    score_order = np.lexsort((image_keys, -detections.scores[class_rows]))
    image_order = np.argsort(image_keys[score_order], kind="stable")
    image_ranks = np.empty_like(score_order)
    image_ranks[image_order] = enumerate_runs(np.sort(image_keys, kind="stable"))
    is_scored = image_ranks < (max_detections or len(score_order))
    rows = class_rows.start + score_order
    return _ClassRanking(rows[is_scored], image_ranks[is_scored], rows[~is_scored])


def _slice_matches(matches: Matches, start: int, stop: int) -> Matches:
    """Returns the matches with positions in `start:stop`, with the positions relative to `start`."""
    candidates = slice(*np.searchsorted(matches.positions, [start, stop]))
    return Matches(
        matches.positions[candidates] - start,
        matches.is_true_positive[candidates],
        matches.is_ignored[candidates],
        matches.matched_objects[candidates],
    )


def _is_in_ranges(areas: np.ndarray, area_ranges: np.ndarray) -> np.ndarray:
    """Returns `[N, A]` booleans for `[N]` areas and `[A, 2]` inclusive ranges."""
    return ((area_ranges[:, :1] <= areas) & (areas <= area_ranges[:, 1:])).T
