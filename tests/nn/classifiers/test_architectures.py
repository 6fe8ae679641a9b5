import chex
import jax
import jax.numpy as jnp
import pytest
from flax import nnx

from jaxdet import InputError
from jaxdet.nn import VGG, MobileNetV3, ResNet

ARCHITECTURES = {
    "resnet18": (lambda rngs: ResNet(18, rngs=rngs), 11_689_512, 512),
    "resnet34": (lambda rngs: ResNet(34, rngs=rngs), 21_797_672, 512),
    "resnet50": (lambda rngs: ResNet(50, rngs=rngs), 25_557_032, 2048),
    "vgg16": (lambda rngs: VGG(16, rngs=rngs), 138_357_544, 512),
    "mobilenetv3_large": (lambda rngs: MobileNetV3("large", rngs=rngs), 5_483_032, 960),
    "mobilenetv3_small": (lambda rngs: MobileNetV3("small", rngs=rngs), 2_542_856, 576),
}


@pytest.mark.parametrize(("build", "parameter_count", "channels"), ARCHITECTURES.values(), ids=ARCHITECTURES)
def test_classifier_has_published_parameter_count_and_shapes(build, parameter_count, channels):
    classifier = nnx.eval_shape(lambda: build(nnx.Rngs(0)))
    parameters = jax.tree.leaves(nnx.state(classifier, nnx.Param))
    assert sum(parameter.size for parameter in parameters) == parameter_count

    crops = jax.ShapeDtypeStruct((2, 5, 64, 96, 3), jnp.uint8)
    features, logits = jax.eval_shape(lambda module, x: (module.features(x), module(x)), classifier, crops)
    chex.assert_shape(features, (2, 5, 2, 3, channels))
    chex.assert_shape(logits, (2, 5, 1000))


def test_vgg_rejects_crop_below_minimum_size():
    classifier = nnx.eval_shape(lambda: VGG(11, rngs=nnx.Rngs(0)))
    with pytest.raises(InputError, match="32x32"):
        jax.eval_shape(lambda module: module(jnp.zeros((31, 64, 3))), classifier)


@pytest.mark.parametrize("classifier_class", [ResNet, VGG, MobileNetV3])
def test_classifier_rejects_unknown_variant(classifier_class):
    with pytest.raises(InputError, match=r"must be one of .*, not 7"):
        classifier_class(7, rngs=nnx.Rngs(0))
