"""The backbones that detectors accept: classifiers, NNX modules and Linen modules."""

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxdet
from jaxdet import InputError
from jaxdet.nn import Backbone, LinenBackbone
from jaxdet.nn.backbone_spec import as_backbone, infer_backbone_spec
from jaxdet.nn.initializers import fan_in_uniform
from tests.support.synthetic_data import make_tiny_detector

KEY = jax.random.key(0)
IMAGE = np.zeros((64, 96, 3), np.float32)
OBJECTS = jaxdet.Objects.padded([[10, 10, 34, 34]], [1], 2)


class LinenTrunk(nn.Module):
    widths: list

    @nn.compact
    def __call__(self, x, train=False):
        kernel_init = nn.with_partitioning(nn.initializers.ones, (None, None, None, "model"))
        x = nn.Conv(self.widths[0], (2, 2), strides=8, kernel_init=kernel_init)(x)
        x = nn.BatchNorm(use_running_average=not train)(x)
        return nn.Dropout(0.5, deterministic=not train)(x)


LINEN_TRUNK = LinenTrunk([4])


@pytest.fixture(scope="module")
def variables():
    """Variables for `LINEN_TRUNK`, with batch statistics that differ from their initial values."""
    initial_variables = jax.jit(LINEN_TRUNK.init)(KEY, IMAGE[None])
    batch_stats = jax.tree.map(lambda leaf: np.asarray(leaf) + 2, initial_variables["batch_stats"])
    return initial_variables | {"batch_stats": batch_stats}


@pytest.fixture(params=["wrapped", "bound"])
def linen_backbone(request, variables):
    if request.param == "wrapped":
        return as_backbone(LinenBackbone(LINEN_TRUNK, variables, train=False))
    return as_backbone(LINEN_TRUNK.bind(variables))


def count_variables(module, variable_type):
    return len(jax.tree.leaves(nnx.state(module, variable_type)))


def infer_loss_shapes(detector):
    return jax.eval_shape(lambda detector: detector.loss(KEY, IMAGE, OBJECTS), detector)


@pytest.mark.parametrize(
    ("create_classifier", "channels"),
    [
        (lambda rngs: jaxdet.nn.ResNet(18, rngs=rngs), (64, 128, 256, 512)),
        (lambda rngs: jaxdet.nn.VGG(11, rngs=rngs), (256, 512, 512, 512)),
        (lambda rngs: jaxdet.nn.MobileNetV3("large", rngs=rngs), (24, 40, 112, 960)),
        (lambda rngs: jaxdet.nn.MobileNetV3("small", rngs=rngs), (16, 24, 48, 576)),
    ],
)
def test_backbone_from_classifier_freezes_first_stages(create_classifier, channels):
    classifier = nnx.eval_shape(lambda: create_classifier(nnx.Rngs(0)))
    backbone = Backbone.of(classifier)
    assert infer_backbone_spec(backbone) == list(zip((4, 8, 16, 32), channels, strict=True))
    param_counts = [count_variables(nnx.Sequential(*stage), nnx.Param) for stage in backbone.trunk.stages()]
    assert param_counts[:2] == [0, 0]
    assert param_counts[2] > 0
    assert not nnx.state(classifier, jaxdet.nn.Frozen)


def test_linen_backbone_matches_apply(linen_backbone, variables):
    images = np.float32(np.random.default_rng(0).random((2, 16, 24, 3)))
    actual = jax.jit(LinenBackbone.__call__)(linen_backbone, images)
    chex.assert_trees_all_close(actual, jax.jit(LinenTrunk([4]).apply)(variables, images))


def test_linen_backbone_trains_only_params_collection(linen_backbone):
    assert count_variables(linen_backbone, nnx.Param) == 4
    assert count_variables(linen_backbone, jaxdet.nn.Frozen) == 2


def test_freeze_preserves_linen_variables(linen_backbone, variables):
    jaxdet.nn.freeze(linen_backbone)
    assert count_variables(linen_backbone, nnx.Param) == 0
    chex.assert_trees_all_equal(linen_backbone.variables, nn.meta.unbox(variables))


def test_detector_accepts_nnx_bridge_without_modifying_it():
    bridged = nnx.bridge.ToNNX(nn.Sequential([nn.Conv(4, (1, 1), 8)]), rngs=nnx.Rngs(0)).lazy_init(IMAGE[None])
    detector = nnx.eval_shape(lambda: make_tiny_detector("faster-rcnn", bridged))
    assert len(infer_loss_shapes(detector)) == 4
    assert bridged.to_nnx__rngs is not None


def test_train_mode_leaves_backbone_in_inference_mode():
    def create_detector():
        rngs = nnx.Rngs(0)
        backbone = nnx.Sequential(nnx.Conv(3, 16, (3, 3), 8, rngs=rngs), nnx.BatchNorm(16, rngs=rngs))
        return make_tiny_detector("faster-rcnn", backbone)

    detector = nnx.eval_shape(create_detector)
    detector.train()
    assert len(infer_loss_shapes(detector)) == 4
    detector.backbone.train()
    with pytest.raises(InputError, match="inference mode"):
        infer_loss_shapes(detector)


@pytest.mark.parametrize("stride", [1, 4, 8, 32, 64])
def test_infer_backbone_spec_detects_channels_first_for_any_channel_count(stride):
    for channels in (8, 16, 20, 32, 64, 128, 160, 256):
        channels_last = nnx.Sequential(lambda x, channels=channels: x[:, ::stride, ::stride, :1].repeat(channels, 3))
        channels_first = nnx.Sequential(channels_last, lambda x: x.transpose(0, 3, 1, 2))
        assert infer_backbone_spec(channels_last) == [(stride, channels)]
        with pytest.raises(InputError, match="put their channels last"):
            infer_backbone_spec(channels_first)


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda x, train: x, "only argument.*TypeError.*train"),
        (lambda x: x.reshape(1, 224, 224, 3), "of any size"),
        (lambda x: x[:, ::6, ::6], "powers of two, not 6$"),
    ],
)
def test_infer_backbone_spec_rejects_unsupported_module(forward, message):
    with pytest.raises(InputError, match=message):
        infer_backbone_spec(nnx.Sequential(forward))


@pytest.mark.parametrize(
    ("module", "message"), [(LINEN_TRUNK, "needs its variables"), (nnx.Conv, "not the class Conv")]
)
def test_as_backbone_rejects_uninitialized_module(module, message):
    with pytest.raises(InputError, match=message):
        as_backbone(module)


def test_linen_backbone_rejects_bare_params(variables):
    with pytest.raises(InputError, match="all collections"):
        LinenBackbone(LINEN_TRUNK, variables["params"])


def test_linen_backbone_rejects_mutable_collections(variables):
    with pytest.raises(InputError, match="neither mutable nor rngs"):
        LinenBackbone(LINEN_TRUNK, variables, mutable=["batch_stats"])


def test_linen_backbone_rejects_training_mode(variables):
    with pytest.raises(InputError, match="train=False"):
        infer_backbone_spec(LinenBackbone(LINEN_TRUNK, variables, train=True))


def test_fan_in_uniform_matches_flax_eagerly_and_under_jit():
    key = jax.random.key(3)
    initializer = fan_in_uniform(2)
    expected = nnx.initializers.he_uniform()(key, (7, 5), jnp.float32)
    chex.assert_trees_all_equal(initializer(key, (7, 5)), expected)
    chex.assert_trees_all_close(jax.jit(initializer, static_argnums=1)(key, (7, 5)), expected)
