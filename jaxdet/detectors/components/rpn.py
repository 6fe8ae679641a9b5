"""The region proposal network (RPN) of Faster R-CNN: anchors, proposal selection and losses.

The RPN's layers are `jaxdet.nn.heads.ProposalHead`.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdet import ops
from jaxdet.detectors.components.losses import BoxLoss, ClassificationLoss, reduce_box_loss, reduce_classification_loss
from jaxdet.detectors.components.roi_targets import match_objects
from jaxdet.structures import Objects, Proposals

_POSITIVE_IOU = 0.7
_NEGATIVE_IOU = 0.3
_POSITIVE_FRACTION = 0.5
_MIN_PROPOSAL_SIZE = 1e-3  # pixels


class ScoredAnchors(NamedTuple):
    """The RPN's output for the `N` anchors of one pyramid level.

    Attributes:
        boxes: The `[N, 4]` anchors, in pixels.
        logits: The `[N]` objectness logits.
        deltas: The `[N, 4]` predicted offsets from each anchor to its object.
        valid: `[N]` booleans, false where the anchor's cell lies in the image's padding.
    """

    boxes: jax.Array
    logits: jax.Array
    deltas: jax.Array
    valid: jax.Array


def generate_anchors(
    grid_shape: tuple[int, int], anchor_shapes: np.ndarray, stride: int, size: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Returns `[N, 4]` anchors centered on the cells of a feature map, and an `[N]` mask.

    The mask is true for the cells that start inside the unpadded image, whose `(height, width)` is `size`.
    """
    boxes = ops.anchor_grid(grid_shape, anchor_shapes, stride=stride).reshape(-1, 4)
    cell_origins = (boxes[:, :2] + boxes[:, 2:] - stride) / 2
    return boxes, (cell_origins < size[::-1]).all(axis=1)


def filter_proposals(
    levels: Sequence[ScoredAnchors], size: jax.Array, *, pre_nms_count: int, post_nms_count: int, iou_threshold: float
) -> Proposals:
    """Decodes the highest-scoring anchors of each level, and applies NMS within each level. Stops the gradient.

    Args:
        levels: The RPN's output for each pyramid level.
        size: The image's `(height, width)`, which proposals are clipped to.
        pre_nms_count: The number of anchors per level that enter NMS.
        post_nms_count: The number of proposals, over all levels.
        iou_threshold: The IoU threshold of NMS.
    """
    candidates_by_level = []
    for level_index, level in enumerate(lax.stop_gradient(levels)):
        count = min(pre_nms_count, len(level.boxes))
        indices, _ = ops.top_rows(level.logits, max_outputs=count, valid=level.valid)
        candidates_by_level.append((ops.take_rows(level, indices), jnp.full(count, level_index)))
    candidates, level_indices = _concatenate_trees(candidates_by_level)
    boxes = ops.clip_boxes(ops.decode_boxes(candidates.deltas, candidates.boxes), size)
    indices, valid = ops.nms(
        boxes,
        candidates.logits,
        labels=level_indices if len(levels) > 1 else None,
        valid=candidates.valid & ops.nonempty_boxes(boxes, min_size=_MIN_PROPOSAL_SIZE),
        iou_threshold=iou_threshold,
        max_outputs=post_nms_count,
    )
    return Proposals(ops.take_rows(boxes, indices), valid)


def compute_rpn_losses(
    key: jax.Array,
    levels: Sequence[ScoredAnchors],
    objects: Objects,
    *,
    sample_count: int,
    objectness_loss: ClassificationLoss,
    box_loss: BoxLoss,
) -> dict[str, jax.Array]:
    """Computes the loss terms "objectness" and "anchor_box" on `sample_count` anchors, at most half of them positive.

    An anchor is positive at IoU >= 0.7 or if it is an object's best match, and negative at IoU < 0.3.
    """
    anchors = _concatenate_trees(levels)
    matches = match_objects(
        anchors.boxes,
        objects,
        positive_iou=_POSITIVE_IOU,
        negative_iou=_NEGATIVE_IOU,
        keep_best=True,
        valid=anchors.valid,
    )
    samples = ops.sample_balanced(
        key, matches.positive, matches.negative, count=sample_count, positive_fraction=_POSITIVE_FRACTION
    )
    sampled_anchors, object_indices = ops.take_rows((anchors, matches.indices), samples.indices)
    target_boxes = ops.take_rows(objects.boxes, object_indices)
    target_deltas = ops.encode_boxes(target_boxes, sampled_anchors.boxes, valid=samples.positive)
    objectness_targets = samples.positive * 1.0
    objectness_term = reduce_classification_loss(
        "objectness_loss", objectness_loss, sampled_anchors.logits, objectness_targets, samples.valid
    )
    box_term = reduce_box_loss(
        "anchor_box_loss",
        box_loss,
        sampled_anchors.deltas,
        target_deltas,
        reference_boxes=sampled_anchors.boxes,
        positive=samples.positive,
        valid=samples.valid,
    )
    return {"objectness": objectness_term, "anchor_box": box_term}


def _concatenate_trees[T](trees: Sequence[T]) -> T:
    return jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *trees)
