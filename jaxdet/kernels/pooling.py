"""Pooling, lowered to shifted slices on CPU."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jaxdet.kernels.derivatives import with_derivative_of
from jaxdet.kernels.fusion import call_without_fusion
from jaxdet.kernels.geometry import NO_PADDING, Geometry, Padding, Pair, pad_images

_MAX_SLICED_TAPS = 9


class Reducer(NamedTuple):
    """The reduction of a pool.

    Attributes:
        combine: An associative binary operation.
        identity: A function from a dtype to the identity element of `combine`.
    """

    combine: Callable[[ArrayLike, ArrayLike], jax.Array]
    identity: Callable[[DTypeLike], np.ndarray]


def _get_extreme_value(sign: int, dtype: DTypeLike) -> np.ndarray:
    """Returns the maximum value of `dtype` if `sign` is 1, and its minimum value if `sign` is -1."""
    if jnp.issubdtype(dtype, jnp.integer):
        return np.array(jnp.iinfo(dtype).max if sign > 0 else jnp.iinfo(dtype).min, dtype)
    if dtype == jnp.bool_:
        return np.array(sign > 0, dtype)
    return np.array(sign * np.inf, dtype)


REDUCERS = {
    "sum": Reducer(lax.add, lambda dtype: np.zeros((), dtype)),
    "max": Reducer(lax.max, functools.partial(_get_extreme_value, -1)),
    "min": Reducer(lax.min, functools.partial(_get_extreme_value, 1)),
}


def pool(
    x: jax.Array,
    kind: str,
    size: Pair,
    *,
    stride: Pair = (1, 1),
    padding: Padding = NO_PADDING,
    dilation: Pair = (1, 1),
) -> jax.Array:
    """Computes `lax.reduce_window` over the rows and columns of a batch of images, faster on CPU.

    The gradient is that of `reduce_window`: among tied elements, one receives all of it.

    Args:
        x: An `[N, H, W, C]` array.
        kind: The reduction: `"sum"`, `"max"` or `"min"`.
        size: The height and width of the window.
        stride: The distance between windows along rows and columns.
        padding: The `(before, after)` padding of rows and columns.
        dilation: The distance between the elements of a window along rows and columns.

    Example:
        >>> pool(jnp.ones((1, 8, 8, 3)), "max", (2, 2), stride=(2, 2)).shape
        (1, 4, 4, 3)
    """
    geometry = Geometry(size, stride, dilation, padding)
    combine = REDUCERS[kind].combine
    identity = REDUCERS[kind].identity(x.dtype)
    output_size = geometry.get_output_size(x)

    def pool_with_xla(x: jax.Array) -> jax.Array:
        return lax.reduce_window(
            x,
            identity,
            combine,
            window_dimensions=(1, *size, 1),
            window_strides=(1, *stride, 1),
            padding=((0, 0), *padding, (0, 0)),
            window_dilation=(1, *dilation, 1),
        )

    def reduce_taps(padded: jax.Array) -> jax.Array:
        return functools.reduce(combine, geometry.slice_taps(padded, output_size))

    def pool_with_slices(x: jax.Array) -> jax.Array:
        # The padding stays outside the call, where it fuses with the preceding activation.
        return call_without_fusion(reduce_taps, pad_images(x, padding, identity))

    if size[0] * size[1] > _MAX_SLICED_TAPS or min(output_size) < 1 or x.dtype != jnp.float32:
        return pool_with_xla(x)
    return lax.platform_dependent(x, cpu=with_derivative_of(pool_with_xla, pool_with_slices), default=pool_with_xla)
