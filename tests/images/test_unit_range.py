import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxdet
from jaxdet.nn import TextbookNet, scale_pixels

IMAGE = np.random.default_rng(0).integers(0, 256, (16, 18, 3), np.uint8)
GRID = {"window": 14, "stride": 2}
SWEEPS = {
    "sweep": lambda f: jaxdet.sweep(f, **GRID),
    "sweep_crops": lambda f: jaxdet.sweep_crops(f, **GRID),
    "sweep_sizes": lambda f: jaxdet.sweep_sizes(f, **GRID, sizes=[14]),
    "sweep_tiled": lambda f: jaxdet.sweep_tiled(f, **GRID),
}
RANGE_MESSAGE = r"expected floats in \[0, 1\]"


def compute_brightness(crop):
    return scale_pixels(crop).mean()


@pytest.mark.parametrize("dtype", [np.float64, np.float16, jnp.bfloat16])
@pytest.mark.parametrize("values", [IMAGE, IMAGE / 127.5 - 1], ids=["0..255", "-1..1"])
def test_classifier_rejects_floats_on_another_scale(values, dtype):
    classifier = nnx.eval_shape(lambda: TextbookNet(rngs=nnx.Rngs(0)))
    with pytest.raises(jaxdet.InputError, match=RANGE_MESSAGE):
        classifier(values[:14, :14].astype(dtype))


@pytest.mark.parametrize("name", SWEEPS)
def test_sweep_over_classifier_rejects_floats_up_to_255(name):
    image = np.float32(IMAGE)
    image[0, 0] = np.nan
    with pytest.raises(jaxdet.InputError, match=RANGE_MESSAGE):
        SWEEPS[name](compute_brightness)(image)


@pytest.mark.parametrize(
    ("function", "image"),
    [
        pytest.param(lambda crop: compute_brightness(crop[None, ..., ::-1]), np.float32(IMAGE), id="batch of BGR"),
        pytest.param(jax.jit(compute_brightness), np.float32(IMAGE), id="jit"),
        pytest.param(lambda crop: compute_brightness(crop.astype(jnp.float32)), IMAGE, id="cast"),
    ],
)
def test_sweep_checks_values_that_reach_classifier_indirectly(function, image):
    for _ in range(2):  # The second call uses JAX's cached traces.
        with pytest.raises(jaxdet.InputError, match=RANGE_MESSAGE):
            jaxdet.sweep(function, **GRID)(image)


def test_sweep_accepts_any_range_if_function_scales_crop():
    scores = jaxdet.sweep(lambda crop: compute_brightness(crop / 255), **GRID)(np.float32(IMAGE))
    assert scores[0, 0] == pytest.approx(IMAGE[:14, :14].mean() / 255, rel=1e-5)


@pytest.mark.parametrize("value", [np.nan, np.inf, -3e38, -9999, 1.2, -0.2])
def test_scale_pixels_accepts_no_data_markers_and_overshoot(value):
    image = np.float32(IMAGE / 255)
    image[:2, :2] = value
    np.testing.assert_array_equal(scale_pixels(image), image)
