"""Reproducing torchvision's padding and anchors on arrays of a fixed shape.

torchvision pads each image to the next multiple of 32, and that padded size affects its results. jaxdet pads images
further, to a bucket shape, so that one compiled program serves many image shapes. The functions here mask everything
beyond torchvision's padded size, which makes the results equal.
"""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxdet import ops
from jaxdet.images.resizing import round_up_to_stride

_SIZE_DIVISOR = 32


def get_padded_size(size: jax.Array) -> jax.Array:
    """Returns the int32 `(height, width)` that torchvision pads an image of `size` to."""
    integer_size = jnp.ceil(size).astype(jnp.int32)
    return (integer_size + (_SIZE_DIVISOR - 1)) // _SIZE_DIVISOR * _SIZE_DIVISOR


def pad_to_stride(image: jax.Array, size: jax.Array, fill_value: Sequence[float] | float) -> jax.Array:
    """Pads `[H, W, 3]` to multiples of 32, and sets every pixel beyond the `(height, width)` `size` to `fill_value`."""
    spatial_padding = [(0, round_up_to_stride(length) - length) for length in image.shape[:2]]
    image = jnp.pad(image, [*spatial_padding, (0, 0)])
    return jnp.where(_make_size_mask(image.shape[:2], size), image, np.array(fill_value, np.float32))


def mask_convolution_inputs[M: nnx.Module](module: M, padded_size: jax.Array, image_shape: Sequence[int]) -> M:
    """Returns a copy of `module` whose convolutions read zeros beyond `padded_size`, as if the image ended there.

    Args:
        module: A module whose 2-D `nnx.Conv` layers are applied to feature maps of one image array.
        padded_size: The `(height, width)` from `get_padded_size`, in pixels.
        image_shape: The static `(height, width)` of the image array, from which each feature map's stride is inferred.
    """

    def convolve_masked(convolve: Callable[..., jax.Array], x: jax.Array, *args: object, **kwargs: object) -> jax.Array:
        map_shape = x.shape[1:3]
        strides = np.maximum(np.floor_divide(image_shape, map_shape), 1)
        mask = _make_size_mask(map_shape, padded_size / strides)
        return convolve(jnp.where(mask, x, 0), *args, **kwargs)

    module = nnx.clone(module)
    for _, layer in nnx.iter_modules(module):
        if isinstance(layer, nnx.Conv) and len(layer.kernel_size) == 2 and max(layer.kernel_size) > 1:
            layer.conv_general_dilated = functools.partial(convolve_masked, layer.conv_general_dilated)
    return module


def generate_torchvision_anchors(
    grid_shape: tuple[int, int], anchor_shapes: np.ndarray, stride: int, padded_size: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Returns torchvision's `[N, 4]` anchors for a feature map, and an `[N]` mask of the cells within `padded_size`.

    The anchors are centered on the top-left corners of the cells. Their spacing is `padded_size` divided by the number
    of cells and rounded down, which can differ from `stride`: it is 61 for 800 pixels at stride 64.
    """
    cell_counts = -(-padded_size[::-1] // stride)  # (columns, rows)
    cell_indices = ops.anchor_grid(grid_shape, np.zeros_like(anchor_shapes), stride=1, offset=0)
    centers = cell_indices * jnp.tile(padded_size[::-1] // cell_counts, 2)
    boxes = (centers + ops.anchor_grid(1, anchor_shapes, stride=1, offset=0)).reshape(-1, 4)
    valid = (cell_indices[..., 0] < cell_counts[0]) & (cell_indices[..., 1] < cell_counts[1])
    return boxes, valid.ravel()


def _make_size_mask(shape: Sequence[int], size: jax.Array) -> jax.Array:
    """Returns a `[*shape, 1]` mask that is true in the top-left `(height, width)` `size`."""
    row_mask = jnp.arange(shape[0])[:, None, None] < size[0]
    column_mask = jnp.arange(shape[1])[:, None] < size[1]
    return row_mask & column_mask
