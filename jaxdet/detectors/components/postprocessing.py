"""Selecting an image's detections from scored boxes: score threshold, top-k and class-wise NMS."""

import jax
import jax.numpy as jnp

from jaxdet import ops
from jaxdet.detectors.settings import Settings
from jaxdet.structures import Array, Predictions

_CANDIDATES_PER_DETECTION = 10
_MIN_BOX_SIZE = 1e-2  # pixels


def best_candidates(
    logits: jax.Array, valid: Array, settings: Settings, *, every: bool = False
) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array]:
    """Selects the `10 * settings.max_detections` (row, class) pairs with the highest softmax scores.

    Args:
        logits: The `[N, K + 1]` class logits, with background last.
        valid: `[N]` booleans, false for rows that must not be selected.
        settings: The detector's settings, which provide `max_detections` and `min_score`.
        every: Whether to select all pairs that score above `min_score` instead.

    Returns:
        The row indices, labels and scores of the pairs, and a mask that is true where the row is `valid` and the score
        exceeds `min_score`.
    """
    scores = jax.nn.softmax(logits)[:, :-1]
    row_count, class_count = scores.shape
    eligible = valid[:, None] & (scores > settings.min_score)
    if every:
        # A row's scores sum to at most 1, which bounds how many of them can exceed `min_score`.
        max_pairs_per_row = int(1 / max(settings.min_score, 1 / class_count)) + 1
        pair_count = row_count * max_pairs_per_row
    else:
        pair_count = _CANDIDATES_PER_DETECTION * settings.max_detections
    pair_indices, pair_valid = ops.top_rows(
        scores.ravel(), max_outputs=min(scores.size, pair_count), valid=eligible.ravel()
    )
    row_indices, labels = jnp.divmod(jnp.maximum(pair_indices, 0), class_count)
    return row_indices, labels, ops.take_rows(scores.ravel(), pair_indices), pair_valid


def suppress(candidates: Predictions, size: jax.Array, settings: Settings) -> Predictions:
    """Clips the boxes to the image's `(height, width)` `size`, drops the empty ones, and applies class-wise NMS."""
    boxes = ops.clip_boxes(candidates.boxes, size)
    indices, valid = ops.nms(
        boxes,
        candidates.scores,
        labels=candidates.labels,
        valid=candidates.valid & ops.nonempty_boxes(boxes, min_size=_MIN_BOX_SIZE),
        iou_threshold=settings.nms_iou,
        max_outputs=settings.max_detections,
    )
    boxes, scores, labels = ops.take_rows((boxes, candidates.scores, candidates.labels), indices)
    return Predictions(boxes, scores, labels, valid)
