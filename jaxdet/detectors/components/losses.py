"""The overridable per-row losses of the R-CNN family, and their masked reduction to loss terms."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxdet import ops
from jaxdet.errors import InputError
from jaxdet.nn.losses import masked_mean, smooth_l1


class CodedBoxes(NamedTuple):
    """`N` boxes in both representations that a box loss can compare.

    Attributes:
        boxes: The `[N, 4]` unclipped `[x1, y1, x2, y2]` coordinates, in pixels.
        deltas: The `[N, 4]` offsets from each box's anchor or region, as returned by `ops.encode_boxes`.
    """

    boxes: jax.Array
    deltas: jax.Array


type ClassificationLoss = Callable[[jax.Array, jax.Array], jax.Array]
type BoxLoss = Callable[[CodedBoxes, CodedBoxes], jax.Array]


def compute_delta_loss(predicted: CodedBoxes, target: CodedBoxes) -> jax.Array:
    """Computes the `[N]` smooth L1 losses between the deltas."""
    return smooth_l1(predicted.deltas, target.deltas)


class RegionLosses:
    """The losses of R-CNN, Fast R-CNN and Faster R-CNN on `R` sampled regions. Override them to use other losses.

    Each returns one value per row and needs no mask: masked rows affect neither the loss term nor its gradient.

    Example:
        >>> from jaxdet.detectors import FasterRCNN
        >>> class WithGIoU(FasterRCNN):
        ...     def box_loss(self, found, wanted):
        ...         return 1 - ops.generalized_box_iou(found.boxes, wanted.boxes, paired=True)
    """

    def class_loss(self, logits: jax.Array, targets: jax.Array) -> jax.Array:
        """Computes `[R]` losses of `[R, K + 1]` logits and one-hot targets, background last. Default: cross-entropy."""
        return optax.softmax_cross_entropy(logits, targets)

    def box_loss(self, found: CodedBoxes, wanted: CodedBoxes) -> jax.Array:
        """Computes `[R]` losses of predicted boxes `found` and targets `wanted`. Default: smooth L1 of the deltas."""
        return compute_delta_loss(found, wanted)


def reduce_classification_loss(
    loss_name: str, loss: ClassificationLoss, logits: jax.Array, targets: jax.Array, valid: jax.Array
) -> jax.Array:
    """Returns the mean of `loss` over the `valid` rows. Error messages refer to `loss` as `loss_name`."""
    row_losses = loss(_zero_masked_rows(logits, valid), targets)
    _check_loss_shape(loss_name, row_losses, len(valid))
    return masked_mean(row_losses, valid)


def reduce_box_loss(
    loss_name: str,
    loss: BoxLoss,
    deltas: jax.Array,
    target_deltas: jax.Array,
    *,
    reference_boxes: jax.Array,
    positive: jax.Array,
    valid: jax.Array,
    weights: Sequence[float] = (1, 1, 1, 1),
) -> jax.Array:
    """Returns the sum of `loss` over the `positive` rows, divided by the number of `valid` rows.

    `deltas` and `target_deltas` are `[N, 4]` offsets from `reference_boxes`, encoded with `weights`. Error messages
    refer to `loss` as `loss_name`.
    """

    def decode_deltas(box_deltas: jax.Array) -> CodedBoxes:
        return CodedBoxes(ops.decode_boxes(box_deltas, reference_boxes, weights=weights, valid=positive), box_deltas)

    predicted = decode_deltas(_zero_masked_rows(deltas, positive))
    target = decode_deltas(target_deltas)
    row_losses = loss(predicted, target)
    _check_loss_shape(loss_name, row_losses, len(valid))
    return masked_mean(row_losses, positive, denominator_mask=valid)


def _zero_masked_rows(rows: jax.Array, mask: jax.Array) -> jax.Array:
    """Masks the input of a loss. Masking only its output would let a NaN in its gradient reach the network."""
    trailing_dimensions = (1,) * (rows.ndim - 1)
    return jnp.where(mask.reshape(-1, *trailing_dimensions), rows, 0)


def _check_loss_shape(loss_name: str, row_losses: jax.Array, row_count: int) -> None:
    shape = list(jnp.shape(row_losses))
    if shape != [row_count]:
        raise InputError(
            f"{loss_name} must return one value for each of its {row_count} rows, not shape {shape}: "
            "sum over classes or coordinates, compare boxes with paired=True, and do not average over rows"
        )
