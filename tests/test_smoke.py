"""One pass through each main feature. CI also runs this file on the GPU image's older Python and jax."""

import importlib
import pkgutil

import chex
import jax
import numpy as np
import skimage
from flax import nnx

import jaxdet
from tests.support.synthetic_data import make_shapes_dataset, make_tiny_detector


def test_every_module_imports():
    names = [module.name for module in pkgutil.walk_packages(jaxdet.__path__, "jaxdet.")]
    modules = [importlib.import_module(name) for name in names]
    assert "jaxdet.windows.rules.convolution" in {module.__name__ for module in modules}


def test_sweep_equals_crops():
    rngs = nnx.Rngs(0)
    classifier = nnx.Sequential(
        nnx.Conv(3, 8, (3, 3), precision="highest", rngs=rngs),
        nnx.relu,
        nnx.Conv(8, 4, (3, 3), strides=2, precision="highest", rngs=rngs),
        lambda features: features.mean(axis=(0, 1)),
    )
    image = np.random.default_rng(0).random((40, 56, 3), np.float32)

    actual = jaxdet.sweep(classifier, window=16, stride=4)(image)

    expected = jaxdet.sweep_crops(classifier, window=16, stride=4)(image)
    chex.assert_trees_all_close(actual, expected, atol=1e-5)


def test_packaged_detector_detects_a_cat():
    detector = jaxdet.load_detector()
    detections = detector.detect(skimage.data.chelsea())
    assert [detector.classes[label] for label in detections.labels] == ["cat"]


def test_training_step_updates_weights_and_saves_them(tmp_path):
    initial = make_tiny_detector("faster-rcnn")

    trained = jaxdet.train(make_shapes_dataset(2), initial, epochs=1, validation=False, out=tmp_path)

    chex.assert_tree_all_finite(jax.tree.leaves(trained))
    assert not np.array_equal(trained.head.logits.kernel[...], initial.head.logits.kernel[...])
    chex.assert_trees_all_equal(jax.tree.leaves(jaxdet.load_detector(tmp_path)), jax.tree.leaves(trained))
