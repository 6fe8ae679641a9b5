"""Rejecting pixels that a model expects in [0, 1] but that have another scale, wherever their values are concrete."""

import math

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxdet.errors import InputError
from jaxdet.images.pixels import MAX_RESAMPLING_OVERSHOOT

UNIT_RANGE_CALL = "_mark_unit_range"
"""The name of the `jit` call that marks the argument of `require_unit_range` in a jaxpr."""

# Values beyond these bounds, such as -9999, 3e38 and NaN, mark missing data and belong to no scale of pixels.
_MIN_PIXEL_VALUE = -255
_MAX_PIXEL_VALUE = 65535
_MAX_CHECKED_VALUES = 2**20


def check_unit_range(image: ArrayLike) -> None:
    """Raises `InputError` if a concrete `image` has pixel values outside [0, 1]. Ignores tracers.

    Resampling overshoot and no-data markers are accepted. Of a large image, evenly spaced rows are checked.
    """
    if not all(map(_is_readable_on_host, jax.tree.leaves(image))):
        return
    array = np.atleast_3d(np.asarray(image))
    if not array.size:
        return
    row_step = math.ceil(array.size / _MAX_CHECKED_VALUES)
    values = np.asarray(array[..., ::row_step, :, :], np.promote_types(array.dtype, np.float32))
    if _is_in_unit_range(values.min(), values.max()):
        return
    pixel_values = values[(values >= _MIN_PIXEL_VALUE) & (values <= _MAX_PIXEL_VALUE)]
    if pixel_values.size and not _is_in_unit_range(pixel_values.min(), pixel_values.max()):
        raise InputError(
            f"the image has values from {pixel_values.min():.8g} to {pixel_values.max():.8g}; expected floats in "
            "[0, 1], or unsigned integers. Divide by the value of white, such as 255, and do not normalize"
        )


def require_unit_range(image: ArrayLike) -> None:
    """Checks a concrete `image`. Marks a traced one in the jaxpr, so that a sweep can check the image it comes from."""
    if isinstance(image, jax.core.Tracer):
        _mark_unit_range(image)
    else:
        check_unit_range(image)


def _is_readable_on_host(value: object) -> bool:
    return not isinstance(value, jax.core.Tracer) and getattr(value, "is_fully_addressable", True)


def _is_in_unit_range(minimum: float, maximum: float) -> bool:
    return minimum >= -MAX_RESAMPLING_OVERSHOOT and maximum <= 1 + MAX_RESAMPLING_OVERSHOOT


@jax.jit
def _mark_unit_range(image: jax.Array) -> None:
    """Computes nothing. Its name is `UNIT_RANGE_CALL`."""
    del image
