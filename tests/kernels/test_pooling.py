import itertools

import jax
import numpy as np
import pytest
from jax import lax

from jaxdet import kernels
from tests.support.platforms import emulate_platform
from tests.support.reference_networks import assert_close, make_noise, project_to_scalar

REDUCTIONS = {"max": (-np.inf, lax.max), "min": (np.inf, lax.min), "sum": (0.0, lax.add)}
PADDING = (1, 1), (1, 1)


def compute_gradient_and_output(function, x):
    def compute_loss(x):
        output = function(x)
        return project_to_scalar(output), output

    return jax.jit(jax.grad(compute_loss, has_aux=True))(x)


@pytest.mark.parametrize(
    ("reduction", "size", "platform"),
    [*itertools.product(REDUCTIONS, [(2, 2), (3, 3), (4, 5)], ["cpu"]), ("max", (3, 3), "cuda")],
)
def test_pool_matches_reduce_window_values_and_gradients_with_ties(reduction, size, platform):
    identity, combine = REDUCTIONS[reduction]
    x = make_noise(2, 9, 8, 3).round()

    def apply_reduce_window(x):
        return lax.reduce_window(x, identity, combine, (1, *size, 1), (1, 2, 1, 1), ((0, 0), *PADDING, (0, 0)))

    def apply_pool(x):
        return kernels.pool(x, reduction, size, stride=(2, 1), padding=PADDING)

    with emulate_platform(platform):
        actual = compute_gradient_and_output(apply_pool, x)
    assert_close(actual, compute_gradient_and_output(apply_reduce_window, x))
