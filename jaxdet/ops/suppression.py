"""Non-maximum suppression (NMS) and Soft-NMS on fixed shapes."""

import functools
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxdet.errors import InputError
from jaxdet.ops.arguments import jit_operation, mark_varying_like
from jaxdet.ops.bitmask_nms import BoxColumns, run_bitmask_nms
from jaxdet.ops.boxes import compute_iou, sanitize_scored_boxes, split_corners
from jaxdet.ops.indexing import find_first_max, gather_rows, make_sort_keys, pad_rows, select_top_k
from jaxdet.validation import as_count

_TILE_SIZE = 24  # boxes per iteration of NMS on a CPU

type _ArrayPair = tuple[jax.Array, jax.Array]


class _NmsState(NamedTuple):
    """The loop state of `_run_tiled_nms`.

    Attributes:
        remaining_scores: `[N]` sort keys, -inf for boxes that are masked, processed or suppressed.
        indices: `[max_outputs + tile_size]` indices of the selected boxes, padded with -1.
        selected_count: The number of boxes selected so far.
        should_continue: Whether boxes may remain and fewer than `max_outputs` are selected.
    """

    remaining_scores: jax.Array
    indices: jax.Array
    selected_count: jax.Array
    should_continue: jax.Array | bool


@jit_operation("max_outputs")
def nms(
    boxes: ArrayLike,
    scores: ArrayLike,
    *,
    iou_threshold: ArrayLike = 0.5,
    max_outputs: int,
    labels: ArrayLike | None = None,
    valid: ArrayLike | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Applies greedy non-maximum suppression.

    Boxes are visited in descending order of score, the lower index first among equal scores. A box is selected unless
    its IoU with a selected box is above `iou_threshold`. Masked rows, non-finite boxes and NaN scores are never
    selected and suppress nothing. Memory is linear in the number of boxes, and the loop stops once `max_outputs`
    boxes are selected.

    Args:
        boxes: `[N, 4]` boxes.
        scores: `[N]` scores, compared as float32.
        iou_threshold: A box is suppressed by an IoU above this value, not by one equal to it. May be traced.
        max_outputs: The maximum number of boxes to select.
        labels: `[N]` integers. If given, only boxes with the same label suppress each other.
        valid: `[N]` booleans, false for padding.

    Returns:
        `[max_outputs]` int32 indices into `boxes`, in descending order of score and padded with -1, and
        `[max_outputs]` booleans that are false for the padding. `take_rows` gathers such indices.

    >>> boxes = [[0, 0, 10, 10], [3, 0, 13, 10], [6, 0, 16, 10]]
    >>> indices, valid = nms(boxes, [0.9, 0.8, 0.7], iou_threshold=0.5, max_outputs=3)
    >>> indices.tolist(), valid.tolist()
    ([0, 2, -1], [True, True, False])
    """
    max_outputs = as_count(max_outputs, "max_outputs", minimum=0)
    boxes, scores, labels, valid = sanitize_scored_boxes(boxes, scores, labels, valid)
    if not len(boxes) or not max_outputs:
        return jnp.full(max_outputs, -1, jnp.int32), jnp.zeros(max_outputs, bool)
    boxes, scores, threshold = lax.stop_gradient((boxes, scores, jnp.asarray(iou_threshold, jnp.float32)))
    box_columns = list(split_corners(boxes))
    if labels is not None:
        box_columns.append(labels)
    find_overlaps = functools.partial(_find_overlaps, iou_threshold=threshold)
    indices = lax.platform_dependent(
        box_columns,
        make_sort_keys(scores, valid),
        cpu=functools.partial(_run_tiled_nms, iou_threshold=threshold, max_outputs=max_outputs),
        default=functools.partial(run_bitmask_nms, find_overlaps=find_overlaps, max_outputs=max_outputs),
    )
    return indices, indices >= 0


def _run_tiled_nms(
    box_columns: BoxColumns, sort_keys: jax.Array, iou_threshold: jax.Array, max_outputs: int
) -> jax.Array:
    """Returns the `[max_outputs]` indices that NMS selects on a CPU, without sorting all boxes.

    Each iteration takes a tile of the highest-scoring remaining boxes, applies NMS within the tile, and then
    suppresses all remaining boxes that overlap a box selected from the tile.
    """
    tile_size = min(_TILE_SIZE, len(sort_keys))

    def suppress_sequentially(remaining_scores: jax.Array, selected: BoxColumns, count: jax.Array) -> jax.Array:
        """Applies the first `count` boxes of `selected` one at a time, in passes that XLA:CPU vectorizes."""

        def suppress_by_box(index: jax.Array, remaining_scores: jax.Array) -> jax.Array:
            box = lax.optimization_barrier([gather_rows(column, index) for column in selected])
            return jnp.where(_find_overlaps(box, box_columns, iou_threshold), -jnp.inf, remaining_scores)

        return lax.fori_loop(jnp.int32(0), count, suppress_by_box, remaining_scores)

    def process_tile(state: _NmsState) -> _NmsState:
        tile_scores, tile_indices = select_top_k(state.remaining_scores, tile_size)
        # Without the barrier, XLA fuses these gathers into the loops over pairs, which then do not vectorize.
        tile = lax.optimization_barrier([gather_rows(column, tile_indices) for column in box_columns])
        overlaps = _find_overlaps(tile, [column[:, None] for column in tile], iou_threshold)
        is_selected = _select_within_tile(overlaps, tile_scores > -jnp.inf)
        is_selected, order = select_top_k(is_selected, tile_size)  # moves the selected boxes to the front
        count = is_selected.sum().astype(jnp.int32)
        new_indices = jnp.where(is_selected > 0, gather_rows(tile_indices, order), -1)
        indices = lax.dynamic_update_slice(state.indices, new_indices, [state.selected_count])
        should_continue = (tile_scores[-1] > -jnp.inf) & (state.selected_count + count < max_outputs)
        remaining_scores = suppress_sequentially(
            state.remaining_scores.at[tile_indices].set(-jnp.inf),
            [gather_rows(column, order) for column in tile],
            jnp.where(should_continue, count, 0),
        )
        return _NmsState(remaining_scores, indices, state.selected_count + count, should_continue)

    state = _NmsState(sort_keys, jnp.full(max_outputs + tile_size, -1, jnp.int32), jnp.int32(0), True)
    state = mark_varying_like(state, state, box_columns, iou_threshold)
    state = lax.while_loop(lambda state: state.should_continue, process_tile, state)
    return state.indices[:max_outputs]


def _find_overlaps(a: BoxColumns, b: BoxColumns, iou_threshold: jax.Array) -> jax.Array:
    """Returns whether broadcast pairs of boxes have an IoU above `iou_threshold` and, with labels, the same label."""
    overlaps = compute_iou(a[:4], b[:4]) > iou_threshold
    has_labels = len(a) > 4
    return overlaps & (a[4] == b[4]) if has_labels else overlaps


def _select_within_tile(overlaps: jax.Array, valid: jax.Array) -> jax.Array:
    """Applies greedy NMS to `T` boxes that are in descending order of score.

    The result is the unique fixed point of "select each valid box that no earlier selected box overlaps". Each
    iteration makes the result final for at least one more box.

    Args:
        overlaps: `[T, T]` booleans, true where the box of the column would suppress the box of the row.
        valid: `[T]` booleans, false for padding.

    Returns:
        `[T]` float32, 1 for selected boxes and 0 for the others.
    """
    overlaps_with_earlier = (overlaps & np.tri(len(valid), k=-1, dtype=bool)).astype(jnp.float32)

    def update_selection(state: tuple[jax.Array, ArrayLike]) -> tuple[jax.Array, ArrayLike]:
        previous_selection, _ = state
        selection = (valid & (overlaps_with_earlier @ previous_selection == 0)).astype(jnp.float32)
        has_changed = (selection != previous_selection).any()
        return selection, has_changed

    state: tuple[jax.Array, ArrayLike] = valid.astype(jnp.float32), True
    state = mark_varying_like(state, valid, overlaps_with_earlier)
    selection, _ = lax.while_loop(lambda state: state[1], update_selection, state)
    return selection


@jit_operation("max_outputs", "decay")
def soft_nms(
    boxes: ArrayLike,
    scores: ArrayLike,
    *,
    max_outputs: int,
    decay: Literal["gaussian", "linear"] = "gaussian",
    sigma: ArrayLike = 0.5,
    iou_threshold: ArrayLike = 0.3,
    score_threshold: ArrayLike = 0.001,
    labels: ArrayLike | None = None,
    valid: ArrayLike | None = None,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Applies Soft-NMS (Bodla et al. 2017): each selected box lowers the scores of the boxes that it overlaps.

    Ties, masked rows and padding are handled as in `nms`. The new scores are differentiable in `scores` and `boxes`.

    Args:
        boxes: `[N, 4]` boxes.
        scores: `[N]` probabilities, not logits.
        max_outputs: The maximum number of boxes to select.
        decay: `"gaussian"` multiplies a score by `exp(-IoU**2 / sigma)`. `"linear"` multiplies it by `1 - IoU`,
            where the IoU is above `iou_threshold`.
        sigma: The width of the Gaussian decay.
        iou_threshold: The IoU above which the linear decay applies.
        score_threshold: Boxes whose score is, or decays, below this value are dropped.
        labels: `[N]` integers. If given, a box lowers only the scores of boxes with the same label.
        valid: `[N]` booleans, false for padding.

    Returns:
        `[max_outputs]` indices into `boxes` in descending order of new score, the new scores (0 for padding), and
        booleans that are false for padding.

    >>> indices, scores, valid = soft_nms([[0, 0, 10, 10], [0, 0, 10, 5]], [1.0, 0.5], max_outputs=3, decay="linear")
    >>> indices.tolist(), scores.tolist()
    ([0, 1, -1], [1.0, 0.25, 0.0])
    """
    if decay not in ("gaussian", "linear"):
        raise InputError(f"decay must be 'gaussian' or 'linear', not {decay!r}")
    max_outputs = as_count(max_outputs, "max_outputs", minimum=0)
    boxes, scores, labels, valid = sanitize_scored_boxes(boxes, scores, labels, valid)
    if not len(boxes):
        return jnp.full(max_outputs, -1, jnp.int32), jnp.zeros(max_outputs, jnp.float32), jnp.zeros(max_outputs, bool)
    corners = split_corners(boxes)

    def select_next_box(state: _ArrayPair, _: None) -> tuple[_ArrayPair, _ArrayPair]:
        scores, is_remaining = state
        is_remaining &= scores >= score_threshold
        _max_score, index = find_first_max(make_sort_keys(lax.stop_gradient(scores), is_remaining))
        box = lax.optimization_barrier([column[index] for column in corners])
        ious = compute_iou(box, corners)
        if labels is not None:
            ious = jnp.where(labels == labels[index], ious, 0)
        if decay == "gaussian":
            factors = jnp.exp(-jnp.square(ious) / sigma)
        else:
            factors = jnp.where(ious > iou_threshold, 1 - ious, 1)
        selected_index = jnp.where(is_remaining[index], index, -1)
        selected_score = jnp.where(is_remaining[index], scores[index], 0)
        next_state = scores * factors.astype(jnp.float32), is_remaining.at[index].set(False)
        return next_state, (selected_index, selected_score)

    state = mark_varying_like((scores, valid), scores, labels, sigma, iou_threshold, score_threshold)
    _, (indices, new_scores) = lax.scan(select_next_box, state, length=min(max_outputs, len(boxes)))
    indices = pad_rows(indices, max_outputs, -1)
    return indices, pad_rows(new_scores, max_outputs, 0), indices >= 0
