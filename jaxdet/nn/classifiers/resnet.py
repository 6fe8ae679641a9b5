"""ResNet (He et al. 2016), with the stride of a bottleneck on its 3x3 convolution, as in torchvision and timm."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
from flax import nnx

from jaxdet.errors import InputError
from jaxdet.nn.classifiers.base import Classifier, Stage, apply_stages, make_class_names


class ResNetVariant(NamedTuple):
    """The positional arguments of `ResNet`."""

    depth: int
    groups: int = 1
    group_width: int = 64


BLOCK_COUNTS = {18: (2, 2, 2, 2), 34: (3, 4, 6, 3), 50: (3, 4, 6, 3), 101: (3, 4, 23, 3), 152: (3, 8, 36, 3)}
"""The number of blocks in each of the four stages, by depth."""

VARIANTS = {
    **{f"resnet{depth}": ResNetVariant(depth) for depth in BLOCK_COUNTS},
    "resnext50_32x4d": ResNetVariant(50, groups=32, group_width=4),
    "resnext101_32x8d": ResNetVariant(101, groups=32, group_width=8),
    "resnext101_64x4d": ResNetVariant(101, groups=64, group_width=4),
    "wide_resnet50_2": ResNetVariant(50, group_width=128),
    "wide_resnet101_2": ResNetVariant(101, group_width=128),
}
"""The standard architectures, by their names in timm and torchvision."""

MIN_BOTTLENECK_DEPTH = 50


def _build_conv_norm(
    in_channels: int, out_channels: int, kernel_size: int, stride: int = 1, *, groups: int = 1, rngs: nnx.Rngs
) -> tuple[nnx.Conv, nnx.BatchNorm]:
    conv = nnx.Conv(
        in_channels,
        out_channels,
        (kernel_size, kernel_size),
        stride,
        padding=kernel_size // 2,
        feature_group_count=groups,
        use_bias=False,
        rngs=rngs,
    )
    return conv, nnx.BatchNorm(out_channels, use_running_average=True, rngs=rngs)


def _build_downsample(in_channels: int, out_channels: int, stride: int, *, rngs: nnx.Rngs) -> nnx.Sequential | None:
    """Returns the projection on a block's shortcut, or None if the shortcut is the identity."""
    if in_channels == out_channels and stride == 1:
        return None
    return nnx.Sequential(*_build_conv_norm(in_channels, out_channels, 1, stride, rngs=rngs))


def _apply_max_pool(x: jax.Array) -> jax.Array:
    # `nnx.max_pool` supports explicit padding with only one batch axis.
    batch_shape = x.shape[:-3]
    x = x.reshape(-1, *x.shape[-3:])
    x = nnx.max_pool(x, (3, 3), strides=(2, 2), padding=((1, 1), (1, 1)))
    return x.reshape(*batch_shape, *x.shape[1:])


class BasicBlock(nnx.Module):
    """A residual block of two 3x3 convolutions."""

    def __init__(self, in_channels: int, out_channels: int, stride: int, *, rngs: nnx.Rngs) -> None:
        self.conv1, self.bn1 = _build_conv_norm(in_channels, out_channels, 3, stride, rngs=rngs)
        self.conv2, self.bn2 = _build_conv_norm(out_channels, out_channels, 3, rngs=rngs)
        self.downsample = _build_downsample(in_channels, out_channels, stride, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        y = nnx.relu(self.bn1(self.conv1(x)))
        y = self.bn2(self.conv2(y))
        shortcut = x if self.downsample is None else self.downsample(x)
        return nnx.relu(y + shortcut)


class Bottleneck(nnx.Module):
    """A residual block of a 1x1, a 3x3 and a 1x1 convolution.

    The 3x3 convolution has `groups * group_width` channels for every 256 `out_channels`.
    """

    def __init__(
        self, in_channels: int, out_channels: int, stride: int, *, groups: int, group_width: int, rngs: nnx.Rngs
    ) -> None:
        hidden_channels = out_channels * groups * group_width // 256
        self.conv1, self.bn1 = _build_conv_norm(in_channels, hidden_channels, 1, rngs=rngs)
        self.conv2, self.bn2 = _build_conv_norm(hidden_channels, hidden_channels, 3, stride, groups=groups, rngs=rngs)
        self.conv3, self.bn3 = _build_conv_norm(hidden_channels, out_channels, 1, rngs=rngs)
        self.downsample = _build_downsample(in_channels, out_channels, stride, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        y = nnx.relu(self.bn1(self.conv1(x)))
        y = nnx.relu(self.bn2(self.conv2(y)))
        y = self.bn3(self.conv3(y))
        shortcut = x if self.downsample is None else self.downsample(x)
        return nnx.relu(y + shortcut)


class ResNetTrunk(nnx.Module):
    """Maps normalized `[..., h, w, 3]` to `[..., ceil(h / 32), ceil(w / 32), channels]`."""

    def __init__(self, depth: int, groups: int = 1, group_width: int = 64, *, rngs: nnx.Rngs) -> None:
        if depth not in BLOCK_COUNTS:
            raise InputError(f"ResNet depth must be one of {list(BLOCK_COUNTS)}, not {depth}")
        use_bottleneck = depth >= MIN_BOTTLENECK_DEPTH
        if not use_bottleneck and (groups, group_width) != (1, 64):
            raise InputError(
                f"groups={groups} and group_width={group_width} require a depth of at least {MIN_BOTTLENECK_DEPTH}, "
                f"not {depth}"
            )

        def build_block(in_channels: int, out_channels: int, stride: int) -> BasicBlock | Bottleneck:
            if use_bottleneck:
                return Bottleneck(in_channels, out_channels, stride, groups=groups, group_width=group_width, rngs=rngs)
            return BasicBlock(in_channels, out_channels, stride, rngs=rngs)

        def build_stage(in_channels: int, out_channels: int, *, stride: int, block_count: int) -> nnx.Sequential:
            first_block = build_block(in_channels, out_channels, stride)
            other_blocks = [build_block(out_channels, out_channels, 1) for _ in range(block_count - 1)]
            return nnx.Sequential(first_block, *other_blocks)

        width = 256 if use_bottleneck else 64
        block_counts = BLOCK_COUNTS[depth]
        self.conv1, self.bn1 = _build_conv_norm(3, 64, 7, stride=2, rngs=rngs)
        self.layer1 = build_stage(64, width, stride=1, block_count=block_counts[0])
        self.layer2 = build_stage(width, 2 * width, stride=2, block_count=block_counts[1])
        self.layer3 = build_stage(2 * width, 4 * width, stride=2, block_count=block_counts[2])
        self.layer4 = build_stage(4 * width, 8 * width, stride=2, block_count=block_counts[3])
        self.channels = 8 * width

    def stages(self) -> list[Stage]:
        """Returns the layers in four groups, whose outputs have the strides 4, 8, 16 and 32."""
        stem: Stage = [self.conv1, self.bn1, nnx.relu, _apply_max_pool]
        return [[*stem, self.layer1], [self.layer2], [self.layer3], [self.layer4]]

    def __call__(self, x: jax.Array) -> jax.Array:
        return apply_stages(self.stages(), x)


class ResNetHead(nnx.Module):
    """Global average pooling followed by one dense layer."""

    def __init__(self, channels: int, outputs: int, *, rngs: nnx.Rngs) -> None:
        self.fc = nnx.Linear(channels, outputs, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.fc(x.mean((-3, -2)))


class ResNet(Classifier):
    """An untrained ResNet with BatchNorm in inference mode. `jaxdet.load_classifier` loads trained ones.

    Args:
        depth: The number of layers: 18, 34, 50, 101 or 152.
        groups: The number of groups in the 3x3 convolution of each bottleneck.
        group_width: The channels per group in the first stage. A ResNeXt has 32 groups of width 4, and a wide ResNet
            has 1 group of width 128.
        classes: The class names, or the number of classes.

    Example:
        >>> import numpy as np
        >>> ResNet(18, classes=["cat", "dog"], rngs=nnx.Rngs(0))(np.zeros((64, 64, 3), np.uint8)).shape
        (2,)
    """

    def __init__(
        self, depth: int, groups: int = 1, group_width: int = 64, *, classes: int | Sequence[str] = 1000, rngs: nnx.Rngs
    ) -> None:
        class_names = make_class_names(classes)
        trunk = ResNetTrunk(depth, groups, group_width, rngs=rngs)
        head = ResNetHead(trunk.channels, len(class_names), rngs=rngs)
        super().__init__(trunk, head, class_names)
