import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdet

IMAGE = np.random.default_rng(0).random((6, 8, 2), np.float32)


@jax.custom_jvp
def make_zeros(x):
    return jnp.zeros(x.shape)


make_zeros.defjvp(lambda primals, _: (make_zeros(*primals), jnp.zeros(primals[0].shape)))


@jax.custom_vjp
def make_ones(x):
    return jnp.ones(x.shape)


make_ones.defvjp(lambda x: (make_ones(x), None), lambda _, cotangent: (0 * cotangent,))


@jax.custom_jvp
def make_square_and_ones(x):
    return x**2, jnp.ones(x.shape)


make_square_and_ones.defjvp(
    lambda primals, tangents: (make_square_and_ones(*primals), (3 * tangents[0], jnp.zeros(primals[0].shape)))
)


@pytest.mark.parametrize(
    "function",
    [make_zeros, make_ones, lambda x: sum(make_square_and_ones(x))],
    ids=["custom_jvp", "custom_vjp", "one of two outputs"],
)
def test_sweep_handles_custom_derivative_with_constant_primal(function):
    def classify(crop):
        return ((function(crop) + 1) * crop).sum()

    def classify_all_windows(image):
        return jnp.array([[classify(image[y : y + 4, x : x + 4]) for x in (0, 2, 4)] for y in (0, 2)])

    def compute_scores_and_gradient(score_image):
        return jax.jit(lambda image: (score_image(image), jax.grad(lambda x: score_image(x).sum())(image)))(IMAGE)

    expected = compute_scores_and_gradient(classify_all_windows)
    for transform in (jaxdet.sweep, jaxdet.sweep_crops):
        actual = compute_scores_and_gradient(transform(classify, window=4, stride=2))
        chex.assert_trees_all_close(actual, expected, rtol=1e-5)
