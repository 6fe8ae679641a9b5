"""VGG (Simonyan and Zisserman 2015), with its first two dense layers as convolutions, as in timm."""

from collections.abc import Sequence
from itertools import pairwise

import jax
import numpy as np
from flax import nnx

from jaxdet.errors import InputError
from jaxdet.nn.classifiers.base import Classifier, Layer, Stage, apply_stages, make_class_names

CONV_COUNTS = {11: (1, 1, 2, 2, 2), 13: (2, 2, 2, 2, 2), 16: (2, 2, 3, 3, 3), 19: (2, 2, 4, 4, 4)}
"""The number of convolutions before each of the five max pools, by depth."""

_BLOCK_CHANNELS = (64, 128, 256, 512, 512)


def _apply_max_pool(x: jax.Array) -> jax.Array:
    if min(x.shape[-3:-1]) < 2:
        raise InputError("VGG requires crops of at least 32x32 pixels")
    return nnx.max_pool(x, (2, 2), strides=(2, 2))


def _upsample_axis(x: jax.Array, min_length: int, axis: int) -> jax.Array:
    """Upsamples an axis that is shorter than `min_length`, as PyTorch's adaptive average pool does.

    Each output bin spans one or two input cells.
    """
    if x.shape[axis] >= min_length:
        return x
    scaled_edges = np.arange(min_length + 1) * x.shape[axis]
    first_indices = scaled_edges[:-1] // min_length
    last_indices = (scaled_edges[1:] - 1) // min_length
    return (x.take(first_indices, axis) + x.take(last_indices, axis)) / 2


class VGGTrunk(nnx.Module):
    """Maps normalized `[..., h, w, 3]` to `[..., h // 32, w // 32, 512]`."""

    def __init__(self, depth: int, *, rngs: nnx.Rngs) -> None:
        if depth not in CONV_COUNTS:
            raise InputError(f"VGG depth must be one of {list(CONV_COUNTS)}, not {depth}")
        layers: list[Layer] = []
        channels = 3
        for out_channels, conv_count in zip(_BLOCK_CHANNELS, CONV_COUNTS[depth], strict=True):
            for _ in range(conv_count):
                layers += [nnx.Conv(channels, out_channels, (3, 3), padding=1, rngs=rngs), nnx.relu]
                channels = out_channels
            layers.append(_apply_max_pool)
        self.features = nnx.Sequential(*layers)
        self.channels = channels

    def stages(self) -> list[Stage]:
        """Returns the layers in four groups, whose outputs have the strides 4, 8, 16 and 32."""
        layers = list(self.features.layers)
        pool_indices = [index for index, layer in enumerate(layers) if layer is _apply_max_pool]
        boundaries = [0, *pool_indices[2:], len(layers)]
        return [layers[start:stop] for start, stop in pairwise(boundaries)]

    def __call__(self, x: jax.Array) -> jax.Array:
        return apply_stages(self.stages(), x)


class VGGHead(nnx.Module):
    """Three dense layers on a 7x7 feature map.

    A smaller map is upsampled to 7x7. On a larger map, the outputs of `fc2` are averaged over all positions.
    """

    def __init__(self, channels: int, outputs: int, *, rngs: nnx.Rngs) -> None:
        self.fc1 = nnx.Conv(channels, 4096, (7, 7), padding="VALID", rngs=rngs)
        self.fc2 = nnx.Conv(4096, 4096, (1, 1), padding="VALID", rngs=rngs)
        self.fc = nnx.Linear(4096, outputs, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = _upsample_axis(x, 7, axis=-3)
        x = _upsample_axis(x, 7, axis=-2)
        x = nnx.relu(self.fc1(x))
        x = nnx.relu(self.fc2(x))
        return self.fc(x.mean((-3, -2)))


class VGG(Classifier):
    """An untrained VGG. `jaxdet.load_classifier` loads trained ones.

    Args:
        depth: The number of layers: 11, 13, 16 or 19.
        classes: The class names, or the number of classes.

    Example:
        >>> nnx.eval_shape(lambda: VGG(16, rngs=nnx.Rngs(0))).head.fc1.kernel.shape
        (7, 7, 512, 4096)
    """

    def __init__(self, depth: int, *, classes: int | Sequence[str] = 1000, rngs: nnx.Rngs) -> None:
        class_names = make_class_names(classes)
        trunk = VGGTrunk(depth, rngs=rngs)
        head = VGGHead(trunk.channels, len(class_names), rngs=rngs)
        super().__init__(trunk, head, class_names)
