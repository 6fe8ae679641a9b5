"""Gathering rows and columns by static indices, with slices instead of a gather wherever the indices allow."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxdet.windows.indexing.value_numbering import PAD

_MAX_SLICES_PER_AXIS = 3


def gather_patches(data: jax.Array, rows: np.ndarray, cols: np.ndarray, fill_value: ArrayLike = 0) -> jax.Array:
    """Returns `out[i, j, y, x] = data[rows[i, y], cols[j, x]]`, or `fill_value` where either index is `PAD`."""
    row_runs = _split_into_runs(rows.ravel())
    column_runs = _split_into_runs(cols.ravel())
    if row_runs and column_runs:
        for axis, runs in enumerate((row_runs, column_runs)):
            data = lax.concatenate([_slice_run(data, axis, run, fill_value) for run in runs], axis)
        # The trailing dimensions are merged during the transpose, because long contiguous lines copy fastest.
        lines = data.reshape(*rows.shape, len(cols), -1 if data.size else 0).swapaxes(1, 2)
        return lines.reshape(len(rows), len(cols), rows.shape[1], cols.shape[1], *data.shape[2:])
    if _is_contiguous(rows) and _is_contiguous(cols):
        corners = jnp.stack(jnp.meshgrid(rows[:, 0], cols[:, 0], indexing="ij"), axis=-1)
        dimension_numbers = lax.GatherDimensionNumbers(
            offset_dims=tuple(range(2, 2 + data.ndim)), collapsed_slice_dims=(), start_index_map=(0, 1)
        )
        patch_shape = (rows.shape[1], cols.shape[1], *data.shape[2:])
        return lax.gather(data, corners, dimension_numbers, patch_shape, mode="promise_in_bounds")
    row_offsets = np.where(rows == PAD, PAD, rows * data.shape[1])
    return gather_by_offsets(data.reshape(-1, *data.shape[2:]), row_offsets, cols, fill_value)


def gather_by_offsets(
    data: jax.Array, row_offsets: np.ndarray, column_offsets: np.ndarray, fill_value: ArrayLike = 0
) -> jax.Array:
    """Returns `out[i, j, y, x] = data[row_offsets[i, y] + column_offsets[j, x]]`, or `fill_value` for a `PAD`."""
    rows = jnp.asarray(row_offsets, jnp.int32)[:, None, :, None]
    cols = jnp.asarray(column_offsets, jnp.int32)[None, :, None, :]
    indices = jnp.maximum(rows, 0) + jnp.maximum(cols, 0)
    gathered = data.at[indices.ravel()].get(mode="promise_in_bounds", wrap_negative_indices=False)
    if min(row_offsets.min(), column_offsets.min()) == PAD:
        valid = ((rows != PAD) & (cols != PAD)).reshape(-1, *[1] * (data.ndim - 1))
        gathered = jnp.where(valid, gathered, jnp.asarray(fill_value, data.dtype))
    return gathered.reshape(*indices.shape, *data.shape[1:])


def gather_positions(data: jax.Array, rows: np.ndarray, cols: np.ndarray, fill_value: ArrayLike = 0) -> jax.Array:
    """Returns `out[i, j] = data[rows[i], cols[j]]`, or `fill_value` where either index is `PAD`."""
    return lax.squeeze(gather_patches(data, rows.reshape(-1, 1), cols.reshape(-1, 1), fill_value), (2, 3))


def _is_contiguous(indices: np.ndarray) -> bool:
    """Returns whether each row of `indices` is a range of at least two consecutive indices, without padding."""
    return bool(indices.shape[1] > 1 and indices.min() >= 0 and (np.diff(indices) == 1).all())


def _split_into_runs(indices: np.ndarray) -> list[np.ndarray]:
    """Splits `indices` into increasing arithmetic progressions and runs of `PAD`. Returns `[]` if too many."""
    runs: list[np.ndarray] = []
    while len(indices):
        if len(runs) == _MAX_SLICES_PER_AXIS:
            return []
        step = 0 if indices[0] == PAD else _get_step(indices)
        mismatches = indices != indices[0] + step * np.arange(len(indices))
        run_length = mismatches.argmax() if mismatches.any() else len(indices)
        runs.append(indices[:run_length])
        indices = indices[run_length:]
    return runs


def _get_step(indices: np.ndarray) -> int:
    """Returns the difference between the first two indices, or 1 if there is no positive difference."""
    return max(int(indices[1] - indices[0]), 1) if len(indices) > 1 else 1


def _slice_run(data: jax.Array, axis: int, run: np.ndarray, fill_value: ArrayLike) -> jax.Array:
    if run[0] == PAD:
        return jnp.full_like(data, fill_value, shape=(*data.shape[:axis], len(run), *data.shape[axis + 1 :]))
    if len(run) == data.shape[axis]:
        return data
    return lax.slice_in_dim(data, int(run[0]), int(run[-1]) + 1, _get_step(run), axis)
