"""Box coding: boxes as deltas from anchors or proposals, the regression targets of the R-CNN family."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxdet.errors import InputError
from jaxdet.ops.arguments import as_boxes, jit_operation
from jaxdet.ops.boxes import is_finite_box, nonempty_boxes

_MAX_LOG_SCALE = math.log(1000 / 16)


@jit_operation("weights")
def encode_boxes(
    boxes: ArrayLike, anchors: ArrayLike, *, weights: Sequence[float] = (1, 1, 1, 1), valid: ArrayLike | None = None
) -> jax.Array:
    """Computes the `[..., 4]` deltas `[dx, dy, dw, dh]` that transform `anchors` into `boxes`.

    `dx` and `dy` are the offset of the center divided by the anchor's size. `dw` and `dh` are the logarithms of the
    size ratios. A pair that is masked, or has an empty or non-finite box, gives zeros and finite gradients.

    Args:
        boxes: `[..., 4]` target boxes.
        anchors: `[..., 4]` anchors or proposals, which broadcast against `boxes`.
        weights: Factors for the four deltas. Faster R-CNN uses 1 for anchors and (10, 10, 5, 5) for proposals.
        valid: Booleans for the leading axes, false for padding.

    >>> encode_boxes([5, 0, 15, 10], [0, 0, 10, 10], weights=(10, 10, 5, 5)).tolist()
    [5.0, 0.0, 0.0, 0.0]
    """
    boxes, anchors, mask = _broadcast_with_anchors(as_boxes(boxes), "boxes", anchors, valid)
    mask &= (nonempty_boxes(boxes) & nonempty_boxes(anchors))[..., None]
    unit_box = jnp.array([0, 0, 1, 1], jnp.float32)
    center, size = _get_center_and_size(jnp.where(mask, boxes, unit_box))
    anchor_center, anchor_size = _get_center_and_size(jnp.where(mask, anchors, unit_box))
    center_deltas = (center - anchor_center) / anchor_size
    size_deltas = jnp.log(size / anchor_size)
    return jnp.concatenate([center_deltas, size_deltas], axis=-1) * _as_weights(weights)


@jit_operation("weights")
def decode_boxes(
    deltas: ArrayLike,
    anchors: ArrayLike,
    *,
    weights: Sequence[float] = (1, 1, 1, 1),
    max_log_scale: ArrayLike = _MAX_LOG_SCALE,
    valid: ArrayLike | None = None,
) -> jax.Array:
    """Applies `deltas` to `anchors` and returns `[..., 4]` boxes. This is the inverse of `encode_boxes`.

    Masked rows and non-finite anchors give zeros and finite gradients. NaN deltas in other rows give NaN.

    Args:
        deltas: `[..., 4]` deltas. For per-class `[R, K, 4]` deltas, pass `proposals[:, None]` as `anchors`.
        anchors: `[..., 4]` anchors or proposals, which broadcast against `deltas`.
        weights: The factors that were passed to `encode_boxes`.
        max_log_scale: The upper bound on `dw` and `dh`, which keeps `exp` finite. The default is torchvision's,
            log(1000 / 16).
        valid: Booleans for the leading axes, false for padding.

    >>> decode_boxes([5, 0, 0, 0], [0, 0, 10, 10], weights=(10, 10, 5, 5)).tolist()
    [5.0, 0.0, 15.0, 10.0]
    """
    deltas, anchors, mask = _broadcast_with_anchors(as_boxes(deltas, "deltas"), "deltas", anchors, valid)
    mask &= is_finite_box(anchors)[..., None]
    deltas = jnp.where(mask, deltas, 0) / _as_weights(weights)
    anchor_center, anchor_size = _get_center_and_size(jnp.where(mask, anchors, 0))
    center = anchor_center + deltas[..., :2] * anchor_size
    log_scale = jnp.minimum(deltas[..., 2:], max_log_scale)
    half_size = jnp.exp(log_scale) * anchor_size / 2
    return jnp.concatenate([center - half_size, center + half_size], axis=-1)


def _get_center_and_size(boxes: jax.Array) -> tuple[jax.Array, jax.Array]:
    size = boxes[..., 2:] - boxes[..., :2]
    return boxes[..., :2] + size / 2, size


def _as_weights(weights: Sequence[float]) -> jax.Array:
    if not isinstance(weights, tuple) or len(weights) != 4 or not all(weight > 0 for weight in weights):
        raise InputError(f"weights must be four positive numbers, not {weights!r}")
    return jnp.asarray(weights, jnp.float32)


def _broadcast_with_anchors(
    values: jax.Array, name: str, anchors: ArrayLike, valid: ArrayLike | None
) -> Sequence[jax.Array]:
    """Broadcasts `values`, `anchors` and `valid` to one shape `[..., 4]`. The axes of `valid` are the leading ones."""
    anchors = as_boxes(anchors, "anchors")
    mask = jnp.asarray(True if valid is None else valid, bool)
    trailing_axis_count = max(1, max(values.ndim, anchors.ndim) - mask.ndim)
    expanded_mask = mask.reshape(mask.shape + (1,) * trailing_axis_count)
    try:
        return jnp.broadcast_arrays(values, anchors, expanded_mask)
    except ValueError:
        shapes = f"{name} {list(values.shape)}, anchors {list(anchors.shape)}"
        if valid is not None:
            shapes += f", valid {list(mask.shape)}"
        raise InputError(f"these shapes do not broadcast: {shapes}") from None
