"""The sweep recompiles when the classifier's program changes, and only then."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.support.compilation import record_compilations
from tests.support.reference_networks import assert_close
from tests.support.sweep_cases import GRID, IMAGE, KERNEL, classify_crop, make_inference_model, parametrize_sweep


def make_scaled_vjp(slope):
    return jax.custom_gradient(lambda x: (x, lambda cotangent: slope * cotangent))


def make_scaled_jvp(slope):
    function = jax.custom_jvp(jnp.sign)
    function.defjvps(lambda tangent, *_: slope * tangent)
    return function


@parametrize_sweep
def test_sweep_uses_updated_weights_without_recompiling(sweep):
    model = make_inference_model()
    kernel = KERNEL.copy()
    sweep_image = sweep(lambda crop: (model(crop), classify_crop(crop, kernel)), **GRID)
    model_scores, kernel_scores = sweep_image(IMAGE)
    model.dense.bias[...] += 1
    kernel *= 2
    with record_compilations() as compilations:
        updated_scores = sweep_image(IMAGE)
    assert not compilations
    assert_close(updated_scores, (model_scores + 1, 2 * kernel_scores))


@parametrize_sweep
def test_sweep_detects_changed_closure_values(sweep):
    settings = {"gain": 1.0, "table": np.ones(3, np.float32), "slope": 1.0}

    @jax.custom_vjp
    def scale_gradient(x):
        return x

    scale_gradient.defvjp(lambda x: (x, None), lambda _, cotangent: (settings["slope"] * cotangent,))

    def score_crop(crop):
        table = settings["table"]
        looped = jax.lax.fori_loop(0, 1, lambda _, x: jax.jit(lambda x: x * table)(x), crop.sum((0, 1)))
        return scale_gradient(looped).sum() * settings["gain"]

    def compute_value_and_gradient():
        return jax.value_and_grad(lambda image: sweep(score_crop, **GRID)(image).sum())(IMAGE)

    value, gradient = compute_value_and_gradient()
    settings["slope"] = -1.0
    assert_close(compute_value_and_gradient(), (value, -gradient))
    settings["gain"] = 2.0
    assert_close(compute_value_and_gradient(), (2 * value, -2 * gradient))
    settings["table"] = np.full(3, 3, np.float32)
    assert_close(compute_value_and_gradient(), (6 * value, -6 * gradient))


@parametrize_sweep
@pytest.mark.parametrize("make_function", [make_scaled_vjp, make_scaled_jvp])
def test_sweep_detects_changed_custom_derivative(sweep, make_function):
    def compute_gradient(slope):
        sweep_image = sweep(lambda crop: make_function(slope)(crop).sum(), **GRID)
        return jax.grad(lambda image: sweep_image(image).sum())(IMAGE)

    assert_close(compute_gradient(2.0), 2 * compute_gradient(1.0))
