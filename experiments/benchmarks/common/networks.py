"""The pretrained classifiers of the experiments, and layers for small untrained ones."""

import itertools
from collections.abc import Callable

import jax
from flax import nnx

HUB_NAMES = {
    "ResNet-18": "timm/resnet18.tv_in1k",
    "VGG-16": "timm/vgg16.tv_in1k",
    "ResNet-50": "timm/resnet50.a1_in1k",
    "MobileNetV3": "timm/mobilenetv3_large_100.ra_in1k",
}

type Layer = Callable[[jax.Array], jax.Array]


def apply_model(crop: jax.Array, model: Layer) -> jax.Array:
    """Classifies a crop. Sweeping this function passes the weights as an argument, not as constants."""
    return model(crop)


def flatten_map(feature_map: jax.Array) -> jax.Array:
    return feature_map.ravel()


def average_globally(feature_map: jax.Array) -> jax.Array:
    return feature_map.mean((0, 1))


def max_pool_2x2(feature_map: jax.Array) -> jax.Array:
    return nnx.max_pool(feature_map, (2, 2), (2, 2))


def make_convolutions(*widths: int, kernel_size: int = 3, pooled: bool = False, **options: object) -> list[Layer]:
    """Returns a convolution, a ReLU and optionally a 2x2 max pool for each pair of consecutive `widths`."""
    rngs = nnx.Rngs(0)
    layers: list[Layer] = []
    for input_width, output_width in itertools.pairwise(widths):
        layers += [nnx.Conv(input_width, output_width, (kernel_size, kernel_size), rngs=rngs, **options), nnx.relu]
        if pooled:
            layers.append(max_pool_2x2)
    return layers


def make_dense_layers(*widths: int) -> list[Layer]:
    """Returns a dense layer for each pair of consecutive `widths`, with a ReLU between layers."""
    rngs = nnx.Rngs(0)
    layers: list[Layer] = []
    for input_width, output_width in itertools.pairwise(widths):
        layers += [nnx.Linear(input_width, output_width, rngs=rngs), nnx.relu]
    return layers[:-1]
