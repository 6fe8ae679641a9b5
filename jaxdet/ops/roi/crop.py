"""Cropping regions of an image and resizing them to a fixed size, as R-CNN and window classifiers require."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxdet.ops.arguments import as_feature_map, get_interpolation_dtype, jit_operation
from jaxdet.ops.boxes import nonempty_boxes, sanitize_boxes
from jaxdet.ops.roi.interpolation import Taps, interpolate_regions
from jaxdet.ops.roi.resampling import resample_regions
from jaxdet.validation import Size, as_size

_TAPS_PER_STEP = 4


@jit_operation("output_size", "antialias")
def crop_and_resize(
    image: ArrayLike,
    boxes: ArrayLike,
    *,
    output_size: Size,
    antialias: bool = True,
    context: ArrayLike = 0,
    fill: ArrayLike = 0,
    valid: ArrayLike | None = None,
) -> jax.Array:
    """Crops each box from an image and resizes it bilinearly.

    Only the pixels that a box intersects are read. For integer boxes inside the image the result equals torchvision's
    `resized_crop`. Masked, empty and non-finite boxes give zeros. The result is differentiable in `image` and `boxes`.

    Args:
        image: An `[H, W, C]` image.
        boxes: `[R, 4]` boxes in pixels. They may be fractional and may extend outside the image.
        output_size: The size of each crop, as an int or `(height, width)`.
        antialias: Whether to widen the filter when downscaling, so that every pixel of the box contributes. The cost
            is proportional to the box on CPU, and to the entire image on other platforms and in a gradient. If false,
            each output reads four pixels.
        context: The margin around the box within the crop, in output pixels. It must be less than half of
            `output_size`. R-CNN uses 16.
        fill: The value, or `[C]` values, of outputs whose center lies outside the image.
        valid: `[R]` booleans, false for padding.

    Returns:
        `[R, height, width, C]` crops in the dtype of `image`, or in float32 on the same scale for an integer image.

    >>> image = jnp.arange(16.0).reshape(4, 4, 1)
    >>> crop_and_resize(image, [[2, 1, 4, 3]], output_size=(2, 1))[0, :, :, 0].tolist()
    [[6.5], [10.5]]
    """
    image = as_feature_map(image, "image")
    height, width, channel_count = image.shape
    output_height, output_width = as_size(output_size, "output_size")
    boxes, valid = sanitize_boxes(boxes, valid)
    if not len(boxes):
        return jnp.zeros((0, output_height, output_width, channel_count), get_interpolation_dtype(image))
    valid &= nonempty_boxes(boxes)
    x1, y1, x2, y2 = jnp.where(valid, boxes.T, 0)
    rows = _make_triangle_filters(y1, y2, output_height, height, context, antialias)
    columns = _make_triangle_filters(x1, x2, output_width, width, context, antialias)
    if antialias:
        crops = resample_regions(image, rows, columns)
    else:
        row_taps = rows.get_bilinear_taps()
        column_taps = columns.get_bilinear_taps()
        table = image.reshape(-1, channel_count)
        crops = interpolate_regions(table, row_taps._replace(indices=row_taps.indices * width), column_taps)
    is_row_inside = ((rows.positions >= 0) & (rows.positions <= height)).T
    is_column_inside = ((columns.positions >= 0) & (columns.positions <= width)).T
    is_inside = is_row_inside[:, :, None, None] & is_column_inside[:, None, :, None]
    crops = jnp.where(is_inside, crops, jnp.asarray(fill, crops.dtype))
    return jnp.where(valid[:, None, None, None], crops, 0)


class _TriangleFilters(NamedTuple):
    """The triangle filters of `R` boxes along one axis. Implements `AxisFilters`.

    Attributes:
        positions: `[outputs, R]` filter centers, in pixels.
        radius: `[R]` distance from a center at which the weight reaches 0.
        start: `[R]` index of the first pixel that each box intersects.
        stop: `[R]` index after the last pixel that each box intersects.
    """

    positions: jax.Array
    radius: jax.Array
    start: jax.Array
    stop: jax.Array

    def get_bilinear_taps(self) -> Taps:
        """Returns the two nearest pixels of each output, which are all its taps if `radius` is 1."""
        offsets = np.arange(2, dtype=np.float32)[:, None, None]
        return self._compute_normalized_taps(jnp.floor(self.positions - 0.5) + offsets)

    def build_matrices(self, cell_count: int) -> jax.Array:
        all_pixels = jnp.arange(cell_count, dtype=jnp.float32)[:, None, None]
        return self._compute_normalized_taps(all_pixels).weights.T

    def get_span(self) -> tuple[jax.Array, jax.Array]:
        return self.start, self.stop

    def count_steps(self) -> jax.Array:
        return jnp.ceil(jnp.minimum(2 * self.radius, self.stop - self.start) / _TAPS_PER_STEP)

    def get_step_taps(self, step: jax.Array) -> Taps:
        first_pixels = jnp.maximum(jnp.floor(self.positions - self.radius + 0.5), self.start)
        offsets = np.arange(_TAPS_PER_STEP, dtype=np.float32)[:, None]
        return self._compute_taps(first_pixels + step * _TAPS_PER_STEP + offsets)

    def normalize_sums(self, weighted_sums: jax.Array, weight_totals: jax.Array) -> jax.Array:
        return weighted_sums / jnp.where(weight_totals > 0, weight_totals, 1)

    def _compute_normalized_taps(self, pixels: jax.Array) -> Taps:
        """Returns taps whose weights sum to 1. `[taps, outputs, R]` `pixels` must cover each filter's support."""
        indices, weights = self._compute_taps(pixels)
        return Taps(indices, self.normalize_sums(weights, weights.sum(axis=0)))

    def _compute_taps(self, pixels: jax.Array) -> Taps:
        """Evaluates the filters at `pixels`. Pixels outside the box get weight 0 and an index inside it."""
        weights = jax.nn.relu(1 - jnp.abs(pixels + 0.5 - self.positions) / self.radius)
        weights = jnp.where((pixels >= self.start) & (pixels < self.stop), weights, 0)
        indices = jnp.maximum(jnp.clip(pixels, self.start, self.stop - 1), 0)
        return Taps(indices.astype(jnp.int32), weights)


def _make_triangle_filters(
    start: jax.Array, stop: jax.Array, output_count: int, pixel_count: int, context: ArrayLike, antialias: bool
) -> _TriangleFilters:
    """Returns the filters for `[R]` intervals from `start` to `stop`, on an axis of `pixel_count` pixels."""
    spacing = (stop - start) / (output_count - 2 * context)
    start = start - context * spacing
    stop = stop + context * spacing
    positions = start + (jnp.arange(output_count, dtype=jnp.float32)[:, None] + 0.5) * spacing
    radius = jnp.maximum(spacing, 1) if antialias else jnp.ones_like(spacing)
    first_pixel = jnp.floor(start).clip(0, pixel_count)
    stop_pixel = jnp.ceil(stop).clip(0, pixel_count)
    return _TriangleFilters(positions, radius, first_pixel, stop_pixel)
