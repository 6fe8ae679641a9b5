"""Selecting and gathering the rows of padded arrays. An index of -1 is padding."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxdet.errors import InputError
from jaxdet.ops.arguments import as_mask, jit_operation
from jaxdet.validation import as_count

_MAX_EXACT_FLOAT32_INTEGER = 2**24


@jit_operation(pytree_names=("arrays",))
def take_rows[Tree](arrays: Tree, indices: ArrayLike) -> Tree:
    """Returns the rows at `indices` of an array, or of each array in a pytree, with zeros where the index is -1.

    Plain indexing would return the last row for -1.

    >>> take_rows(jnp.array([7, 8, 9]), [2, 0, -1]).tolist()
    [9, 7, 0]
    """

    def take_leaf_rows(array: jax.Array) -> jax.Array:
        if not array.ndim:
            raise InputError("take_rows requires arrays with rows, not scalars or a list of numbers")
        if not len(array):
            array = pad_rows(array, 1, 0)
        return array.at[indices].get(mode="fill", fill_value=0, wrap_negative_indices=False)

    return jax.tree.map(take_leaf_rows, arrays)


@jit_operation("max_outputs")
def top_rows(scores: ArrayLike, *, max_outputs: int, valid: ArrayLike | None = None) -> tuple[jax.Array, jax.Array]:
    """Selects the rows with the highest scores, excluding masked rows and NaN scores.

    Args:
        scores: `[N]` scores, compared as float32.
        max_outputs: The maximum number of rows to select.
        valid: `[N]` booleans, false for padding.

    Returns:
        `[max_outputs]` int32 indices in descending order of score and padded with -1, and `[max_outputs]` booleans
        that are false for the padding. Of equal scores, the lower index comes first.

    >>> top_rows([0.2, 0.9, 0.5], max_outputs=4, valid=[True, False, True])[0].tolist()
    [2, 0, -1, -1]
    """
    max_outputs = as_count(max_outputs, "max_outputs", minimum=0)
    scores = lax.stop_gradient(jnp.asarray(scores, jnp.float32))
    if scores.ndim != 1:
        raise InputError(f"scores must have shape [N] (use jax.vmap for a batch), not {list(scores.shape)}")
    valid = as_mask(valid, "valid", len(scores)) & ~jnp.isnan(scores)
    top_scores, indices = select_top_k(make_sort_keys(scores, valid), min(max_outputs, len(scores)))
    indices = pad_rows(jnp.where(top_scores > -jnp.inf, indices, -1), max_outputs, -1)
    return indices, indices >= 0


def select_top_k(values: jax.Array, k: int) -> tuple[jax.Array, jax.Array]:
    """Applies `lax.top_k` behind barriers. If XLA:CPU can merge it with its consumers, it becomes a full sort."""
    top_values, indices = lax.top_k(values, k)
    # A single barrier around both results aborts the compiler of jaxlib 0.11.2 under `shard_map`.
    return lax.optimization_barrier(top_values), lax.optimization_barrier(indices)


def find_first_max(values: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the maximum of `[N]` floats and its first index, several times faster than `argmax` on CPU."""
    values = lax.optimization_barrier(values)
    maximum = values.max()
    # XLA:CPU reduces floats much faster than integers.
    index_dtype = np.float32 if len(values) <= _MAX_EXACT_FLOAT32_INTEGER else np.int32
    indices = np.arange(len(values), dtype=index_dtype)
    maximum_indices = jnp.where(values == maximum, lax.optimization_barrier(indices), len(values) - 1)
    return maximum, maximum_indices.min().astype(jnp.int32)


def make_sort_keys(scores: jax.Array, valid: jax.Array) -> jax.Array:
    """Returns keys for `select_top_k` that are -inf exactly where `valid` is false.

    -0.0 becomes 0.0, because `lax.top_k` would rank it lower.
    """
    keys = jnp.where(scores == 0, 0, jnp.maximum(scores, jnp.finfo(scores.dtype).min))
    return jnp.where(valid, keys, -jnp.inf)


def gather_rows(table: jax.Array, indices: jax.Array) -> jax.Array:
    """Returns the rows of `table` at `indices`, which must be non-negative and in bounds."""
    return table.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)


def pad_rows(array: jax.Array, length: int, value: int) -> jax.Array:
    """Appends rows of `value` to `array` until it has `length` rows."""
    padding = [(0, length - len(array))] + [(0, 0)] * (array.ndim - 1)
    return jnp.pad(array, padding, constant_values=value)
