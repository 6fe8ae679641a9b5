"""The weight initializer of the detectors' necks and heads."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

_MIN_SAMPLE_COUNT = 2**18


def fan_in_uniform(scale: float) -> nnx.initializers.Initializer:
    """Returns an initializer with the same values as `variance_scaling(scale, "fan_in", "uniform")`.

    `variance_scaling` compiles a program for every weight shape, which makes building a detector about ten times
    slower. A random value depends only on the key and its flat index, so this initializer samples a vector whose
    length is a power of two and slices it, and most shapes share one compiled program.

    Args:
        scale: The variance times the fan-in: 1 for LeCun initialization and 2 for He initialization.
    """

    def init(
        key: jax.Array, shape: Sequence[int], dtype: DTypeLike | None = jnp.float32, out_sharding: object = None
    ) -> jax.Array:
        size = math.prod(shape)
        fan_in = math.prod(shape[:-1])
        bound = np.sqrt(3 * np.array(scale / fan_in, dtype))
        next_power_of_two = 1 << (size - 1).bit_length()
        samples = jax.random.uniform(key, (max(next_power_of_two, _MIN_SAMPLE_COUNT),), dtype, minval=-1)
        # Slice in NumPy if possible: JAX would compile the slice for every shape.
        values = samples if isinstance(samples, jax.core.Tracer) else np.asarray(samples)
        return jax.device_put(values[:size].reshape(shape) * bound)

    return init
