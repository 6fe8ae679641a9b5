"""Detecting category ids that are off by one, because tools count classes from 0 or from 1."""

from collections.abc import Sequence

import numpy as np

from jaxdet.errors import warn_about_data
from jaxdet.evaluation.columns import DetectionColumns, GroundTruth
from jaxdet.evaluation.interfaces import DatasetLike
from jaxdet.evaluation.matching import UNMATCHED
from jaxdet.evaluation.protocols import get_protocol
from jaxdet.evaluation.ranking import match_classes
from jaxdet.evaluation.result_ids import CategoryId, list_category_numberings


def verify_category_numbering(
    detections: DetectionColumns,
    ids: Sequence[CategoryId],
    class_names: list[str],
    dataset: DatasetLike,
    ground_truth: GroundTruth,
) -> list[str]:
    """Returns the class name of each category id, and warns if another numbering has over twice the true positives.

    That numbering replaces `class_names` unless the dataset defines its own ids, as a COCO file does.

    Args:
        detections: The detections, whose labels index `ids`.
        ids: The distinct category ids of a results file that has no class names.
        class_names: The class name that each of `ids` was resolved to.
        dataset: The dataset, whose optional `category_ids` are read.
        ground_truth: The dataset's annotations.
    """
    for first_id, alternative_names in list_category_numberings(ids, ground_truth.classes).items():
        if alternative_names == class_names:
            continue
        match_count = _count_true_positives(detections, class_names, ground_truth)
        alternative_count = _count_true_positives(detections, alternative_names, ground_truth)
        if alternative_count <= 2 * match_count:
            continue
        evidence = f"{alternative_count:,} detections match an object instead of {match_count:,}"
        if getattr(dataset, "category_ids", None):
            warn_about_data(
                f"the category ids of the results are read as the dataset's, but if they count its classes from "
                f"{first_id}, {evidence}; if so, pass --first-category {first_id}"
            )
            return class_names
        warn_about_data(
            f"the results have no class names, so category ids are read from {first_id}, with which {evidence}; "
            f"pass --first-category {first_id} to confirm"
        )
        return alternative_names
    return class_names


def _count_true_positives(detections: DetectionColumns, class_names: Sequence[str], ground_truth: GroundTruth) -> int:
    """Counts the matches at IoU 0.5 of `detections`, whose labels index `class_names`."""
    labels = ground_truth.find_labels(class_names)[detections.labels]
    relabeled = detections._replace(labels=labels).select_rows(np.flatnonzero(labels >= 0))
    matched_objects = np.full(len(relabeled.scores), UNMATCHED)
    class_matches = match_classes(relabeled, ground_truth, get_protocol("voc12"), matched_objects)
    return sum(int(matches.matches.is_true_positive.sum()) for matches in class_matches)
