"""Running a convolution in chunks that fit in the CPU cache. A chunk is a few entire images, or a strip of one."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxdet.kernels.geometry import Geometry, Pair, ceil_divide, get_image_size, pad_images

slice_chunk = functools.partial(lax.dynamic_slice, allow_negative_indices=False)


def convolve_in_chunks(
    convolve_chunk: Callable[[jax.Array, Pair], jax.Array],
    x: jax.Array,
    geometry: Geometry,
    *,
    feature_count: int,
    tile_size: Pair,
    tiles_per_chunk: int,
    allow_extra_rows: bool = True,
) -> jax.Array:
    """Applies a convolution to `[N, H, W, C]` one chunk at a time, and assembles the results.

    Args:
        convolve_chunk: A function of a chunk, padded to an integer number of tiles, and of the size of its output.
        x: The unpadded input.
        geometry: The geometry of the convolution.
        feature_count: The number of output channels.
        tile_size: The height and width of a tile, in outputs.
        tiles_per_chunk: The approximate number of tiles in a chunk.
        allow_extra_rows: Whether the output size of the last strip may include rows below the end of the image.
    """
    height, width = geometry.get_output_size(x)
    images_per_chunk, strip_height = _get_chunk_shape(len(x), (height, width), tile_size, tiles_per_chunk)
    strip_height = min(strip_height, height)
    strip_count = ceil_divide(height, strip_height)
    (top, bottom), (left, _) = geometry.padding

    # The outputs of a strip can overwrite its first input rows, which no later strip reads. That saves one buffer.
    has_matching_buffer = x.shape[2:] == (width, feature_count) and x.dtype == jnp.float32
    in_place = strip_count > 1 and has_matching_buffer and top > 0 and geometry.stride[0] == 1
    in_place &= allow_extra_rows or strip_count * strip_height == height
    computed_height = strip_count * strip_height if in_place else height
    if strip_count > 1:
        x = pad_images(x, ((top, bottom + computed_height - height), (0, 0)))
        top = 0
        chunk_height = geometry.get_input_length(0, strip_height)
    else:
        chunk_height = x.shape[1]
    chunk_shape = images_per_chunk, chunk_height, *x.shape[2:]
    padded_height = geometry.get_input_length(0, _round_up(strip_height, tile_size[0]))
    padded_width = geometry.get_input_length(1, _round_up(width, tile_size[1]))
    chunk_padding = (top, padded_height - chunk_height - top), (left, padded_width - x.shape[2] - left)

    def process_chunk(chunk_index: jax.Array, output: jax.Array) -> jax.Array:
        # The last chunk is moved back to overlap the previous one, so that all chunks have the same shape.
        first_image = lax.min(lax.div(chunk_index, strip_count) * images_per_chunk, len(x) - images_per_chunk)
        first_row = lax.min(lax.rem(chunk_index, strip_count) * strip_height, computed_height - strip_height)
        source = output if in_place else x
        chunk = slice_chunk(source, (first_image, first_row * geometry.stride[0], 0, 0), chunk_shape)
        result = convolve_chunk(pad_images(chunk, chunk_padding), (strip_height, width)).astype(output.dtype)
        return lax.dynamic_update_slice(output, result, (first_image, first_row, 0, 0), allow_negative_indices=False)

    # The initial value is arbitrary but depends on `x`: XLA would allocate a constant buffer early, for all layers at
    # once, and then copy it. The buffer is float32 because XLA updates only float32 in place.
    initial_value = x[0, x.shape[1] // 2, 0, 0].astype(jnp.float32)
    output = x if in_place else lax.broadcast(initial_value, (len(x), height, width, feature_count))
    chunk_count = ceil_divide(len(x), images_per_chunk) * strip_count
    output = lax.fori_loop(0, chunk_count, process_chunk, output)
    return output[:, :height].astype(x.dtype)


def sum_over_chunks(
    compute_term: Callable[[jax.Array, jax.Array], jax.Array],
    x: jax.Array,
    cotangent: jax.Array,
    geometry: Geometry,
    *,
    tile_size: Pair,
    tiles_per_chunk: int,
) -> jax.Array:
    """Sums `compute_term(padded chunk of x, matching chunk of cotangent)` over chunks of about `tiles_per_chunk` tiles.

    `cotangent` has the shape of the convolution's output. Both arrays are zero-padded to an integer number of chunks.
    """
    height, width = get_image_size(cotangent)
    images_per_chunk, strip_height = _get_chunk_shape(len(x), (height, width), tile_size, tiles_per_chunk)
    strip_count = ceil_divide(height, strip_height)
    padded_height = strip_count * strip_height
    padded_width = _round_up(width, tile_size[1])
    batch_padding = 0, -len(x) % images_per_chunk
    x = pad_images(x, geometry.fit_padding(x, (padded_height, padded_width)).padding)
    x = jnp.pad(x, (batch_padding, (0, 0), (0, 0), (0, 0)))
    cotangent = jnp.pad(cotangent, (batch_padding, (0, padded_height - height), (0, padded_width - width), (0, 0)))
    chunk_count = len(x) // images_per_chunk * strip_count
    if chunk_count == 1:
        return compute_term(x, cotangent)
    x_chunk_shape = images_per_chunk, geometry.get_input_length(0, strip_height), *x.shape[2:]
    cotangent_chunk_shape = images_per_chunk, strip_height, *cotangent.shape[2:]

    def process_chunk(chunk_index: jax.Array) -> jax.Array:
        first_image = lax.div(chunk_index, strip_count) * images_per_chunk
        first_row = lax.rem(chunk_index, strip_count) * strip_height
        x_chunk = slice_chunk(x, (first_image, first_row * geometry.stride[0], 0, 0), x_chunk_shape)
        cotangent_chunk = slice_chunk(cotangent, (first_image, first_row, 0, 0), cotangent_chunk_shape)
        return compute_term(x_chunk, cotangent_chunk)

    zeros = jnp.zeros_like(x, shape=jax.eval_shape(process_chunk, 0).shape)
    return lax.fori_loop(0, chunk_count, lambda chunk_index, total: total + process_chunk(chunk_index), zeros)


def get_balanced_chunk_size(count: int, max_size: int) -> int:
    """Returns the smallest chunk size that splits `count` items into as few chunks as `max_size` does."""
    chunk_count = ceil_divide(count, max(max_size, 1))
    return ceil_divide(count, chunk_count)


def _get_chunk_shape(image_count: int, output_size: Pair, tile_size: Pair, tiles_per_chunk: int) -> Pair:
    """Returns the number of images and of output rows in a chunk. The rows are a multiple of the tile height."""
    tile_rows = ceil_divide(output_size[0], tile_size[0])
    tile_columns = ceil_divide(output_size[1], tile_size[1])
    images_per_chunk = get_balanced_chunk_size(image_count, tiles_per_chunk // (tile_rows * tile_columns))
    tile_rows_per_chunk = get_balanced_chunk_size(tile_rows, tiles_per_chunk // tile_columns)
    return images_per_chunk, tile_rows_per_chunk * tile_size[0]


def _round_up(length: int, multiple: int) -> int:
    return ceil_divide(length, multiple) * multiple
