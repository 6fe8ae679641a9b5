import itertools

import chex
import jax
import numpy as np
import pytest

from jaxdet import InputError
from jaxdet.ops import box_iou, vote_boxes


def make_windows(sizes=(40, 56, 80), image_size=240):
    windows = []
    for size in sizes:
        starts = np.arange(0, image_size - size + 1, size / 8)
        windows += [[x, y, x + size, y + size] for y, x in itertools.product(starts, repeat=2)]
    return np.float32(windows)


def make_saturated_scores(windows, objects):
    """Returns scores that approach 1 once a window's IoU with an object exceeds 0.35."""
    return np.asarray(jax.nn.sigmoid(20 * (box_iou(windows, objects).max(axis=1) - 0.35)))


def test_vote_boxes_returns_known_values():
    windows = [[0, 0, 10, 10], [2, 0, 12, 10], [50, 0, 60, 10]]
    boxes, scores, valid = vote_boxes(windows, [0.8, 0.4, 0.1], max_outputs=3)
    shift = 2 * 0.4**2 / (0.8**2 + 0.4**2)
    chex.assert_trees_all_close(boxes, np.float32([[shift, 0, 10 + shift, 10], [50, 0, 60, 10], [0] * 4]), atol=1e-5)
    chex.assert_trees_all_close(scores, np.float32([0.6, 0.1, 0]), atol=1e-6)
    assert valid.tolist() == [True, True, False]


def test_vote_boxes_prefers_overlapping_windows_to_top_scoring_part_and_false_positive():
    windows = make_windows()
    objects = [[90, 70, 152, 132]]
    scores = 0.95 * make_saturated_scores(windows, objects)
    false_positive_index = 0
    part_index = box_iou(windows, [[90, 70, 130, 110]]).argmax()
    scores[[false_positive_index, part_index]] = 1
    boxes, mean_scores, _ = vote_boxes(windows, scores, max_outputs=3)
    assert box_iou(boxes, objects)[0, 0] > 0.5 > box_iou(windows[scores == 1], objects).max()
    np.testing.assert_allclose((boxes[0, :2] + boxes[0, 2:]) / 2, (121, 101), atol=2)
    assert mean_scores[0] > 0.8 > 0.3 > mean_scores[1]


def test_vote_boxes_returns_one_box_per_object():
    windows = make_windows()
    objects = [[20, 20, 70, 70], [140, 130, 220, 210]]
    boxes, scores, _ = vote_boxes(windows, make_saturated_scores(windows, objects), max_outputs=4)
    assert (box_iou(boxes[:2], objects).max(axis=0) > 0.7).all()
    assert (scores[:2] > 0.8).all()
    assert (scores[2:] < 0.05).all()


def test_vote_boxes_ignores_masked_nan_and_empty_rows():
    windows = make_windows((80,))
    scores = make_saturated_scores(windows, [[60, 60, 140, 140]])
    padded_windows = np.concatenate([[[np.nan] * 4, [60, 60, 140, 140], [60, 60, 140, 140], [5, 5, 5, 5]], windows])
    padded_scores = np.concatenate([[1, 9, np.nan, 1], scores])
    actual = vote_boxes(padded_windows, padded_scores, valid=np.arange(len(padded_scores)) != 1, max_outputs=2)
    chex.assert_trees_all_close(actual, vote_boxes(windows, scores, max_outputs=2), rtol=1e-5)


def test_vote_boxes_is_invariant_to_score_scale_under_vmap():
    windows = make_windows((80,))
    scores = make_saturated_scores(windows, [[60, 60, 140, 140]])
    score_batch = np.stack([scores, 1e-25 * scores])
    boxes, _, valid = jax.vmap(lambda scores: vote_boxes(windows, scores, max_outputs=1))(score_batch)
    assert valid.all()
    chex.assert_trees_all_close(boxes[0], boxes[1], rtol=1e-4)


@pytest.mark.parametrize(("windows", "scores"), [([], []), ([[0, 0, 4, 4]], [0.0]), ([[0, 0, 4, 4]], [np.nan])])
def test_vote_boxes_returns_only_padding_without_positive_scores(windows, scores):
    boxes, mean_scores, valid = vote_boxes(windows, scores, max_outputs=2)
    chex.assert_shape(boxes, (2, 4))
    assert not any(output.any() for output in (boxes, mean_scores, valid))


def test_vote_boxes_rejects_mismatched_score_count():
    with pytest.raises(InputError, match="scores"):
        vote_boxes([[0, 0, 4, 4]], [0.5, 0.5], max_outputs=1)
