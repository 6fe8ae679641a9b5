"""The scoring rules of the three protocols, on cases that are computed by hand or by a sequential reference."""

from types import SimpleNamespace

import numpy as np
import pytest

from jaxdet import DataWarning, Detections
from jaxdet.evaluation import evaluate_detections
from tests.support.evaluation_inputs import (
    BOX_A,
    BOX_B,
    BOX_C,
    NO_DETECTIONS,
    PROTOCOLS,
    ListDataset,
    make_box,
    make_dataset,
    make_detections,
)

DISJOINT_BOXES = [make_box(index) for index in range(150)]


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_ap_is_zero_without_detections(protocol):
    metrics = evaluate_detections([NO_DETECTIONS], make_dataset(BOX_A), protocol=protocol)
    assert metrics.ap == metrics.ap50 == 0
    assert metrics.per_class == {"cat": 0}


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_mean_ap_excludes_classes_without_objects(protocol):
    dataset = make_dataset(BOX_A, labels=[1], classes=["dog", "cat", "eel"])
    metrics = evaluate_detections([make_detections(BOX_B, BOX_A, labels=[0, 1])], dataset, protocol=protocol)
    assert metrics.ap == 1
    assert metrics.per_class == {"dog": None, "cat": 1, "eel": None}
    assert metrics.classes["dog"].objects == 0
    assert metrics.classes["dog"].detections == 1


@pytest.mark.parametrize(("protocol", "expected"), [("coco", 51 / 101), ("voc07", 6 / 11), ("voc12", 0.5)])
def test_ap_at_half_recall_depends_on_recall_points(protocol, expected):
    metrics = evaluate_detections([make_detections(BOX_A)], make_dataset(BOX_A, BOX_B), protocol=protocol)
    assert metrics.ap == pytest.approx(expected)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_matching_ignores_detections_inside_crowd(protocol):
    dataset = make_dataset(BOX_A, [20, 20, 90, 90], crowd=[False, True])
    assert evaluate_detections([make_detections(BOX_B, BOX_C, BOX_A)], dataset, protocol=protocol).ap == 1


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_matching_prefers_object_to_enclosing_crowd(protocol):
    dataset = make_dataset([0, 0, 90, 90], BOX_A, crowd=[True, False])
    assert evaluate_detections([make_detections([0, 0, 10, 9.9], BOX_A)], dataset, protocol=protocol).ap == 1


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize("detection_count", [0, 1, 2])
def test_matching_ignores_difficult_object_and_its_detections(protocol, detection_count):
    dataset = make_dataset(BOX_A, BOX_B, difficult=[False, True])
    detections = make_detections(*[BOX_B] * detection_count, BOX_A)
    assert evaluate_detections([detections], dataset, protocol=protocol).ap == 1


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_matching_counts_small_box_inside_difficult_object_as_false_positive(protocol):
    dataset = make_dataset(BOX_A, [20, 20, 90, 90], difficult=[False, True])
    assert evaluate_detections([make_detections(BOX_B, BOX_A)], dataset, protocol=protocol).ap == 0.5


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_matching_accepts_iou_equal_to_threshold(protocol):
    assert evaluate_detections([make_detections([0, 0, 10, 5])], make_dataset(BOX_A), protocol=protocol).ap50 == 1


@pytest.mark.parametrize(("protocol", "expected"), [("coco", 1), ("voc07", 0.5), ("voc12", 0.5)])
def test_matching_tries_next_best_object_only_for_coco(protocol, expected):
    dataset = make_dataset(BOX_A, [1, 0, 11, 10])
    metrics = evaluate_detections([make_detections(BOX_A, BOX_A)], dataset, protocol=protocol)
    assert metrics.classes["cat"].recall50 == expected


@pytest.mark.parametrize(("protocol", "expected"), [("coco", 1), ("voc12", 0.5)])
def test_matching_ignores_box_with_negative_area_only_for_coco(protocol, expected):
    with pytest.warns(DataWarning, match="negative width"):
        metrics = evaluate_detections([make_detections([9, 0, 5, 5], BOX_A)], make_dataset(BOX_A), protocol=protocol)
    assert metrics.ap == expected


def test_matching_computes_iou_of_float16_boxes_in_float64():
    detections = Detections(np.float16([[0, 0, 300, 300]]), [1], [0])
    dataset = make_dataset(np.float16([10, 10, 310, 310]))
    assert evaluate_detections([detections], dataset).ap == pytest.approx(0.8)  # The IoU is 0.877.


def test_max_detections_lowers_ap_and_warns():
    dataset = make_dataset(*DISJOINT_BOXES, name="shelf.jpg")
    with pytest.warns(DataWarning, match=r"cap of 100 .* 50 detections .* 50 objects .* shelf\.jpg"):
        metrics = evaluate_detections([make_detections(*DISJOINT_BOXES)], dataset)
    assert metrics.ap == pytest.approx(0.6634, abs=5e-5)


def test_max_detections_warns_if_only_objects_exceed_it():
    with pytest.warns(DataWarning, match="cap of 100 .* 50 objects unmatchable"):
        evaluate_detections([make_detections(*DISJOINT_BOXES[:100])], make_dataset(*DISJOINT_BOXES))


@pytest.mark.parametrize("options", [{"max_detections": 150}, {"protocol": "voc12"}])
def test_max_detections_can_be_raised_and_is_unlimited_for_voc(options):
    assert evaluate_detections([make_detections(*DISJOINT_BOXES)], make_dataset(*DISJOINT_BOXES), **options).ap == 1


def test_summary_omits_recall_beyond_max_detections():
    metrics = evaluate_detections([make_detections(BOX_A, BOX_B)], make_dataset(BOX_A, BOX_B), max_detections=5)
    assert metrics.summary["ar1"] == 0.5
    assert metrics.summary["ar5"] == 1
    assert "ar10" not in metrics.summary


def test_voc07_ap_includes_recall_of_exactly_three_tenths():
    dataset = make_dataset(*DISJOINT_BOXES[:10])
    metrics = evaluate_detections([make_detections(*DISJOINT_BOXES[:3])], dataset, protocol="voc07")
    assert metrics.ap == pytest.approx(4 / 11)


def compute_iou(first, second):
    intersection_size = np.minimum(first[2:], second[2:]) - np.maximum(first[:2], second[:2])
    intersection = np.prod(np.clip(intersection_size, 0, None))
    return intersection / (np.prod(first[2:] - first[:2]) + np.prod(second[2:] - second[:2]) - intersection)


def compute_reference_voc_ap(detections, dataset, label):
    """Returns the VOC07 and VOC12 AP of one class, matching one detection at a time."""
    ranking = []
    for image_index, image_detections in enumerate(detections):
        for box, score, predicted_label in zip(*image_detections, strict=True):
            if predicted_label == label:
                ranking.append((score, image_index, box))
    ranking.sort(key=lambda row: -row[0])

    matched_objects = set()
    curve = []  # (true positive count, precision)
    for _, image_index, box in ranking:
        example = dataset[image_index]
        overlaps = np.array([compute_iou(box, object_box) for object_box in example.boxes]) * (example.labels == label)
        best_object = int(np.argmax(overlaps))
        if overlaps[best_object] >= 0.5:
            if example.difficult[best_object]:
                continue
            matched_objects.add((image_index, best_object))
        curve.append((len(matched_objects), len(matched_objects) / (len(curve) + 1)))

    def interpolate_precision(min_true_positives):
        return max((precision for count, precision in curve if count >= min_true_positives), default=0)

    object_count = sum(((example.labels == label) & ~example.difficult).sum() for example in dataset)
    voc07_ap = np.mean([interpolate_precision(tenths * object_count / 10) for tenths in range(11)])
    voc12_ap = np.mean([interpolate_precision(count) for count in range(1, object_count + 1)])
    return voc07_ap, voc12_ap


def sample_boxes(rng, count):
    top_left = rng.integers(0, 4, (count, 2))
    return np.hstack([top_left, top_left + rng.integers(2, 6, (count, 2))])


@pytest.mark.parametrize("seed", range(15))
def test_voc_ap_matches_sequential_reference(seed):
    rng = np.random.default_rng(seed)
    examples = [
        SimpleNamespace(boxes=sample_boxes(rng, 8), labels=rng.integers(0, 2, 8), difficult=rng.random(8) < 0.2)
        for _ in range(4)
    ]
    dataset = ListDataset(*examples, classes=["cat", "dog"])
    detections = [
        Detections(sample_boxes(rng, count), rng.random(count).round(1), rng.integers(0, 2, count))
        for count in rng.integers(0, 30, 4)
    ]
    voc07_ap = evaluate_detections(detections, dataset, protocol="voc07").per_class
    voc12_ap = evaluate_detections(detections, dataset, protocol="voc12").per_class
    for label, name in enumerate(dataset.classes):
        assert (voc07_ap[name], voc12_ap[name]) == pytest.approx(compute_reference_voc_ap(detections, dataset, label))
