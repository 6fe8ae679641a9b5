import json
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest

import jaxdet
from jaxdet import DataWarning, Detections
from jaxdet.evaluation import coco_results, evaluate_detections
from tests.support.evaluation_inputs import make_box, make_dataset


def make_row_dataset(object_count):
    return make_dataset(*map(make_box, range(object_count)), name="a.jpg", image=np.zeros((9, 9, 3)))


def make_row_detections(scores):
    return Detections([make_box(index) for index in range(len(scores))], scores, [0] * len(scores))


def expect_warning(is_expected, pattern):
    return pytest.warns(DataWarning, match=pattern) if is_expected else nullcontext()


@pytest.mark.parametrize(
    ("object_count", "scores", "is_cut"),
    [(3, [0.9, 0.01], True), (2, [0.9, 0.8], True), (2, [0.9, 0.01], False), (3, [0.9], False)],
)
def test_evaluate_warns_if_detector_limit_cuts_boxes(object_count, scores, is_cut):
    detector = SimpleNamespace(
        classes=["cat"],
        settings=SimpleNamespace(max_detections=2),
        detect=lambda image, threshold: make_row_detections(scores),
    )
    with expect_warning(is_cut, r"max_detections of 2.*a\.jpg.*--set max_detections"):
        jaxdet.evaluate(detector, make_row_dataset(object_count))


@pytest.mark.parametrize(
    ("object_count", "scores", "is_cut"),
    [
        (8, np.linspace(0.9, 0.25, 6), True),
        (6, np.linspace(0.9, 0.25, 6), False),
        (8, np.linspace(0.9, 0.05, 6), False),
        (8, np.ones(6), False),
    ],
)
def test_evaluate_detections_warns_if_threshold_cut_results(tmp_path, object_count, scores, is_cut):
    dataset = make_row_dataset(object_count)
    detections = [make_row_detections(scores)]
    path = tmp_path / "results.json"
    path.write_text(json.dumps(coco_results(detections, dataset)))
    for argument in (detections, path):
        with expect_warning(is_cut, r"lowest score is 0\.250.*cut.*--threshold 0"):
            evaluate_detections(argument, dataset)


def test_evaluate_detections_warns_about_single_row_of_detect_command(tmp_path):
    path = tmp_path / "detections.json"
    path.write_text(json.dumps([{"image": "a.jpg", "label": "cat", "score": 0.7, "box": make_box(0)}]))
    with pytest.warns(DataWarning, match=r"detections\.json: .*cut"):
        evaluate_detections(path, make_row_dataset(2))


@pytest.mark.parametrize(
    ("counts", "cause"), [((12, 12), "more than 12.*max_detections"), ((12, 11), "threshold"), ((3, 3), "threshold")]
)
def test_evaluate_detections_distinguishes_detection_limit_from_threshold(counts, cause):
    boxes = [make_box(index) for index in range(13)]
    dataset = jaxdet.Dataset.from_arrays([np.zeros((999, 999), np.uint8)] * 2, [boxes] * 2, [[0] * 13] * 2, ["cat"])
    detections = [make_row_detections(np.linspace(0.9, 0.3, count) - index / 99) for index, count in enumerate(counts)]
    with pytest.warns(DataWarning, match=cause):
        evaluate_detections(detections, dataset)
