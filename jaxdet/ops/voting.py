"""Box voting: object boxes from the overlapping windows of a sweep."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxdet.ops.arguments import as_column, jit_operation
from jaxdet.ops.boxes import compute_area, compute_intersection_area, compute_iou, sanitize_boxes, split_corners
from jaxdet.ops.indexing import select_top_k
from jaxdet.validation import as_count

_MAX_CANDIDATES = 512
_REFINEMENT_STEPS = 5
_CENTER_IOU_THRESHOLD = 0.1
_SUPPRESSION_OVERLAP = 0.1  # intersection over the smaller area

type _ArrayPair = tuple[jax.Array, jax.Array]


@jit_operation("max_outputs")
def vote_boxes(
    boxes: ArrayLike,
    scores: ArrayLike,
    *,
    max_outputs: int,
    iou_threshold: ArrayLike = 0.5,
    valid: ArrayLike | None = None,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Finds objects among the scored windows of a sweep, computing each box from the windows that overlap it.

    A classifier's scores saturate, so its top window is often a part of the object or a false positive. The voters of
    a box are the windows whose IoU with it is above `iou_threshold`. Each iteration finds one object:

    1. A window's vote is its squared score times its side length, because small windows often cover only a part of
       an object. Among the 512 windows with the largest votes, the one with the largest sum of its voters' votes is
       selected. Ties go to the window with the larger vote, and then to the lower index.
    2. The box is refined five times. It takes the mean size of its voters, and the mean center of all windows with
       an IoU above 0.1, which extend beyond a plateau of equal scores. Both means are weighted by the squared scores.
       The box's score is the unweighted mean score of its voters, so pass all windows: low scores lower that mean.
    3. Each window whose intersection with the box exceeds a tenth of the smaller of their areas is suppressed: its
       score is 0 in later iterations.

    Args:
        boxes: `[N, 4]` windows, of any number of sizes.
        scores: `[N]` probabilities. Windows with a NaN score or zero area are ignored.
        max_outputs: The number of iterations, and so the maximum number of boxes.
        iou_threshold: The IoU above which two windows are assumed to cover the same object.
        valid: `[N]` booleans, false for padding.

    Returns:
        `[max_outputs, 4]` boxes, `[max_outputs]` mean scores in descending order, and `[max_outputs]` booleans that
        are false for padding, whose boxes and scores are 0.

    Example:
        >>> windows = [[0, 0, 10, 10], [2, 0, 12, 10], [50, 0, 60, 10], [52, 0, 62, 10]]
        >>> boxes, scores, _ = vote_boxes(windows, [0.75, 0.75, 1.0, 0.0], max_outputs=2)
        >>> boxes.round().tolist(), scores.tolist()
        ([[1.0, 0.0, 11.0, 10.0], [50.0, 0.0, 60.0, 10.0]], [0.75, 0.5])
    """
    max_outputs = as_count(max_outputs, "max_outputs", minimum=0)
    windows, valid = sanitize_boxes(boxes, valid)
    window_count = len(windows)
    scores = as_column(scores, "scores", window_count).astype(jnp.float32)
    windows, scores = lax.stop_gradient((windows, scores))
    if not window_count:
        return jnp.zeros((max_outputs, 4)), jnp.zeros(max_outputs), jnp.zeros(max_outputs, bool)
    window_corners = split_corners(windows)
    window_areas = compute_area(window_corners)
    valid &= jnp.isfinite(scores) & (window_areas > 0)

    def find_voters(box: jax.Array, threshold: ArrayLike = iou_threshold) -> jax.Array:
        return valid & (compute_iou(split_corners(box), window_corners) > threshold)

    def select_window(weights: jax.Array) -> jax.Array:
        """Returns the index of the window whose voters have the largest total vote."""
        votes = weights * jnp.sqrt(window_areas)
        candidate_votes, candidate_indices = select_top_k(votes, min(_MAX_CANDIDATES, window_count))
        total_votes = lax.map(lambda box: votes.sum(where=find_voters(box)), windows[candidate_indices])
        return candidate_indices[jnp.where(candidate_votes > 0, total_votes, -1).argmax()]

    def refine_window(index: jax.Array, weights: jax.Array) -> _ArrayPair:
        """Returns the refined box of the window at `index`, and the mask of its voters."""

        def update_box(_: int, state: _ArrayPair) -> _ArrayPair:
            box, previous_voters = state
            voters = find_voters(box)
            center, _half_size = _compute_mean_box(windows, weights, find_voters(box, _CENTER_IOU_THRESHOLD))
            _center, half_size = _compute_mean_box(windows, weights, voters)
            new_box = jnp.concatenate([center - half_size, center + half_size])
            is_finite = jnp.isfinite(new_box).all()  # false if the voters' weights are all 0
            return jnp.where(is_finite, new_box, box), jnp.where(is_finite, voters, previous_voters)

        return lax.fori_loop(0, _REFINEMENT_STEPS, update_box, (windows[index], jnp.arange(window_count) == index))

    def select_next_box(scores: jax.Array, _: None) -> tuple[jax.Array, _ArrayPair]:
        # Dividing by the maximum first keeps the squares of tiny scores from underflowing.
        weights = (scores / jnp.where(scores.any(), scores.max(), 1)) ** 2
        box, voters = refine_window(select_window(weights), weights)
        box_corners = split_corners(box)
        intersection_areas = compute_intersection_area(box_corners, window_corners)
        smaller_areas = jnp.minimum(compute_area(box_corners), window_areas)
        is_suppressed = voters | (intersection_areas > _SUPPRESSION_OVERLAP * smaller_areas)
        mean_score = scores.mean(where=voters)
        return jnp.where(is_suppressed, 0, scores), (jnp.where(mean_score > 0, box, 0), mean_score)

    initial_scores = jnp.where(valid, scores.clip(0), 0)
    _, (voted_boxes, mean_scores) = lax.scan(select_next_box, initial_scores, length=max_outputs)
    order = jnp.argsort(-mean_scores, stable=True)
    return voted_boxes[order], mean_scores[order], mean_scores[order] > 0


def _compute_mean_box(boxes: jax.Array, weights: jax.Array, mask: jax.Array) -> _ArrayPair:
    """Returns the center and half the size of the weighted mean of the `[N, 4]` boxes where `mask` is true."""
    weights = jnp.where(mask, weights, 0)
    top_left, bottom_right = (weights[:, None] * boxes).sum(axis=0).reshape(2, 2) / weights.sum()
    return (top_left + bottom_right) / 2, (bottom_right - top_left) / 2
