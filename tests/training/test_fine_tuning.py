import chex
import jax
import numpy as np
import pytest
from flax import nnx

import jaxdet
from jaxdet import InputError
from jaxdet.training.fine_tuning import adapt_detector, find_changed_settings, suggest_settings
from jaxdet.training.pipeline.examples import load_examples
from tests.support.synthetic_data import make_shapes_dataset, make_tiny_detector
from tests.support.training_runs import assert_leaves_equal

EXAMPLES = load_examples(make_shapes_dataset())


def adapt_to_shapes(detector, classes, **overrides):
    return adapt_detector(detector, classes, EXAMPLES, overrides, nnx.Rngs(1))


def test_adapt_detector_keeps_shared_class_outputs_and_other_modules():
    source = make_tiny_detector(
        "faster-rcnn", classes=["a", "blue", "c"], image_size=128, anchor_sizes=(48,), context=True
    )
    adapted = adapt_to_shapes(source, ["red", "blue"])
    assert adapted.classes == ("red", "blue")
    for module_name in ("backbone", "neck", "rpn", "context"):
        assert_leaves_equal(getattr(adapted, module_name), getattr(source, module_name))

    pooled_features = np.random.default_rng(0).normal(size=(3, 5, 5, 16)).astype(np.float32)
    source_logits, source_deltas = source.head(pooled_features)
    logits, deltas = adapted.head(pooled_features)
    chex.assert_trees_all_close(jax.nn.softmax(logits)[:, 1], jax.nn.softmax(source_logits)[:, 1], atol=1e-6)
    expected_deltas = np.stack([source_deltas.mean(axis=1), source_deltas[:, 1]], axis=1)
    chex.assert_trees_all_close(deltas, expected_deltas, atol=1e-6)


@pytest.mark.parametrize("method", ["overfeat", "sliding-window", "rcnn", "fast-rcnn"])
def test_adapt_detector_changes_classes_for_every_method(method):
    source = make_tiny_detector(method, classes=["a", "b", "blue"])
    adapted = adapt_to_shapes(source, ["red", "blue"], image_size=64)
    assert_leaves_equal(adapted.backbone, source.backbone)
    chex.assert_trees_all_equal(adapted.head.logits.kernel[:, 1:], source.head.logits.kernel[...][:, [2, 3, 0, 1]])


def test_adapt_detector_replaces_anchors_that_do_not_cover_objects():
    source = make_tiny_detector("faster-rcnn", image_size=128, anchor_sizes=(300,), max_detections=500)
    adapted = adapt_to_shapes(source, ["x", "y"])
    assert adapted.settings.anchor_sizes == pytest.approx([48], abs=4)
    assert adapted.settings.max_detections == 500
    assert adapted.settings.strides == (8,)
    assert_leaves_equal(adapted.rpn.conv, source.rpn.conv)
    assert (adapted.rpn.logits.kernel[...] != source.rpn.logits.kernel[...]).all()


def test_adapt_detector_with_same_classes_changes_only_overrides():
    source = make_tiny_detector("faster-rcnn")
    assert adapt_to_shapes(source, ["blue", "red"], image_size=64) is source
    adapted = adapt_to_shapes(source, ["blue", "red"], image_size=96)
    assert adapted.classes == source.classes
    assert adapted.settings.image_size == 96
    assert_leaves_equal(adapted, source)


@pytest.mark.parametrize(("old_precision", "new_precision"), [("bfloat16", "float32"), ("float32", "bfloat16")])
def test_adapt_detector_changes_precision(old_precision, new_precision):
    source = make_tiny_detector("overfeat", precision=old_precision)
    adapted = adapt_to_shapes(source, ["red", "blue"], precision=new_precision)
    feature_maps = jax.eval_shape(adapted.backbone, np.zeros((1, 32, 32, 3), np.float32))
    assert feature_maps[-1].dtype == new_precision


def test_adapt_detector_never_discards_custom_module():
    source = make_tiny_detector("faster-rcnn", classes=["red", "blue", "green"])
    source.head.fc2 = nnx.Sequential(source.head.fc2, nnx.tanh)
    assert adapt_to_shapes(source, ["red", "blue"]) is source
    with pytest.raises(InputError, match=r"custom modules.*'pink'"):
        jaxdet.train(make_shapes_dataset(classes=["red", "pink"]), source, epochs=1)


def make_confident_detector(method, **settings):
    """Returns an untrained detector whose class scores depend strongly on the features."""
    detector = make_tiny_detector(method, classes=["a", "Blue", "c"], **settings)
    detector.head.logits.kernel[...] *= 30
    return detector


@pytest.mark.parametrize(
    ("method", "settings"),
    [("faster-rcnn", {"strides": 16, "anchor_sizes": 80}), ("overfeat", {"stride": 8, "window_sizes": 80})],
)
def test_adapt_detector_keeps_detections_of_shared_class_despite_unsuitable_settings(method, settings):
    source = make_confident_detector(method, max_detections=64, min_score=0.01, **settings)
    adapted = adapt_to_shapes(source, ["red", "blue"])
    assert find_changed_settings(source, adapted) == {"background_logits": (1, 3)}
    assert suggest_settings(adapted, EXAMPLES, {}).keys() >= settings.keys() - {"stride", "strides"}

    image = EXAMPLES[0].read_image()
    expected = source.detect(image, threshold=0)
    actual = adapted.detect(image, threshold=0)
    is_blue = expected.labels == 1
    assert is_blue.any()
    assert set(actual.labels) == {1}
    chex.assert_trees_all_close(actual.scores, expected.scores[is_blue], atol=1e-5)
    chex.assert_trees_all_close(actual.boxes, expected.boxes[is_blue], atol=1e-2)


def test_adapt_detector_grows_insufficient_capacity_with_shared_class():
    source = make_tiny_detector("faster-rcnn", classes=["blue"], max_detections=1)
    assert find_changed_settings(source, adapt_to_shapes(source, ["red", "blue"])) == {"max_detections": (1, 100)}


def test_adapt_detector_starts_added_layers_as_no_op():
    source = make_tiny_detector("faster-rcnn", strides=16, dense_layers=1)
    overrides = {"strides": (8, 16), "anchor_sizes": (12, 24), "dense_layers": 2, "proposal_convs": 2}
    adapted = adapt_to_shapes(source, ["red", "blue"], **overrides)
    features = np.random.default_rng(0).normal(size=(3, 5, 5, 16)).astype(np.float32)
    chex.assert_trees_all_close(adapted.head(features), source.head(features), atol=1e-6)
    chex.assert_trees_all_close(adapted.rpn(features[0]), source.rpn(features[0]), atol=1e-6)
    assert not adapted.neck.laterals["stride8"].layers[-1].scale[...].any()
    assert_leaves_equal(adapted.neck.outputs["stride8"], source.neck.outputs["stride16"])


def test_adapt_detector_keeps_settings_that_resumed_run_derived():
    source = make_tiny_detector("faster-rcnn", classes=["a", "blue"], strides=16, anchor_sizes=300)
    resumed_settings = {"strides": [8], "anchor_sizes": [48], "nms_iou": 0.1}
    adapted = adapt_detector(source, ["red", "blue"], EXAMPLES, {}, nnx.Rngs(1), resumed_settings=resumed_settings)
    assert find_changed_settings(source, adapted).keys() == {"strides", "anchor_sizes"}
