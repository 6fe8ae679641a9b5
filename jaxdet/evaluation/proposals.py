"""Recall and mean average best overlap (MABO) of class-agnostic region proposals."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from jaxdet.errors import InputError
from jaxdet.evaluation.columns import GroundTruth, as_xywh
from jaxdet.evaluation.interfaces import DatasetLike, check_dataset
from jaxdet.numpy_boxes import compute_xywh_iou
from jaxdet.validation import as_count, check_argument, is_number_between


@dataclass(frozen=True)
class ProposalMetrics:
    """The metrics of region proposals, as fractions. Crowds and difficult objects are excluded.

    Attributes:
        recall: The fraction of objects that some proposal overlaps by at least the IoU threshold.
        mabo: The mean average best overlap: the mean of `per_class` over the classes that have objects.
        proposals: The mean number of evaluated proposals per image.
        per_class: The mean best IoU of each class's objects by class name, or None for a class without objects.
        best_overlaps: `[G]` the best IoU of each object, in dataset order. It gives the recall at any other threshold.
    """

    recall: float
    mabo: float
    proposals: float
    per_class: dict[str, float | None] = field(repr=False)
    best_overlaps: np.ndarray = field(repr=False, compare=False)


def evaluate_proposals(
    proposals: Sequence[ArrayLike],
    dataset: DatasetLike,
    *,
    iou_threshold: float = 0.5,
    max_proposals: int | None = None,
) -> ProposalMetrics:
    """Computes recall and MABO (Uijlings et al. 2013). One proposal may cover several objects.

    Args:
        proposals: One array per example, in order: `[N, 4]` `[x1, y1, x2, y2]` in pixels, best first.
        dataset: A sequence with `classes`, whose examples have `boxes` and `labels`.
        iou_threshold: The minimum IoU at which an object counts as recalled.
        max_proposals: The number of leading proposals to evaluate per image. By default all are evaluated.

    Example:
        >>> from jaxdet import Dataset
        >>> image = np.zeros((40, 40, 3), np.uint8)
        >>> dataset = Dataset.from_arrays([image], [[[0, 0, 10, 10], [20, 20, 30, 30]]], [[0, 0]], ["cat"])
        >>> evaluate_proposals([[[0, 0, 10, 8]]], dataset)
        ProposalMetrics(recall=0.5, mabo=0.4, proposals=1.0)
    """
    is_valid_threshold = is_number_between(iou_threshold, 0, 1) and iou_threshold > 0
    check_argument(is_valid_threshold, "iou_threshold", iou_threshold, "above 0 and at most 1")
    if max_proposals is not None:
        max_proposals = as_count(max_proposals, "max_proposals")
    check_dataset(dataset, "dataset")
    ground_truth = GroundTruth(dataset)
    ground_truth.check_length(proposals, "proposals")
    objects = ground_truth.objects.select_rows(ground_truth.objects.required)
    image_offsets = np.searchsorted(objects.images, np.arange(1, len(proposals)))
    object_boxes_per_image = np.split(objects.xywh, image_offsets)

    overlaps = []
    proposal_count = 0
    for name, boxes, object_boxes in zip(ground_truth.names, proposals, object_boxes_per_image, strict=True):
        context = f"the proposals of image {name}"
        xywh = as_xywh(boxes, context)[:max_proposals]
        if not np.isfinite(xywh).all() or (xywh[:, 2:] < 0).any():
            raise InputError(f"{context}: a box is inverted or not finite")
        xywh = np.asfortranarray(xywh)  # The IoU reads one coordinate of all boxes at a time.
        overlaps += [compute_xywh_iou(xywh, box).max(initial=0) for box in object_boxes]
        proposal_count += len(xywh)

    best_overlaps = np.array(overlaps)
    class_means = {
        ground_truth.classes[label]: float(best_overlaps[objects.labels == label].mean())
        for label in np.unique(objects.labels)
    }
    return ProposalMetrics(
        recall=float(np.mean(best_overlaps >= iou_threshold)),
        mabo=float(np.mean(list(class_means.values()))),
        proposals=proposal_count / len(proposals),
        per_class={name: class_means.get(name) for name in ground_truth.classes},
        best_overlaps=best_overlaps,
    )
