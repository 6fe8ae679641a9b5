"""Separable interpolation with a fixed number of taps per output, for RoIAlign and plain bilinear crops."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero

from jaxdet.ops.arguments import get_accumulator_dtype, get_interpolation_dtype
from jaxdet.ops.indexing import gather_rows

# Values scattered per iteration of the CPU gradient. XLA:CPU materializes them first, so they must fit in the cache.
_SCATTER_CHUNK_SIZE = 1 << 17


class Taps(NamedTuple):
    """The interpolation taps of `R` regions along one axis.

    Attributes:
        indices: `[taps, outputs, R]` indices of the cells that each output reads.
        weights: `[taps, outputs, R]` weights of those cells.
    """

    indices: jax.Array
    weights: jax.Array


def interpolate_regions(table: jax.Array, rows: Taps, columns: Taps) -> jax.Array:
    """Computes `[R, height, width, C]` weighted sums of a `[cells, C]` table at `rows.indices + columns.indices`."""
    # The barrier keeps XLA from recomputing the taps for every output.
    rows, columns = lax.optimization_barrier((rows, columns))
    output = _interpolate_with_custom_jvp(table.astype(get_accumulator_dtype(table)), rows, columns)
    return output.astype(get_interpolation_dtype(table))


def _interpolate_fused(table: jax.Array, rows: Taps, columns: Taps) -> jax.Array:
    """Interpolates with one gather per pair of taps. XLA fuses the gathers into a single pass over the output."""
    column_taps = [
        (indices.T[:, None], weights.T[:, None, :, None])
        for indices, weights in zip(columns.indices, columns.weights, strict=True)
    ]
    row_terms = []
    for row_indices, row_weights in zip(rows.indices, rows.weights, strict=True):
        row_weights = row_weights.T[..., None, None]
        column_terms = (
            gather_rows(table, row_indices.T[..., None] + column_indices) * column_weights
            for column_indices, column_weights in column_taps
        )
        row_terms.append(row_weights * sum(column_terms))
    return sum(row_terms[1:], row_terms[0])


def _interpolate_in_chunks(table: jax.Array, rows: Taps, columns: Taps) -> jax.Array:
    """Interpolates in a loop with one gather per chunk of regions, whose transpose scatters into one accumulator."""

    @jax.checkpoint
    def interpolate_region(taps: tuple[Taps, Taps]) -> jax.Array:
        row_taps, column_taps = taps  # each `[outputs, taps]`
        indices = row_taps.indices[:, None, :, None] + column_taps.indices[:, None, :]
        weights = row_taps.weights[:, None, :, None] * column_taps.weights[:, None, :]
        return (gather_rows(table, indices) * weights[..., None]).sum(axis=(2, 3))

    region_count = rows.indices.shape[-1]
    values_per_region = rows.indices[..., 0].size * columns.indices[..., 0].size * table.shape[1]
    chunk_size = min(region_count, max(1, _SCATTER_CHUNK_SIZE // max(1, values_per_region)))
    padding = (0, -region_count % chunk_size), (0, 0), (0, 0)
    taps = jax.tree.map(lambda leaf: jnp.pad(leaf.T, padding), (rows, columns))
    return lax.map(interpolate_region, taps, batch_size=chunk_size)[:region_count]


_interpolate_with_custom_jvp = jax.custom_jvp(_interpolate_fused)


def _compute_interpolation_jvp(
    primals: tuple[jax.Array, Taps, Taps], tangents: tuple[jax.Array, Taps, Taps]
) -> tuple[jax.Array, jax.Array]:
    """Applies the product rule to the table and both sets of weights, skipping symbolic zeros."""
    table, rows, columns = primals
    table_tangent, row_tangents, column_tangents = tangents
    output = _interpolate_with_custom_jvp(table, rows, columns)
    terms = []
    if not isinstance(table_tangent, SymbolicZero):
        terms.append(
            lax.platform_dependent(table_tangent, rows, columns, cpu=_interpolate_in_chunks, default=_interpolate_fused)
        )
    if not isinstance(row_tangents.weights, SymbolicZero):
        terms.append(_interpolate_fused(table, rows._replace(weights=row_tangents.weights), columns))
    if not isinstance(column_tangents.weights, SymbolicZero):
        terms.append(_interpolate_fused(table, rows, columns._replace(weights=column_tangents.weights)))
    output_tangent = sum(terms[1:], terms[0]) if terms else jnp.zeros_like(output)
    return output, output_tangent


_interpolate_with_custom_jvp.defjvp(_compute_interpolation_jvp, symbolic_zeros=True)
