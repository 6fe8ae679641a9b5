import json
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import jaxdet
from jaxdet import DataWarning, Detections, InputError
from jaxdet.evaluation import coco_results, evaluate_detections
from tests.support.evaluation_inputs import (
    BOX_A,
    BOX_B,
    NO_DETECTIONS,
    ListDataset,
    make_dataset,
    make_detections,
    make_example,
)

DATASET = make_dataset(BOX_A)


class StubDetector:
    """Returns predefined detections in order, and records the image shape and threshold of each call."""

    def __init__(self, classes, *results):
        self.classes = classes
        self.results = iter(results)
        self.calls = []

    def detect(self, image, *, threshold):
        self.calls.append((image.shape, threshold))
        return next(self.results)


@pytest.fixture
def array_dataset():
    image = np.zeros((70, 70, 3), np.uint8)
    return jaxdet.Dataset.from_arrays([image, image], [[BOX_A, BOX_B], []], [[0, 1], []], ["cat", "dog"])


def test_evaluate_matches_classes_by_name(array_dataset):
    detector = StubDetector(["eel", "dog", "cat"], make_detections(BOX_A, BOX_B, labels=[2, 1]), NO_DETECTIONS)
    metrics = jaxdet.evaluate(detector, array_dataset)
    assert metrics.ap == metrics.ap50 == 1
    assert metrics.per_class == {"cat": 1, "dog": 1}
    assert metrics.images == 2
    assert detector.calls == [((70, 70, 3), 0)] * 2


def test_evaluate_reports_progress_after_each_image(array_dataset):
    detector = StubDetector(["cat", "dog"], NO_DETECTIONS, NO_DETECTIONS)
    reports = []
    jaxdet.evaluate(detector, array_dataset, progress=lambda *report: reports.append(report))
    assert reports == [(1, 2), (2, 2)]


def test_evaluate_reads_image_arrays_and_paths(tmp_path):
    path = tmp_path / "gray.png"
    Image.new("L", (30, 20), 7).save(path)
    dataset = ListDataset(make_example(BOX_A, image=np.ones((12, 12, 3))), make_example(BOX_A, path=path))
    detector = StubDetector(["cat"], make_detections(BOX_A), make_detections(BOX_A))
    assert jaxdet.evaluate(detector, dataset, threshold=0.05).ap == 1
    assert detector.calls == [((12, 12, 3), 0.05), ((20, 30, 3), 0.05)]


def test_evaluate_rejects_example_without_image():
    with pytest.raises(InputError, match="image 0: an example needs"):
        jaxdet.evaluate(StubDetector(["cat"]), DATASET)


def test_evaluate_warns_about_classes_missing_from_either_side():
    dataset = make_dataset(BOX_A, BOX_B, labels=[0, 1], image=np.zeros((9, 9, 3)), classes=["cat", "aeroplane"])
    detector = StubDetector(["cat", "airplane"], make_detections(BOX_A, BOX_B, labels=[0, 1]))
    with pytest.warns(DataWarning) as records:
        metrics = jaxdet.evaluate(detector, dataset)
    assert metrics.per_class == {"cat": 1, "aeroplane": 0}
    assert "'aeroplane'" in str(records[0].message)
    assert "'airplane'" in str(records[1].message)


def test_evaluate_rejects_disjoint_classes_before_detecting():
    detector = StubDetector(["Cat"])
    with pytest.raises(InputError, match=r"\('Cat'\).*\('cat'\)"):
        jaxdet.evaluate(detector, DATASET)
    assert not detector.calls


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        (ListDataset(), "no images"),
        (make_dataset(), "no object to detect"),
        ([make_example(BOX_A)], r"dataset must be .*\.classes"),
        (make_dataset(BOX_A, classes=["cat", "cat"]), "several classes called 'cat'"),
        (make_dataset(BOX_A, labels=[1]), r"image 0: a label is outside 0\.\.0"),
        (make_dataset([5, 5, 2, 2]), "inverted"),
        (make_dataset([0, 0, np.inf, 2]), "not finite"),
    ],
)
def test_evaluate_detections_rejects_invalid_dataset(dataset, message):
    with pytest.raises(InputError, match=message):
        evaluate_detections([NO_DETECTIONS] * len(dataset), dataset)


@pytest.mark.parametrize(
    ("detections", "dataset", "message"),
    [
        ([], DATASET, "one entry for each of the 1 images, not 0"),
        (make_detections(BOX_A), ListDataset(*DATASET * 3), r"an object with \.boxes"),
        ([make_detections(BOX_A, labels=[-1])], DATASET, r"detection's label is outside 0\.\.0"),
        ([make_detections(BOX_A, labels=["cat"])], DATASET, "labels must be numbers"),
        ([make_detections([*BOX_A, 0.9])], DATASET, r"shape \[N, 4\], not \[1, 5\]"),
        ([Detections([BOX_A], [0.9, 0.8], [0])], DATASET, r"1 boxes, but scores of shape \[2\]"),
        ([Detections([BOX_A], [np.nan], [0])], make_dataset(BOX_A, name="a.jpg"), r"not finite, in a\.jpg"),
    ],
)
def test_evaluate_detections_rejects_invalid_detections(detections, dataset, message):
    with pytest.raises(InputError, match=message):
        evaluate_detections(detections, dataset)


@pytest.mark.parametrize(
    ("detections", "options", "message"),
    [
        ([NO_DETECTIONS], {"protocol": "voc"}, "coco, voc07, voc12"),
        ([NO_DETECTIONS], {"max_detections": 0}, "at least 1"),
        ([NO_DETECTIONS], {"first_category": 1}, "for a results file"),
        ("results.json", {"classes": ["cat"]}, "for Detections"),
    ],
)
def test_evaluate_detections_rejects_invalid_options(detections, options, message):
    with pytest.raises(InputError, match=message):
        evaluate_detections(detections, DATASET, **options)


@pytest.mark.parametrize(("box", "message"), [([9, 9, 5, 5], "negative width"), ([0.1, 0.1, 0.9, 0.9], "fractions")])
def test_evaluate_detections_warns_about_inverted_or_normalized_boxes(box, message):
    with pytest.warns(DataWarning, match=message):
        assert evaluate_detections([make_detections(box)], DATASET).ap == 0


def test_metrics_to_dict_is_json_serializable():
    dataset = make_dataset(BOX_A, BOX_B, classes=["cat", "dog"])
    metrics = evaluate_detections([make_detections(BOX_A)], dataset, protocol="voc12")
    assert json.loads(json.dumps(metrics.to_dict(), allow_nan=False)) == {
        "best_threshold": 0.45,
        "best_f1": 2 / 3,
        "protocol": "voc12",
        "images": 1,
        "ap": 0.5,
        "ap50": 0.5,
        "per_class": {"cat": 0.5, "dog": None},
        "classes": {
            "cat": {"objects": 2, "detections": 1, "ap": 0.5, "ap50": 0.5, "recall50": 0.5},
            "dog": {"objects": 0, "detections": 0, "ap": None, "ap50": None, "recall50": None},
        },
    }


def test_coco_results_uses_dataset_ids():
    dataset = ListDataset(make_example(image_id=20180000001), make_example(image_id=4), classes=["cat", "dog", "eel"])
    dataset.category_ids = (1, 13, 90)
    assert coco_results([make_detections(BOX_B), NO_DETECTIONS], dataset, classes=["eel"]) == [
        {"image_id": 20180000001, "category_id": 90, "bbox": [20, 20, 10, 10], "score": 0.9}
    ]


def test_evaluation_package_does_not_import_jax():
    code = "import sys, jaxdet.evaluation; assert 'jax' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
