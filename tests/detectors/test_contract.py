"""The behavior that all detection methods share."""

import chex
import jax
import numpy as np
import pytest
from flax import nnx

import jaxdet
from jaxdet.detectors import METHODS, RegionDetector
from jaxdet.training import Batch, batch_losses
from tests.support.synthetic_data import make_shapes_dataset, make_tiny_detector

DATASET = make_shapes_dataset()
EXAMPLE = DATASET[0]
OBJECTS = jaxdet.Objects.padded(EXAMPLE.boxes, EXAMPLE.labels, 4)


def compute_proposals(detector, example):
    if not isinstance(detector, RegionDetector):
        return None
    return jaxdet.Proposals.padded(detector.propose(example.pixels), detector.settings.proposals)


def stack_trees(*trees):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def fill_padding_with_nan(padded_boxes):
    return padded_boxes._replace(boxes=np.where(padded_boxes.valid[:, None], padded_boxes.boxes, np.nan))


@pytest.fixture(scope="module", params=METHODS)
def trained_detector(request):
    detector = make_tiny_detector(request.param)
    return jaxdet.train(DATASET, detector, epochs=100, learning_rate=5e-3, validation=False, augment=False)


def test_train_overfits_small_dataset(trained_detector):
    assert jaxdet.evaluate(trained_detector, DATASET).ap50 == 1


def test_detect_localizes_each_object(trained_detector):
    detections = trained_detector.detect(EXAMPLE.pixels)
    assert sorted(detections.labels.tolist()) == [0, 1]
    assert jaxdet.ops.box_iou(detections.boxes, EXAMPLE.boxes[detections.labels], paired=True).min() > 0.6


def test_detect_returns_descending_probabilities(trained_detector):
    scores = trained_detector.detect(EXAMPLE.pixels, threshold=0).scores
    assert (np.diff(scores) <= 0).all()
    assert 0 < scores.min() <= scores.max() <= 1


def test_detect_returns_no_boxes_for_blank_image(trained_detector):
    assert len(trained_detector.detect(np.full((64, 96, 3), 115, np.uint8)).boxes) == 0


def test_predict_under_vmap_matches_detect(trained_detector):
    examples = [DATASET[0], DATASET[1]]
    images = np.stack([example.pixels for example in examples])
    proposals = stack_trees(*(compute_proposals(trained_detector, example) for example in examples))
    predict_batch = jax.jit(jax.vmap(type(trained_detector).predict, in_axes=(None, 0, 0)))

    boxes, scores, labels, valid = jax.device_get(predict_batch(trained_detector, images, proposals))

    chex.assert_shape(boxes, (2, 10, 4))
    actual = jaxdet.Detections(boxes[0, :2], scores[0, :2], labels[0, :2])
    chex.assert_trees_all_close(actual, trained_detector.detect(images[0]), atol=1e-3)
    assert not boxes[~valid].any()


def test_save_and_load_preserve_detections(trained_detector, tmp_path):
    jaxdet.save_detector(trained_detector, tmp_path)
    actual = jaxdet.load_detector(tmp_path).detect(EXAMPLE.pixels, threshold=0)
    chex.assert_trees_all_equal(actual, trained_detector.detect(EXAMPLE.pixels, threshold=0))


@pytest.fixture(scope="module", params=METHODS)
def untrained_detector(request):
    return make_tiny_detector(request.param)


@pytest.fixture(scope="module")
def proposals(untrained_detector):
    return compute_proposals(untrained_detector, EXAMPLE)


@pytest.fixture(scope="module")
def compute_gradients(untrained_detector):
    """A function that maps `(objects, proposals)` for `EXAMPLE` to the gradients and the loss terms."""
    graphdef, params, constants = nnx.split(untrained_detector, nnx.Param, ...)

    def compute_loss(params, objects, proposals):
        inputs = Batch(EXAMPLE.pixels, np.float32([64, 96]), objects, proposals)
        batch = jax.tree.map(lambda leaf: leaf[None], inputs)
        terms = batch_losses(nnx.merge(graphdef, params, constants), jax.random.key(0), batch)
        return sum(terms.values()), terms

    gradient_function = jax.jit(jax.grad(compute_loss, has_aux=True))
    return lambda objects, proposals: jax.device_get(gradient_function(params, objects, proposals))


def test_loss_has_positive_terms_and_finite_backbone_gradients(compute_gradients, proposals):
    gradients, terms = compute_gradients(OBJECTS, proposals)
    chex.assert_tree_all_finite((gradients, terms))
    assert all(term > 0 for term in terms.values())
    first_kernel_gradient = gradients["backbone"]["trunk"]["convs"][0]["kernel"].get_value()
    assert np.abs(first_kernel_gradient).max() > 0


def test_loss_ignores_values_in_padding(compute_gradients, proposals):
    invalid_labels = np.where(OBJECTS.valid, OBJECTS.labels, 99).astype(np.int32)
    corrupted_objects = fill_padding_with_nan(OBJECTS)._replace(labels=invalid_labels)
    corrupted_proposals = None if proposals is None else fill_padding_with_nan(proposals)
    actual = compute_gradients(corrupted_objects, corrupted_proposals)
    chex.assert_trees_all_equal(actual, compute_gradients(OBJECTS, proposals))


def test_loss_without_objects_has_finite_gradients_and_zero_box_terms(compute_gradients, proposals):
    gradients, terms = compute_gradients(jaxdet.Objects.padded([], [], 4), proposals)
    chex.assert_tree_all_finite(gradients)
    assert terms["class"] > 0
    assert all(value == 0 for name, value in terms.items() if "box" in name)
