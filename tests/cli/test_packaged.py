"""The packaged model, through the Python API and each command that uses it."""

import json

import numpy as np
import pytest
import skimage

import jaxdet
from jaxdet.store.detectors import PACKAGED_MODEL_DIRECTORY
from tests.support.synthetic_data import make_shapes_dataset, write_yolo_dataset

CAT_BOX = [0, 0, 420, 300]


@pytest.fixture(scope="module")
def detector():
    return jaxdet.load_detector()


@pytest.fixture
def cat_dataset_directory(tmp_path):
    dataset = jaxdet.Dataset.from_arrays([skimage.data.chelsea()], [[CAT_BOX]], [[0]], ["cat"])
    return write_yolo_dataset(tmp_path / "data", dataset)


def test_packaged_model_is_under_15_megabytes():
    assert sum(path.stat().st_size for path in PACKAGED_MODEL_DIRECTORY.iterdir()) < 15e6


def test_packaged_model_has_20_classes(detector):
    assert len(detector.classes) == 20


@pytest.mark.parametrize(
    ("load_image", "class_name", "expected_box"),
    [
        (skimage.data.chelsea, "cat", CAT_BOX),
        (lambda: skimage.data.stereo_motorcycle()[0], "motorbike", [90, 75, 690, 450]),
    ],
)
def test_packaged_model_detects_main_object(detector, load_image, class_name, expected_box):
    detections = detector.detect(load_image())
    assert detector.classes[detections.labels[0]] == class_name
    assert jaxdet.ops.box_iou(detections.boxes[:1], [expected_box]).item() > 0.6


def test_packaged_model_detects_nothing_in_blank_image(detector):
    assert len(detector.detect(np.full((300, 400, 3), 255, np.uint8)).boxes) == 0


def test_detect_defaults_to_packaged_model(run_command, cat_dataset_directory):
    first_line = run_command("detect", "data/images").stdout.splitlines()[0]
    assert first_line.split()[1] == "cat"


def test_eval_defaults_to_packaged_model(run_command, cat_dataset_directory, tmp_path):
    run_command("eval", cat_dataset_directory, "--json", "metrics.json")
    assert json.loads((tmp_path / "metrics.json").read_text())["ap50"] == 1


def test_train_starts_from_packaged_model(run_command, tmp_path, monkeypatch, detector):
    initial_detectors = []
    monkeypatch.setattr(jaxdet.training, "train", lambda _, initial, **__: initial_detectors.append(initial))
    dataset_directory = write_yolo_dataset(tmp_path / "data", make_shapes_dataset(1))
    run_command("train", dataset_directory, "--out", "model", "--from", "packaged")
    assert (initial_detectors[0].head.logits.bias[...] == detector.head.logits.bias[...]).all()


def test_demo_writes_detection_and_sweep_images(run_command, tmp_path):
    lines = run_command("demo").stdout.splitlines()
    assert lines[1].split()[0] == "motorbike"  # the detector's first box
    assert lines[-2].split()[0] == "motorbike"  # the sweep's last box
    for file_name in ("detect.jpg", "sweep.jpg"):
        assert jaxdet.read_image(tmp_path / "jaxdet-demo" / file_name).shape == (500, 741, 3)
