from types import SimpleNamespace

import numpy as np
import pytest

from jaxdet import DataWarning, Detections, InputError
from jaxdet.evaluation import evaluate_detections, find_mistakes, ranking
from tests.support.evaluation_inputs import PROTOCOLS, ListDataset, make_box, make_dataset

pytestmark = pytest.mark.filterwarnings("ignore:.*appear to be cut at a threshold")

CLASSES = ("cat", "dog", "bird")


def evaluate_image(objects, detections, protocol="coco", **attributes):
    """Evaluates one image, with objects as `(box, label)` and detections as `(box, score, label)`."""
    boxes, labels = zip(*objects, strict=True)
    dataset = make_dataset(*boxes, labels=labels, classes=CLASSES, **attributes)
    return evaluate_detections([Detections(*zip(*detections, strict=True))], dataset, protocol=protocol)


@pytest.fixture(params=PROTOCOLS)
def metrics_with_every_error_type(request):
    objects = [(make_box(0), 0), (make_box(1), 1), (make_box(2), 0), ([100, 0, 200, 10], 0), (make_box(3), 1)]
    detections = [
        (make_box(0, shift=1), 0.8, 0),
        (make_box(0), 0.9, 0),
        (make_box(0), 0.7, 1),  # The object is already matched, so this is a false alarm and not a wrong class.
        (make_box(1), 0.6, 0),
        (make_box(1), 0.5, 2),
        (make_box(2), 0.4, 0),
        (make_box(6), 0.9, 0),
        (make_box(3), 0.9, 1),
    ]
    return evaluate_image(objects, detections, request.param, crowd=[0, 0, 0, 1, 0], difficult=[0, 0, 0, 0, 1])


@pytest.fixture(params=[("coco", 16), ("coco", 1 << 16), ("voc12", 16), ("voc12", 1 << 16)], ids=str)
def random_metrics(request, monkeypatch):
    """The metrics of noisy detections in 20 images, with the classes matched in several batches or in one."""
    protocol, batch_size = request.param
    monkeypatch.setattr(ranking, "_DETECTIONS_PER_BATCH", batch_size)
    rng = np.random.default_rng(0)
    dataset = ListDataset(classes=CLASSES)
    detections = []
    for object_count in rng.integers(0, 12, 20):
        top_left = rng.uniform(0, 40, (object_count, 2))
        boxes = np.hstack([top_left, top_left + 20])
        labels = rng.integers(0, 3, object_count)
        dataset.append(SimpleNamespace(boxes=boxes, labels=labels, difficult=rng.random(object_count) < 0.1))
        targets = rng.integers(0, object_count or 1, 2 * object_count)
        predicted_labels = (labels[targets] + (rng.random(len(targets)) < 0.2)) % 3
        predicted_boxes = boxes[targets] + rng.normal(0, 2, (len(targets), 4))
        detections.append(Detections(predicted_boxes, rng.random(len(targets)), predicted_labels))
    return evaluate_detections(detections, dataset, protocol=protocol)


def test_find_mistakes_assigns_every_error_type(metrics_with_every_error_type):
    mistakes = find_mistakes(metrics_with_every_error_type)
    assert list(zip(mistakes.kinds, mistakes.labels, mistakes.true_labels, strict=True)) == [
        ("duplicate", 0, -1),
        ("right", 0, 0),
        ("false alarm", 1, -1),
        ("wrong class", 0, 1),
        ("false alarm", 2, -1),
        ("ignored", 0, -1),
        ("ignored", 1, -1),
        ("missed", -1, 0),
        ("ignored", -1, 0),
        ("ignored", -1, 1),
    ]
    assert mistakes.boxes[7].tolist() == make_box(2)


@pytest.mark.parametrize(("threshold", "missed_count"), [(0.4, 0), (1, 3)])
def test_find_mistakes_applies_score_threshold(metrics_with_every_error_type, threshold, missed_count):
    assert find_mistakes(metrics_with_every_error_type, threshold).counts()["missed"] == missed_count


@pytest.mark.parametrize(
    ("protocol", "expected"), [("coco", ["right", "right"]), ("voc12", ["right", "duplicate", "missed"])]
)
def test_find_mistakes_matches_next_best_object_only_for_coco(protocol, expected):
    objects = [(make_box(0), 0), (make_box(0, shift=2), 0)]
    metrics = evaluate_image(objects, [(make_box(0), 0.9, 0), (make_box(0), 0.8, 0)], protocol)
    assert find_mistakes(metrics).kinds.tolist() == expected


def test_find_mistakes_includes_detections_beyond_max_detections():
    boxes = [make_box(index) for index in range(150)]
    with pytest.warns(DataWarning, match="cap of 100"):
        metrics = evaluate_image([(box, 0) for box in boxes], [(box, 0.9, 0) for box in boxes])
    assert metrics.ap == pytest.approx(67 / 101)
    assert find_mistakes(metrics).counts()["right"] == 150
    assert metrics.best_f1 == 1


def test_find_mistakes_agrees_with_recall(random_metrics):
    mistakes = find_mistakes(random_metrics, 0)
    for label, class_metrics in enumerate(random_metrics.classes.values()):
        error_types = mistakes.kinds[(mistakes.true_labels == label) & (mistakes.kinds != "ignored")]
        assert len(error_types) == class_metrics.objects
        assert np.mean(error_types == "right") == pytest.approx(class_metrics.recall50)


def test_best_threshold_maximizes_f1_of_mistakes(random_metrics):
    def compute_f1(threshold):
        counts = find_mistakes(random_metrics, threshold).counts()
        error_count = counts["missed"] + counts["false alarm"] + counts["duplicate"] + 2 * counts["wrong class"]
        return 2 * counts["right"] / (2 * counts["right"] + error_count)

    assert random_metrics.best_f1 == compute_f1(random_metrics.best_threshold)
    assert random_metrics.best_f1 == max(compute_f1(percent / 100) for percent in range(101))


def test_worst_first_sorts_images_by_error_count(random_metrics):
    mistakes = find_mistakes(random_metrics, 0)
    error_counts = [(~np.isin(mistakes.in_image(index).kinds, ["right", "ignored"])).sum() for index in range(20)]
    assert [error_counts[index] for index in mistakes.worst_first()] == sorted(error_counts, reverse=True)


def test_best_threshold_is_median_of_tied_thresholds():
    metrics = evaluate_image([(make_box(0), 0)], [(make_box(0), 0.8, 0), (make_box(1), 0.39, 0)])
    assert metrics.best_threshold == 0.6


def test_best_threshold_is_none_without_true_positives():
    assert evaluate_image([(make_box(0), 0)], [(make_box(1), 0.4, 0)]).best_threshold is None


def test_find_mistakes_rejects_nan_threshold():
    metrics = evaluate_image([(make_box(0), 0)], [(make_box(0), 0.8, 0)])
    with pytest.raises(InputError, match="nan"):
        find_mistakes(metrics, np.nan)


def test_in_image_rejects_index_out_of_range():
    metrics = evaluate_image([(make_box(0), 0)], [(make_box(0), 0.8, 0)])
    with pytest.raises(InputError, match="no image 1"):
        find_mistakes(metrics).in_image(1)
