"""Anchor generation: boxes of fixed shapes centered on every cell of a feature map."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxdet.errors import InputError
from jaxdet.ops.arguments import jit_operation
from jaxdet.validation import Size, as_size


def anchor_shapes(
    sizes: Sequence[float], aspect_ratios: Sequence[float] = (0.5, 1, 2), *, rounded: bool = False
) -> np.ndarray:
    """Returns the `(height, width)` of an anchor for each aspect ratio and size, with the sizes varying fastest.

    Args:
        sizes: The square roots of the anchor areas, in pixels.
        aspect_ratios: The ratios of height to width.
        rounded: Whether to round half of each side to an integer number of pixels, as torchvision does.

    Returns:
        An `[A, 2]` float32 NumPy array, so that the shapes are known before tracing.

    >>> anchor_shapes([16, 32], [1, 4]).tolist()
    [[16.0, 16.0], [32.0, 32.0], [32.0, 8.0], [64.0, 16.0]]
    """
    side_lengths = _as_positive_floats(sizes, "sizes")
    ratio_roots = np.sqrt(_as_positive_floats(aspect_ratios, "aspect_ratios"))
    scale_factors = np.stack([ratio_roots, 1 / ratio_roots], axis=-1)
    shapes = (scale_factors[:, None] * side_lengths[:, None]).reshape(-1, 2)
    return 2 * np.round(shapes / 2) if rounded else shapes


@jit_operation("grid_size", "stride")
def anchor_grid(grid_size: Size, shapes: ArrayLike, *, stride: Size, offset: ArrayLike = 0.5) -> jax.Array:
    """Returns an anchor of each shape for each cell of a feature map. The anchors are not clipped to the image.

    Args:
        grid_size: The `(height, width)` of the feature map, in cells.
        shapes: `[A, 2]` anchor `(height, width)` in pixels, from `anchor_shapes` or fitted to the dataset.
        stride: Pixels per cell, as an int or `(height, width)`.
        offset: The anchors of cell `i` are centered at `(i + offset) * stride`. torchvision uses 0.

    Returns:
        `[height, width, A, 4]` boxes, in the order of a convolution's `[height, width, A * 4]` output.

    >>> anchor_grid((1, 2), [[16, 32]], stride=16).reshape(-1, 4).tolist()
    [[-8.0, 0.0, 24.0, 16.0], [8.0, 0.0, 40.0, 16.0]]
    """
    shapes = jnp.asarray(shapes, jnp.float32)
    if shapes.ndim != 2 or shapes.shape[1] != 2:
        raise InputError(f"shapes must be [A, 2] heights and widths, not of shape {list(shapes.shape)}")
    row_count, column_count = as_size(grid_size, "grid_size")
    row_stride, column_stride = as_size(stride, "stride")
    center_y = (jnp.arange(row_count, dtype=jnp.float32) + offset) * row_stride
    center_x = (jnp.arange(column_count, dtype=jnp.float32) + offset) * column_stride
    centers = jnp.stack(jnp.meshgrid(center_x, center_y), axis=-1)[:, :, None]
    half_sizes = shapes[:, ::-1] / 2
    return jnp.concatenate([centers - half_sizes, centers + half_sizes], axis=-1)


def _as_positive_floats(values: Sequence[float], name: str) -> np.ndarray:
    array = np.array(values, np.float32, ndmin=1)
    if array.ndim != 1 or not array.size or not (np.isfinite(array) & (array > 0)).all():
        raise InputError(f"{name} must be one or more positive numbers, not {array.tolist()}")
    return array
