"""Separable resampling with filters whose support grows with the region: antialiased crops and adaptive RoIAlign."""

from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import sequential_vmap
from jax.typing import ArrayLike

from jaxdet.kernels.derivatives import with_derivative_of
from jaxdet.ops.arguments import get_accumulator_dtype, get_interpolation_dtype, mark_varying_like
from jaxdet.ops.roi.interpolation import Taps

# Up to this many multiplications per region, dense matrix products are faster than the loops of the banded method.
_MAX_DENSE_MULTIPLICATIONS = 1 << 21
_DENSE_CHUNK_SIZE = 1 << 21  # intermediate values per chunk of regions
_BAND_SIZE = 1 << 14  # values per band of columns, which must fit in the cache


class AxisFilters(Protocol):
    """A pytree of the filters that resample `R` regions along one axis. The last axis of each leaf is `R`.

    `get_span`, `count_steps` and `get_step_taps` are called on the filters of one region, without that axis.
    """

    @property
    def positions(self) -> jax.Array:
        """The `[outputs, R]` coordinates of the outputs."""

    def build_matrices(self, cell_count: int) -> jax.Array:
        """Returns the weights as dense `[R, outputs, cell_count]` matrices."""

    def get_span(self) -> tuple[jax.Array, jax.Array]:
        """Returns the half-open range of cells that the region reads."""

    def count_steps(self) -> jax.Array:
        """Returns the number of calls of `get_step_taps` that cover all nonzero weights."""

    def get_step_taps(self, step: jax.Array) -> Taps:
        """Returns the `[taps, outputs]` taps of one step. Their indices lie within the span."""

    def normalize_sums(self, weighted_sums: jax.Array, weight_totals: jax.Array) -> jax.Array:
        """Returns the outputs, given the weighted sums over all steps and the totals of their weights."""


def resample_regions(features: jax.Array, rows: AxisFilters, columns: AxisFilters) -> jax.Array:
    """Resamples `R` regions of an `[H, W, C]` feature map to `[R, height, width, C]`.

    On CPU, only the regions of a large map are read. On other platforms, and in derivatives, each region costs a
    matrix product with the entire map.
    """
    leaves, structure = jax.tree.flatten((features, rows, columns))

    def resample_dense(*leaves: jax.Array) -> jax.Array:
        return _resample_dense(*jax.tree.unflatten(structure, leaves))

    def resample_banded(*leaves: jax.Array) -> jax.Array:
        return _resample_banded(*jax.tree.unflatten(structure, leaves))

    if features.size * len(rows.positions) <= _MAX_DENSE_MULTIPLICATIONS:
        return resample_dense(*leaves)
    resample_on_cpu = with_derivative_of(resample_dense, sequential_vmap(resample_banded))
    return lax.platform_dependent(*leaves, cpu=resample_on_cpu, default=resample_dense)


def _resample_dense(features: jax.Array, rows: AxisFilters, columns: AxisFilters) -> jax.Array:
    """Resamples each region with two matrix products, one per axis."""
    height, width, channel_count = features.shape
    flat_features = features.reshape(height, width * channel_count).astype(get_accumulator_dtype(features))

    def resample_region(matrices: tuple[jax.Array, jax.Array]) -> jax.Array:
        row_matrix, column_matrix = matrices
        resampled_rows = jnp.matmul(row_matrix, flat_features, precision="highest").reshape(-1, width, channel_count)
        return jnp.einsum("jw,iwc->ijc", column_matrix, resampled_rows, precision="highest")

    values_per_region = len(rows.positions) * width * channel_count
    chunk_size = max(1, _DENSE_CHUNK_SIZE // max(1, values_per_region))
    matrices = rows.build_matrices(height), columns.build_matrices(width)
    regions = lax.map(jax.checkpoint(resample_region), matrices, batch_size=chunk_size)
    return regions.astype(get_interpolation_dtype(features))


def _resample_banded(features: jax.Array, rows: AxisFilters, columns: AxisFilters) -> jax.Array:
    """Resamples each region vertically, one band of its columns at a time, and then resamples that horizontally."""
    height, width, channel_count = features.shape
    output_height = len(rows.positions)
    column_size = output_height * channel_count
    band_width = min(max(_BAND_SIZE // column_size, 1), width)
    flat_features = features.reshape(height, width * channel_count)

    def resample_region(buffer: jax.Array, filters: tuple[AxisFilters, AxisFilters]) -> tuple[jax.Array, jax.Array]:
        """Resamples one region. Row `x` of `buffer` receives the vertically resampled column `x` of the map."""
        row_filters, column_filters = filters
        start, stop = (index.astype(jnp.int32) for index in column_filters.get_span())

        def resample_band(band_index: jax.Array, buffer: jax.Array) -> jax.Array:
            left = jnp.minimum(start + band_index * band_width, width - band_width)
            band = _resample_first_axis(flat_features, left * channel_count, band_width * channel_count, row_filters)
            band = band.reshape(output_height, band_width, channel_count).swapaxes(0, 1)
            return lax.dynamic_update_slice_in_dim(buffer, band.reshape(band_width, -1), left, 0)

        band_count = -((start - stop) // band_width)
        buffer = lax.fori_loop(np.int32(0), band_count, resample_band, buffer)
        region = _resample_first_axis(buffer, np.int32(0), column_size, column_filters)
        region = region.reshape(-1, output_height, channel_count).swapaxes(0, 1)
        return buffer, region.astype(get_interpolation_dtype(features))

    buffer = jnp.zeros((width, column_size), get_accumulator_dtype(features))
    filters_by_region = jax.tree.map(jnp.transpose, (rows, columns))
    buffer = mark_varying_like(buffer, features, filters_by_region)
    _, regions = lax.scan(resample_region, buffer, filters_by_region)
    return regions


def _resample_first_axis(table: jax.Array, left: ArrayLike, length: int, filters: AxisFilters) -> jax.Array:
    """Resamples `table[:, left : left + length]` to `[outputs, length]` with the filters of one region."""
    dimensions = lax.GatherDimensionNumbers(offset_dims=(1,), collapsed_slice_dims=(0,), start_index_map=(0, 1))
    output_count = len(filters.positions)
    dtype = get_accumulator_dtype(table)

    def accumulate_step(step: jax.Array, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        weighted_sums, weight_totals = state
        indices, weights = filters.get_step_taps(step)
        slice_starts = jnp.stack([indices, jnp.full_like(indices, left)], -1)
        slice_starts, weights = lax.optimization_barrier((slice_starts, weights))
        for tap_starts, tap_weights in zip(slice_starts, weights, strict=True):
            values = lax.gather(table, tap_starts, dimensions, (1, length), mode="promise_in_bounds")
            weighted_sums += values.astype(dtype) * tap_weights[:, None]
        return weighted_sums, weight_totals + weights.sum(axis=0)

    state = jnp.zeros((output_count, length), dtype), jnp.zeros(output_count, jnp.float32)
    state = mark_varying_like(state, table, filters)
    step_count = filters.count_steps().astype(jnp.int32)
    weighted_sums, weight_totals = lax.fori_loop(np.int32(0), step_count, accumulate_step, state)
    return filters.normalize_sums(weighted_sums, weight_totals[:, None])
