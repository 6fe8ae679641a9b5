"""Greedy NMS for accelerators: one sort, large tiles and a bit-packed overlap matrix.

XLA:GPU copies the predicate of each `while_loop` iteration to the host, so this algorithm does redundant parallel work
to minimize the number of iterations. The public `nms` and its CPU algorithm are in `suppression.py`.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdet.kernels.geometry import ceil_divide
from jaxdet.ops.arguments import mark_varying_like
from jaxdet.ops.indexing import gather_rows, pad_rows

_WORD_BITS = 32
_MIN_TILE_SIZE = 1024
_MAX_TILE_SIZE = 4096
_UNROLLED_PASS_COUNT = 8  # clustered detections reach the fixed point in 5 or 6 passes

type BoxColumns = list[jax.Array]
"""x1, y1, x2 and y2 as four arrays, followed by the labels if suppression is per class."""

type OverlapFunction = Callable[[BoxColumns, BoxColumns], jax.Array]
"""Returns whether the boxes of each broadcast pair suppress each other."""


class _State(NamedTuple):
    """The loop state of `run_bitmask_nms`.

    Attributes:
        tile_index: The index of the next tile.
        indices: `[max_outputs]` indices of the selected boxes, padded with -1.
        selected_count: The number of boxes selected so far. The last tile may take it past `max_outputs`.
    """

    tile_index: jax.Array
    indices: jax.Array
    selected_count: jax.Array


def run_bitmask_nms(
    box_columns: BoxColumns, sort_keys: jax.Array, *, find_overlaps: OverlapFunction, max_outputs: int
) -> jax.Array:
    """Returns the `[max_outputs]` indices that NMS selects, padded with -1.

    The boxes are sorted by descending `sort_keys`, which are -inf for masked rows, and processed in tiles. A tile is
    first suppressed by the boxes selected from earlier tiles, and then by its own boxes.
    """
    box_count = len(sort_keys)
    tile_size = min(box_count, max(4 * max_outputs, _MIN_TILE_SIZE), _MAX_TILE_SIZE)
    tile_size += -tile_size % _WORD_BITS
    tile_count = ceil_divide(box_count, tile_size)
    order = jnp.argsort(-sort_keys, stable=True, dtype=jnp.int32)
    tiles = pad_rows(order, tile_count * tile_size, 0).reshape(tile_count, tile_size)
    valid_count = (sort_keys > -jnp.inf).sum(dtype=jnp.int32)

    def gather_boxes(indices: jax.Array) -> BoxColumns:
        # The barrier keeps XLA from repeating the gathers for every pair of boxes.
        return lax.optimization_barrier([gather_rows(column, indices) for column in box_columns])

    def process_tile(state: _State) -> _State:
        tile_indices = tiles[state.tile_index]
        tile = gather_boxes(tile_indices)
        is_candidate = state.tile_index * tile_size + jnp.arange(tile_size) < valid_count
        if tile_count > 1:
            selected_indices = state.indices[:box_count]
            selected = gather_boxes(jnp.maximum(selected_indices, 0))
            overlaps = find_overlaps([column[:, None] for column in tile], selected)
            is_candidate &= ~(overlaps & (selected_indices >= 0)).any(axis=1)
        is_selected = _select_within_tile(tile, is_candidate, find_overlaps)
        counts = state.selected_count + jnp.cumsum(is_selected, dtype=jnp.int32)
        output_rows = jnp.where(is_selected, counts - 1, max_outputs)
        indices = state.indices.at[output_rows].set(tile_indices, mode="drop")
        return _State(state.tile_index + 1, indices, counts[-1])

    def should_continue(state: _State) -> jax.Array:
        return (state.tile_index * tile_size < valid_count) & (state.selected_count < max_outputs)

    state = _State(jnp.int32(0), jnp.full(max_outputs, -1, jnp.int32), jnp.int32(0))
    if tile_count == 1:
        return process_tile(state).indices
    state = mark_varying_like(state, sort_keys, find_overlaps(box_columns, box_columns))
    return lax.while_loop(should_continue, process_tile, state).indices


def _select_within_tile(tile: BoxColumns, is_candidate: jax.Array, find_overlaps: OverlapFunction) -> jax.Array:
    """Returns which of `T` sorted boxes greedy NMS selects among those where `is_candidate` is true.

    The result is the unique fixed point of "select each candidate that no earlier selected box overlaps".
    """
    ranks = jnp.arange(len(is_candidate))
    overlaps = find_overlaps([column[:, None] for column in tile], tile) & (ranks < ranks[:, None])
    overlap_words = _pack_bits(overlaps)

    def update_selection(_: jax.Array, selections: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        selection = selections[1]
        is_suppressed = ((overlap_words & _pack_bits(selection)) != 0).any(axis=1)
        return selection, is_candidate & ~is_suppressed

    def run_passes(selections: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        return lax.fori_loop(0, _UNROLLED_PASS_COUNT, update_selection, selections, unroll=True)

    def has_changed(selections: tuple[jax.Array, jax.Array]) -> jax.Array:
        return (selections[0] != selections[1]).any()

    selections = mark_varying_like((is_candidate, is_candidate), overlap_words)
    return lax.while_loop(has_changed, run_passes, run_passes(selections))[1]


def _pack_bits(bits: jax.Array) -> jax.Array:
    """Packs `[..., T]` booleans into `[..., T / 32]` uint32 words, and materializes them."""
    bit_values = np.uint32(1) << np.arange(_WORD_BITS, dtype=np.uint32)
    planes = bits.reshape(*bits.shape[:-1], _WORD_BITS, -1)
    words = jnp.where(planes, bit_values[:, None], 0).sum(axis=-2, dtype=jnp.uint32)
    return lax.optimization_barrier(words)
