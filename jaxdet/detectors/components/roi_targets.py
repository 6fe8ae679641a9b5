"""The RoI stage of the R-CNN family: sampling training regions, their losses, and decoding detections."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxdet import ops
from jaxdet.detectors.components.losses import (
    BoxLoss,
    ClassificationLoss,
    compute_delta_loss,
    reduce_box_loss,
    reduce_classification_loss,
)
from jaxdet.detectors.components.postprocessing import best_candidates, suppress
from jaxdet.detectors.settings import RegionSettings
from jaxdet.errors import InputError
from jaxdet.nn.losses import make_class_targets
from jaxdet.structures import Array, Objects, Predictions, Proposals

DELTA_WEIGHTS = (10, 10, 5, 5)
_POSITIVE_IOU = 0.5
_MAX_JITTER = 0.3  # the maximum shift of a box coordinate, as a fraction of the box's side


class Regions(NamedTuple):
    """`R` sampled regions and their training targets.

    Attributes:
        boxes: The `[R, 4]` regions, in pixels.
        labels: The `[R]` class of each positive region.
        deltas: The `[R, 4]` offsets from each positive region to its ground-truth box.
        positive: `[R]` booleans. Valid regions that are not positive are background.
        valid: `[R]` booleans, false for padding.
    """

    boxes: jax.Array
    labels: jax.Array
    deltas: jax.Array
    positive: jax.Array
    valid: jax.Array


def match_objects(
    boxes: jax.Array,
    objects: Objects,
    *,
    valid: jax.Array,
    positive_iou: float,
    negative_iou: float | None = None,
    keep_best: bool = False,
) -> ops.Matches:
    """Matches `[N, 4]` boxes to padded ground truth. The keyword arguments are those of `ops.match_boxes`."""
    _validate_objects(objects)
    return ops.match_boxes(
        boxes,
        objects.boxes,
        positive_iou=positive_iou,
        negative_iou=negative_iou,
        keep_best=keep_best,
        valid=valid,
        valid_objects=objects.valid,
        ignored_objects=objects.ignored,
    )


def sample_ground_truth_boxes(key: jax.Array, objects: Objects, count: int) -> tuple[Array, jax.Array]:
    """Samples `count` ground-truth boxes with replacement, with equal probability for each class that is present.

    Returns:
        The `[count, 4]` boxes, and a `[count]` mask that is false if there is no valid object that is not ignored.
    """
    _validate_objects(objects)
    eligible = jnp.logical_and(objects.valid, jnp.logical_not(objects.ignored))
    if not len(eligible):
        return jnp.zeros((count, 4)), jnp.zeros(count, bool)
    same_class_counts = (jnp.equal(objects.labels[:, None], objects.labels) & eligible).sum(axis=1)
    logits = jnp.where(eligible, -jnp.log(same_class_counts), -jnp.inf)
    indices = jax.random.categorical(key, logits, shape=(count,))
    boxes = ops.take_rows(objects.boxes, jnp.where(eligible[indices], indices, -1))
    return boxes, eligible[indices]


def sample_regions(
    key: jax.Array, proposals: Proposals, objects: Objects, size: jax.Array, settings: RegionSettings
) -> Regions:
    """Samples `settings.regions` training regions from `proposals`. A region is positive at IoU >= 0.5.

    Jittered copies of the ground-truth boxes are added to the proposals, so that objects that no proposal covers still
    contribute to the loss. The copies are clipped to the image's `(height, width)` `size`.
    """
    object_key, jitter_key, sampling_key = jax.random.split(key, 3)
    object_boxes, object_valid = sample_ground_truth_boxes(object_key, objects, max(settings.regions // 2, 1))
    max_shifts = jnp.tile(object_boxes[:, 2:] - object_boxes[:, :2], 2) * _MAX_JITTER
    shifts = max_shifts * jax.random.uniform(jitter_key, object_boxes.shape, minval=-1)
    jittered_boxes = ops.clip_boxes(object_boxes + shifts, size)

    boxes = jnp.concatenate([proposals.boxes, jittered_boxes])
    valid = jnp.concatenate([proposals.valid, object_valid]) & ops.nonempty_boxes(boxes)
    matches = match_objects(boxes, objects, positive_iou=_POSITIVE_IOU, valid=valid)
    samples = ops.sample_balanced(
        sampling_key,
        matches.positive,
        matches.negative,
        count=settings.regions,
        positive_fraction=settings.positive_fraction,
    )

    boxes, matched_indices = ops.take_rows((boxes, matches.indices), samples.indices)
    object_indices = jnp.where(samples.positive, matched_indices, -1)
    target_boxes, labels = ops.take_rows((objects.boxes, jnp.asarray(objects.labels)), object_indices)
    deltas = ops.encode_boxes(target_boxes, boxes, weights=DELTA_WEIGHTS, valid=samples.positive)
    return Regions(boxes, labels, deltas, samples.positive, samples.valid)


def region_losses(
    logits: jax.Array,
    deltas: jax.Array,
    regions: Regions,
    *,
    class_loss: ClassificationLoss = optax.softmax_cross_entropy,
    box_loss: BoxLoss = compute_delta_loss,
) -> dict[str, jax.Array]:
    """Computes the loss terms "class" and "box". Each is a sum over regions, divided by the number of valid regions.

    Args:
        logits: The `[R, K + 1]` class logits, with background last.
        deltas: The `[R, K, 4]` class-wise box offsets. Only those of a positive region's target class contribute.
        regions: The sampled regions and their targets.
        class_loss: A function with the signature of `RegionLosses.class_loss`.
        box_loss: A function with the signature of `RegionLosses.box_loss`.

    Example:
        >>> mask = jnp.array([True])
        >>> regions = Regions(jnp.array([[0.0, 0, 9, 9]]), jnp.array([0]), jnp.ones((1, 4)), mask, mask)
        >>> terms = region_losses(jnp.zeros((1, 2)), jnp.ones((1, 1, 4)), regions)
        >>> round(terms["class"].item(), 3), terms["box"].item()
        (0.693, 0.0)
    """
    class_count = deltas.shape[1]
    is_target_class = regions.labels[:, None] == jnp.arange(class_count)
    target_class_deltas = jnp.where(is_target_class[..., None], deltas, 0).sum(axis=1)
    class_targets = make_class_targets(regions.labels, regions.positive * 1.0, class_count)
    class_term = reduce_classification_loss("class_loss", class_loss, logits, class_targets, regions.valid)
    box_term = reduce_box_loss(
        "box_loss",
        box_loss,
        target_class_deltas,
        regions.deltas,
        reference_boxes=regions.boxes,
        positive=regions.positive,
        valid=regions.valid,
        weights=DELTA_WEIGHTS,
    )
    return {"class": class_term, "box": box_term}


def region_predictions(
    logits: jax.Array,
    deltas: jax.Array,
    proposals: Proposals,
    size: jax.Array,
    settings: RegionSettings,
    *,
    every: bool = False,
) -> Predictions:
    """Decodes the boxes of the highest-scoring (proposal, class) pairs, and applies class-wise NMS.

    Args:
        logits: The `[R, K + 1]` class logits, with background last.
        deltas: The `[R, K, 4]` class-wise box offsets.
        proposals: The `R` boxes that `deltas` are relative to.
        size: The image's `(height, width)`, which boxes are clipped to.
        settings: The detector's settings, which provide `max_detections`, `min_score` and `nms_iou`.
        every: Whether all pairs that score above `min_score` enter NMS. See `best_candidates`.
    """
    row_indices, labels, scores, valid = best_candidates(logits, proposals.valid, settings, every=every)
    boxes = ops.decode_boxes(
        deltas[row_indices, labels], proposals.boxes[row_indices], weights=DELTA_WEIGHTS, valid=valid
    )
    return suppress(Predictions(boxes, scores, labels, valid), size, settings)


def _validate_objects(objects: Objects) -> None:
    if not isinstance(objects, Objects):
        raise InputError(
            f"objects must be jaxdet.Objects.padded(boxes, labels, capacity), not a {type(objects).__name__}"
        )
    shapes = [list(np.shape(field)) for field in objects]
    box_shape, *vector_shapes = shapes
    if box_shape[1:] != [4] or any(shape != box_shape[:1] for shape in vector_shapes):
        raise InputError(
            f"objects of one image must have shapes [M, 4], [M], [M] and [M], not {shapes}; "
            "for a batch, use jaxdet.training.batch_losses"
        )
