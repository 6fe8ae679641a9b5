import jax
import numpy as np
import pytest

from jaxdet import InputError, ops

RPN_OPTIONS = {"positive_iou": 0.7, "negative_iou": 0.3, "keep_best": True}
ANCHORS = [[0, 0, 10, 10], [0, 0, 10, 7], [0, 0, 10, 3], [0, 0, 10, 2], [50, 50, 60, 60]]


def test_match_boxes_treats_thresholds_as_inclusive_lower_bounds():
    matches = ops.match_boxes(ANCHORS, [[0, 0, 10, 10]], **RPN_OPTIONS)
    assert matches.indices.tolist() == [0, 0, -1, -1, -1]
    assert matches.negative.tolist() == [False, False, False, True, True]
    assert matches.iou.tolist() == pytest.approx([1, 0.7, 0.3, 0.2, 0])


def test_match_boxes_accepts_low_iou_match_only_with_keep_best():
    small_object = [[50, 50, 52, 52]]
    assert ops.match_boxes(ANCHORS, small_object, **RPN_OPTIONS).indices.tolist() == [-1, -1, -1, -1, 0]
    assert ops.match_boxes(ANCHORS, small_object, positive_iou=0.7).negative.all()


@pytest.mark.parametrize("padding", [[0, 0, 0, 0], [50, 50, 60, 60], [np.nan] * 4])
def test_match_boxes_does_not_match_masked_objects(padding):
    matches = ops.match_boxes(ANCHORS, [padding, [0, 0, 10, 10]], valid_objects=[False, True], **RPN_OPTIONS)
    assert matches.indices.tolist() == [1, 1, -1, -1, -1]
    assert matches.negative.tolist() == [False, False, False, True, True]


@pytest.mark.parametrize("objects", [[], [[0, 0, 0, 0]], [[90, 90, 99, 99]]])
def test_match_boxes_marks_all_negative_without_overlapping_object(objects):
    matches = ops.match_boxes(ANCHORS, objects, **RPN_OPTIONS)
    assert matches.negative.all()
    assert not matches.positive.any()


def test_match_boxes_excludes_masked_candidates_including_from_keep_best():
    matches = ops.match_boxes(ANCHORS, [[0, 0, 10, 10]], valid=[False, False, True, True, False], **RPN_OPTIONS)
    assert matches.positive.tolist() == [False, False, True, False, False]
    assert matches.negative.tolist() == [False, False, False, True, False]


def test_match_boxes_excludes_candidates_on_ignored_objects():
    objects = [[0, 0, 10, 10], [50, 50, 60, 60]]
    matches = ops.match_boxes(ANCHORS, objects, ignored_objects=[True, False], **RPN_OPTIONS)
    assert matches.indices.tolist() == [-1, -1, -1, -1, 1]
    assert matches.negative.tolist() == [False, False, False, True, False]


@pytest.mark.parametrize("keep_best", [False, True])
def test_match_boxes_matches_torchvision(torch, torchvision, make_random_boxes, keep_best):
    anchors = np.array(ops.anchor_grid(16, ops.anchor_shapes([16, 32], rounded=True), stride=8)).reshape(-1, 4)
    objects = np.tile(make_random_boxes(10, side_range=(3, 40)).round(), (2, 1))
    ious = torchvision.ops.box_iou(torch.tensor(objects), torch.tensor(anchors))
    expected = torchvision.models.detection._utils.Matcher(0.6, 0.3, keep_best)(ious).numpy()
    matches = ops.match_boxes(anchors, objects, positive_iou=0.6, negative_iou=0.3, keep_best=keep_best)
    np.testing.assert_array_equal(np.where(matches.positive | matches.negative, matches.indices, -2), expected)


@pytest.mark.parametrize(
    ("positive_count", "negative_count", "expected_positives", "expected_negatives"),
    [(20, 20, 4, 12), (2, 30, 2, 14), (0, 40, 0, 16), (30, 3, 4, 3), (0, 0, 0, 0)],
)
def test_sample_balanced_fills_quotas_without_replacement(
    rng, positive_count, negative_count, expected_positives, expected_negatives
):
    ignored_count = 50 - positive_count - negative_count
    labels = rng.permutation([1] * positive_count + [0] * negative_count + [-1] * ignored_count)
    samples = ops.sample_balanced(jax.random.key(0), labels == 1, labels == 0, count=16, positive_fraction=0.25)
    indices = np.asarray(samples.indices[samples.valid])
    assert labels[indices].tolist() == [1] * expected_positives + [0] * expected_negatives
    assert len(set(indices)) == len(indices)
    assert samples.positive.tolist() == [row < expected_positives for row in range(16)]
    assert (samples.indices[len(indices) :] == -1).all()


def test_sample_balanced_matches_torchvision_counts(torch, torchvision):
    labels = np.array([1] * 9 + [0] * 5 + [-1] * 3)
    sampler = torchvision.models.detection._utils.BalancedPositiveNegativeSampler(30, 0.25)
    (positive_mask,), (negative_mask,) = sampler([torch.tensor(labels)])
    samples = ops.sample_balanced(jax.random.key(0), labels == 1, labels == 0, count=30, positive_fraction=0.25)
    assert samples.positive.sum() == int(positive_mask.sum())
    assert (samples.valid & ~samples.positive).sum() == int(negative_mask.sum())


def test_sample_balanced_is_uniform():
    positive = np.arange(12) < 4

    def sample_indices(key):
        return ops.sample_balanced(key, positive, ~positive, count=4, positive_fraction=0.5).indices

    indices = jax.vmap(sample_indices)(jax.random.split(jax.random.key(0), 4000))
    frequencies = np.bincount(indices.ravel()) / 4000
    np.testing.assert_allclose(frequencies, np.where(positive, 0.5, 0.25), atol=0.03)


def test_sample_balanced_rejects_fraction_above_one():
    with pytest.raises(InputError, match="between 0 and 1"):
        ops.sample_balanced(jax.random.key(0), [True], [False], count=4, positive_fraction=25)
