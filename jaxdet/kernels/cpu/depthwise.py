"""Depthwise convolution, which has one filter per channel, and its weight gradient."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from jaxdet.kernels.cpu.chunking import get_balanced_chunk_size, slice_chunk
from jaxdet.kernels.cpu.direct import sum_weighted_taps
from jaxdet.kernels.fusion import call_without_fusion, materialize_array
from jaxdet.kernels.geometry import NO_PADDING, Geometry, Padding, Pair, ceil_divide, pad_images

_MAX_BLOCK_OUTPUTS = 24  # each output of a block is one term of an unrolled sum, and adds compilation time


def convolve_depthwise(x: jax.Array, kernel: jax.Array, geometry: Geometry) -> jax.Array:
    """Convolves as a sum of shifted slices. The input and the output are materialized, so neither is computed twice."""
    output_size = geometry.get_output_size(x)
    padded = pad_images(x, geometry.fit_padding(x, output_size).padding).astype(jnp.float32)
    taps = geometry.slice_taps(materialize_array(padded), output_size)
    return materialize_array(sum_weighted_taps(taps, kernel)).astype(x.dtype)


def convolve_depthwise_fusible(x: jax.Array, kernel: jax.Array, geometry: Geometry) -> jax.Array:
    """Convolves as a sum of shifted slices that XLA may fuse with its producers and consumers."""
    padded = pad_images(x, geometry.padding).astype(jnp.float32)
    taps = geometry.slice_taps(padded, geometry.get_output_size(x))
    return sum_weighted_taps(taps, kernel).astype(x.dtype)


def compute_weight_gradient(x: jax.Array, cotangent: jax.Array, geometry: Geometry) -> jax.Array:
    """Computes the `[h, w, 1, C]` kernel gradient: the sum over outputs of each output's patch times its cotangent.

    The outputs are processed in blocks. Each block is a sum of shifted slices of `x`, with the cotangent as the filter.
    One reduction per tap is far slower.
    """
    image_count, height, width, channel_count = cotangent.shape
    block_width = get_balanced_chunk_size(width, _MAX_BLOCK_OUTPUTS)
    block_height = get_balanced_chunk_size(height, _MAX_BLOCK_OUTPUTS // block_width)
    block_size = block_height, block_width
    block_rows = ceil_divide(height, block_height)
    block_columns = ceil_divide(width, block_width)
    padded_output_size = block_rows * block_height, block_columns * block_width
    x = materialize_array(pad_images(x, geometry.fit_padding(x, padded_output_size).padding))
    cotangent_padding: Padding = (0, -height % block_height), (0, -width % block_width)
    if geometry.stride == (1, 1) and cotangent_padding == NO_PADDING:
        # With the same padding as in the input gradient, XLA computes the cotangent once for both gradients.
        cotangent_padding = _get_transposed_padding(geometry, 0), _get_transposed_padding(geometry, 1)
    cotangent = materialize_array(pad_images(cotangent, cotangent_padding))
    (top, _), (left, _) = cotangent_padding

    # With the cotangent as the filter, stride and dilation exchange roles.
    x_geometry = Geometry(block_size, stride=geometry.dilation, dilation=geometry.stride, padding=NO_PADDING)
    cotangent_geometry = Geometry(block_size, stride=(1, 1), dilation=(1, 1), padding=NO_PADDING)
    x_block_size = geometry.get_input_length(0, block_height), geometry.get_input_length(1, block_width)

    def accumulate_block(block_index: jax.Array | int, total: jax.Array) -> jax.Array:
        row: jax.Array | int
        column: jax.Array | int
        if block_columns > 1:
            row = lax.div(block_index, block_columns) * block_height
            column = lax.rem(block_index, block_columns) * block_width
        else:
            row = block_index * block_height
            column = 0
        x_start = 0, row * geometry.stride[0], column * geometry.stride[1], 0
        x_block = slice_chunk(x, x_start, (image_count, *x_block_size, channel_count))
        cotangent_start = 0, row + top, column + left, 0
        cotangent_block = slice_chunk(cotangent, cotangent_start, (image_count, *block_size, channel_count))
        weights = cotangent_geometry.slice_taps(cotangent_block, (1, 1))
        patches = x_geometry.slice_taps(x_block, geometry.size)
        return functools.reduce(lax.add, map(lax.mul, patches, weights), total)

    total = jnp.zeros_like(x, shape=(image_count, *geometry.size, channel_count))
    if block_rows * block_columns > 1:
        total = lax.fori_loop(0, block_rows * block_columns, accumulate_block, total)
    else:
        # XLA could otherwise copy each slice and fuse the block into the sum over images.
        total = call_without_fusion(functools.partial(accumulate_block, 0), total)
    # A product with a vector of ones is up to ten times as fast as XLA's sum.
    gradient = jnp.ones(image_count, x.dtype) @ total.reshape(image_count, -1)
    return gradient.reshape(*geometry.size, 1, channel_count)


def _get_transposed_padding(geometry: Geometry, axis: int) -> Pair:
    """Returns the padding that the input gradient applies to the cotangent along `axis`, without cropping."""
    full_padding = geometry.get_input_length(axis, 1) - 1
    before, after = geometry.padding[axis]
    return max(full_padding - before, 0), max(full_padding - after, 0)
