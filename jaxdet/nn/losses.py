"""Per-row losses and their masked reduction."""

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike


def masked_mean(values: jax.Array, mask: jax.Array, *, denominator_mask: jax.Array | None = None) -> jax.Array:
    """Returns the sum of the `[N]` values where `mask` is true, divided by the sum of `denominator_mask`.

    `denominator_mask` defaults to `mask`. If no row is selected, the result is 0 and its gradient is finite.
    """
    total = jnp.where(mask, values, 0).sum()
    row_count = (mask if denominator_mask is None else denominator_mask).sum()
    return total / jnp.maximum(row_count, 1)


def make_class_targets(labels: jax.Array, confidence: ArrayLike, class_count: int) -> jax.Array:
    """Returns `[N, K + 1]` probabilities: `confidence` for each label, and the rest for background, which is last.

    A positive confidence in a label outside `0..K-1` gives NaN, because traced code cannot raise an error.

    >>> make_class_targets(jnp.array([1, 0, 2]), jnp.array([0.75, 0, 1]), 2).tolist()
    [[0.0, 0.75, 0.25], [0.0, 0.0, 1.0], [nan, nan, nan]]
    """
    probabilities = jnp.broadcast_to(confidence, labels.shape)[:, None]
    class_indices = jnp.arange(class_count + 1)
    is_background = class_indices == class_count
    targets = jnp.where(is_background, 1 - probabilities, probabilities * (class_indices == labels[:, None]))
    is_out_of_range = (labels < 0) | (labels >= class_count)
    return jnp.where((probabilities > 0) & is_out_of_range[:, None], jnp.nan, targets)


def cross_entropy(logits: jax.Array, labels: jax.Array, confidence: ArrayLike = 1.0) -> jax.Array:
    """Computes the `[N]` softmax cross entropy of `[N, K + 1]` logits against `make_class_targets`.

    >>> cross_entropy(jnp.log(jnp.array([[0.5, 0.25, 0.25]])), jnp.array([0])).tolist() == [jnp.log(2)]
    True
    """
    targets = make_class_targets(labels, confidence, logits.shape[1] - 1)
    return optax.softmax_cross_entropy(logits, targets)


def smooth_l1(deltas: jax.Array, targets: jax.Array, beta: float = 1 / 9) -> jax.Array:
    """Computes the smooth L1 loss, summed over the last axis: quadratic for errors below `beta`, and linear above.

    Each term equals `optax.huber_loss(deltas, targets, delta=beta) / beta` up to rounding.

    >>> smooth_l1(jnp.array([0.5, 3.0]), jnp.zeros(2), beta=1).item()
    2.625
    """
    error = jnp.abs(deltas - targets)
    return jnp.where(error < beta, 0.5 * error**2 / beta, error - 0.5 * beta).sum(axis=-1)
