"""The memory that `detect` retains between calls."""

import gc
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxdet.detectors import FasterRCNN
from jaxdet.nn import Backbone
from jaxdet.structures import Predictions
from tests.support.compilation import record_compilations
from tests.support.synthetic_data import CLASSES, SETTINGS, make_tiny_detector

WHITE_VALUES = (np.uint8(255), np.uint16(65535), np.float32(1), np.float64(1))


class FullImageDetector(FasterRCNN):
    """Predicts one box that covers the image, scored by the first pixel. It compiles quickly."""

    def predict(self, image, proposals=None, *, size=None):
        box = jnp.append(jnp.zeros(2), size[::-1])
        return Predictions(box[None], image[0, 0, :1], np.int32([0]), np.array([True]))


def detect_random_images(detector, rng, image_count):
    """Runs `detect` with varying image sizes, dtypes and thresholds, and then collects garbage."""
    for index in range(image_count):
        height, width = np.exp(rng.uniform(2, 5.5, 2)).astype(int)
        image = np.full((height, width, 3), WHITE_VALUES[index % len(WHITE_VALUES)])
        detections = detector.detect(image, threshold=rng.uniform(0, 0.9))
        np.testing.assert_allclose(detections.boxes, [[0, 0, width, height]], rtol=1e-5)
    gc.collect()


def test_detect_retains_only_seven_programs_for_hundreds_of_sizes():
    rngs = nnx.Rngs(0)
    rng = np.random.default_rng(0)
    detector = FullImageDetector(Backbone.small(rngs=rngs), CLASSES, rngs=rngs, **SETTINGS["faster-rcnn"])
    with record_compilations() as warmup_compilations:
        detect_random_images(detector, rng, 100)
    initial_array_count = len(jax.live_arrays())

    tracemalloc.start()
    try:
        with record_compilations() as later_compilations:
            detect_random_images(detector, rng, 300)
        retained_bytes, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()

    assert len(warmup_compilations) == 7
    assert later_compilations == []
    assert len(jax.live_arrays()) <= initial_array_count
    assert retained_bytes < 100_000  # the size of two padded images


def test_workspace_is_retained_and_does_not_change_detections(monkeypatch):
    detector = make_tiny_detector("faster-rcnn")
    image = np.random.default_rng(0).random((40, 70, 3))
    expected = detector.detect(image, threshold=0)
    assert len(expected.boxes)

    buffer_bytes = 4 * 123_457  # a size that no other array has
    monkeypatch.setattr(FasterRCNN.Settings, "workspace", lambda self, canvas: (buffer_bytes,) * 2)
    for actual in detector.detect_many([image] * 3, threshold=0):
        np.testing.assert_allclose(actual.boxes, expected.boxes, atol=1e-4)
    assert any(array.nbytes == buffer_bytes for array in jax.live_arrays())


def test_workspace_is_requested_only_for_large_activations():
    def get_buffer_sizes(image_size):
        settings = FasterRCNN.Settings(image_size=image_size)
        return settings.workspace(settings.canvas_shape((480, 640)))

    assert get_buffer_sizes(64) == ()
    assert len(get_buffer_sizes(512)) == 2
    assert get_buffer_sizes(2048) == ()  # too large to retain
