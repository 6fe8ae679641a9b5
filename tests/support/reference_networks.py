"""Layers in plain `lax`, and a sweep by explicit slicing, as references for the tests of the sweep and the kernels."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

_POOL_REDUCERS = {"max": (-np.inf, lax.max), "min": (np.inf, lax.min), "sum": (0.0, lax.add)}


def make_noise(*shape, seed=0):
    """Returns standard normal float32 values that are determined by `shape` and `seed`."""
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def make_weights(*shape, seed=0):
    """Returns noise divided by the square root of the fan-in, where the last axis holds the output features."""
    return make_noise(*shape, seed=seed) / np.float32(np.sqrt(np.prod(shape[:-1])))


def apply_conv(x, kernel, stride=1, padding="SAME", dilation=1):
    """Convolves `[H, W, C]` with an HWIO kernel, whose input channels determine the number of groups."""
    return lax.conv_general_dilated(
        x[None],
        kernel,
        window_strides=_as_pair(stride),
        padding=padding,
        rhs_dilation=_as_pair(dilation),
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        feature_group_count=x.shape[-1] // kernel.shape[2],
    )[0]


def apply_conv_layer(x, size=3, features=4, **options):
    """Applies a convolution with fixed random weights."""
    return apply_conv(x, make_weights(size, size, x.shape[-1], features), **options)


def apply_pool(x, reduction="max", size=2, stride=2, padding="VALID"):
    """Applies a "max", "min" or "sum" pool to `[H, W, C]`."""
    identity, combine = _POOL_REDUCERS[reduction]
    return lax.reduce_window(x, identity, combine, (size, size, 1), (stride, stride, 1), padding)


def apply_dense(x, features=3):
    """Flattens `x` and applies a dense layer with fixed random weights."""
    return x.reshape(-1) @ make_weights(x.size, features)


def sweep_by_slicing(f, image, *args, window, stride, cover=False):
    """Returns what `jaxdet.sweep` must return, by indexing every crop and applying `vmap(f)`."""
    rows, cols = (
        _get_window_pixels(image.shape[axis], _as_pair(window)[axis], _as_pair(stride)[axis], cover) for axis in (0, 1)
    )
    crops = jnp.asarray(image)[rows[:, None, :, None], cols[None, :, None, :]]
    classify_batch = jax.jit(jax.vmap(lambda crop: f(crop, *args)))
    results = classify_batch(crops.reshape(-1, *crops.shape[2:]))
    return jax.tree.map(lambda leaf: leaf.reshape(len(rows), len(cols), *leaf.shape[1:]), results)


def assert_close(actual, expected, tolerance=2e-5):
    """Asserts that each leaf matches to within `tolerance` times its largest finite expected value."""
    chex.assert_trees_all_equal_shapes_and_dtypes(actual, expected)
    for actual_leaf, expected_leaf in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        actual_values = np.asarray(actual_leaf, np.float64)
        expected_values = np.asarray(expected_leaf, np.float64)
        scale = np.abs(expected_values[np.isfinite(expected_values)]).max(initial=1e-3)
        chex.assert_trees_all_close(actual_values, expected_values, atol=tolerance * scale, rtol=0)


def project_to_scalar(result):
    """Returns a randomly weighted sum of all outputs, whose gradient distinguishes the windows."""
    return sum(jnp.vdot(leaf, make_noise(*leaf.shape, seed=9)) for leaf in jax.tree.leaves(result))


def compute_gradients_and_result(sweep_image, image, kernel):
    """Returns the gradients of `project_to_scalar` with respect to `image` and `kernel`, and the sweep's result."""

    def compute_loss(image, kernel):
        result = sweep_image(image, kernel)
        return project_to_scalar(result), result

    return jax.jit(jax.grad(compute_loss, argnums=(0, 1), has_aux=True))(image, kernel)


def _as_pair(value):
    return tuple(np.broadcast_to(value, 2).tolist())


def _get_window_pixels(length, window, stride, cover):
    """Returns the `[windows, window]` pixel indices along one axis."""
    origins = set(range(0, length - window + 1, stride))
    if cover:
        origins.add(length - window)
    return np.add.outer(sorted(origins), np.arange(window))
