import dataclasses
import itertools
import os
import subprocess
import sys
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from PIL import Image

import jaxdet
from jaxdet.detectors import OverFeat
from jaxdet.detectors.inference.predictor import Predictor
from jaxdet.images.resizing import resize_image
from jaxdet.nn import Backbone
from jaxdet.structures import Predictions
from tests.support.compilation import record_compilations
from tests.support.saved_models import SAVED_MODELS_DIRECTORY
from tests.support.synthetic_data import CLASSES, SETTINGS, make_shapes_dataset, make_tiny_detector

REPOSITORY_ROOT = Path(__file__).parents[3]
IMAGE = make_shapes_dataset()[0].pixels


class ConstantScoreDetector(OverFeat):
    """Predicts one box, whose score is a parameter. It compiles quickly."""

    def build(self, rngs):
        self.score = nnx.Param(jnp.array([0.75]))

    def predict(self, image, proposals=None, *, size=None):
        return Predictions(jnp.array([[0.0, 0, 8, 8]]), self.score[...], np.int32([0]), np.array([True]))


def make_constant_score_detector(detector_class=ConstantScoreDetector):
    rngs = nnx.Rngs(0)
    return detector_class(Backbone.small(rngs=rngs), CLASSES, rngs=rngs, **SETTINGS["overfeat"])


class BrightnessDetector(ConstantScoreDetector):
    """Predicts one box, whose score is the value of the first pixel."""

    def predict(self, image, proposals=None, *, size=None):
        return super().predict(image)._replace(scores=image[0, 0, :1])


def load_saved_detector(method):
    return jaxdet.load_detector(SAVED_MODELS_DIRECTORY / "format-1" / method)


def assert_detect_many_matches_detect(method, **options):
    """Uses images of several sizes and two bucket shapes, in an order that results in partial batches."""
    detector = load_saved_detector(method)
    images = []
    for index, example in enumerate(make_shapes_dataset(11)):
        if index % 3:
            images.append(example.pixels[: 64 - index])
        else:
            images.append(np.rot90(example.pixels).repeat(2, axis=0).repeat(2, axis=1))
    actual = list(detector.detect_many(iter(images), **options))
    assert sum(len(detections.boxes) for detections in actual) > 11
    chex.assert_trees_all_close(actual, [detector.detect(image) for image in images], atol=1e-3)


@pytest.fixture(scope="module")
def detector():
    """A Faster R-CNN that has been compiled for the bucket shape of `IMAGE`."""
    detector = make_tiny_detector("faster-rcnn")
    detector.detect(IMAGE)
    return detector


def test_detect_accepts_other_pixel_formats_without_recompiling(detector):
    expected = detector.detect(IMAGE, threshold=0)
    rgba_image = np.dstack([IMAGE, np.full((64, 96), 255, np.uint8)])
    for image in (IMAGE.astype(np.uint16) * 257, IMAGE / 255, rgba_image):
        with record_compilations() as compilations:
            actual = detector.detect(image, threshold=0.001)
        chex.assert_trees_all_close(actual, expected, atol=1e-3)
        assert compilations == []


def test_detect_scales_boxes_to_original_image_without_recompiling(detector):
    large_image = resize_image(IMAGE, (640, 900))
    with record_compilations() as compilations:
        small_boxes = detector.detect(resize_image(large_image, (64, 90)), threshold=0).boxes
        large_boxes = detector.detect(large_image, threshold=0).boxes
    chex.assert_trees_all_close(large_boxes, small_boxes * 10, atol=1e-2)
    assert small_boxes[:, 2].max() <= 90
    assert compilations == []


@pytest.mark.parametrize("batch_size", [None, 2])
def test_detect_many_matches_detect(batch_size):
    assert_detect_many_matches_detect("fast-rcnn", batch_size=batch_size)


def test_detect_many_matches_detect_on_four_devices():
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"}
    command = [sys.executable, "-m", "tests.detectors.inference.test_predictor"]
    subprocess.run(command, env=environment, cwd=REPOSITORY_ROOT, check=True)


def check_four_devices():
    """Runs in a subprocess, since the device count is fixed when JAX initializes."""
    assert jax.device_count() == 4
    assert_detect_many_matches_detect("faster-rcnn")
    with pytest.raises(jaxdet.InputError, match="number of devices, 4"):
        load_saved_detector("faster-rcnn").detect_many([], batch_size=6)

    output_devices = []

    def compile_and_record_devices(predict):
        def predict_and_record(*args):
            predictions = jax.jit(predict)(*args)
            output_devices.extend(predictions.scores.devices())
            return predictions

        return predict_and_record

    devices = jax.devices()[2:3]
    Predictor(make_constant_score_detector(), devices=devices, compile_function=compile_and_record_devices).detect(
        IMAGE
    )
    assert output_devices == devices


def test_detect_many_prefetches_bounded_number_of_images():
    consumed_indices = []

    def generate_images():
        for index in itertools.count():
            consumed_indices.append(index)
            yield make_shapes_dataset(1)[0].pixels

    first_detections = next(load_saved_detector("fast-rcnn").detect_many(generate_images()))
    assert len(first_detections.boxes) == 2
    assert len(consumed_indices) == 3


@pytest.mark.parametrize("batch_size", [None, 2])
def test_detect_many_calls_overridden_detect_in_callers_jax_context(batch_size):
    class OverridingDetector(ConstantScoreDetector):
        def detect(self, image, threshold=0.5):
            return super().detect(image, threshold).scores.item(), threshold, jax.config.jax_default_matmul_precision

    detector = make_constant_score_detector(OverridingDetector)
    with jax.default_matmul_precision("highest"):
        results = list(detector.detect_many([IMAGE] * 3, 0.25, batch_size=batch_size))
    assert results == [(0.75, 0.25, "highest")] * 3


@pytest.mark.parametrize("batch_size", [None, 2])
@pytest.mark.parametrize("use_pillow", [False, True])
def test_detect_many_copies_frames_from_reused_buffer(batch_size, use_pillow):
    values = [255, 0, 255, 0, 0, 255]

    def generate_frames():
        frame = Image.fromarray(IMAGE) if use_pillow else IMAGE.copy()
        for value in values:
            if use_pillow:
                frame.paste((value,) * 3, (0, 0, *frame.size))
            else:
                frame[...] = value
            yield frame

    results = make_constant_score_detector(BrightnessDetector).detect_many(generate_frames(), batch_size=batch_size)
    assert [len(detections.scores) for detections in results] == [1, 0, 1, 0, 0, 1]


@pytest.mark.parametrize("batch_size", [None, 2])
@pytest.mark.parametrize(
    "image", [IMAGE, IMAGE[..., 0], Image.fromarray(IMAGE), "cat.jpg"], ids=["RGB", "gray", "Pillow", "path"]
)
def test_detect_many_rejects_single_image(detector, image, batch_size):
    with pytest.raises(jaxdet.InputError, match=r"for one image, use detect$"):
        detector.detect_many(image, batch_size=batch_size)


@pytest.mark.filterwarnings("ignore:a uint16 image appears to have 10 bits")
@pytest.mark.parametrize(("white_level", "expected"), [("auto", 1023), (4095, 4095), ("dtype", 65535)])
def test_detect_divides_uint16_by_white_level(white_level, expected):
    detector = make_constant_score_detector(BrightnessDetector)
    detector.settings = dataclasses.replace(detector.settings, white_level=white_level)
    detections = detector.detect(np.full((64, 96), 1000, np.uint16), threshold=0)
    assert detections.scores.item() == pytest.approx(1000 / expected, rel=1e-4)


def test_detect_many_rejects_zero_batch_size(detector):
    with pytest.raises(jaxdet.InputError, match="batch_size"):
        detector.detect_many([], batch_size=0)


@pytest.mark.parametrize("batch_size", [1, 2])
def test_predictor_uses_weights_updated_between_calls(batch_size):
    detector = make_constant_score_detector()
    predictor = Predictor(detector, batch_size=batch_size)
    for score in (0.75, 0.625):
        detector.score[...] = jnp.array([score])
        results = [predictor.detect(IMAGE), *predictor.detect_many([IMAGE]), detector.detect(IMAGE)]
        assert [detections.scores.item() for detections in results] == [score] * 3


def test_predictor_compile_function_affects_only_that_predictor():
    def compile_with_halved_scores(predict):
        def predict_halved(detector, inputs):
            predictions = predict(detector, inputs)
            return predictions._replace(scores=predictions.scores / 2)

        return jax.jit(predict_halved)

    detector = make_constant_score_detector()
    predictor = Predictor(detector, compile_function=compile_with_halved_scores)
    assert predictor.detect(IMAGE, threshold=0).scores.item() == 0.375
    assert next(predictor.detect_many([IMAGE], threshold=0)).scores.item() == 0.375
    assert detector.detect(IMAGE).scores.item() == 0.75


def test_predictor_rejects_empty_device_list(detector):
    with pytest.raises(jaxdet.InputError, match="at least one device"):
        Predictor(detector, devices=[])


if __name__ == "__main__":
    check_four_devices()
