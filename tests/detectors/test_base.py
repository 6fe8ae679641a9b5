"""Constructing detectors, and the argument checks that all methods share."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxdet
from jaxdet import InputError
from jaxdet.detectors import METHODS, FasterRCNN
from jaxdet.detectors.base import replace_settings
from jaxdet.training import batch_losses
from tests.support.custom_modules import CustomBackbone
from tests.support.synthetic_data import make_tiny_detector

KEY = jax.random.key(0)
IMAGE = np.zeros((64, 96, 3), np.float32)
OBJECTS = jaxdet.Objects.padded([[10, 10, 34, 34]], [1], 2)


def make_abstract_detector(method, **settings):
    return nnx.eval_shape(lambda: make_tiny_detector(method, **settings))


def infer_loss_shapes(detector):
    objects = jaxdet.Objects.padded([], [], 0)
    proposals = jaxdet.Proposals.padded([], 20)
    return jax.eval_shape(type(detector).loss, detector, KEY, jnp.zeros((70, 90, 3)), objects, proposals)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("stride", [1, 16])
def test_detector_accepts_any_backbone_stride(method, stride):
    settings = {"crop_size": 32} if method in ("rcnn", "sliding-window") else {}
    detector = nnx.eval_shape(lambda: make_tiny_detector(method, CustomBackbone(stride, rngs=nnx.Rngs(0)), **settings))
    assert infer_loss_shapes(detector)["class"].shape == ()


@pytest.mark.parametrize("pooling", ["align", "max"])
def test_feature_pyramid_extends_beyond_backbone_strides(pooling):
    detector = make_abstract_detector(
        "faster-rcnn", strides=(2, 8, 32, 64), anchor_sizes=(8, 16, 32, 64), pooling=pooling
    )
    feature_maps = jax.eval_shape(FasterRCNN.features, detector, jnp.zeros((1, 70, 130, 3)))
    assert [level.shape[1:] for level in feature_maps] == [(35, 65, 16), (9, 17, 16), (3, 5, 16), (2, 3, 16)]
    assert set(infer_loss_shapes(detector)) == {"objectness", "anchor_box", "class", "box"}


def test_replace_settings_updates_layer_precision():
    detector = make_abstract_detector("faster-rcnn")
    for precision in ("bfloat16", "float32"):
        replace_settings(detector, dataclasses.replace(detector.settings, precision=precision))
        assert jax.eval_shape(FasterRCNN.features, detector, IMAGE[None])[0].dtype == precision


@pytest.mark.parametrize(
    ("create_backbone", "message"),
    [
        (lambda: "timm/resnet18.tv_in1k", "load_classifier.*not a str"),
        (lambda: nnx.Sequential(lambda x: x.mean((1, 2))), r"feature maps.*\[\[1, 3\]\]"),
        (lambda: CustomBackbone(3, rngs=nnx.Rngs(0)), "powers of two"),
    ],
)
def test_constructor_rejects_invalid_backbone(create_backbone, message):
    with pytest.raises(InputError, match=message):
        nnx.eval_shape(lambda: make_tiny_detector("rcnn", create_backbone()))


@pytest.mark.parametrize(
    ("method", "arguments", "message"),
    [
        ("rcnn", {"classes": ["a", "a"]}, "distinct names"),
        ("rcnn", {"anchor_sizes": (8,)}, "no setting anchor_sizes"),
        ("faster-rcnn", {"anchor_size": 8}, "did you mean anchor_sizes"),
        ("faster-rcnn", {"anchor_sizes": (8, -1)}, r"anchor_sizes cannot be \(8, -1\)"),
        ("faster-rcnn", {"nms_iou": float("nan")}, "nms_iou cannot be nan"),
        ("faster-rcnn", {"proposals": 10**7}, "proposals cannot be 10000000"),
        ("faster-rcnn", {"aspect_ratios": [1] * 65}, "aspect_ratios cannot be"),
        ("faster-rcnn", {"max_size": 800}, "max_size=800 requires torchvision=True"),
        ("faster-rcnn", {"strides": (8, 16)}, "divided evenly"),
        ("fast-rcnn", {"strides": 2**20}, "strides cannot be"),
        ("fast-rcnn", {"strides": (16, 8)}, "increasing powers of two"),
    ],
)
def test_constructor_rejects_invalid_arguments(method, arguments, message):
    with pytest.raises(InputError, match=message):
        make_abstract_detector(method, **arguments)


@pytest.mark.parametrize(
    ("method", "image_shape", "message"),
    [
        ("fast-rcnn", (64, 64, 3), "needs proposals"),
        ("overfeat", (1, 64, 64, 3), "jax.vmap"),
        ("faster-rcnn", (3, 64, 96), r"\[3, 64, 96\].*channels last"),
    ],
)
def test_predict_rejects_invalid_arguments(method, image_shape, message):
    with pytest.raises(InputError, match=message):
        make_abstract_detector(method).predict(np.zeros(image_shape, np.float32))


@pytest.mark.parametrize(
    ("image", "threshold", "message"),
    [
        ("a.jpg", 0.5, "read_image"),
        (np.full((9, 9, 3), 255.0), 0.5, r"floats in \[0, 1\]"),
        (np.zeros((9, 9), np.uint8), 50, "between 0 and 1"),
        (np.zeros((9, 9), np.uint8), "0.5", "between 0 and 1"),
    ],
)
def test_detect_rejects_invalid_arguments(image, threshold, message):
    with pytest.raises(InputError, match=message):
        make_abstract_detector("overfeat").detect(image, threshold)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((IMAGE, OBJECTS, KEY), "in that order"),
        ((KEY, IMAGE, OBJECTS[:2]), "Objects.padded"),
        ((KEY, IMAGE, jax.tree.map(lambda leaf: leaf[None], OBJECTS)), "batch_losses"),
    ],
)
def test_loss_rejects_invalid_arguments(arguments, message):
    with pytest.raises(InputError, match=message):
        jax.eval_shape(lambda detector: detector.loss(*arguments), make_abstract_detector("faster-rcnn"))


def test_batch_losses_rejects_plain_tuple():
    with pytest.raises(InputError, match=r"training\.Batch"):
        batch_losses(None, KEY, (IMAGE[None], OBJECTS))


def test_objects_padded_rejects_too_small_capacity():
    with pytest.raises(InputError, match="3 boxes do not fit"):
        jaxdet.Objects.padded(np.ones((3, 4)), [0, 0, 0], 2)


@pytest.mark.parametrize(("method_name", "function_name"), [("train", "train"), ("eval", "evaluate")])
@pytest.mark.parametrize(
    ("arguments", "keywords"),
    [((), {"data": "data.yaml"}), ((), {"epochs": 1}), ((), {"classes": [0]}), (("data.yaml",), {})],
)
def test_mode_switch_rejects_dataset_arguments(method_name, function_name, arguments, keywords):
    with pytest.raises(InputError, match=rf"jaxdet\.{function_name}\("):
        getattr(make_abstract_detector("overfeat"), method_name)(*arguments, **keywords)


def test_mode_switch_sets_layer_attributes():
    detector = make_abstract_detector("overfeat")
    detector.head.dropout = nnx.Dropout(0.5)
    detector.eval(rate=0.1)
    assert (detector.head.dropout.deterministic, detector.head.dropout.rate) == (True, 0.1)
    detector.train()
    assert not detector.head.dropout.deterministic


def test_repr_summarizes_detector():
    detector = make_abstract_detector("overfeat")
    parameter_count = sum(leaf.size for leaf in jax.tree.leaves(nnx.state(detector, nnx.Param)))
    expected = f"<OverFeat: method overfeat, backbone small, 2 classes ('red', 'blue'), {parameter_count:,} parameters>"
    assert repr(detector) == str(detector) == expected
