"""Matching anchors or proposals to ground-truth objects, and sampling them for a loss."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxdet.errors import InputError
from jaxdet.ops.arguments import as_column, as_mask, jit_operation
from jaxdet.ops.boxes import box_iou, sanitize_boxes
from jaxdet.ops.indexing import pad_rows, take_rows, top_rows
from jaxdet.validation import as_count


class Matches(NamedTuple):
    """The assignment of each candidate. A candidate that is neither positive nor negative is excluded from the loss.

    Attributes:
        indices: `[N]` int32 index of the object matched to each positive candidate, and -1 for the others.
        iou: `[N]` highest IoU of each candidate with an object.
        positive: `[N]` booleans, true for candidates that are trained to predict their object.
        negative: `[N]` booleans, true for candidates that are trained as background.
    """

    indices: jax.Array
    iou: jax.Array
    positive: jax.Array
    negative: jax.Array


class Samples(NamedTuple):
    """Sampled rows: positives first, then negatives, then padding.

    Attributes:
        indices: `[count]` int32 row indices, -1 for padding.
        positive: `[count]` booleans, true for positives.
        valid: `[count]` booleans, false for padding.
    """

    indices: jax.Array
    positive: jax.Array
    valid: jax.Array


@jit_operation("keep_best")
def match_boxes(
    candidates: ArrayLike,
    objects: ArrayLike,
    *,
    positive_iou: ArrayLike,
    negative_iou: ArrayLike | None = None,
    keep_best: bool = False,
    valid: ArrayLike | None = None,
    valid_objects: ArrayLike | None = None,
    ignored_objects: ArrayLike | None = None,
) -> Matches:
    """Matches each candidate to the object with which it has the highest IoU. Ties go to the lower index.

    This is torchvision's `Matcher`, except that a candidate must overlap an object to be positive. So an object that
    is masked, empty or disjoint from every candidate is not matched, and in an image without objects all candidates
    are negative.

    Args:
        candidates: `[N, 4]` anchors or proposals.
        objects: `[M, 4]` ground-truth boxes.
        positive_iou: A candidate is positive if its highest IoU is at least this value.
        negative_iou: A candidate is negative if its highest IoU is below this value. Defaults to `positive_iou`.
        keep_best: Whether each object's best candidates, ties included, are positive regardless of their IoU, as in a
            region proposal network. Each of them still matches the object with which it has the highest IoU.
        valid: `[N]` booleans. Masked and non-finite candidates are neither positive nor negative.
        valid_objects: `[M]` booleans, false for padding.
        ignored_objects: `[M]` booleans, true for crowds and difficult objects. These are not matched, and a candidate
            whose IoU with one of them is at least `negative_iou` is not negative.

    >>> candidates = [[0, 0, 10, 10], [0, 0, 10, 5], [20, 20, 30, 30]]
    >>> matches = match_boxes(candidates, [[0, 0, 10, 10]], positive_iou=0.7, negative_iou=0.3)
    >>> matches.indices.tolist(), matches.negative.tolist()
    ([0, -1, -1], [False, False, True])
    """
    candidates, valid = sanitize_boxes(candidates, valid, "candidates")
    objects, _ = sanitize_boxes(objects, valid_objects, "objects")
    object_count = len(objects)
    negative_iou = positive_iou if negative_iou is None else negative_iou
    # The barrier makes XLA compute the IoUs once, so that each maximum compares equal to the element it came from.
    ious = lax.optimization_barrier(lax.stop_gradient(box_iou(objects, candidates)))
    negative = valid & (ious.max(axis=0, initial=0) < negative_iou)
    if ignored_objects is not None:
        ignored = as_mask(ignored_objects, "ignored_objects", object_count)
        ious = jnp.where(ignored[:, None], 0, ious)
    best_iou = ious.max(axis=0, initial=0)
    positive = (best_iou >= positive_iou) & (best_iou > 0)
    if keep_best:
        is_best_for_object = ious == ious.max(axis=1, initial=0, keepdims=True)
        positive |= (is_best_for_object & (ious > 0)).any(axis=0)
    object_indices = jnp.arange(object_count, dtype=jnp.int32)[:, None]
    best_indices = jnp.where(ious == best_iou, object_indices, object_count).min(axis=0, initial=object_count)
    return Matches(jnp.where(positive, best_indices, -1), best_iou, positive, negative & ~positive)


@jit_operation("count", "positive_fraction")
def sample_balanced(
    key: jax.Array, positive: ArrayLike, negative: ArrayLike, *, count: int, positive_fraction: float
) -> Samples:
    """Samples `count` rows uniformly without replacement: positives up to `positive_fraction`, and then negatives.

    Args:
        key: A random key.
        positive: `[N]` booleans, true for positive rows.
        negative: `[N]` booleans, true for negative rows. A row that is both counts as positive.
        count: The number of rows to sample. If there are too few negatives, the remainder is padding.
        positive_fraction: At most `int(count * positive_fraction)` rows are positive, so a box loss needs only that
            many leading rows.

    >>> positive = jnp.arange(100) < 50
    >>> sample_balanced(jax.random.key(0), positive, ~positive, count=4, positive_fraction=0.25).positive.tolist()
    [True, False, False, False]
    """
    count = as_count(count, "count")
    if not 0 <= positive_fraction <= 1:
        raise InputError(f"positive_fraction must be between 0 and 1, not {positive_fraction!r}")
    positive = as_column(positive, "positive", jnp.size(positive)).astype(bool)
    negative = as_mask(negative, "negative", len(positive)) & ~positive
    random_priorities = jax.random.uniform(key, positive.shape, jnp.float32)
    max_positive_count = int(count * positive_fraction)
    positive_indices, positive_valid = top_rows(random_priorities, max_outputs=max_positive_count, valid=positive)
    negative_indices, _ = top_rows(random_priorities, max_outputs=count, valid=negative)
    # The index into `negative_indices` of each output row. It is below 0 in the rows that hold positives.
    negative_ranks = jnp.arange(count) - positive_valid.sum()
    indices = jnp.where(
        negative_ranks < 0, pad_rows(positive_indices, count, -1), take_rows(negative_indices, negative_ranks)
    )
    return Samples(indices, negative_ranks < 0, indices >= 0)
