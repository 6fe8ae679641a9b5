"""Warning that detections were removed before scoring, by a score threshold or by a detector's limit."""

import numpy as np

from jaxdet.errors import warn_about_data
from jaxdet.evaluation.columns import DetectionColumns, GroundTruth
from jaxdet.evaluation.metrics import Metrics

_MAX_NEGLIGIBLE_SCORE = 0.05  # Benchmarks discard boxes up to this score, and nearly every image has many.
_MAX_UNWARNED_MIN_SCORE = 0.1  # The lowest score of a short file with the threshold above can be this high.
_MIN_DISTINCT_SCORES = 5  # Fewer, as in annotations that all have the score 1, are no evidence of a threshold.
_MIN_DETECTION_LIMIT = 10  # Images often have the same lower count by coincidence.


def warn_about_detection_limit(detections: DetectionColumns, ground_truth: GroundTruth, max_detections: int) -> None:
    """Warns about images in which a detector's `max_detections` has removed boxes that can affect AP.

    They have `max_detections` boxes, and either more objects than that or no box with a negligible score.
    """
    image_count = len(ground_truth.names)
    objects = ground_truth.objects
    is_saturated = np.bincount(detections.images, minlength=image_count) == max_detections
    object_counts = np.bincount(objects.images[objects.required], minlength=image_count)
    low_score_counts = np.bincount(detections.images[detections.scores <= _MAX_NEGLIGIBLE_SCORE], minlength=image_count)
    images = np.flatnonzero(is_saturated & ((object_counts > max_detections) | (low_score_counts == 0)))
    if len(images):
        warn_about_data(
            f"{len(images):,} of {image_count:,} images reached the model's max_detections of {max_detections}, which "
            f"can lower AP: {ground_truth.format_image_names(images)}; increase the limit with --set max_detections=N, "
            "or load_detector(model, max_detections=N)"
        )


def warn_about_truncated_results(
    detections: DetectionColumns, metrics: Metrics, source: str, *, is_detect_output: bool
) -> None:
    """Warns if objects are missed and no score is low, as in detections that a threshold or a limit has filtered.

    Args:
        detections: All detections, including those of classes that the dataset lacks.
        metrics: The metrics of the detections.
        source: The name of the file or argument that holds the detections.
        is_detect_output: Whether `jaxdet detect`, whose default threshold is 0.5, has written the detections.
    """
    scores = detections.scores
    if not len(scores) or not _MAX_UNWARNED_MIN_SCORE < scores.min() <= 1:
        return
    if not is_detect_output and len(np.unique(scores)) < _MIN_DISTINCT_SCORES:
        return
    _, objects, matched_objects = metrics.pairing
    is_missed = objects.required.copy()
    is_missed[matched_objects[matched_objects >= 0]] = False
    if not is_missed.any():
        return
    consequence = f"which lowers AP ({is_missed.sum():,} objects have no detection)"
    limit = _infer_detection_limit(detections.images, objects.images[is_missed])
    if limit:
        warn_about_data(
            f"{source}: no image has more than {limit:,} detections, so they appear to be cut by max_detections, "
            f"{consequence}. Increase the limit with --set max_detections=N, or load_detector(model, max_detections=N)"
        )
    else:
        warn_about_data(
            f"{source}: the lowest score is {scores.min():.3f}, so the detections appear to be cut at a threshold, "
            f"{consequence}. To score in full, detect with a threshold of 0 (jaxdet detect --threshold 0), or run the "
            "model with jaxdet eval --model"
        )


def _infer_detection_limit(detection_images: np.ndarray, missed_images: np.ndarray) -> int | None:
    """Returns the highest detection count of an image if several have it, including all `missed_images`, else None."""
    counts = np.bincount(detection_images, minlength=missed_images.max() + 1)
    limit = int(counts.max())
    is_saturated = counts == limit
    is_limit = limit >= _MIN_DETECTION_LIMIT and is_saturated.sum() > 1 and is_saturated[missed_images].all()
    return limit if is_limit else None
