import jax
import numpy as np
import pytest

from jaxdet import InputError, ops
from tests.support.platforms import emulate_platform, parametrize_platform


def run_nms(*args, **kwargs):
    """Returns the indices that `ops.nms` selects, as a list without padding."""
    indices, valid = map(np.asarray, ops.nms(*args, **kwargs))
    assert (indices[valid.sum() :] == -1).all()
    return indices[valid].tolist()


def compute_reference_nms(boxes, scores, iou_threshold, labels):
    overlaps = (np.asarray(ops.box_iou(boxes, boxes)) > iou_threshold) & (labels[:, None] == labels)
    selected = []
    for index in np.argsort(-scores, kind="stable"):
        if not overlaps[selected, index].any():
            selected.append(index)
    return selected


def compute_reference_soft_nms(boxes, scores, sigma, score_threshold):
    """Returns a dict from selected index to decayed score, computed by the loop of Bodla et al. 2017."""
    ious = np.asarray(ops.box_iou(boxes, boxes))
    remaining_scores = dict(enumerate(scores))
    selected_scores = {}
    while True:
        remaining_scores = {index: score for index, score in remaining_scores.items() if score >= score_threshold}
        if not remaining_scores:
            return selected_scores
        best_index = max(remaining_scores, key=remaining_scores.get)
        selected_scores[best_index] = remaining_scores.pop(best_index)
        for index in remaining_scores:
            remaining_scores[index] *= np.exp(-(ious[best_index, index] ** 2) / sigma)


@pytest.mark.parametrize(
    ("boxes", "scores", "expected"),
    [
        ([[0, 0, 10, 10]] * 3, [0.5, 0.5, 0.5], [0]),
        ([[0, 0, 10, 10], [0, 0, 10, 5]], [0.9, 0.8], [0, 1]),
        ([[0, 0, 10, 10], [3, 0, 13, 10], [6, 0, 16, 10]], [0.9, 0.8, 0.7], [0, 2]),
        ([[0, 0, 10, 10]] * 2, [-0.0, 0.0], [0]),
        ([[5, 5, 5, 5]] * 2, [0.1, 0.2], [1, 0]),
        ([[0, 0, 1, 1], [2, 2, 3, 3], [4, 4, 5, 5]], [-np.inf, -5, np.inf], [2, 1, 0]),
        ([[0, 0, 9, 9], [0, 0, 9, np.nan], [0, 0, 9, 9]], [np.nan, 0.9, 0.1], [2]),
    ],
)
@parametrize_platform
def test_nms_returns_known_indices(boxes, scores, expected, platform):
    with emulate_platform(platform):
        assert run_nms(boxes, scores, iou_threshold=0.5, max_outputs=4) == expected


def test_nms_accepts_no_boxes():
    assert run_nms([], [], max_outputs=4) == []


@pytest.mark.parametrize("iou_threshold", [0.1, 0.3, 0.6, 0.7])
def test_nms_does_not_suppress_iou_equal_to_threshold(iou_threshold):
    boxes = [[0, 0, 10, 10], [0, 0, 10, round(10 * iou_threshold)]]
    assert run_nms(boxes, [0.9, 0.8], iou_threshold=iou_threshold, max_outputs=4) == [0, 1]


@pytest.mark.parametrize(
    ("input_valid", "expected_indices", "expected_valid"),
    [(None, [0, -1, -1], [True, False, False]), ([False], [-1] * 3, [False] * 3)],
)
def test_nms_pads_outputs(input_valid, expected_indices, expected_valid):
    indices, valid = ops.nms([[0, 0, 1, 1]], [1.0], max_outputs=3, valid=input_valid)
    assert indices.tolist() == expected_indices
    assert valid.tolist() == expected_valid


def test_nms_accepts_zero_max_outputs():
    assert run_nms([[0, 0, 1, 1]], [1.0], max_outputs=0) == []


@pytest.mark.parametrize(("box_count", "max_outputs"), [(24, 24), (1000, 37), (500, 600)])
def test_nms_matches_torchvision(torch, torchvision, rng, make_random_boxes, box_count, max_outputs):
    boxes = make_random_boxes(box_count)
    scores = rng.normal(size=box_count).astype(np.float32)
    labels = rng.integers(3, size=box_count)
    tensors = torch.tensor(boxes), torch.tensor(scores)
    for iou_threshold in (0.0, 0.3, 0.7, 1.0):
        options = {"iou_threshold": iou_threshold, "max_outputs": max_outputs}
        expected = torchvision.ops.nms(*tensors, iou_threshold)
        assert run_nms(boxes, scores, **options) == expected.tolist()[:max_outputs]
        expected_per_class = torchvision.ops.batched_nms(*tensors, torch.tensor(labels), iou_threshold)
        assert run_nms(boxes, scores, labels=labels, **options) == expected_per_class.tolist()[:max_outputs]


@parametrize_platform
def test_nms_matches_reference_with_ties_masks_and_large_labels(rng, make_random_boxes, platform):
    boxes = make_random_boxes(300)
    scores = rng.integers(5, size=300).astype(np.float32)
    labels = 2**30 + rng.integers(2, size=300)
    valid = rng.random(300) < 0.7
    expected = np.flatnonzero(valid)[compute_reference_nms(boxes[valid], scores[valid], 0.4, labels[valid])]
    with emulate_platform(platform):
        actual = run_nms(boxes, scores, iou_threshold=0.4, max_outputs=300, labels=labels, valid=valid)
    assert actual == expected.tolist()


@pytest.mark.parametrize(("iou_threshold", "max_outputs"), [(0.1, 200), (0.2, 250), (0.7, 100)])
def test_nms_on_accelerator_matches_cpu_across_tiles_under_vmap(rng, make_random_boxes, iou_threshold, max_outputs):
    boxes = np.stack([make_random_boxes(2500) for _ in range(3)])
    scores = rng.integers(50, size=(3, 2500)).astype(np.float32)
    labels = rng.integers(2, size=(3, 2500))
    valid = rng.random((3, 2500)) < [[1], [0.5], [0]]

    def select_boxes(boxes, scores, labels, valid):
        return ops.nms(boxes, scores, iou_threshold=iou_threshold, max_outputs=max_outputs, labels=labels, valid=valid)

    expected, _ = jax.vmap(select_boxes)(boxes, scores, labels, valid)
    with emulate_platform("cuda"):
        actual, _ = jax.vmap(select_boxes)(boxes, scores, labels, valid)
    np.testing.assert_array_equal(actual, expected, strict=True)


def test_nms_on_accelerator_runs_at_most_four_loop_iterations(rng, make_random_boxes, monkeypatch):
    objects = make_random_boxes(400, (700, 1200), (30, 300))[rng.integers(400, size=12_000)]
    sides = np.tile(objects[:, 2:] - objects[:, :2], 2)
    boxes = np.float32(objects + sides * rng.normal(0, 0.06, objects.shape))
    scores = rng.random(12_000, np.float32)
    expected = run_nms(boxes, scores, iou_threshold=0.7, max_outputs=2000)
    iterations = []
    while_loop = jax.lax.while_loop

    def run_counted_loop(condition, body, state):
        def run_counted_body(state):
            jax.debug.callback(lambda: iterations.append(body))
            return body(state)

        return while_loop(condition, run_counted_body, state)

    monkeypatch.setattr(jax.lax, "while_loop", run_counted_loop)
    with emulate_platform("cuda"):
        actual = run_nms(boxes, scores, iou_threshold=0.7, max_outputs=2000)
    jax.effects_barrier()
    assert actual == expected
    assert 1 <= len(iterations) <= 4


@parametrize_platform
def test_nms_selects_alternate_boxes_of_long_chain(platform):
    boxes = np.float32([[3 * index, 0, 3 * index + 10, 10] for index in range(301)])
    with emulate_platform(platform):
        assert run_nms(boxes, -np.arange(301.0), max_outputs=301) == list(range(0, 301, 2))


def test_nms_uses_linear_memory():
    boxes = jax.ShapeDtypeStruct((100_000, 4), np.float32)
    scores = jax.ShapeDtypeStruct((100_000,), np.float32)
    function = jax.jit(lambda boxes, scores: ops.nms(boxes, scores, max_outputs=100_000))
    assert function.lower(boxes, scores).compile().memory_analysis().temp_size_in_bytes < 50e6


@parametrize_platform
def test_nms_passes_gradients_only_through_selected_rows(platform):
    def sum_selected_scores(boxes, scores):
        indices, _ = ops.nms(boxes, scores, max_outputs=3)
        return ops.take_rows(scores, indices).sum()

    boxes = np.float32([[0, 0, 9, 9]] * 2)
    with emulate_platform(platform):
        box_gradient, score_gradient = jax.grad(sum_selected_scores, (0, 1))(boxes, np.float32([0.1, 0.2]))
    assert not box_gradient.any()
    assert score_gradient.tolist() == [0, 1]


@pytest.mark.parametrize(
    ("options", "expected_scores"),
    [
        ({}, {0: 0.9, 2: 0.5, 1: 0.8 * np.exp(-0.5)}),
        ({"decay": "linear"}, {0: 0.9, 2: 0.5, 1: 0.4}),
        ({"decay": "linear", "iou_threshold": 0.5}, {0: 0.9, 1: 0.8, 2: 0.5}),
        ({"decay": "linear", "score_threshold": 0.45}, {0: 0.9, 2: 0.5}),
        ({"labels": [0, 1, 0]}, {0: 0.9, 1: 0.8, 2: 0.5}),
        ({"valid": [False, True, True]}, {1: 0.8, 2: 0.5}),
    ],
)
def test_soft_nms_returns_known_values(options, expected_scores):
    boxes = [[0, 0, 10, 10], [0, 0, 10, 5], [20, 0, 30, 10]]
    indices, scores, valid = ops.soft_nms(boxes, [0.9, 0.8, 0.5], max_outputs=4, **options)
    padding_count = 4 - len(expected_scores)
    assert indices.tolist() == list(expected_scores) + [-1] * padding_count
    assert scores.tolist() == pytest.approx(list(expected_scores.values()) + [0] * padding_count)
    assert valid.sum() == len(expected_scores)


def test_soft_nms_matches_reference(rng, make_random_boxes):
    boxes = make_random_boxes(80, (40, 40))
    scores = rng.random(80).astype(np.float32)
    expected_scores = compute_reference_soft_nms(boxes, scores, sigma=0.3, score_threshold=0.05)
    indices, new_scores, valid = ops.soft_nms(boxes, scores, max_outputs=80, sigma=0.3, score_threshold=0.05)
    assert indices[valid].tolist() == list(expected_scores)
    np.testing.assert_allclose(new_scores[valid], list(expected_scores.values()), rtol=1e-5)


def test_soft_nms_score_gradient_equals_decay_factor():
    def sum_new_scores(scores):
        _, new_scores, _ = ops.soft_nms([[0, 0, 10, 10], [0, 0, 10, 5]], scores, max_outputs=2, decay="linear")
        return new_scores.sum()

    assert jax.grad(sum_new_scores)(np.float32([0.9, 0.8])).tolist() == [1, 0.5]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda boxes: ops.nms(boxes, np.zeros((3, 1)), max_outputs=1), r"scores must have shape \[3\]"),
        (lambda boxes: ops.nms(boxes, np.zeros(3), max_outputs=1, labels=[0]), "labels must have shape"),
        (lambda boxes: ops.nms(boxes, np.zeros(3), max_outputs=-1), "max_outputs must be an integer"),
        (lambda boxes: jax.jit(lambda count: ops.nms(boxes, np.zeros(3), max_outputs=count))(2), "max_outputs.*traced"),
        (lambda boxes: ops.soft_nms(boxes, np.zeros(3), max_outputs=1, decay="hard"), "'gaussian' or 'linear'"),
    ],
)
def test_suppression_functions_reject_invalid_arguments(call, message):
    with pytest.raises(InputError, match=message):
        call(np.zeros((3, 4)))
