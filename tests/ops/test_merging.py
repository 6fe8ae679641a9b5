import itertools
from typing import NamedTuple

import jax
import numpy as np
import pytest

from jaxdet import ops


class Group(NamedTuple):
    box: np.ndarray
    score: float
    label: int


def compute_group_iou(a, b):
    if a.label != b.label:
        return 0
    intersection_size = np.minimum(a.box[2:], b.box[2:]) - np.maximum(a.box[:2], b.box[:2])
    intersection_area = np.prod(np.maximum(intersection_size, 0))
    area_sum = np.prod(a.box[2:] - a.box[:2]) + np.prod(b.box[2:] - b.box[:2])
    return intersection_area / (area_sum - intersection_area)


def compute_reference_merge(boxes, scores, labels, iou_threshold):
    """Returns the merged groups in descending order of score, searching all pairs for each merge."""
    groups = [Group(*row) for row in zip(boxes, scores, labels, strict=True)]
    while True:
        a, b = max(itertools.combinations(groups, 2), key=lambda pair: compute_group_iou(*pair))
        if compute_group_iou(a, b) <= iou_threshold:
            return sorted(groups, key=lambda group: -group.score)
        score = a.score + b.score
        groups = [group for group in groups if group is not a and group is not b]
        groups.append(Group((a.box * a.score + b.box * b.score) / score, score, a.label))


def test_greedy_merge_ranks_merged_boxes_above_single_higher_score():
    merged = ops.greedy_merge([[50, 0, 60, 10], [0, 0, 10, 10], [2, 0, 12, 10]], [0.75, 0.5, 0.5], max_outputs=3)
    assert merged.boxes.tolist() == [[1, 0, 11, 10], [50, 0, 60, 10], [0, 0, 0, 0]]
    assert merged.scores.tolist() == [1, 0.75, 0]
    assert merged.valid.tolist() == [True, True, False]


def test_greedy_merge_merges_highest_iou_pair_first():
    # The first box would merge with the second, but merging the second with the third moves it out of range.
    merged = ops.greedy_merge([[0, 0, 10, 10], [3, 0, 13, 10], [5, 0, 15, 10]], [0.9, 0.5, 0.5], max_outputs=3)
    assert merged.boxes[:2].tolist() == [[4, 0, 14, 10], [0, 0, 10, 10]]


def test_greedy_merge_merges_identical_boxes_but_not_iou_at_threshold():
    boxes = [[0, 0, 10, 10], [0, 0, 10, 5], [0, 0, 10, 10]]
    assert ops.greedy_merge(boxes, [0.5, 0.5, 0.5], max_outputs=3).scores.tolist() == [1, 0.5, 0]


def test_greedy_merge_ignores_rows_without_positive_finite_score():
    merged = ops.greedy_merge([[0, 0, 9, 9]] * 5, [0, -1, np.nan, np.inf, 0.5], max_outputs=2)
    assert merged.scores.tolist() == [0.5, 0]


@pytest.mark.parametrize("iou_threshold", [0.1, 0.3, 0.5])
def test_greedy_merge_matches_exhaustive_search(rng, make_random_boxes, iou_threshold):
    boxes = make_random_boxes(40, (40, 40), (15, 30))
    scores = rng.random(40).astype(np.float32)
    labels = rng.integers(2, size=40)
    merged = ops.greedy_merge(boxes, scores, iou_threshold=iou_threshold, max_outputs=40, labels=labels)
    groups = compute_reference_merge(boxes, scores, labels, iou_threshold)
    np.testing.assert_allclose(merged.boxes[merged.valid], [group.box for group in groups], rtol=1e-5)
    np.testing.assert_allclose(merged.scores[merged.valid], [group.score for group in groups], rtol=1e-5)
    np.testing.assert_array_equal(merged.labels[merged.valid], [group.label for group in groups])


def test_greedy_merge_box_gradient_equals_normalized_scores():
    def get_merged_x1(boxes):
        return ops.greedy_merge(boxes, [0.75, 0.25], max_outputs=1).boxes[0, 0]

    gradient = jax.grad(get_merged_x1)(np.float32([[0, 0, 10, 10], [2, 0, 12, 10]]))
    assert gradient[:, 0].tolist() == [0.75, 0.25]
