"""Seeded random architectures, windows, strides and memory limits for the sweep."""

import jax
import jax.numpy as jnp
import numpy as np

from tests.support.reference_networks import apply_conv, apply_dense, apply_pool, make_noise, make_weights
from tests.support.sweep_cases import assert_sweep_matches_slicing

_HEADS = [apply_dense, lambda x: x.mean((0, 1)), lambda x: x.max(0), lambda x: x]


def check_random_network(seed):
    """Asserts that the sweep of the network of `seed` matches slicing, in value and gradient."""
    rng = np.random.default_rng(seed)
    window = rng.integers(6, 25, 2)
    channel_count = int(rng.integers(1, 5))
    # With every fifth seed, the windows barely overlap or do not overlap at all.
    stride = rng.integers(1, 9, 2) if seed % 5 else window + rng.integers(-2, 3, 2)
    grid = {"window": tuple(window.tolist()), "stride": tuple(stride.tolist()), "cover": bool(rng.integers(2))}
    image = make_noise(*(window + rng.integers(0, 30, 2)), channel_count)
    kernel = make_weights(2, 3, channel_count, 2)

    layers = []
    feature_map = jax.ShapeDtypeStruct((*window, 2), "float32")
    for _ in range(rng.integers(1, 6)):
        layers.append(_sample_layer(rng, feature_map.shape))
        feature_map = jax.eval_shape(layers[-1], feature_map)
    layers.append(_HEADS[rng.integers(len(_HEADS))])

    def classify_crop(crop, kernel):
        x = apply_conv(crop, kernel)
        for layer in layers:
            x = layer(x)
        return x

    memory = 20_000 if seed % 3 == 0 else None
    assert_sweep_matches_slicing(classify_crop, image, kernel, grid, tolerance=2e-4, memory=memory)


def _sample_layer(rng, shape):
    """Returns a random layer that accepts a feature map of `shape` and has at least one output position."""
    min_length = min(shape[:2])
    channel_count = shape[2]
    kernel_size = rng.integers(1, 5, 2)
    stride = rng.integers(1, 3 if min_length > 5 else 2, 2)
    dilation = rng.integers(1, 3, 2)
    padding = _sample_padding(rng, limit=3)
    if rng.random() < 0.6:
        padding = rng.choice(["SAME", "VALID"]).item()
    if ((kernel_size - 1) * dilation >= min_length).any():
        padding = "SAME"

    seed = int(rng.integers(1000))
    group_count = rng.choice([count for count in (1, 1, 2, channel_count) if channel_count % count == 0])
    kernel = make_weights(*kernel_size, channel_count // group_count, group_count * rng.integers(1, 4), seed=seed)
    residual_kernel = make_weights(3, 3, channel_count, channel_count, seed=seed)
    pad_widths = (*_sample_padding(rng, limit=min(min_length, 3)), (0, 0))
    pool_size = int(min(kernel_size[0] + 1, min_length))
    reducer_name = rng.choice(["max", "sum", "min"])
    pool_padding = rng.choice(["SAME", "VALID"]).item()
    first_row = 1 if min_length > 2 else 0
    column_step = stride[1] * (-1) ** seed
    statistic_axes = ((0, 1), 0, 1, 2)[seed % 4]

    # Repeated entries are sampled more often.
    layers = [
        *[lambda x: jnp.tanh(apply_conv(x, kernel, stride, padding, dilation) + 0.1)] * 6,
        *[lambda x: apply_pool(x, reducer_name, pool_size, int(stride[0]), pool_padding)] * 2,
        lambda x: jax.nn.relu(x + apply_conv(x, residual_kernel)),
        lambda x: jnp.concatenate([x, apply_pool(x, "max", 3, 1, "SAME")], -1),
        lambda x: jnp.pad(x, pad_widths, constant_values=0.3),
        lambda x: jnp.pad(x, pad_widths, mode="reflect"),
        lambda x: x[first_row:, ::column_step],
        lambda x: x.swapaxes(0, 1),
        lambda x: x * jax.nn.sigmoid(x.mean(statistic_axes, keepdims=True)),
    ]
    return layers[rng.integers(len(layers))]


def _sample_padding(rng, limit):
    """Returns `((top, bottom), (left, right))` with entries below `limit`."""
    return tuple(tuple(rng.integers(0, limit, 2).tolist()) for _ in range(2))
