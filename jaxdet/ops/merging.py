"""OverFeat's greedy box merging (Sermanet et al. 2013)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxdet.ops.arguments import jit_operation, mark_varying_like
from jaxdet.ops.boxes import compute_iou, sanitize_scored_boxes
from jaxdet.ops.indexing import find_first_max, take_rows, top_rows


class Merged(NamedTuple):
    """Merged boxes in descending order of score, padded with zeros.

    Attributes:
        boxes: `[max_outputs, 4]` score-weighted mean of each group's boxes.
        scores: `[max_outputs]` sum of each group's scores, which can exceed 1.
        labels: `[max_outputs]` label of each group, or 0 if no labels were given.
        valid: `[max_outputs]` booleans, false for padding.
    """

    boxes: jax.Array
    scores: jax.Array
    labels: jax.Array
    valid: jax.Array


class _MergeState(NamedTuple):
    """The loop state of `_assign_groups`. Each group is stored at the lowest index of its members.

    Attributes:
        corners: `[4, N]` mean box of each group.
        weights: `[N]` total score of each group, and 0 at indices that hold no group.
        iou_bounds: `[N]` bounds such that the IoU of two groups never exceeds both of their bounds.
        parents: `[N]` index that each box or group was merged into, or the index itself.
        max_bound: The maximum of `iou_bounds`.
        max_bound_index: The first index of `max_bound`.
    """

    corners: jax.Array
    weights: jax.Array
    iou_bounds: jax.Array
    parents: jax.Array
    max_bound: jax.Array
    max_bound_index: jax.Array


@jit_operation("max_outputs")
def greedy_merge(
    boxes: ArrayLike,
    scores: ArrayLike,
    *,
    iou_threshold: ArrayLike = 0.5,
    max_outputs: int,
    labels: ArrayLike | None = None,
    valid: ArrayLike | None = None,
) -> Merged:
    """Repeatedly merges the two boxes with the highest IoU, averaging their coordinates and adding their scores.

    NMS discards overlapping boxes, whereas here they raise the confidence. The paper uses the unweighted mean of a
    pair. This function weights the mean by score, so that a low-score box that joins late does not move a group
    halfway toward it. Memory is linear in the number of boxes, and time is quadratic. The results are differentiable
    in `boxes` and `scores`.

    Args:
        boxes: `[N, 4]` boxes.
        scores: `[N]` probabilities. Rows whose score is not positive and finite are ignored.
        iou_threshold: Two boxes merge if their IoU is above this value. May be traced.
        max_outputs: The maximum number of groups to return.
        labels: `[N]` integers. If given, only boxes with the same label merge.
        valid: `[N]` booleans, false for padding.

    >>> merged = greedy_merge([[0, 0, 10, 10], [2, 0, 12, 10]], [0.75, 0.25], max_outputs=2)
    >>> merged.boxes[0].tolist(), merged.scores.tolist(), merged.valid.tolist()
    ([0.5, 0.0, 10.5, 10.0], [1.0, 0.0], [True, False])
    """
    boxes, scores, labels, valid = sanitize_scored_boxes(boxes, scores, labels, valid)
    labels = jnp.zeros(len(boxes), jnp.int32) if labels is None else labels
    valid &= (scores > 0) & jnp.isfinite(scores)
    scores = jnp.where(valid, scores, 0)
    group_indices = _assign_groups(boxes, scores, jnp.asarray(iou_threshold), labels, valid)
    group_scores = jax.ops.segment_sum(scores, group_indices, len(boxes))
    weights = scores / jnp.where(valid, group_scores[group_indices], 1)
    group_boxes = jax.ops.segment_sum(boxes * weights[:, None], group_indices, len(boxes))
    indices, output_valid = top_rows(group_scores, max_outputs=max_outputs, valid=group_scores > 0)
    return Merged(*take_rows((group_boxes, group_scores, labels), indices), output_valid)


def _assign_groups(
    boxes: jax.Array, scores: jax.Array, iou_threshold: jax.Array, labels: jax.Array, valid: jax.Array
) -> jax.Array:
    """Returns, for each of `[N, 4]` boxes, the lowest index in its group.

    Each iteration compares the group with the highest IoU bound to all others. If its best IoU reaches the bound, no
    pair has a higher IoU and the two groups merge. Otherwise the bound is lowered to that IoU.
    """
    boxes, scores, iou_threshold = lax.stop_gradient((boxes, scores, iou_threshold))
    box_count = len(boxes)
    indices = jnp.arange(box_count, dtype=jnp.int32)
    if not box_count:
        return indices

    def merge_or_lower_bound(state: _MergeState) -> _MergeState:
        corners, weights, iou_bounds, parents, bound, index = state
        box, weight, label = lax.optimization_barrier((corners[:, index], weights[index], labels[index]))
        is_candidate = (weights > 0) & (labels == label) & (indices != index)
        candidate_ious = jnp.where(is_candidate, compute_iou(tuple(box), tuple(corners)), -jnp.inf)
        best_iou, best_index = find_first_max(candidate_ious)
        merged_weight = weight + weights[best_index]
        merged_box = box + (corners[:, best_index] - box) * (weights[best_index] / merged_weight)

        # Without a merge both indices are out of bounds, so the updates at them are dropped.
        merged_index = jnp.where(best_iou >= bound, jnp.minimum(index, best_index), box_count)
        removed_index = jnp.where(best_iou >= bound, jnp.maximum(index, best_index), box_count)
        iou_bounds = iou_bounds.at[index].set(best_iou)
        iou_bounds = iou_bounds.at[merged_index].set(jnp.inf, mode="drop")
        iou_bounds = iou_bounds.at[removed_index].set(-jnp.inf, mode="drop")
        corners = corners.at[:, merged_index].set(merged_box, mode="drop")
        weights = weights.at[merged_index].set(merged_weight, mode="drop")
        weights = weights.at[removed_index].set(0, mode="drop")
        parents = parents.at[removed_index].set(merged_index, mode="drop")
        return _MergeState(corners, weights, iou_bounds, parents, *find_first_max(iou_bounds))

    iou_bounds = jnp.where(valid, jnp.inf, -jnp.inf).astype(jnp.float32)
    state = _MergeState(boxes.T, scores, iou_bounds, indices, *find_first_max(iou_bounds))
    state = mark_varying_like(state, state, labels, iou_threshold)
    state = lax.while_loop(lambda state: state.max_bound > iou_threshold, merge_or_lower_bound, state)
    # Pointer jumping reaches the root of every tree in log2(N) steps.
    return lax.fori_loop(0, box_count.bit_length(), lambda _, parents: parents[parents], state.parents)
