"""The image, grid and small classifiers that several test modules of the sweep use."""

import functools

import jax
import pytest
from flax import nnx

import jaxdet
from tests.support.reference_networks import (
    apply_conv,
    apply_conv_layer,
    apply_dense,
    apply_pool,
    assert_close,
    compute_gradients_and_result,
    make_noise,
    make_weights,
    sweep_by_slicing,
)

IMAGE = make_noise(41, 54, 3)
GRID = {"window": 16, "stride": 4}
KERNEL = make_weights(3, 3, 3, 4)

parametrize_sweep = pytest.mark.parametrize("sweep", [jaxdet.sweep, jaxdet.sweep_crops])


def classify_crop(crop, kernel=KERNEL):
    features = jax.nn.relu(apply_conv(crop, kernel))
    return apply_dense(apply_pool(apply_conv_layer(features)))


def apply_model(crop, model):
    return model(crop)


class NnxClassifier(nnx.Module):
    """A classifier of 16x16 crops with BatchNorm and Dropout, initially in training mode."""

    def __init__(self):
        rngs = nnx.Rngs(0)
        self.conv = nnx.Conv(3, 8, (3, 3), rngs=rngs)
        self.norm = nnx.BatchNorm(8, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)
        self.dense = nnx.Linear(8 * 8 * 8, 2, rngs=rngs)

    def __call__(self, crop):
        features = nnx.relu(self.norm(self.conv(crop)))
        features = nnx.avg_pool(features, (2, 2), (2, 2))
        return self.dense(self.dropout(features.ravel()))


def make_inference_model():
    model = NnxClassifier()
    model.eval()
    return model


def assert_sweep_matches_slicing(classifier, image, kernel, grid, *, tolerance, memory=None):
    """Asserts that `sweep` matches slicing in value, and in the gradients with respect to `image` and `kernel`."""
    actual = compute_gradients_and_result(jaxdet.sweep(classifier, **grid, memory=memory), image, kernel)
    expected = compute_gradients_and_result(functools.partial(sweep_by_slicing, classifier, **grid), image, kernel)
    assert_close(actual, expected, tolerance)
