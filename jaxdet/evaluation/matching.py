"""Greedy matching of detections to objects, vectorized over images, classes, IoU thresholds and area ranges.

A group is one class in one image; detections match only objects of their group. Shapes use `N` for detections, `G`
for objects, `A` for area ranges and `T` for IoU thresholds.
"""

from typing import NamedTuple

import numpy as np

from jaxdet.evaluation.columns import DetectionColumns, GroundTruthColumns
from jaxdet.evaluation.protocols import EvaluationProtocol
from jaxdet.numpy_boxes import compute_xywh_iou

# The values of `matched_objects` for detections that are not true positives.
UNMATCHED = -1  # The detection overlaps no object of its class enough.
DUPLICATE = -2  # A detection with a higher score has matched the object.
IGNORED = -3  # The detection matches an object that does not count.

_PAIRS_PER_CHUNK = 1 << 16  # Bounds the memory for crowded images, and keeps the arrays in the CPU cache.


class Pairing(NamedTuple):
    """The matches of all detections at IoU 0.5, without the `max_detections` limit.

    Attributes:
        detections: The `N` detections.
        objects: The ground-truth objects.
        matched_objects: `[N]` the row in `objects` that each detection matches, or `UNMATCHED`, `DUPLICATE` or
            `IGNORED`.
    """

    detections: DetectionColumns
    objects: GroundTruthColumns
    matched_objects: np.ndarray


class Matches(NamedTuple):
    """The matches of the `C` candidates: the detections that reach the lowest IoU threshold with some object.

    Attributes:
        positions: `[C]` ascending positions of the candidates in the ranking.
        is_true_positive: `[C, A, T]` whether a candidate matches an object that counts.
        is_ignored: `[C, A, T]` whether a candidate matches a crowd, a difficult object or an object outside the area
            range.
        matched_objects: `[C]` the row of the matched object, or `DUPLICATE` or `IGNORED`, for the first area range and
            IoU threshold.
    """

    positions: np.ndarray
    is_true_positive: np.ndarray
    is_ignored: np.ndarray
    matched_objects: np.ndarray


class _Pairs(NamedTuple):
    """`P` pairs of a detection and an object, as `[P]` rows of each and their `[P]` IoUs."""

    detection_rows: np.ndarray
    object_rows: np.ndarray
    iou: np.ndarray


def enumerate_runs(keys: np.ndarray) -> np.ndarray:
    """Returns the index of each of the `[N]` keys within its run of equal keys.

    >>> enumerate_runs(np.array([7, 7, 7, 2, 2])).tolist()
    [0, 1, 2, 0, 1]
    """
    indices = np.arange(len(keys))
    is_run_start = np.diff(keys, prepend=keys[:1]) != 0
    return indices - np.maximum.accumulate(np.where(is_run_start, indices, 0))


def match_detections(
    detections: DetectionColumns,
    ranking: np.ndarray,
    objects: GroundTruthColumns,
    is_counted: np.ndarray,
    protocol: EvaluationProtocol,
) -> Matches:
    """Matches detections to the objects of their group greedily, in descending order of score.

    Each detection issues match requests: first for the objects that count, by descending IoU, and then for those that
    do not. The requests of a group must be processed in order, so step `n` processes the `n`th request of all groups.

    Args:
        detections: The detections.
        ranking: The rows of the detections to match, by descending score within each group.
        objects: The ground-truth objects.
        is_counted: `[G, A]` whether each object counts toward recall in each area range.
        protocol: The source of the IoU thresholds and of `match_next_best`.
    """
    positions = np.full(len(detections.scores), -1)
    positions[ranking] = np.arange(len(ranking))
    class_count = max(objects.labels.max(initial=0), detections.labels.max(initial=0)) + 1
    object_groups = objects.images * class_count + objects.labels
    detection_groups = np.where(positions < 0, -1, detections.images * class_count + detections.labels)
    pairs = _find_overlapping_pairs(detections, detection_groups, objects, object_groups, protocol)
    candidate_positions, pair_candidates = np.unique(positions[pairs.detection_rows], return_inverse=True)
    candidate_count = len(candidate_positions)

    # Sort keys order the pairs by group, and then by the rank of the detection.
    pair_groups = object_groups[pairs.object_rows]
    pair_keys = pair_groups * candidate_count + pair_candidates
    request_pairs, is_fallback, step_sizes = _schedule_requests(pairs.object_rows, pair_groups, pair_keys, is_counted)
    request_objects = pairs.object_rows[request_pairs]
    request_candidates = pair_candidates[request_pairs]

    # Every `*_bits` value is an int64 bit mask with one bit per combination of area range and IoU threshold.
    mask_shape = (len(protocol.area_ranges), len(protocol.iou_thresholds))
    bit_values = 1 << np.arange(mask_shape[0] * mask_shape[1]).reshape(mask_shape)
    counted_bits = (is_counted @ bit_values.sum(axis=1))[request_objects]
    highest_thresholds = np.searchsorted(protocol.iou_thresholds, pairs.iou[request_pairs], side="right") - 1
    iou_bits = np.cumsum(bit_values.sum(axis=0))[highest_thresholds]
    request_bits = iou_bits & np.where(is_fallback, ~counted_bits, counted_bits)

    is_exclusive = objects.required  # Crowds and difficult objects match any number of detections.
    occupied_bits = np.zeros(len(is_counted), np.int64)
    matched_bits = np.zeros(candidate_count, np.int64)
    true_positive_bits = np.zeros(candidate_count, np.int64)
    start = 0
    for stop in np.cumsum(step_sizes).tolist():
        step_candidates = request_candidates[start:stop]
        step_objects = request_objects[start:stop]
        granted_bits = request_bits[start:stop]  # A view, so `request_bits` ends up holding only the granted bits.
        granted_bits &= ~(occupied_bits[step_objects] | matched_bits[step_candidates])
        occupied_bits[step_objects] |= granted_bits * is_exclusive[step_objects]
        matched_bits[step_candidates] |= granted_bits
        true_positive_bits[step_candidates] |= granted_bits & counted_bits[start:stop]
        start = stop

    # Bit 0 is the first area range at the first IoU threshold.
    matched_objects = np.where(matched_bits & 1, IGNORED, DUPLICATE)
    true_positive_requests = np.flatnonzero(request_bits & counted_bits & 1)
    matched_objects[request_candidates[true_positive_requests]] = request_objects[true_positive_requests]
    return Matches(
        positions=candidate_positions,
        is_true_positive=_unpack_bits(true_positive_bits, mask_shape),
        is_ignored=_unpack_bits(matched_bits & ~true_positive_bits, mask_shape),
        matched_objects=matched_objects,
    )


def _schedule_requests(
    pair_objects: np.ndarray, pair_groups: np.ndarray, pair_keys: np.ndarray, is_counted: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Expands pairs into match requests, and sorts them into steps that hold at most one request per group.

    A pair has a primary request for the area ranges in which its object counts, and a fallback request for the others.
    Requests are ordered by `pair_keys`, then primary before fallback, and then in the order of the pairs.

    Returns:
        The pair index of each request, whether each request is a fallback, and the number of requests in each step.
    """
    has_request = np.stack([is_counted.any(axis=1), ~is_counted.all(axis=1)], axis=1)
    request_pairs, is_fallback = np.nonzero(has_request[pair_objects])
    order = np.argsort(pair_keys[request_pairs] * 2 + is_fallback, kind="stable")
    steps = enumerate_runs(pair_groups[request_pairs[order]])
    order = order[np.argsort(steps, kind="stable")]
    return request_pairs[order], is_fallback[order].astype(bool), np.bincount(steps)


def _find_overlapping_pairs(
    detections: DetectionColumns,
    detection_groups: np.ndarray,
    objects: GroundTruthColumns,
    object_groups: np.ndarray,
    protocol: EvaluationProtocol,
) -> _Pairs:
    """Returns the pairs within each group that reach the lowest IoU threshold, by detection and then by preference."""
    # IoU is computed only for objects whose x range may intersect the detection's, so that images with thousands of
    # objects stay fast. NumPy sorts complex numbers by real and then imaginary part: here by group and then by x.
    object_lefts = object_groups + 1j * objects.xywh[:, 0]
    object_order = np.argsort(object_lefts)
    object_rights = object_lefts + 1j * objects.xywh[:, 2]
    running_max_rights = np.maximum.accumulate(object_rights[object_order])
    active_rows = np.flatnonzero(np.isin(detection_groups, object_groups))
    detection_lefts = detection_groups[active_rows] + 1j * detections.xywh[active_rows, 0]
    detection_rights = detection_lefts + 1j * detections.xywh[active_rows, 2]
    range_starts = np.searchsorted(running_max_rights, detection_lefts)
    range_stops = np.searchsorted(object_lefts[object_order], detection_rights)
    pair_counts = np.maximum(range_stops - range_starts, 0)

    chunk_starts = np.flatnonzero(np.diff(np.cumsum(pair_counts) // _PAIRS_PER_CHUNK)) + 1
    chunks = []
    for active_indices in np.split(np.arange(len(active_rows)), chunk_starts):
        repeated_indices = np.repeat(active_indices, pair_counts[active_indices])
        detection_rows = active_rows[repeated_indices]
        object_rows = object_order[range_starts[repeated_indices] + enumerate_runs(repeated_indices)]
        iou = compute_xywh_iou(
            detections.xywh.take(detection_rows, axis=0),
            objects.xywh.take(object_rows, axis=0),
            objects.crowd[object_rows],
        )
        is_overlapping = iou >= protocol.iou_thresholds[0]
        pairs = _Pairs(detection_rows[is_overlapping], object_rows[is_overlapping], iou[is_overlapping])
        chunks.append(_sort_by_preference(pairs, objects.crowd, protocol))
    return _Pairs(*map(np.concatenate, zip(*chunks, strict=True)))


def _sort_by_preference(pairs: _Pairs, is_crowd: np.ndarray, protocol: EvaluationProtocol) -> _Pairs:
    """Sorts each detection's pairs by descending IoU. Without `match_next_best`, keeps the best object and crowds."""
    detection_rows, object_rows, iou = pairs
    if protocol.match_next_best:
        # Among objects with equal IoU, pycocotools selects the last.
        order = np.lexsort((-object_rows, -iou, detection_rows))
    else:
        # The VOC development kit selects the first.
        is_crowd_pair: np.ndarray = is_crowd[object_rows]
        order = np.lexsort((object_rows, -iou, is_crowd_pair, detection_rows))
        is_best = enumerate_runs(detection_rows[order]) == 0
        is_selected: np.ndarray = is_best | is_crowd_pair[order]
        order = order[is_selected]
    return _Pairs(detection_rows[order], object_rows[order], iou[order])


def _unpack_bits(masks: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    """Converts `[C]` int64 bit masks to `[C, *shape]` booleans, least significant bit first."""
    mask_bytes = masks.astype("<i8").view(np.uint8).reshape(-1, 8)
    bits = np.unpackbits(mask_bytes, axis=1, count=shape[0] * shape[1], bitorder="little")
    return bits.view(bool).reshape(-1, *shape)
