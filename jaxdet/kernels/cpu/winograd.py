"""Winograd convolution: transform the input tiles and the filter, multiply them, and transform the products back."""

import functools
import operator
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdet.kernels.cpu.chunking import convolve_in_chunks, sum_over_chunks
from jaxdet.kernels.cpu.direct import convolve_with_extra_column
from jaxdet.kernels.cpu.toom_cook import Transforms, compute_transforms
from jaxdet.kernels.fusion import materialize_array
from jaxdet.kernels.geometry import NO_PADDING, Geometry, Pair, ceil_divide, slice_shifted

# Rounding errors scale with the largest input of a tile. If that exceeds the inputs of one of the tile's outputs by
# more than this factor, the guard computes the chunk directly.
_MAX_DYNAMIC_RANGE = 32
_CHUNK_BYTES = 3 << 20
_MIN_CHUNK_TILES = 128  # with fewer, reading the weights takes longer than the products
_MIN_CHUNK_TILES_1D = 768  # tiles that are one output wide have shorter dot products and need more
_ROW_BY_ROW_CHUNK_TILES = 256
_GRADIENT_CHUNK_TILES = 512  # with fewer, summing over the chunks takes longer than the products
_MIN_MULTITHREADED_OUTPUTS = 1 << 17  # XLA runs a matrix product with this many outputs on two threads


def convolve_winograd(
    x: jax.Array,
    kernel: jax.Array,
    geometry: Geometry,
    tile_size: Pair,
    *,
    large_chunks: bool = False,
    guarded: bool = True,
) -> jax.Array:
    """Convolves at stride 1 without dilation, computing in float32.

    Args:
        x: An `[N, H, W, C]` input.
        kernel: An `[h, w, C, features]` kernel.
        geometry: The geometry of the convolution.
        tile_size: The height and width of a tile, in outputs. With width 1, only the rows are transformed and the
            column taps are concatenated to the channels, which keeps the dot products long for few channels.
        large_chunks: Whether to use chunks that exceed the cache, so that XLA runs each product on several threads.
        guarded: Whether to compute chunks with a non-finite value or an outlier directly. If false, a NaN and the
            rounding error of an outlier propagate to all outputs of each tile that reads them.
    """
    rows, columns = _get_transforms(geometry, tile_size)
    tile_height, tile_width = tile_size
    product_count = rows.product_count * columns.product_count
    feature_count = kernel.shape[3]
    # The barrier keeps XLA from constant-folding the transform of closed-over weights in its slow interpreter.
    kernel = lax.optimization_barrier(kernel).astype(jnp.float32)
    filter_transform = _get_filter_transform(rows, columns)
    weights = filter_transform @ kernel.reshape(filter_transform.shape[1], -1)
    weights = weights.reshape(product_count, -1, feature_count)

    # Both branches return `[tile_width, tile_height, images, tile_rows, tile_columns, features]`.
    def convolve_with_transforms(chunk: jax.Array) -> jax.Array:
        products = _transform_input_tiles(chunk, geometry, tile_size) @ weights
        output = _get_output_transform(rows, columns) @ products.reshape(product_count, -1)
        tile_rows, _ = _count_tiles(chunk, geometry, tile_size)
        return output.reshape(tile_width, tile_height, len(chunk), tile_rows, -1, feature_count)

    def convolve_directly(chunk: jax.Array) -> jax.Array:
        output = convolve_with_extra_column(chunk, kernel, replace(geometry, padding=NO_PADDING))
        return _split_output_tiles(output, tile_size)

    def convolve_chunk(chunk: jax.Array, output_size: Pair) -> jax.Array:
        chunk = chunk.astype(jnp.float32)
        if guarded:
            is_safe = _has_bounded_dynamic_range(chunk, geometry, tile_size, output_size)
            output = lax.cond(is_safe, convolve_with_transforms, convolve_directly, chunk)
        else:
            output = convolve_with_transforms(chunk)
        output = output.transpose(2, 3, 1, 4, 0, 5)  # outside the `cond`, so that it fuses with storing the chunk
        output = output.reshape(len(chunk), output.shape[1] * tile_height, -1, feature_count)
        return output[:, : output_size[0], : output_size[1]]

    bytes_per_tile = 4 * product_count * max(weights.shape[1:])
    min_tile_count = _MIN_CHUNK_TILES if tile_width > 1 else _MIN_CHUNK_TILES_1D
    tiles_per_chunk = max(_CHUNK_BYTES // bytes_per_tile, min_tile_count)
    if large_chunks:
        tiles_per_chunk = max(tiles_per_chunk, _MIN_MULTITHREADED_OUTPUTS // feature_count)
    return convolve_in_chunks(
        convolve_chunk,
        x,
        geometry,
        feature_count=feature_count,
        tile_size=tile_size,
        tiles_per_chunk=tiles_per_chunk,
        allow_extra_rows=not guarded,  # outputs that read only padding would fail the dynamic-range check
    )


def convolve_winograd_row_by_row(x: jax.Array, kernel: jax.Array, geometry: Geometry, tile_size: Pair) -> jax.Array:
    """Computes unguarded `convolve_winograd` of float32, one row of each tile's products at a time.

    With many channels, all products and their weights exceed the cache, but one row of them does not.
    """
    rows, columns = _get_transforms(geometry, tile_size)
    tile_height, tile_width = tile_size
    feature_count = kernel.shape[3]
    filter_transform = _get_filter_transform(rows, columns).reshape(columns.product_count, rows.product_count, -1)
    flat_kernel = lax.optimization_barrier(kernel).reshape(filter_transform.shape[2], -1)
    weights_by_row = [
        (row_transform @ flat_kernel).reshape(columns.product_count, -1, feature_count)
        for row_transform in filter_transform.swapaxes(0, 1)
    ]

    def convolve_chunk(chunk: jax.Array, output_size: Pair) -> jax.Array:
        tile_rows = ceil_divide(output_size[0], tile_height)
        tile_columns = ceil_divide(output_size[1], tile_width)
        row_slices = slice_shifted(chunk, 1, rows.product_count, 1, tile_rows, tile_height)
        row_outputs = []
        for coefficients, weights in zip(rows.input, weights_by_row, strict=True):
            transformed_row = materialize_array(_apply_transform(coefficients[None], row_slices)[0])
            column_slices = slice_shifted(transformed_row, 2, columns.product_count, 1, tile_columns, tile_width)
            tiles = _apply_transform(columns.input, column_slices)
            products = lax.collapse(tiles, 1, 4) @ weights
            row_outputs.append(columns.output.astype(np.float32) @ products.reshape(columns.product_count, -1))
        output = _apply_transform(rows.output, row_outputs)
        output = output.reshape(*tile_size, len(chunk), tile_rows, tile_columns, feature_count)
        output = output.transpose(2, 3, 0, 4, 1, 5).reshape(len(chunk), tile_rows * tile_height, -1, feature_count)
        return output[:, : output_size[0], : output_size[1]]

    return convolve_in_chunks(
        convolve_chunk,
        x,
        geometry,
        feature_count=feature_count,
        tile_size=tile_size,
        tiles_per_chunk=_ROW_BY_ROW_CHUNK_TILES,
    )


def compute_weight_gradient(x: jax.Array, cotangent: jax.Array, geometry: Geometry, tile_size: Pair) -> jax.Array:
    """Computes the kernel gradient of unguarded `convolve_winograd` by transposing its steps."""
    rows, columns = _get_transforms(geometry, tile_size)
    filter_transform = _get_filter_transform(rows, columns)
    output_transform = _get_output_transform(rows, columns)
    output_count, product_count = output_transform.shape
    feature_count = cotangent.shape[3]

    def compute_chunk_gradient(x_chunk: jax.Array, cotangent_chunk: jax.Array) -> jax.Array:
        cotangent_tiles = _split_output_tiles(cotangent_chunk, tile_size).reshape(output_count, -1)
        product_cotangent = output_transform.T @ cotangent_tiles
        input_tiles = _transform_input_tiles(x_chunk, geometry, tile_size)
        return input_tiles.swapaxes(1, 2) @ product_cotangent.reshape(product_count, -1, feature_count)

    transformed_gradient = sum_over_chunks(
        compute_chunk_gradient, x, cotangent, geometry, tile_size=tile_size, tiles_per_chunk=_GRADIENT_CHUNK_TILES
    )
    gradient = filter_transform.T @ transformed_gradient.reshape(product_count, -1)
    return gradient.reshape(*geometry.size, x.shape[3], feature_count)


def select_tile_length(output_length: int, tap_count: int, max_products: int) -> int:
    """Returns the tile length that covers `output_length` outputs with the fewest products.

    A tile has at most `max_products` products along this axis. Each additional product doubles the rounding error.
    """

    def count_products(tile_length: int) -> int:
        return ceil_divide(output_length, tile_length) * (tile_length + tap_count - 1)

    max_tile_length = max_products - tap_count + 1
    return min(range(2, max_tile_length + 1), key=count_products)


def _get_transforms(geometry: Geometry, tile_size: Pair) -> tuple[Transforms, Transforms]:
    """Returns the transforms of rows and columns. Those of columns are the identity for tiles of width 1."""
    rows = compute_transforms(tile_size[0], geometry.size[0])
    if tile_size[1] == 1:
        return rows, Transforms(*np.ones((3, 1, 1)))
    return rows, compute_transforms(tile_size[1], geometry.size[1])


def _get_filter_transform(rows: Transforms, columns: Transforms) -> np.ndarray:
    """Returns the `[products, taps]` matrix that transforms a kernel."""
    transform = np.einsum("ay,bx->bayx", rows.filter, columns.filter).astype(np.float32)
    return transform.reshape(rows.product_count * columns.product_count, -1)


def _get_output_transform(rows: Transforms, columns: Transforms) -> np.ndarray:
    """Returns the `[outputs, products]` matrix that transforms the products of a tile to its outputs."""
    return np.kron(columns.output, rows.output).astype(np.float32)


def _count_tiles(chunk: jax.Array, geometry: Geometry, tile_size: Pair) -> Pair:
    """Returns the number of tiles in a padded chunk, along rows and columns."""
    height, width = replace(geometry, padding=NO_PADDING).get_output_size(chunk)
    return height // tile_size[0], width // tile_size[1]


def _split_output_tiles(output: jax.Array, tile_size: Pair) -> jax.Array:
    """Rearranges `[N, H, W, features]` to `[tile_width, tile_height, N, tile_rows, tile_columns, features]`."""
    image_count, _, width, feature_count = output.shape
    tile_height, tile_width = tile_size
    output = output.reshape(image_count, -1, tile_height, width // tile_width, tile_width, feature_count)
    return output.transpose(4, 2, 0, 1, 3, 5)


def _transform_input_tiles(chunk: jax.Array, geometry: Geometry, tile_size: Pair) -> jax.Array:
    """Returns the transformed tiles of a padded chunk, as `[products, tiles, channels]`."""
    rows, columns = _get_transforms(geometry, tile_size)
    tile_height, tile_width = tile_size
    tile_rows, tile_columns = _count_tiles(chunk, geometry, tile_size)
    row_slices = slice_shifted(chunk, 1, rows.product_count, 1, tile_rows, tile_height)
    transformed_rows = _apply_transform(rows.input, row_slices)
    input_tile_width = geometry.get_input_length(1, tile_width)
    column_slices = slice_shifted(transformed_rows, 3, input_tile_width, 1, tile_columns, tile_width)
    tiles = _apply_transform(columns.input, column_slices) if tile_width > 1 else jnp.concatenate(column_slices, -1)
    return tiles.reshape(rows.product_count * columns.product_count, -1, tiles.shape[-1])


def _apply_transform(matrix: np.ndarray, terms: list[jax.Array]) -> jax.Array:
    """Computes `matrix @ terms` with elementwise operations, which fuse with the slices that produce `terms`."""
    outputs = []
    for row in matrix:
        scaled_terms = [float(coefficient) * term for coefficient, term in zip(row, terms, strict=True) if coefficient]
        outputs.append(functools.reduce(operator.add, scaled_terms))
    return jnp.stack(outputs)


def _has_bounded_dynamic_range(chunk: jax.Array, geometry: Geometry, tile_size: Pair, output_size: Pair) -> jax.Array:
    """Returns whether no tile has a NaN, an infinity or an outlier that would affect outputs which do not read it."""
    energy = jnp.square(chunk).sum(-1)
    input_tile_shape = 1, geometry.get_input_length(0, tile_size[0]), geometry.get_input_length(1, tile_size[1])
    tile_max = lax.reduce_window(energy, -np.inf, lax.max, input_tile_shape, (1, *tile_size), "VALID")
    tile_max = tile_max.repeat(tile_size[0], 1).repeat(tile_size[1], 2)
    patch_sum = lax.reduce_window(energy, 0.0, lax.add, (1, *geometry.size), (1, 1, 1), "VALID")
    patch_mean = patch_sum / np.prod(geometry.size)
    is_bounded = tile_max < _MAX_DYNAMIC_RANGE**2 * patch_mean + np.finfo(np.float32).tiny
    return is_bounded[:, : output_size[0], : output_size[1]].all()
