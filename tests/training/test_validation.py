from types import SimpleNamespace

import numpy as np
import pytest

import jaxdet
from jaxdet.detectors import FasterRCNN
from jaxdet.detectors.settings import Settings
from jaxdet.training.pipeline.examples import load_examples
from jaxdet.training.validation import Score, Validator

BOX = [1, 1, 9, 9]
COMPILATION_SECONDS = 5


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(seconds=0.0)
    monkeypatch.setattr("jaxdet.training.validation.time", SimpleNamespace(monotonic=lambda: clock.seconds))
    return clock


def make_examples(shapes):
    images = [np.zeros(shape, np.uint8) for shape in shapes]
    return load_examples(jaxdet.Dataset.from_arrays(images, [[BOX]] * len(images), [[0]] * len(images), ["a"]))


def make_perfect_detector(clock, settings, detect_seconds):
    """Returns a fake detector that advances `clock`, and takes longer for each new image shape."""
    compiled_shapes = set()

    def detect(image, threshold):
        clock.seconds += detect_seconds
        if image.shape not in compiled_shapes:
            clock.seconds += COMPILATION_SECONDS
            compiled_shapes.add(image.shape)
        return jaxdet.Detections([BOX], [1.0], [0])

    return SimpleNamespace(detect=detect, classes=["a"], settings=settings)


@pytest.mark.parametrize(
    ("detect_seconds", "expected_scores"),
    [(0.05, [Score(1, 1, 40)] * 2), (0.4, [Score(1, 1, 12)] * 2), (60, [Score(1, 1, 1), None])],
)
def test_validator_fits_sample_to_time_budget_excluding_compilation(clock, detect_seconds, expected_scores):
    examples = make_examples([(64, 96), (64, 64), (96, 64), (64, 96)] * 10)
    detector = make_perfect_detector(clock, Settings(image_size=64), detect_seconds)
    validator = Validator(examples, ["a"], time_budget_seconds=4.5)
    assert [validator(detector), validator(detector)] == expected_scores


def test_validator_predicts_compilation_from_torchvision_padding(clock):
    # jaxdet's padding gives these images one shape, but torchvision's does not. Both calls compile; neither is timed.
    examples = make_examples([(600, 800), (600, 900)])
    validator = Validator(examples, ["a"], time_budget_seconds=1)
    validator(make_perfect_detector(clock, FasterRCNN.Settings(torchvision=True), detect_seconds=0))
    assert validator.estimated_seconds == 0
