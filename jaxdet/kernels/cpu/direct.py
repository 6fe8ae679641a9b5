"""Formulations of direct convolution that are faster on CPU than XLA's default, each for some shapes.

Inputs are `[N, H, W, C]`, and kernels are `[h, w, C / groups, features]`.
"""

import dataclasses
import functools
import math
import operator

import jax
import jax.numpy as jnp
from jax import lax

from jaxdet.kernels.cpu.chunking import convolve_in_chunks, sum_over_chunks
from jaxdet.kernels.fusion import call_without_fusion
from jaxdet.kernels.geometry import (
    DIMENSION_NUMBERS,
    NO_PADDING,
    Geometry,
    Pair,
    ceil_divide,
    get_image_size,
    pad_images,
)

_CHUNK_BYTES = 8 << 20
_MIN_CHUNK_POSITIONS = 384  # with fewer, reading the kernel takes longer than the products
_MIN_GRADIENT_CHUNK_POSITIONS = 1024


def convolve_as_matmul(x: jax.Array, kernel: jax.Array, geometry: Geometry) -> jax.Array:
    """Convolves with one matrix product. Requires a 1x1 kernel, or an undilated one with one output per image."""
    height, width = geometry.get_output_size(x)
    x = pad_images(x, geometry.padding)
    x = x[:, : geometry.get_input_length(0, height), : geometry.get_input_length(1, width)]
    if geometry.size == (1, 1):
        x = lax.slice(x, (0, 0, 0, 0), x.shape, (1, *geometry.stride, 1))
    matrix = kernel.reshape(-1, kernel.shape[3])
    return _multiply_matrices(x.reshape(-1, len(matrix)), matrix).reshape(len(x), height, width, -1)


def convolve_im2col(x: jax.Array, kernel: jax.Array, geometry: Geometry) -> jax.Array:
    """Convolves by multiplying the matrix of all input patches with the kernel.

    The gradients are matrix products too. XLA's convolution gradients are a hundred times slower inside a loop than
    outside one.
    """
    height, width = geometry.get_output_size(x)
    group_channel_count, feature_count = kernel.shape[2:]
    group_count = x.shape[3] // group_channel_count
    patches = _extract_patches(pad_images(x, geometry.padding), geometry, (height, width))
    patches = patches.reshape(len(x) * height * width, -1, group_count, group_channel_count).transpose(2, 0, 1, 3)
    matrices = kernel.reshape(-1, group_count, feature_count // group_count).swapaxes(0, 1)
    output = _multiply_matrices(patches.reshape(group_count, -1, matrices.shape[1]), matrices)
    return output.swapaxes(0, 1).reshape(len(x), height, width, feature_count)


def convolve_im2col_in_chunks(x: jax.Array, kernel: jax.Array, geometry: Geometry) -> jax.Array:
    """Applies `convolve_im2col` to chunks whose patches fit in the cache."""
    unpadded_geometry = dataclasses.replace(geometry, padding=NO_PADDING)

    def convolve_chunk(chunk: jax.Array, _: Pair) -> jax.Array:
        return convolve_im2col(chunk, kernel, unpadded_geometry)

    position_count = _get_chunk_position_count(kernel.shape)
    return convolve_in_chunks(
        convolve_chunk, x, geometry, feature_count=kernel.shape[3], tile_size=(1, 1), tiles_per_chunk=position_count
    )


def convolve_concatenated_rows(x: jax.Array, kernel: jax.Array, geometry: Geometry) -> jax.Array:
    """Applies XLA's convolution to cache-sized chunks, each laid out as one long row that threads can divide."""
    column_stride = geometry.stride[1]
    right_padding = geometry.get_input_length(1, 1) - 1

    def convolve_chunk(chunk: jax.Array, output_size: Pair) -> jax.Array:
        height, width = output_size
        chunk = pad_images(chunk, ((0, 0), (0, -chunk.shape[2] % column_stride)))
        row_taps = jnp.stack(geometry.slice_axis_taps(chunk, 0, height))
        output = lax.conv_general_dilated(
            row_taps.reshape(1, len(kernel), -1, chunk.shape[3]),
            kernel,
            window_strides=(1, column_stride),
            padding=((0, 0), (0, right_padding)),
            rhs_dilation=(1, geometry.dilation[1]),
            dimension_numbers=DIMENSION_NUMBERS,
        )
        return output.reshape(len(chunk), height, -1, output.shape[3])[:, :, :width]

    position_count = _get_chunk_position_count(kernel.shape)
    return convolve_in_chunks(
        convolve_chunk, x, geometry, feature_count=kernel.shape[3], tile_size=(1, 1), tiles_per_chunk=position_count
    )


def convolve_with_extra_column(x: jax.Array, kernel: jax.Array, geometry: Geometry) -> jax.Array:
    """Applies XLA's convolution with one column of padding, which makes it copy its patches a few at a time.

    `geometry` must have no column padding.
    """
    padded_geometry = dataclasses.replace(geometry, padding=(geometry.padding[0], (0, 1)))
    _, width = geometry.get_output_size(x)
    return padded_geometry.convolve_with_xla(x, kernel)[:, :, :width]


def convolve_column_pairs(x: jax.Array, kernel: jax.Array, geometry: Geometry) -> jax.Array:
    """Convolves with each two columns packed into one of twice the channels, which fills SIMD vectors.

    This is for kernels with few features, at stride 1 and without dilation.
    """
    kernel_height, kernel_width, channel_count, feature_count = kernel.shape
    height, width = geometry.get_output_size(x)
    packed_kernel_width = kernel_width // 2 + 1
    pair_count = ceil_divide(width, 2)
    kernel_padding = 2 * packed_kernel_width - kernel_width
    shifted_kernels = [jnp.pad(kernel, ((0, 0), (shift, kernel_padding - shift), (0, 0), (0, 0))) for shift in (0, 1)]
    packed_kernel = jnp.stack(shifted_kernels, axis=3)
    packed_kernel = packed_kernel.reshape(kernel_height, packed_kernel_width, 2 * channel_count, 2 * feature_count)
    row_padding, (left, _) = geometry.padding
    packed_geometry = Geometry((kernel_height, packed_kernel_width), geometry.stride, (1, 1), (row_padding, (0, 0)))

    def convolve_packed(x: jax.Array) -> jax.Array:
        padded_width = 2 * (pair_count + packed_kernel_width - 1)
        x = pad_images(x, ((0, 0), (left, padded_width - x.shape[2] - left)))
        packed_x = x.reshape(*x.shape[:2], -1, 2 * channel_count)
        output = convolve_concatenated_rows(packed_x, packed_kernel, packed_geometry)
        return output.reshape(len(x), height, 2 * pair_count, feature_count)[:, :, :width]

    # The zeros that pad the two kernels would turn an infinity in an adjacent column into NaN.
    return lax.cond(jnp.isfinite(x).all(), convolve_packed, lambda x: geometry.convolve_with_xla(x, kernel), x)


def convolve_as_shifted_sum(x: jax.Array, kernel: jax.Array, geometry: Geometry) -> jax.Array:
    """Convolves as a sum of shifted slices of each channel, for first layers too small for a matrix product."""

    def convolve_padded(padded: jax.Array) -> jax.Array:
        taps = geometry.slice_taps(padded, geometry.get_output_size(x))
        channel_taps = [tap[..., channel : channel + 1] for tap in taps for channel in range(x.shape[3])]
        return sum_weighted_taps(channel_taps, kernel)

    padded = pad_images(x, geometry.padding).astype(jnp.float32)
    return call_without_fusion(convolve_padded, padded).astype(x.dtype)


def compute_weight_gradient(x: jax.Array, cotangent: jax.Array, geometry: Geometry) -> jax.Array:
    """Computes the gradient of an ungrouped kernel: the transposed matrix of input patches times the cotangent."""
    kernel_shape = *geometry.size, x.shape[3], cotangent.shape[3]

    def compute_chunk_gradient(x_chunk: jax.Array, cotangent_chunk: jax.Array) -> jax.Array:
        patches = _extract_patches(x_chunk, geometry, get_image_size(cotangent_chunk))
        return lax.collapse(patches, 0, 3).T @ lax.collapse(cotangent_chunk, 0, 3)

    if geometry.size == (1, 1):
        position_count = cotangent.size  # no patches are copied, so one chunk holds everything
    else:
        position_count = max(_get_chunk_position_count(kernel_shape), _MIN_GRADIENT_CHUNK_POSITIONS)
    gradient = sum_over_chunks(
        compute_chunk_gradient, x, cotangent, geometry, tile_size=(1, 1), tiles_per_chunk=position_count
    )
    return gradient.reshape(kernel_shape)


def sum_weighted_taps(taps: list[jax.Array], kernel: jax.Array) -> jax.Array:
    """Sums `taps`, each times its row of the flattened kernel, to `[N, H, W, features]` float32."""
    weights = kernel.reshape(-1, 1, 1, 1, kernel.shape[3]).astype(jnp.float32)
    return functools.reduce(operator.add, map(operator.mul, taps, weights))


def _extract_patches(padded: jax.Array, geometry: Geometry, output_size: Pair) -> jax.Array:
    """Returns the `[N, *output_size, taps * C]` input patch of each output."""
    patches = padded
    for axis in (1, 0):
        patches = jnp.concatenate(geometry.slice_axis_taps(patches, axis, output_size[axis]), axis=-1)
    return patches


def _multiply_matrices(a: jax.Array, b: jax.Array) -> jax.Array:
    """Computes `a @ b` in the dtype of `a`, accumulating in float32."""
    return jnp.matmul(a, b, preferred_element_type=jnp.float32).astype(a.dtype)


def _get_chunk_position_count(kernel_shape: tuple[int, ...]) -> int:
    """Returns the number of output positions whose patches and results fit in the cache."""
    bytes_per_position = 4 * (math.prod(kernel_shape[:3]) + kernel_shape[3])
    return max(_CHUNK_BYTES // bytes_per_position, _MIN_CHUNK_POSITIONS)
