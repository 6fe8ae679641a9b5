"""Precision-recall curves, average precision (AP) and average recall (AR).

Shapes use `K` for classes, `A` for area ranges and `T` for IoU thresholds.
"""

import numpy as np

from jaxdet.errors import InputError, warn_about_data
from jaxdet.evaluation.columns import DetectionColumns, GroundTruth
from jaxdet.evaluation.matching import UNMATCHED, Pairing, enumerate_runs
from jaxdet.evaluation.metrics import CURVE_RECALLS, ClassMetrics, Metrics
from jaxdet.evaluation.protocols import EvaluationProtocol
from jaxdet.evaluation.ranking import ClassMatches, match_classes
from jaxdet.evaluation.threshold import find_best_threshold

_AREA_RANGE_INDICES = {"small": 1, "medium": 2, "large": 3}
_TOP_K_VALUES = (1, 10)  # COCO also reports the recall of the best 1 and 10 detections per image and class.


def compute_metrics(detections: DetectionColumns, ground_truth: GroundTruth, protocol: EvaluationProtocol) -> Metrics:
    """Computes all metrics for detections whose labels index the dataset's classes."""
    _check_detections(detections, ground_truth)
    class_count = len(ground_truth.classes)
    top_k_values = [k for k in _TOP_K_VALUES if k < (protocol.max_detections or 0)]
    # Entries for classes and area ranges without objects stay NaN.
    ap = np.full((class_count, len(protocol.area_ranges), len(protocol.iou_thresholds)), np.nan)
    recall = np.full_like(ap, np.nan)
    top_k_recalls = {k: np.full(class_count, np.nan) for k in top_k_values}
    matched_objects = np.full(len(detections.scores), UNMATCHED)
    class_metrics = {}
    excess_images = []

    for label, class_matches in enumerate(match_classes(detections, ground_truth, protocol, matched_objects)):
        name = ground_truth.classes[label]
        object_counts = class_matches.object_counts
        detection_count = len(class_matches.is_in_area_range)
        excess_images.append(class_matches.excess_images)
        if not object_counts[0]:
            class_metrics[name] = ClassMetrics(objects=0, detections=detection_count)
            continue
        precision = _compute_interpolated_precision(class_matches)
        for area_index in np.flatnonzero(object_counts):
            object_count = object_counts[area_index]
            samples = _sample_precision(precision[area_index], object_count, protocol.recall_points)
            ap[label, area_index] = samples.mean(axis=-1)
            recall[label, area_index] = np.count_nonzero(precision[area_index], axis=-1) / object_count
        for k, top_k_recall in top_k_recalls.items():
            top_k_recall[label] = _compute_top_k_recall(class_matches, k)
        class_metrics[name] = ClassMetrics(
            objects=int(object_counts[0]),
            detections=detection_count,
            ap=float(ap[label, 0].mean()),
            ap50=float(ap[label, 0, 0]),
            recall50=float(recall[label, 0, 0]),
            curve=_sample_precision(precision[0, 0], object_counts[0], CURVE_RECALLS),
        )
    if protocol.max_detections:
        _warn_about_max_detections(np.concatenate(excess_images), ground_truth, protocol.max_detections)

    summary = _summarize_metrics(ap, recall, top_k_recalls, protocol)
    pairing = Pairing(detections, ground_truth.objects, matched_objects)
    best_threshold, best_f1 = find_best_threshold(pairing)
    return Metrics(
        protocol=protocol.name,
        ap=summary["ap"] or 0.0,
        ap50=summary["ap50"] or 0.0,
        images=len(ground_truth.names),
        summary=summary,
        classes=class_metrics,
        best_threshold=best_threshold,
        best_f1=best_f1,
        pairing=pairing,
    )


def _compute_interpolated_precision(class_matches: ClassMatches) -> np.ndarray:
    """Returns `[A, T, objects]`, where entry `i` is the highest precision with at least `i + 1` true positives.

    Precision peaks only at true positives, so it is evaluated only there, and the many unmatched detections are only
    counted.
    """
    positions, is_true_positive, is_ignored, _ = class_matches.matches
    candidate_count, range_count, threshold_count = is_true_positive.shape
    precision = np.zeros((range_count, threshold_count, class_matches.object_counts[0]))
    for area_index, is_in_range in enumerate(class_matches.is_in_area_range.T):
        # `true_positives` and `matched` are flat indices into `[T, C]`.
        true_positives = np.flatnonzero(is_true_positive[:, area_index].T)
        is_matched = is_true_positive[:, area_index] | is_ignored[:, area_index]
        matched = np.flatnonzero(is_matched.T & is_in_range[positions])
        threshold_indices, candidates = np.divmod(true_positives, max(candidate_count, 1))

        # The false positives up to a rank are the detections in the area range minus the matched ones.
        threshold_offsets = np.searchsorted(matched, np.arange(threshold_count) * candidate_count)
        matched_counts = np.searchsorted(matched, true_positives, side="right") - threshold_offsets[threshold_indices]
        false_positive_counts = np.cumsum(is_in_range)[positions[candidates]] - matched_counts
        true_positive_counts = enumerate_runs(threshold_indices) + 1
        peaks = true_positive_counts / (true_positive_counts + false_positive_counts)
        precision[area_index, threshold_indices, true_positive_counts - 1] = peaks
    return np.maximum.accumulate(precision[..., ::-1], axis=-1)[..., ::-1]


def _sample_precision(precision: np.ndarray, object_count: int, recall_points: np.ndarray | None) -> np.ndarray:
    """Returns the interpolated precision at `recall_points`, or if they are None at every attainable recall."""
    if recall_points is None:
        return precision[..., :object_count]
    attainable_recalls = np.arange(1, object_count + 1) / object_count
    return precision[..., np.searchsorted(attainable_recalls, recall_points)]


def _compute_top_k_recall(class_matches: ClassMatches, k: int) -> float:
    """Returns the recall of the `k` best detections per image, averaged over the IoU thresholds."""
    is_true_positive = class_matches.matches.is_true_positive[class_matches.image_ranks < k, 0]
    threshold_count = is_true_positive.shape[1]
    return is_true_positive.sum() / (class_matches.object_counts[0] * threshold_count)


def _summarize_metrics(
    ap: np.ndarray, recall: np.ndarray, top_k_recalls: dict[int, np.ndarray], protocol: EvaluationProtocol
) -> dict[str, float | None]:
    """Averages `[K, A, T]` AP and recall, and `[K]` top-k recalls, into `Metrics.summary`. NaNs are skipped."""
    selections = {"ap": ap[:, 0], "ap50": ap[:, 0, 0]}
    if protocol.name == "coco":
        selections["ap75"] = ap[:, 0, np.isclose(protocol.iou_thresholds, 0.75)]
        selections |= {f"ap_{size}": ap[:, index] for size, index in _AREA_RANGE_INDICES.items()}
        selections |= {f"ar{k}": values for k, values in top_k_recalls.items()}
        selections[f"ar{protocol.max_detections}"] = recall[:, 0]
        selections |= {f"ar_{size}": recall[:, index] for size, index in _AREA_RANGE_INDICES.items()}
    return {key: None if np.isnan(values).all() else float(np.nanmean(values)) for key, values in selections.items()}


def _check_detections(detections: DetectionColumns, ground_truth: GroundTruth) -> None:
    """Rejects values that are not finite, and warns about inverted boxes and normalized coordinates."""
    images, _, xywh, scores = detections
    if not (np.isfinite(xywh).all() and np.isfinite(scores).all()):
        is_invalid = ~(np.isfinite(xywh).all(axis=1) & np.isfinite(scores))
        raise InputError(
            f"{is_invalid.sum():,} detections have a box or score that is not finite, "
            f"in {ground_truth.format_image_names(images[is_invalid])}"
        )
    is_inverted = (xywh[:, 2] < 0) | (xywh[:, 3] < 0)
    if is_inverted.any():
        warn_about_data(
            f"{is_inverted.sum():,} of {len(is_inverted):,} detections have a negative width or height and match "
            f"nothing, in {ground_truth.format_image_names(images[is_inverted])}"
        )
    if 0 < xywh.max(initial=0) <= 1.5 < np.median(ground_truth.objects.xywh[:, 2:]):
        warn_about_data(
            "no box coordinate of the detections exceeds 1.5: the boxes look like fractions of the image, not pixels"
        )


def _warn_about_max_detections(excess_images: np.ndarray, ground_truth: GroundTruth, max_detections: int) -> None:
    """Warns if `max_detections` excluded detections, or is less than an image's number of objects of one class."""
    objects = ground_truth.objects
    class_count = len(ground_truth.classes)
    object_groups = objects.images * class_count + objects.labels
    groups, group_sizes = np.unique(object_groups[objects.required], return_counts=True)
    is_over_limit = group_sizes > max_detections
    effects = []
    if len(excess_images):
        effects.append(f"excludes {len(excess_images):,} detections")
    if is_over_limit.any():
        effects.append(f"leaves {(group_sizes[is_over_limit] - max_detections).sum():,} objects unmatchable")
    if effects:
        images = np.concatenate([excess_images, groups[is_over_limit] // class_count])
        warn_about_data(
            f"the cap of {max_detections} detections per image and class {' and '.join(effects)}, in "
            f"{ground_truth.format_image_names(images)}; increase max_detections (--max-detections)"
        )
