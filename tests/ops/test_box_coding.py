import chex
import jax
import numpy as np
import pytest

from jaxdet import InputError, ops

WEIGHTS = (10, 10, 5, 5)


def test_box_coding_returns_known_values():
    box = [0, 0, 20, 10]
    anchor = [0, 0, 10, 20]
    deltas = [0.5, -0.25, np.log(2), np.log(0.5)]
    np.testing.assert_allclose(ops.encode_boxes(box, anchor), deltas, atol=1e-6)
    np.testing.assert_allclose(ops.decode_boxes(deltas, anchor), box, atol=1e-5)


def test_decode_boxes_inverts_encode_boxes(make_random_boxes):
    boxes = make_random_boxes(50)
    anchors = make_random_boxes(50)
    deltas = ops.encode_boxes(boxes, anchors, weights=WEIGHTS)
    np.testing.assert_allclose(ops.decode_boxes(deltas, anchors, weights=WEIGHTS), boxes, atol=1e-4)


def test_encode_boxes_matches_torchvision(torch, torchvision, make_random_boxes):
    boxes = make_random_boxes(50)
    anchors = make_random_boxes(50)
    coder = torchvision.models.detection._utils.BoxCoder(WEIGHTS)
    expected = coder.encode_single(torch.tensor(boxes), torch.tensor(anchors)).numpy()
    np.testing.assert_allclose(ops.encode_boxes(boxes, anchors, weights=WEIGHTS), expected, rtol=1e-5, atol=1e-5)


def test_decode_boxes_matches_torchvision(torch, torchvision, rng, make_random_boxes):
    anchors = make_random_boxes(50)
    deltas = rng.normal(0, 15, (50, 3, 4)).astype(np.float32)
    coder = torchvision.models.detection._utils.BoxCoder(WEIGHTS)
    expected = coder.decode(torch.tensor(deltas.reshape(50, 12)), [torch.tensor(anchors)]).numpy()
    actual = ops.decode_boxes(deltas, anchors[:, None], weights=WEIGHTS)
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-4)


def test_encode_boxes_maps_empty_boxes_to_zeros_with_finite_gradients():
    boxes = np.float32([[0, 0, 0, 0], [0, 0, 5, 5], [5, 5, 1, 1]])
    anchors = np.float32([[0, 0, 5, 5], [2, 2, 2, 9], [0, 0, 5, 5]])
    assert not ops.encode_boxes(boxes, anchors).any()
    gradients = jax.grad(lambda boxes, anchors: ops.encode_boxes(boxes, anchors).sum(), (0, 1))(boxes, anchors)
    chex.assert_tree_all_finite(gradients)


def test_decode_boxes_clamps_large_size_deltas():
    assert ops.decode_boxes([0, 0, 1e4, 0], [-8, 0, 8, 1]).tolist() == pytest.approx([-500, 0, 500, 1])


def test_decode_boxes_propagates_nan_deltas():
    assert np.isnan(ops.decode_boxes([np.nan, 0, 0, 0], [-8, 0, 8, 1])[0])


def test_decode_boxes_applies_mask_to_leading_axis():
    boxes = ops.decode_boxes(np.zeros((2, 2, 4)), np.float32([[[1, 1, 2, 2]]] * 2), valid=[True, False])
    assert boxes.tolist() == [[[1, 1, 2, 2]] * 2, [[0, 0, 0, 0]] * 2]


def test_decode_boxes_rejects_shapes_that_do_not_broadcast():
    with pytest.raises(InputError, match=r"deltas \[5, 3, 4\], anchors \[5, 4\]"):
        ops.decode_boxes(np.zeros((5, 3, 4)), np.zeros((5, 4)))


def test_encode_boxes_rejects_zero_weights():
    with pytest.raises(InputError, match="four positive numbers"):
        ops.encode_boxes(np.zeros(4), np.zeros(4), weights=(1, 1, 0, 0))
