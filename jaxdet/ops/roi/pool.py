"""RoIPool (Girshick 2015).

The size of a bin depends on its box, so its maximum requires a loop. Regions are sorted by their number of loop steps
and pooled in chunks, each of which runs as many steps as its largest region needs. The loop vectorizes along the
channels. With too few channels for that, a sparse table reduces the number of reads instead: level `k` of the table
holds the maxima of all squares of `2**k` cells per side, and each region is pooled at a level where a few squares cover
each of its bins.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import sequential_vmap
from jax.typing import ArrayLike

from jaxdet.errors import InputError
from jaxdet.ops.arguments import as_feature_map, get_accumulator_dtype, jit_operation, mark_varying_like
from jaxdet.ops.boxes import sanitize_boxes
from jaxdet.ops.indexing import gather_rows
from jaxdet.validation import Size, as_size

_MIN_VECTORIZED_CHANNELS = 16  # XLA:CPU does not vectorize the loop with fewer channels
_MAX_CHUNK_VALUES = 1 << 17  # output values per chunk
_MAX_CHUNK_REGIONS = 32
_INVALID_INDEX = 1 << 30  # out of bounds for every accepted feature map
_KEY_OFFSET = 1 << 23  # the bit pattern of the smallest normal float32

type _Maxima = list[jax.Array]
"""An array of maxima, followed by an array of their argmax indices or keys if those are requested."""


class _Bins(NamedTuple):
    """The bins of `R` regions along one axis.

    Attributes:
        start: `[bins, R]` index of the first cell of each bin.
        stop: `[bins, R]` index after the last cell of each bin.
    """

    start: jax.Array
    stop: jax.Array


class _PoolState(NamedTuple):
    """The loop state of `_pool_in_chunks`.

    Attributes:
        pooled_count: The number of regions pooled so far, in sorted order.
        table_level: The level that `table` holds.
        table: One level of the sparse table as `[H + 1, W * C]` arrays, or an empty list if no table is used.
        outputs: The `[R, height, width, C]` results.
    """

    pooled_count: jax.Array | np.int32
    table_level: jax.Array | np.int32
    table: _Maxima
    outputs: _Maxima


@jit_operation("output_size")
def roi_pool(
    features: ArrayLike,
    boxes: ArrayLike,
    *,
    output_size: Size,
    spatial_scale: ArrayLike,
    valid: ArrayLike | None = None,
) -> jax.Array:
    """Pools each region to a fixed size by taking the maximum of each bin, as `torchvision.ops.roi_pool` does.

    The scaled corners are rounded to cells, with halves away from zero, and both corner cells belong to the region. Of
    `n` bins over `h` cells, bin `k` spans `floor(k h / n)` up to `ceil((k + 1) h / n)`, in exact integer arithmetic.
    Bins outside the map, masked boxes and non-finite boxes give 0. The gradient of a bin goes to its first maximum in
    row-major order. `boxes` has no gradient.

    Args:
        features: An `[H, W, C]` feature map.
        boxes: `[R, 4]` boxes in image pixels.
        output_size: The number of bins per region, as an int or `(height, width)`.
        spatial_scale: Cells of `features` per pixel, such as 1 / 16.
        valid: `[R]` booleans, false for padding.

    Returns:
        `[R, height, width, C]` in the dtype of `features`, or in uint8 for boolean features.

    >>> features = jnp.arange(25.0).reshape(5, 5, 1)
    >>> roi_pool(features, [[0, 0, 3, 3]], output_size=2, spatial_scale=1)[0, :, :, 0].tolist()
    [[6.0, 8.0], [16.0, 18.0]]
    """
    features = as_feature_map(features)
    height, width, channel_count = features.shape
    output_height, output_width = as_size(output_size, "output_size")
    boxes, valid = sanitize_boxes(boxes, valid)
    if features.dtype == bool:
        features = features.astype(jnp.uint8)
    if features.size >= _INVALID_INDEX:
        raise InputError(f"features must have fewer than 2**30 values for roi_pool, not shape {list(features.shape)}")
    if not len(boxes) or not features.size:
        return jnp.zeros((len(boxes), output_height, output_width, channel_count), features.dtype)
    max_coordinate = 2**29 // max(output_height, output_width)  # keeps the bin arithmetic within int32
    scaled_boxes = jnp.clip(lax.stop_gradient(boxes * spatial_scale), -max_coordinate, max_coordinate)
    cell_boxes = lax.round(scaled_boxes).astype(jnp.int32)
    x1, y1, x2, y2 = jnp.where(valid, cell_boxes.T, -1)
    rows = _make_bins(y1, y2, output_height, height)
    columns = _make_bins(x1, x2, output_width, width)
    (maxima,) = _pool_bins(features, rows, columns, False)
    return maxima


def _make_bins(first_cell: jax.Array, last_cell: jax.Array, bin_count: int, cell_count: int) -> _Bins:
    """Divides `[R]` inclusive ranges of cells into `bin_count` bins, clipped to an axis of `cell_count` cells."""
    edge_numerators = jnp.arange(bin_count + 1, dtype=jnp.int32)[:, None] * jnp.maximum(last_cell - first_cell + 1, 1)
    start = first_cell + lax.div(edge_numerators[:-1], np.int32(bin_count))
    stop = first_cell + lax.div(edge_numerators[1:] + bin_count - 1, np.int32(bin_count))
    return _Bins(jnp.clip(start, 0, cell_count), jnp.clip(stop, 0, cell_count))


@functools.partial(jax.custom_jvp, nondiff_argnums=(3,))
def _pool_bins(features: jax.Array, rows: _Bins, columns: _Bins, return_argmax: bool) -> _Maxima:
    """Returns the maximum of each bin and, if `return_argmax`, its index into the flattened feature map."""

    # Under plain `vmap` the loop would run as long as the slowest example, and `cond` would run both branches.
    @sequential_vmap
    def pool_example(features: jax.Array, rows: _Bins, columns: _Bins) -> _Maxima:
        height, width, channel_count = features.shape
        pool_at_levels = functools.partial(_pool_in_chunks, features, rows, columns, return_argmax=return_argmax)
        if channel_count >= _MIN_VECTORIZED_CHANNELS:
            return pool_at_levels(None, tap_count=3)

        # Each region uses the largest squares that fit its bins, up to the maximum level that minimizes the total cost.
        max_levels = jnp.arange(min(height, width).bit_length(), dtype=jnp.int32)
        min_bin_sizes = jnp.minimum(_get_min_bin_size(rows), _get_min_bin_size(columns))
        levels = jnp.minimum(31 - lax.clz(min_bin_sizes), max_levels[:, None])  # `[max_levels, R]`
        step_counts = _count_steps(rows, levels, 2) * _count_steps(columns, levels, 2)
        reads_per_step = 4 * len(rows.start) * len(columns.start)
        read_costs = step_counts.sum(axis=1, dtype=jnp.float32) * reads_per_step
        table_costs = max_levels * float(height * width)
        max_level = jnp.argmin(read_costs + table_costs)

        def pool_with_table() -> _Maxima:
            return pool_at_levels(levels[max_level], tap_count=2)

        region_count = rows.start.shape[1]
        if height * width <= reads_per_step * region_count:
            return pool_with_table()
        # The table starts as a copy of the map, which costs more than pooling a few small regions directly.
        return lax.cond(max_level > 0, pool_with_table, lambda: pool_at_levels(None, tap_count=2))

    return pool_example(features, rows, columns)


@_pool_bins.defjvp
def _compute_pool_jvp(
    return_argmax: bool, primals: tuple[jax.Array, _Bins, _Bins], tangents: tuple[jax.Array, _Bins, _Bins]
) -> tuple[_Maxima, _Maxima]:
    """Gathers the tangent of the feature map at each bin's argmax."""
    features, rows, columns = primals
    maxima, argmax = _pool_bins(features, rows, columns, True)
    flat_tangent = tangents[0].ravel().astype(get_accumulator_dtype(maxima))

    @jax.checkpoint
    def gather_tangent(indices: jax.Array) -> jax.Array:
        return flat_tangent.at[indices].get(mode="fill", fill_value=0, wrap_negative_indices=False)

    # The transposed scatter copies its indices. Chunks keep that copy in the cache.
    chunk_sizes = range(1, _get_chunk_size(argmax.shape) + 1)
    chunk_size = max(size for size in chunk_sizes if len(argmax) % size == 0)
    maxima_tangent = lax.map(gather_tangent, argmax, batch_size=chunk_size).astype(maxima.dtype)
    if return_argmax:
        argmax_tangent = cast(jax.Array, np.zeros(argmax.shape, jax.dtypes.float0))  # only NumPy has float0 arrays
        return [maxima, argmax], [maxima_tangent, argmax_tangent]
    return [maxima], [maxima_tangent]


def _get_chunk_size(output_shape: tuple[int, ...]) -> int:
    """Returns the number of regions per chunk for an `[R, height, width, C]` output."""
    region_count = output_shape[0]
    max_chunk_size = min(_MAX_CHUNK_REGIONS, max(1, _MAX_CHUNK_VALUES // math.prod(output_shape[1:])))
    chunk_count = math.ceil(region_count / max_chunk_size)
    return math.ceil(region_count / chunk_count)


def _count_steps(bins: _Bins, level: jax.Array, tap_count: int) -> jax.Array:
    """Returns, per region, the number of steps of `tap_count` squares of side `2**level` that cover its longest bin."""
    max_bin_size = (bins.stop - bins.start).max(axis=0)
    return lax.div(jnp.maximum(max_bin_size - 1, 0) >> level, np.int32(tap_count)) + 1


def _get_min_bin_size(bins: _Bins) -> jax.Array:
    """Returns, per region, the length of its shortest non-empty bin."""
    return jnp.where(bins.stop > bins.start, bins.stop - bins.start, _INVALID_INDEX).min(axis=0)


def _encode_keys(indices: jax.Array) -> jax.Array:
    """Encodes indices as float32 keys in the same order. Selects on integers compile to mispredicted branches."""
    return lax.bitcast_convert_type(indices + _KEY_OFFSET, jnp.float32)


def _decode_keys(keys: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(keys, jnp.int32) - _KEY_OFFSET


def _select_min_key(key: jax.Array, other_key: jax.Array, is_other_valid: jax.Array) -> jax.Array:
    """Returns the smaller of two keys, ignoring `other_key` unless `is_other_valid`. Infinity means no index."""
    other_key = jnp.where(is_other_valid, other_key, jnp.inf)
    return jnp.where(other_key < key, other_key, key)


def _merge_maxima(a: _Maxima, b: _Maxima) -> _Maxima:
    """Returns the elementwise maximum of `a` and `b`, with its key if they have keys. Ties go to the smaller key."""
    maxima = jnp.maximum(a[0], b[0])
    if len(a) == 1:
        return [maxima]
    key_a = jnp.where(a[0] == maxima, a[1], jnp.inf)
    return [maxima, _select_min_key(key_a, b[1], b[0] == maxima)]


def _build_first_level(features: jax.Array, return_argmax: bool) -> _Maxima:
    """Returns level 0 of the sparse table. Its extra row keeps the shifted slice in `_build_next_level` in bounds."""
    values = jnp.pad(features.reshape(len(features), -1), ((0, 1), (0, 0)))
    if not return_argmax:
        return [values]
    return [values, _encode_keys(jnp.arange(values.size, dtype=jnp.int32)).reshape(values.shape)]


def _build_next_level(level: jax.Array, table: _Maxima, *, channel_count: int) -> _Maxima:
    """Computes level `level + 1` of the sparse table from the `[H + 1, W * C]` arrays of `level`.

    Each entry is the maximum of the square that starts at its cell. Entries of squares that cross the edge of the map
    are meaningless and are never read.
    """
    height = len(table[0]) - 1
    row_size = table[0].shape[1]
    shifted = [lax.dynamic_slice(array.ravel(), [channel_count << level], [height * row_size]) for array in table]
    left_squares = [array[:-1] for array in table]
    right_squares = [array.reshape(height, row_size) for array in shifted]
    rectangles = lax.optimization_barrier(_merge_maxima(left_squares, right_squares))

    def shift_rows(shift: jax.Array | int) -> _Maxima:
        row_indices = jnp.minimum(jnp.arange(height + 1) + shift, height - 1)
        return [gather_rows(array, row_indices) for array in rectangles]

    square_size = 1 << level
    return _merge_maxima(shift_rows(0), shift_rows(square_size))


def _get_square_starts(bins: _Bins, step: jax.Array, level: jax.Array, tap_count: int, cell_count: int) -> jax.Array:
    """Returns the `[tap_count, regions, bins]` first cells of the squares that one step reads along one axis.

    `bins` has shape `[regions, bins]`. A square that would extend past its bin is moved back to end with the bin.
    """
    offsets = (step * tap_count + jnp.arange(tap_count, dtype=jnp.int32)[:, None, None]) << level
    return jnp.clip(jnp.minimum(bins.start + offsets, bins.stop - (1 << level)), 0, cell_count - 1)


def _pool_in_chunks(
    features: jax.Array, rows: _Bins, columns: _Bins, levels: jax.Array | None, *, tap_count: int, return_argmax: bool
) -> _Maxima:
    """Implements `_pool_bins` for one example.

    Args:
        features: An `[H, W, C]` feature map.
        rows: The vertical bins of `R` regions.
        columns: The horizontal bins of `R` regions.
        levels: `[R]` level of the sparse table for each region, or `None` to read `features` directly.
        tap_count: The number of squares that one step reads along each axis.
        return_argmax: Whether to also return the index of each maximum.
    """
    height, width, channel_count = features.shape
    region_count = rows.start.shape[1]
    region_shape = len(rows.start), len(columns.start), channel_count
    output_shape = region_count, *region_shape
    chunk_size = _get_chunk_size(output_shape)
    if levels is None:
        table = []
        levels = jnp.zeros(region_count, jnp.int32)
    else:
        table = _build_first_level(features, return_argmax)
    column_step_counts = _count_steps(columns, levels, tap_count)
    step_counts = _count_steps(rows, levels, tap_count) * column_step_counts
    region_indices = jnp.arange(region_count, dtype=jnp.int32)
    sorted_levels, _, order = lax.sort((levels, step_counts, region_indices), num_keys=2, is_stable=False)
    all_levels = jnp.arange(min(height, width).bit_length())
    level_stops = (sorted_levels <= all_levels[:, None]).sum(axis=1, dtype=jnp.int32)

    def pool_chunk(state: _PoolState) -> _PoolState:
        start, table_level, table, outputs = state
        level = sorted_levels[start]
        if table:
            build_next_level = functools.partial(_build_next_level, channel_count=channel_count)
            table = lax.fori_loop(table_level, level, build_next_level, table)
        # A chunk ends where its level ends. A short chunk repeats its last region.
        stop = jnp.minimum(start + chunk_size, level_stops[level])
        regions = gather_rows(order, jnp.minimum(start + jnp.arange(chunk_size, dtype=jnp.int32), stop - 1))
        chunk_rows, chunk_columns = jax.tree.map(lambda edges: gather_rows(edges.T, regions), (rows, columns))
        steps_per_row = gather_rows(column_step_counts, regions)[:, None]

        def get_tap_cells(step: jax.Array) -> list[jax.Array]:
            row_offsets = _get_square_starts(chunk_rows, lax.div(step, steps_per_row), level, tap_count, height) * width
            column_offsets = _get_square_starts(chunk_columns, lax.rem(step, steps_per_row), level, tap_count, width)
            offset_pairs = itertools.product(*lax.optimization_barrier((row_offsets, column_offsets)))
            return [row[:, :, None] + column[:, None] for row, column in offset_pairs]

        step_count = step_counts[regions[-1]]
        chunk_shape = chunk_size, *region_shape
        results = _reduce_taps(table or [features], get_tap_cells, step_count, chunk_shape, return_argmax)
        has_rows = (chunk_rows.stop > chunk_rows.start)[:, :, None]
        has_columns = (chunk_columns.stop > chunk_columns.start)[:, None]
        is_nonempty = (has_rows & has_columns)[..., None]
        outputs = [
            output.at[regions].set(jnp.where(is_nonempty, result, empty_value))
            for output, result, empty_value in zip(outputs, results, (0, _INVALID_INDEX), strict=False)
        ]
        return _PoolState(stop, level, table, outputs)

    outputs = [jnp.zeros(output_shape, features.dtype)]
    if return_argmax:
        outputs.append(jnp.zeros(output_shape, jnp.int32))
    state = mark_varying_like(_PoolState(np.int32(0), np.int32(0), table, outputs), features, order)
    return lax.while_loop(lambda state: state.pooled_count < region_count, pool_chunk, state).outputs


def _reduce_taps(
    table: _Maxima,
    get_tap_cells: Callable[[jax.Array], list[jax.Array]],
    step_count: jax.Array,
    shape: tuple[int, ...],
    return_argmax: bool,
) -> _Maxima:
    """Returns the maxima of `table` over the cells `get_tap_cells(step)` of all steps, and optionally their indices.

    Two loops with one result each vectorize better than one loop with two.
    """
    channel_count = shape[-1]
    values, *keys = (array.reshape(-1, channel_count) for array in table)

    def update_maxima(step: jax.Array, maxima: jax.Array) -> jax.Array:
        for cells in get_tap_cells(step):
            maxima = jnp.maximum(maxima, gather_rows(values, cells))
        return maxima

    def update_argmax_keys(step: jax.Array, argmax_keys: jax.Array) -> jax.Array:
        for cells in get_tap_cells(step):
            flat_indices = cells[..., None] * channel_count + jnp.arange(channel_count, dtype=jnp.int32)
            tap_keys = gather_rows(keys[0], cells) if keys else _encode_keys(flat_indices)
            argmax_keys = _select_min_key(argmax_keys, tap_keys, gather_rows(values, cells) == maxima)
        return argmax_keys

    min_value = jnp.iinfo(values.dtype).min if jnp.issubdtype(values.dtype, jnp.integer) else -np.inf
    initial_maxima = jnp.full(shape, min_value, values.dtype)
    initial_keys = jnp.full(shape, jnp.inf, jnp.float32)
    initial_maxima, initial_keys = mark_varying_like((initial_maxima, initial_keys), step_count)
    maxima = lax.fori_loop(np.int32(0), step_count, update_maxima, initial_maxima)
    if not return_argmax:
        return [maxima]
    argmax_keys = lax.fori_loop(np.int32(0), step_count, update_argmax_keys, initial_keys)
    return [maxima, _decode_keys(argmax_keys)]
