import chex
import jax
import jax.numpy as jnp
import numpy as np

import jaxdet
from tests.support.reference_networks import assert_close, make_noise, sweep_by_slicing

IMAGE = make_noise(48, 72, 2)
GRID = {"window": 8, "stride": 4}
SIZES = [8, (24, 16)]


def test_sweep_sizes_sweeps_resized_image():
    unscaled, downscaled = jaxdet.sweep_sizes(jnp.var, **GRID, sizes=SIZES)(IMAGE)
    resized_image = jax.image.resize(IMAGE, (16, 36, 2), "linear")
    assert_close(unscaled.scores, sweep_by_slicing(jnp.var, IMAGE, **GRID))
    assert_close(downscaled.scores, sweep_by_slicing(jnp.var, resized_image, **GRID))
    assert downscaled.boxes[1, 2].tolist() == [16, 12, 32, 36]


def test_sweep_sizes_reports_progress_after_each_size():
    calls = []
    jaxdet.sweep_sizes(jnp.var, **GRID, sizes=SIZES, progress=lambda *counts: calls.append(counts))(IMAGE)
    assert calls == [(0, 211), (187, 211), (211, 211)]


def test_sweep_sizes_pads_small_image_and_preserves_dtype():
    (level,) = jaxdet.sweep_sizes(jnp.min, **GRID, sizes=[32])(np.full((20, 12, 3), 255, np.uint8))
    chex.assert_trees_all_equal(level.scores, np.uint8([[255]]), strict=False)
    assert level.scores.dtype == np.uint8
    assert level.boxes.tolist() == [[[0, 0, 12, 20]]]


def test_sweep_sizes_does_not_spread_nan_when_resizing():
    image = np.ones((64, 64, 1), np.float32)
    image[5, 5] = np.nan
    (level,) = jaxdet.sweep_sizes(jnp.mean, window=8, stride=8, sizes=[16])(image)
    assert np.argwhere(np.isnan(level.scores)).tolist() == [[0, 0]]
