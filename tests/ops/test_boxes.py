import itertools

import chex
import jax
import numpy as np
import pytest
from jax.test_util import check_grads

from jaxdet import InputError, ops

BOX_BY_FORMAT = {
    "xyxy": [10, 20, 30, 60],
    "xywh": [10, 20, 20, 40],
    "cxcywh": [20, 40, 20, 40],
    "yxyx": [20, 10, 60, 30],
}


@pytest.mark.parametrize(("source", "target"), list(itertools.product(BOX_BY_FORMAT, repeat=2)))
def test_box_convert_converts_between_all_formats(source, target):
    assert ops.box_convert(BOX_BY_FORMAT[source], source, target).tolist() == BOX_BY_FORMAT[target]


def test_box_functions_match_torchvision(torch, torchvision, make_random_boxes):
    a = make_random_boxes(40, margin=20)
    b = make_random_boxes(30)
    tensor_a = torch.tensor(a)
    tensor_b = torch.tensor(b)
    reference = torchvision.ops
    for actual, expected in [
        (ops.box_area(a), reference.box_area(tensor_a)),
        (ops.box_iou(a, b), reference.box_iou(tensor_a, tensor_b)),
        (ops.generalized_box_iou(a, b), reference.generalized_box_iou(tensor_a, tensor_b)),
        (ops.clip_boxes(a, (80, 100)), reference.clip_boxes_to_image(tensor_a, (80, 100))),
        (ops.box_convert(a, "xyxy", "cxcywh"), reference.box_convert(tensor_a, "xyxy", "cxcywh")),
        (ops.box_convert(a, "xywh", "xyxy"), reference.box_convert(tensor_a, "xywh", "xyxy")),
        (np.flatnonzero(ops.nonempty_boxes(a, min_size=20)), reference.remove_small_boxes(tensor_a, 20)),
    ]:
        np.testing.assert_allclose(actual, expected.numpy(), rtol=1e-6, atol=1e-6)


def test_generalized_box_iou_gradient_matches_torchvision_loss(torch, torchvision, make_random_boxes):
    a = make_random_boxes(30, (30, 30))
    b = make_random_boxes(30, (30, 30))
    tensor_a = torch.tensor(a, requires_grad=True)
    torchvision.ops.generalized_box_iou_loss(tensor_a, torch.tensor(b), reduction="sum").backward()
    gradient = jax.grad(lambda a: (1 - ops.generalized_box_iou(a, b, paired=True)).sum())(a)
    np.testing.assert_allclose(gradient, tensor_a.grad.numpy(), atol=1e-6)


def test_box_functions_compute_float16_input_in_float32():
    iou = ops.box_iou(np.float16([[0, 0, 300, 300]]), np.float16([[10, 10, 310, 310]]))
    assert iou.dtype == np.float32
    assert iou.item() == pytest.approx(290**2 / (2 * 300**2 - 290**2))
    assert ops.box_area(np.float16([0, 0, 300, 300])) == 90_000


def test_box_iou_does_not_wrap_unsigned_coordinates():
    assert ops.box_iou(np.uint8([[0, 0, 100, 100]]), np.uint8([[150, 150, 250, 250]])).item() == 0


@pytest.mark.parametrize("iou_function", [ops.box_iou, ops.generalized_box_iou])
@pytest.mark.parametrize("box", [[5, 5, 5, 5], [0, 0, 0, 9], [9, 9, 1, 1], [np.nan, 0, 1, 1], [-3e38, 0, 3e38, 1]])
def test_iou_of_degenerate_box_is_zero_with_finite_gradient(iou_function, box):
    value, gradient = jax.value_and_grad(lambda boxes: iou_function(boxes, boxes).sum())(np.float32([box]))
    assert value == 0
    chex.assert_tree_all_finite(gradient)


def test_iou_accepts_zero_boxes(make_random_boxes):
    assert ops.box_iou(np.zeros((0, 4)), make_random_boxes(3)).shape == (0, 3)
    assert ops.generalized_box_iou(make_random_boxes(3), []).shape == (3, 0)


def test_box_iou_of_identical_boxes_is_exactly_one(make_random_boxes):
    boxes = make_random_boxes(500)
    assert (np.diag(ops.box_iou(boxes, boxes)) == 1).all()
    assert (ops.box_iou(boxes, boxes, paired=True) == 1).all()


def test_box_iou_is_zero_in_masked_rows_and_columns():
    boxes = [[0, 0, 2, 2], [0, 0, 2, 1]]
    assert ops.box_iou(boxes, boxes, valid_a=[True, False], valid_b=[False, True]).tolist() == [[0, 0.5], [0, 0]]


def test_generalized_box_iou_gradients_match_finite_differences():
    a = np.float32([[0, 0, 4, 5], [7, 7, 9, 8]])
    b = np.float32([[1, 2, 6, 4]])
    check_grads(ops.generalized_box_iou, (a, b), order=1, eps=1e-2)


def test_clip_boxes_accepts_traced_size():
    clipped = jax.vmap(ops.clip_boxes, (None, 0))(np.float32([-1, 2, 30, 30]), np.array([[10, 20], [40, 5]]))
    assert clipped.tolist() == [[0, 2, 20, 10], [0, 2, 5, 30]]


def test_clip_boxes_has_unit_gradient_on_image_edge():
    gradient = jax.grad(lambda box: ops.clip_boxes(box, 10).sum())(np.float32([0, -1, 10, 11]))
    assert gradient.tolist() == [1, 0, 1, 0]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.box_iou(np.zeros((3, 5)), np.zeros((3, 4))), r"a must have shape \[N, 4\].*\[3, 5\]"),
        (lambda: ops.box_iou(np.zeros((3, 4)), np.zeros((2, 3, 4))), "b must have shape.*vmap"),
        (lambda: ops.box_iou(np.zeros((3, 4)), np.zeros((2, 4)), paired=True), "3 and 2"),
        (lambda: ops.box_iou(np.zeros((3, 4)), np.zeros((2, 4)), valid_a=[True]), r"mask of a must have shape \[3\]"),
        (lambda: ops.box_convert([0, 0, 1, 1], "coco", "xyxy"), "unknown box format 'coco'"),
        (lambda: ops.clip_boxes([0, 0, 1, 1], (8, 8, 3)), "height, width"),
    ],
)
def test_box_functions_reject_invalid_arguments(call, message):
    with pytest.raises(InputError, match=message):
        call()
