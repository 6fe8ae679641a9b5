"""Evaluating a detector or precomputed detections, and exporting detections as COCO results."""

import os
from collections.abc import Callable, Sequence, Sized
from typing import Any

import numpy as np

from jaxdet.data.dataset import load_example_pixels
from jaxdet.errors import InputError, warn_about_data
from jaxdet.evaluation.average_precision import compute_metrics
from jaxdet.evaluation.columns import DetectionColumns, GroundTruth, get_class_names
from jaxdet.evaluation.interfaces import DatasetLike, DetectorLike, check_dataset, check_detector
from jaxdet.evaluation.metrics import Metrics
from jaxdet.evaluation.protocols import get_protocol
from jaxdet.evaluation.result_files import read_results
from jaxdet.evaluation.truncation import warn_about_detection_limit, warn_about_truncated_results
from jaxdet.structures import Detections
from jaxdet.text import format_list
from jaxdet.validation import as_count, check_argument, is_number_between


def evaluate(
    detector: DetectorLike,
    dataset: DatasetLike,
    *,
    protocol: str = "coco",
    threshold: float = 0.0,
    max_detections: int | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> Metrics:
    """Runs a detector on every image of a dataset and computes its metrics.

    Args:
        detector: An object with `classes`, a list of names, and `detect(image, threshold=)`, which returns `boxes`
            (`[N, 4]` `[x1, y1, x2, y2]` in pixels), `scores` and `labels`. Its classes are matched to the dataset's by
            name. If it has `detect_many`, that method is called instead.
        dataset: A sequence of examples with `classes`. An example has `boxes`, `labels`, and one of `read_image()`, an
            `image` array or a `path`. It may also have `crowd`, `difficult` and `area`.
        protocol: `"coco"`, `"voc07"` or `"voc12"`. In all three, an IoU equal to the IoU threshold is a match.
        threshold: The score threshold that is passed to `detect`. A higher value truncates the precision-recall
            curve, which lowers AP.
        max_detections: The maximum number of scored detections per image and class. The default is 100 for COCO and
            unlimited for VOC.
        progress: A function that is called after each image with the completed and the total number of images.

    Example:
        >>> from jaxdet import Dataset, Detections
        >>> class ConstantDetector:
        ...     classes = ["cat"]
        ...     def detect(self, image, threshold):
        ...         return Detections(np.array([[0, 0, 9, 9]]), np.array([0.9]), np.array([0]))
        >>> image = np.zeros((40, 40, 3), np.uint8)
        >>> dataset = Dataset.from_arrays([image], [[[0, 0, 9, 9], [20, 20, 30, 30]]], [[1, 1]], ["dog", "cat"])
        >>> evaluate(ConstantDetector(), dataset, protocol="voc12").per_class
        {'dog': None, 'cat': 0.5}
    """
    check_detector(detector)
    check_dataset(dataset, "dataset")
    check_argument(is_number_between(threshold, 0, 1), "threshold", threshold, "between 0 and 1")
    check_argument(progress is None or callable(progress), "progress", progress, "a function or None")
    evaluation_protocol = get_protocol(protocol, max_detections)
    ground_truth = GroundTruth(dataset, with_dropped=protocol == "coco")
    class_names = ground_truth.resolve_class_names(get_class_names(detector, "detector"))
    _check_class_coverage(class_names, ground_truth)

    images = (load_example_pixels(dataset[index], name) for index, name in enumerate(ground_truth.names))
    if hasattr(detector, "detect_many"):
        results = detector.detect_many(images, threshold)
    else:
        results = (detector.detect(image, threshold=threshold) for image in images)
    detections = []
    for image_detections in results:
        detections.append(image_detections)
        if progress:
            progress(len(detections), len(ground_truth.names))

    columns = ground_truth.concatenate_detections(detections, class_names)
    detection_limit = getattr(getattr(detector, "settings", None), "max_detections", None)
    if detection_limit:
        warn_about_detection_limit(columns, ground_truth, detection_limit)
    columns = _map_labels_to_dataset(columns, class_names, ground_truth)
    return compute_metrics(columns, ground_truth, evaluation_protocol)


def evaluate_detections(
    detections: Sequence[Detections] | str | os.PathLike[str],
    dataset: DatasetLike,
    *,
    protocol: str = "coco",
    classes: Sequence[str] | None = None,
    max_detections: int | None = None,
    first_category: int | None = None,
) -> Metrics:
    """Computes the metrics of precomputed detections, as `evaluate` does. No image is read.

    A `DataWarning` is issued if the scores show that a threshold has removed detections, which lowers AP.

    Args:
        detections: One `Detections` per example, in order, or the path of a COCO results file: a list of
            `{"image_id", "category_id", "bbox": [x, y, width, height], "score"}`. For a COCO dataset, the ids are the
            dataset's. Otherwise `image_id` is a file name or stem, and `category_id` is a class name or number. The
            output of `jaxdet detect --json` is accepted too.
        dataset: A sequence with `classes`, whose examples have `boxes` and `labels`.
        protocol: `"coco"`, `"voc07"` or `"voc12"`.
        classes: The class names that the labels of `Detections` index. By default they are the dataset's.
        max_detections: The maximum number of scored detections per image and class. The default is 100 for COCO and
            unlimited for VOC.
        first_category: The category id of the dataset's first class, for a file whose ids enumerate the classes in
            order.

    Example:
        >>> from jaxdet import Dataset, Detections
        >>> dataset = Dataset.from_arrays([np.zeros((20, 20, 3), np.uint8)], [[[0, 0, 10, 10]]], [[0]], ["cat"])
        >>> metrics = evaluate_detections([Detections([[0, 0, 10, 7.2]], [0.9], [0])], dataset)
        >>> metrics.ap, metrics.ap50
        (0.5, 1.0)
    """
    check_dataset(dataset, "dataset")
    is_path_or_sized = isinstance(detections, os.PathLike | Sized)
    check_argument(is_path_or_sized, "detections", detections, "a list of Detections, or the path of a results file")
    if first_category is not None:
        first_category = as_count(first_category, "first_category", minimum=0)
    evaluation_protocol = get_protocol(protocol, max_detections)
    ground_truth = GroundTruth(dataset, with_dropped=protocol == "coco")
    if isinstance(detections, str | os.PathLike):
        if classes is not None:
            raise InputError("`classes` is only for Detections; a results file identifies classes by category_id")
        columns, class_names, is_detect_output = read_results(detections, dataset, ground_truth, first_category)
        source = os.fspath(detections)
    else:
        if first_category is not None:
            raise InputError("`first_category` is only for a results file; the labels of Detections start at 0")
        class_names = ground_truth.classes if classes is None else ground_truth.resolve_class_names(classes)
        _check_class_coverage(class_names, ground_truth)
        columns = ground_truth.concatenate_detections(detections, class_names)
        is_detect_output = False
        source = "detections"
    dataset_columns = _map_labels_to_dataset(columns, class_names, ground_truth)
    metrics = compute_metrics(dataset_columns, ground_truth, evaluation_protocol)
    warn_about_truncated_results(columns, metrics, source, is_detect_output=is_detect_output)
    return metrics


def coco_results(
    detections: Sequence[Detections], dataset: DatasetLike, *, classes: Sequence[str] | None = None
) -> list[dict[str, Any]]:
    """Converts detections to JSON-serializable COCO results, with the ids of the dataset's annotation file.

    If the dataset has no ids, its image names and class names are used as ids. The dataset does not need objects.

    Args:
        detections: One `Detections` per example, in order.
        dataset: A sequence of examples with `classes`.
        classes: The class names that the labels index. By default they are the dataset's.

    Example:
        >>> from jaxdet import Dataset, Detections
        >>> dataset = Dataset.from_arrays([np.zeros((20, 20, 3), np.uint8)], [[]], [[]], ["cat"])
        >>> coco_results([Detections([[2, 2, 10, 7]], [0.9], [0])], dataset)
        [{'image_id': '0', 'category_id': 'cat', 'bbox': [2.0, 2.0, 8.0, 5.0], 'score': 0.9}]
    """
    check_dataset(dataset, "dataset")
    ground_truth = GroundTruth(dataset, require_objects=False)
    class_names = ground_truth.classes if classes is None else ground_truth.resolve_class_names(classes)
    columns = ground_truth.concatenate_detections(detections, class_names)
    columns = _map_labels_to_dataset(columns, class_names, ground_truth)
    image_ids = ground_truth.ids or ground_truth.names
    declared_ids = getattr(dataset, "category_ids", None) or [None] * len(ground_truth.classes)
    category_ids = [
        name if category_id is None else category_id
        for category_id, name in zip(declared_ids, ground_truth.classes, strict=True)
    ]
    rows = zip(*(column.tolist() for column in columns), strict=True)
    return [
        {"image_id": image_ids[image_index], "category_id": category_ids[label], "bbox": bbox, "score": score}
        for image_index, label, bbox, score in rows
    ]


def _check_class_coverage(class_names: Sequence[str], ground_truth: GroundTruth) -> None:
    """Warns about annotated classes that are not in `class_names`. It runs before inference, which is slow."""
    _check_classes_intersect(class_names, ground_truth)
    detectable_names = set(class_names)
    annotated_names = [ground_truth.classes[label] for label in np.unique(ground_truth.objects.labels)]
    missing_names = [name for name in annotated_names if name not in detectable_names]
    if missing_names:
        warn_about_data(
            f"the detector lacks {len(missing_names):,} of the dataset's classes, which score 0: "
            f"{format_list(missing_names)}"
        )


def _check_classes_intersect(class_names: Sequence[str], ground_truth: GroundTruth) -> None:
    if set(class_names).isdisjoint(ground_truth.classes):
        raise InputError(
            f"none of the detections' classes ({format_list(class_names)}) is among the dataset's "
            f"({format_list(ground_truth.classes)})"
        )


def _map_labels_to_dataset(
    detections: DetectionColumns, class_names: Sequence[str], ground_truth: GroundTruth
) -> DetectionColumns:
    """Converts labels that index `class_names` to dataset labels, and drops classes that the dataset lacks."""
    if class_names:  # An empty results file has no classes.
        _check_classes_intersect(class_names, ground_truth)
    label_table = ground_truth.find_labels(class_names)
    relabeled = detections._replace(labels=label_table[detections.labels])
    is_unknown = relabeled.labels < 0
    if not is_unknown.any():
        return relabeled
    unknown_names = [class_names[label] for label in np.unique(detections.labels[is_unknown])]
    warn_about_data(
        f"{is_unknown.sum():,} detections are excluded because the dataset lacks their classes: "
        f"{format_list(unknown_names)}"
    )
    return relabeled.select_rows(np.flatnonzero(~is_unknown))
