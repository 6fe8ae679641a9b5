"""Overriding the losses of the R-CNN family."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxdet
from jaxdet.detectors import METHODS, Regions, region_losses
from jaxdet.nn import Backbone
from tests.support.synthetic_data import CLASSES, SETTINGS

# One positive region, one negative region and one row of padding. The target is half a side to the right.
REGIONS = Regions(
    boxes=np.float32([[0, 0, 10, 10], [20, 0, 30, 10], [0, 0, 0, 0]]),
    labels=np.array([1, 0, 0]),
    deltas=np.float32([[5, 0, 0, 0]] * 3),
    positive=np.array([True, False, False]),
    valid=np.array([True, True, False]),
)
LOGITS = np.float32([[1, 2, 3], [4, 5, 6], [np.nan] * 3])
DELTAS = np.zeros((3, 2, 4), np.float32)


def select_target_logit(logits, targets):
    return (logits * targets).sum(axis=1)


def compute_giou_loss_with_nan_for_empty_boxes(predicted, target):
    sides = predicted.boxes[:, 2:] - predicted.boxes[:, :2]
    nan_if_empty = jnp.log(sides[:, 0] / sides[:, 1] + predicted.deltas[:, 3])
    return 1 - jaxdet.ops.generalized_box_iou(predicted.boxes, target.boxes, paired=True) + nan_if_empty


@jax.jit
def compute_custom_losses(logits, deltas, regions):
    return region_losses(
        logits, deltas, regions, class_loss=select_target_logit, box_loss=compute_giou_loss_with_nan_for_empty_boxes
    )


def test_custom_losses_receive_one_hot_targets_and_boxes_in_pixels():
    terms = jax.device_get(compute_custom_losses(LOGITS, DELTAS, REGIONS))
    assert terms == pytest.approx({"class": (2 + 6) / 2, "box": (1 - 1 / 3) / 2})


def test_custom_loss_nan_in_masked_rows_does_not_reach_gradients():
    def compute_total_loss(logits, deltas):
        return sum(compute_custom_losses(logits, deltas, REGIONS).values())

    logit_gradients, delta_gradients = jax.grad(compute_total_loss, argnums=(0, 1))(LOGITS, DELTAS)
    chex.assert_tree_all_finite((logit_gradients, delta_gradients))
    assert np.argwhere(np.abs(delta_gradients).sum(axis=2)).tolist() == [[0, 1]]  # the positive region's class


def test_class_term_is_nan_for_out_of_range_label():
    regions = REGIONS._replace(labels=np.array([2, 0, 0]))
    assert np.isnan(compute_custom_losses(LOGITS, DELTAS, regions)["class"])


@pytest.mark.parametrize(
    ("method", "loss_name"),
    [
        ("faster-rcnn", "objectness_loss"),
        ("faster-rcnn", "anchor_box_loss"),
        ("faster-rcnn", "class_loss"),
        ("faster-rcnn", "box_loss"),
        ("fast-rcnn", "class_loss"),
        ("rcnn", "box_loss"),
    ],
)
def test_overridden_loss_must_return_one_value_per_row(method, loss_name):
    subclass = type("ScalarLossDetector", (METHODS[method],), {loss_name: lambda *_: jnp.zeros(())})

    def create_detector():
        rngs = nnx.Rngs(0)
        return subclass(Backbone.small(rngs=rngs), CLASSES, rngs=rngs, **SETTINGS[method])

    image = np.zeros((64, 96, 3), np.float32)
    objects = jaxdet.Objects.padded([[10, 10, 34, 34]], [1], 2)
    proposals = None if method == "faster-rcnn" else jaxdet.Proposals.padded([], 20)
    with pytest.raises(jaxdet.InputError, match=f"^{loss_name} must return one value for each of its"):
        jax.eval_shape(subclass.loss, nnx.eval_shape(create_detector), jax.random.key(0), image, objects, proposals)
