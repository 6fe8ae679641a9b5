"""Box geometry. Boxes are `[x1, y1, x2, y2]` in continuous pixels, and all arithmetic is float32."""

from collections.abc import Sequence
from typing import Literal, get_args

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxdet.errors import InputError
from jaxdet.ops.arguments import as_boxes, as_column, as_mask, jit_operation

BoxFormat = Literal["xyxy", "xywh", "cxcywh", "yxyx"]

type Corners = Sequence[jax.Array]
"""x1, y1, x2 and y2 as four arrays. Loops over pairs of boxes vectorize on this layout, but not on `[N, 4]`."""

_MAX_COORDINATE = 1e18  # areas overflow float32 with larger coordinates


@jit_operation("source", "target")
def box_convert(boxes: ArrayLike, source: BoxFormat, target: BoxFormat) -> jax.Array:
    """Converts `[..., 4]` boxes from the `source` format to the `target` format.

    The formats are `"xyxy"` (corners, used by every other operation), `"xywh"` (top-left corner and size, as in
    COCO), `"cxcywh"` (center and size, as in YOLO) and `"yxyx"` (corners with the row first, as in TensorFlow).

    >>> box_convert([10, 20, 30, 60], "xyxy", "cxcywh").tolist()
    [20.0, 40.0, 20.0, 40.0]
    """
    for name in (source, target):
        if name not in get_args(BoxFormat):
            raise InputError(f"unknown box format {name!r}; the formats are {', '.join(get_args(BoxFormat))}")
    boxes = as_boxes(boxes)
    if source == target:
        return boxes
    first_pair = boxes[..., :2]
    second_pair = boxes[..., 2:]
    top_left, bottom_right = {
        "xyxy": (first_pair, second_pair),
        "xywh": (first_pair, first_pair + second_pair),
        "cxcywh": (first_pair - second_pair / 2, first_pair + second_pair / 2),
        "yxyx": (first_pair[..., ::-1], second_pair[..., ::-1]),
    }[source]
    target_pairs = {
        "xyxy": (top_left, bottom_right),
        "xywh": (top_left, bottom_right - top_left),
        "cxcywh": ((top_left + bottom_right) / 2, bottom_right - top_left),
        "yxyx": (top_left[..., ::-1], bottom_right[..., ::-1]),
    }[target]
    return jnp.concatenate(target_pairs, axis=-1)


@jit_operation()
def box_area(boxes: ArrayLike) -> jax.Array:
    """Computes the `[...]` areas of `[..., 4]` boxes. An inverted box has area 0.

    >>> box_area([[0, 0, 10, 5], [8, 8, 2, 2]]).tolist()
    [50.0, 0.0]
    """
    return compute_area(split_corners(as_boxes(boxes)))


@jit_operation()
def clip_boxes(boxes: ArrayLike, size: ArrayLike | tuple[ArrayLike, ArrayLike]) -> jax.Array:
    """Clips `[..., 4]` boxes to an image of `size`, an int or `(height, width)`, which may be traced.

    >>> clip_boxes([-5, 10, 120, 90], (80, 100)).tolist()
    [0.0, 10.0, 100.0, 80.0]
    """
    image_size = jnp.asarray(size, jnp.float32)
    if image_size.shape not in ((), (2,)):
        raise InputError(f"size must be an int or (height, width), not an array of shape {list(image_size.shape)}")
    boxes = as_boxes(boxes)
    upper_bounds = jnp.tile(jnp.broadcast_to(image_size, 2)[::-1], 2)
    # `jnp.clip` would halve the gradient of a coordinate that lies exactly on the edge.
    return jnp.where(boxes < 0, 0, jnp.where(boxes > upper_bounds, upper_bounds, boxes))


@jit_operation()
def nonempty_boxes(boxes: ArrayLike, *, min_size: ArrayLike = 0.0) -> jax.Array:
    """Returns a `[...]` mask of the `[..., 4]` boxes whose sides are both finite, positive and at least `min_size`.

    >>> nonempty_boxes([[0, 0, 2, 2], [0, 0, 9, 1], [3, 3, 3, 3]], min_size=2).tolist()
    [True, False, False]
    """
    boxes = as_boxes(boxes)
    sides = boxes[..., 2:] - boxes[..., :2]
    return ((sides > 0) & (sides >= min_size)).all(axis=-1) & is_finite_box(boxes)


@jit_operation("paired")
def box_iou(
    a: ArrayLike,
    b: ArrayLike,
    *,
    valid_a: ArrayLike | None = None,
    valid_b: ArrayLike | None = None,
    paired: bool = False,
) -> jax.Array:
    """Computes the intersection over union (IoU) of every box in `a` with every box in `b`.

    An empty, inverted, masked or non-finite box has IoU 0 with every box, itself included, and finite gradients.

    Args:
        a: `[N, 4]` boxes.
        b: `[M, 4]` boxes.
        valid_a: `[N]` booleans, false for padding.
        valid_b: `[M]` booleans, false for padding.
        paired: Whether to compare only `a[i]` with `b[i]`, as a loss does.

    Returns:
        `[N, M]` float32 in [0, 1], or `[N]` if `paired`.

    >>> box_iou([[0, 0, 10, 10]], [[0, 0, 10, 5], [20, 20, 30, 30]]).tolist()
    [[0.5, 0.0]]
    """
    corners_a, corners_b, _ = _make_box_pairs(a, b, valid_a, valid_b, paired)
    return compute_iou(corners_a, corners_b)


@jit_operation("paired")
def generalized_box_iou(
    a: ArrayLike,
    b: ArrayLike,
    *,
    valid_a: ArrayLike | None = None,
    valid_b: ArrayLike | None = None,
    paired: bool = False,
) -> jax.Array:
    """Computes the generalized IoU (Rezatofighi et al. 2019), which lies in [-1, 1].

    It is the IoU minus the fraction of the enclosing box that neither box covers. The arguments and shapes are those
    of `box_iou`. A pair with a masked or non-finite box gives 0.

    >>> generalized_box_iou([[0, 0, 1, 1]], [[3, 0, 4, 1]]).tolist()
    [[-0.5]]
    """
    corners_a, corners_b, valid = _make_box_pairs(a, b, valid_a, valid_b, paired)
    enclosing_area = _compute_enclosing_area(corners_a, corners_b)
    union_area = compute_area(corners_a) + compute_area(corners_b) - compute_intersection_area(corners_a, corners_b)
    iou = compute_iou(corners_a, corners_b)
    uncovered_fraction = _divide_areas(enclosing_area - union_area, enclosing_area)
    return jnp.where(valid, iou - uncovered_fraction, 0)


def split_corners(boxes: jax.Array) -> Corners:
    """Splits `[..., 4]` boxes into four `[...]` coordinate arrays."""
    return jnp.unstack(boxes, axis=-1)


def is_finite_box(boxes: jax.Array) -> jax.Array:
    """Returns a `[...]` mask of the `[..., 4]` boxes whose coordinates are all below 1e18 in magnitude."""
    return (jnp.abs(boxes) < _MAX_COORDINATE).all(axis=-1)


def sanitize_boxes(boxes: ArrayLike, valid: ArrayLike | None, name: str = "boxes") -> tuple[jax.Array, jax.Array]:
    """Returns `[N, 4]` boxes with masked and non-finite rows set to zero, and a mask of the other rows."""
    boxes = as_boxes(boxes, name, ndim=2)
    valid = as_mask(valid, f"the validity mask of {name}", len(boxes)) & is_finite_box(boxes)
    return jnp.where(valid[:, None], boxes, 0), valid


def sanitize_scored_boxes(
    boxes: ArrayLike, scores: ArrayLike, labels: ArrayLike | None, valid: ArrayLike | None
) -> tuple[jax.Array, jax.Array, jax.Array | None, jax.Array]:
    """Applies `sanitize_boxes`, validates `scores` and `labels`, and also masks rows whose score is NaN.

    Returns:
        The boxes, float32 scores that are 0 in masked rows, the labels, and the mask.
    """
    boxes, valid = sanitize_boxes(boxes, valid)
    scores = as_column(scores, "scores", len(boxes)).astype(jnp.float32)
    labels = None if labels is None else as_column(labels, "labels", len(boxes))
    valid &= ~jnp.isnan(scores)
    return boxes, jnp.where(valid, scores, 0), labels, valid


def compute_area(corners: Corners) -> jax.Array:
    """Computes the areas of boxes. An inverted box has area 0."""
    x1, y1, x2, y2 = corners
    return jax.nn.relu(x2 - x1) * jax.nn.relu(y2 - y1)


def compute_iou(a: Corners, b: Corners) -> jax.Array:
    """Computes the elementwise IoU of boxes that broadcast against each other."""
    intersection_area = compute_intersection_area(a, b)
    return _divide_areas(intersection_area, compute_area(a) + compute_area(b) - intersection_area)


def compute_intersection_area(a: Corners, b: Corners) -> jax.Array:
    """Computes the elementwise intersection areas of boxes that broadcast against each other."""
    top_left = map(jnp.maximum, a[:2], b[:2])
    bottom_right = map(jnp.minimum, a[2:], b[2:])
    return compute_area([*top_left, *bottom_right])


def _compute_enclosing_area(a: Corners, b: Corners) -> jax.Array:
    top_left = map(jnp.minimum, a[:2], b[:2])
    bottom_right = map(jnp.maximum, a[2:], b[2:])
    return compute_area([*top_left, *bottom_right])


def _divide_areas(numerator: jax.Array, denominator: jax.Array) -> jax.Array:
    """Divides two areas. 0 / 0 gives 0 with a finite gradient."""
    return numerator / jnp.where(denominator > 0, denominator, 1)


def _make_box_pairs(
    a: ArrayLike, b: ArrayLike, valid_a: ArrayLike | None, valid_b: ArrayLike | None, paired: bool
) -> tuple[Corners, Corners, jax.Array]:
    """Returns the corners of `a` and `b`, which broadcast to `[N, M]` or `[N]` if `paired`, and the pairs' mask."""
    a, valid_a = sanitize_boxes(a, valid_a, "a")
    b, valid_b = sanitize_boxes(b, valid_b, "b")
    if not paired:
        a = a[:, None]
        valid_a = valid_a[:, None]
    elif len(a) != len(b):
        raise InputError(f"paired=True requires the same number of boxes in a and b, not {len(a)} and {len(b)}")
    return split_corners(a), split_corners(b), valid_a & valid_b
