"""Backbones, which map images to feature maps at several strides."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Protocol

import jax
import jax.numpy as jnp
from flax import nnx

from jaxdet.nn.classifiers.base import Classifier, Stage, apply_stages, normalize_pixels
from jaxdet.nn.freezing import freeze
from jaxdet.nn.initializers import fan_in_uniform

_STAGE_STRIDES = (4, 8, 16, 32)


class Trunk(Protocol):
    """The convolutional part of a classifier."""

    def stages(self) -> list[Stage]:
        """Returns the layers in four groups, whose outputs have the strides 4, 8, 16 and 32."""


class Backbone(nnx.Module):
    """Maps `[N, H, W, 3]` floats in [0, 1] to a trunk's feature maps at the strides 4, 8, 16 and 32.

    Args:
        trunk: The convolutional part of a classifier. The backbone uses a copy with frozen BatchNorm layers.
        architecture: The name from which `load_detector` can rebuild the trunk, or None for a custom trunk.
        frozen_stride: Stages whose output stride is at most this value are frozen. With 0, all stages are trained.
        mean: The per-channel mean that is subtracted from the pixels.
        std: The per-channel standard deviation that the pixels are divided by.

    Example:
        >>> maps = jax.eval_shape(Backbone.small(rngs=nnx.Rngs(0)), jnp.zeros((1, 64, 96, 3)))
        >>> [level.shape[1:] for level in maps]
        [(16, 24, 16), (8, 12, 32), (4, 6, 32), (2, 3, 32)]
    """

    def __init__(
        self,
        trunk: Trunk,
        *,
        architecture: str | None = None,
        frozen_stride: int = 0,
        mean: Sequence[float] = Classifier.mean,
        std: Sequence[float] = Classifier.std,
    ) -> None:
        self.trunk = nnx.clone(trunk)
        self.architecture = architecture
        self.frozen_stride = frozen_stride
        self.mean = tuple(mean)
        self.std = tuple(std)
        for stride, stage in zip(_STAGE_STRIDES, self.trunk.stages(), strict=True):
            for _, layer in nnx.iter_modules(nnx.Sequential(*stage)):
                if stride <= frozen_stride or isinstance(layer, nnx.BatchNorm):
                    freeze(layer)

    @classmethod
    def of(cls, classifier: Classifier, *, frozen_stride: int = 8) -> "Backbone":
        """Returns a float32 backbone from the trunk of a trained classifier, such as `jaxdet.load_classifier` loads."""
        return cls(
            jax.tree.map(_cast_to_float32, classifier.trunk),
            architecture=classifier.architecture,
            frozen_stride=frozen_stride,
            mean=classifier.mean,
            std=classifier.std,
        )

    @classmethod
    def small(cls, *, rngs: nnx.Rngs) -> "Backbone":
        """Returns an untrained backbone with 25,000 weights, for synthetic data, tests and offline machines."""
        return cls(SmallTrunk(rngs=rngs), architecture="small")

    def __call__(self, images: jax.Array) -> list[jax.Array]:
        x = normalize_pixels(images, self.mean, self.std)
        feature_maps = []
        for stage in self.trunk.stages():
            x = apply_stages([stage], x)
            feature_maps.append(x)
        return feature_maps


class SmallTrunk(nnx.Module):
    """Five 3x3 convolutions with stride 2."""

    def __init__(self, *, rngs: nnx.Rngs) -> None:
        kernel_init = fan_in_uniform(2)
        self.convs = nnx.List(
            nnx.Conv(in_channels, out_channels, (3, 3), strides=2, padding=1, kernel_init=kernel_init, rngs=rngs)
            for in_channels, out_channels in pairwise((3, 8, 16, 32, 32, 32))
        )

    def stages(self) -> list[Stage]:
        """Returns the layers in four groups, whose outputs have the strides 4, 8, 16 and 32."""
        stages: list[Stage] = [[conv, nnx.relu] for conv in self.convs]
        return [stages[0] + stages[1], *stages[2:]]


def _cast_to_float32(weight: jax.Array) -> jax.Array:
    # The weights of an abstract classifier are `jax.ShapeDtypeStruct`s, which have no `astype`.
    return weight if weight.dtype == jnp.float32 else weight.astype(jnp.float32)
