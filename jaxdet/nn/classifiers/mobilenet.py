"""MobileNetV3 (Howard et al. 2019), with channel counts rounded as in timm."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, cast

import jax
from flax import nnx

from jaxdet.errors import InputError
from jaxdet.nn.classifiers.base import Classifier, Stage, apply_stages, make_class_names

# Flax's default, a truncated normal, is slow to trace for this many distinct shapes.
_KERNEL_INIT = nnx.initializers.lecun_uniform()


class BlockConfig(NamedTuple):
    """One row of the paper's architecture tables."""

    kernel_size: int
    stride: int
    expansion_ratio: float
    out_channels: int
    use_se: bool = False
    use_hard_swish: bool = False


_STAGE_CONFIGS = {
    "large": (
        [BlockConfig(3, 1, 1, 16)],
        [BlockConfig(3, 2, 4, 24), BlockConfig(3, 1, 3, 24)],
        [BlockConfig(5, stride, 3, 40, use_se=True) for stride in (2, 1, 1)],
        [
            BlockConfig(3, 2, 6, 80, use_hard_swish=True),
            BlockConfig(3, 1, 2.5, 80, use_hard_swish=True),
            BlockConfig(3, 1, 2.3, 80, use_hard_swish=True),
            BlockConfig(3, 1, 2.3, 80, use_hard_swish=True),
        ],
        [BlockConfig(3, 1, 6, 112, use_se=True, use_hard_swish=True)] * 2,
        [BlockConfig(5, stride, 6, 160, use_se=True, use_hard_swish=True) for stride in (2, 1, 1)],
    ),
    "small": (
        [BlockConfig(3, 2, 1, 16, use_se=True)],
        [BlockConfig(3, 2, 4.5, 24), BlockConfig(3, 1, 3.67, 24)],
        [
            BlockConfig(5, 2, 4, 40, use_se=True, use_hard_swish=True),
            BlockConfig(5, 1, 6, 40, use_se=True, use_hard_swish=True),
            BlockConfig(5, 1, 6, 40, use_se=True, use_hard_swish=True),
        ],
        [BlockConfig(5, 1, 3, 48, use_se=True, use_hard_swish=True)] * 2,
        [BlockConfig(5, stride, 6, 96, use_se=True, use_hard_swish=True) for stride in (2, 1, 1)],
    ),
}


def _round_channels(channels: float) -> int:
    """Rounds to the nearest multiple of 8, or up if the nearest multiple is more than 10% smaller."""
    nearest = max(8, int(channels + 4) // 8 * 8)
    return nearest + 8 if nearest < 0.9 * channels else nearest


def _build_conv_norm(
    in_channels: int,
    out_channels: int,
    kernel_size: int = 1,
    stride: int = 1,
    *,
    groups: int = 1,
    tensorflow: bool,
    rngs: nnx.Rngs,
) -> tuple[nnx.Conv, nnx.BatchNorm]:
    conv = nnx.Conv(
        in_channels,
        out_channels,
        (kernel_size, kernel_size),
        stride,
        padding="SAME" if tensorflow else kernel_size // 2,
        feature_group_count=groups,
        use_bias=False,
        kernel_init=_KERNEL_INIT,
        rngs=rngs,
    )
    norm = nnx.BatchNorm(out_channels, use_running_average=True, epsilon=1e-3 if tensorflow else 1e-5, rngs=rngs)
    return conv, norm


def _build_depthwise_conv_norm(
    channels: int, config: BlockConfig, *, tensorflow: bool, rngs: nnx.Rngs
) -> tuple[nnx.Conv, nnx.BatchNorm]:
    return _build_conv_norm(
        channels, channels, config.kernel_size, config.stride, groups=channels, tensorflow=tensorflow, rngs=rngs
    )


class SqueezeExcite(nnx.Module):
    """Scales each channel by a gate that is computed from the spatial mean of the feature map."""

    def __init__(self, channels: int, *, rngs: nnx.Rngs) -> None:
        reduced_channels = _round_channels(channels / 4)
        self.conv_reduce = nnx.Linear(channels, reduced_channels, kernel_init=_KERNEL_INIT, rngs=rngs)
        self.conv_expand = nnx.Linear(reduced_channels, channels, kernel_init=_KERNEL_INIT, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        reduced = nnx.relu(self.conv_reduce(x.mean((-3, -2), keepdims=True)))
        return x * nnx.hard_sigmoid(self.conv_expand(reduced))


class SeparableBlock(nnx.Module):
    """A depthwise convolution and a linear 1x1 projection. This is the first block, which has no expansion."""

    def __init__(
        self, in_channels: int, out_channels: int, config: BlockConfig, *, tensorflow: bool, rngs: nnx.Rngs
    ) -> None:
        self.conv_dw, self.bn1 = _build_depthwise_conv_norm(in_channels, config, tensorflow=tensorflow, rngs=rngs)
        self.se = SqueezeExcite(in_channels, rngs=rngs) if config.use_se else None
        self.conv_pw, self.bn2 = _build_conv_norm(in_channels, out_channels, tensorflow=tensorflow, rngs=rngs)
        self.residual = in_channels == out_channels and config.stride == 1

    def __call__(self, x: jax.Array) -> jax.Array:
        y = nnx.relu(self.bn1(self.conv_dw(x)))
        if self.se is not None:
            y = self.se(y)
        y = self.bn2(self.conv_pw(y))
        return x + y if self.residual else y


class InvertedResidual(nnx.Module):
    """A 1x1 expansion, a depthwise convolution and a linear 1x1 projection."""

    def __init__(
        self, in_channels: int, out_channels: int, config: BlockConfig, *, tensorflow: bool, rngs: nnx.Rngs
    ) -> None:
        hidden_channels = _round_channels(in_channels * config.expansion_ratio)
        self.conv_pw, self.bn1 = _build_conv_norm(in_channels, hidden_channels, tensorflow=tensorflow, rngs=rngs)
        self.conv_dw, self.bn2 = _build_depthwise_conv_norm(hidden_channels, config, tensorflow=tensorflow, rngs=rngs)
        self.se = SqueezeExcite(hidden_channels, rngs=rngs) if config.use_se else None
        self.conv_pwl, self.bn3 = _build_conv_norm(hidden_channels, out_channels, tensorflow=tensorflow, rngs=rngs)
        self.activation = nnx.hard_swish if config.use_hard_swish else nnx.relu
        self.residual = in_channels == out_channels and config.stride == 1

    def __call__(self, x: jax.Array) -> jax.Array:
        y = self.activation(self.bn1(self.conv_pw(x)))
        y = self.activation(self.bn2(self.conv_dw(y)))
        if self.se is not None:
            y = self.se(y)
        y = self.bn3(self.conv_pwl(y))
        return x + y if self.residual else y


class Expansion(nnx.Module):
    """The final 1x1 convolution of the trunk."""

    def __init__(self, in_channels: int, out_channels: int, *, tensorflow: bool, rngs: nnx.Rngs) -> None:
        self.conv, self.bn1 = _build_conv_norm(in_channels, out_channels, tensorflow=tensorflow, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return nnx.hard_swish(self.bn1(self.conv(x)))


class MobileNetV3Trunk(nnx.Module):
    """Maps normalized `[..., h, w, 3]` to `[..., ceil(h / 32), ceil(w / 32), channels]`."""

    def __init__(
        self, size: Literal["large", "small"], *, width: float = 1.0, tensorflow: bool = False, rngs: nnx.Rngs
    ) -> None:
        if size not in _STAGE_CONFIGS:
            raise InputError(f"MobileNetV3 size must be one of {list(_STAGE_CONFIGS)}, not {size!r}")
        channels = 16 if width < 0.75 else _round_channels(16 * width)
        self.conv_stem, self.bn1 = _build_conv_norm(3, channels, 3, stride=2, tensorflow=tensorflow, rngs=rngs)

        block_groups = []
        for configs in _STAGE_CONFIGS[size]:
            blocks = []
            for config in configs:
                block_class = SeparableBlock if config.expansion_ratio == 1 else InvertedResidual
                out_channels = _round_channels(config.out_channels * width)
                blocks.append(block_class(channels, out_channels, config, tensorflow=tensorflow, rngs=rngs))
                channels = out_channels
            block_groups.append(nnx.Sequential(*blocks))

        last_config = _STAGE_CONFIGS[size][-1][-1]
        self.channels = _round_channels(6 * last_config.out_channels * width)
        expansion = Expansion(channels, self.channels, tensorflow=tensorflow, rngs=rngs)
        self.blocks = nnx.Sequential(*block_groups, nnx.Sequential(expansion))

    def stages(self) -> list[Stage]:
        """Returns the layers in four groups, whose outputs have the strides 4, 8, 16 and 32."""
        stages: list[Stage] = [[self.conv_stem, self.bn1, nnx.hard_swish]]
        for block_group in self.blocks.layers:
            first_block = cast(nnx.Sequential, block_group).layers[0]
            if hasattr(first_block, "conv_dw") and first_block.conv_dw.strides == 2:
                stages.append([])
            stages[-1].append(block_group)
        return [stages[0] + stages[1], *stages[2:]]

    def __call__(self, x: jax.Array) -> jax.Array:
        return apply_stages(self.stages(), x)


class MobileNetV3Head(nnx.Module):
    """Global average pooling followed by two dense layers."""

    def __init__(self, channels: int, outputs: int, *, hidden: int, rngs: nnx.Rngs) -> None:
        self.conv_head = nnx.Linear(channels, hidden, rngs=rngs)
        self.classifier = nnx.Linear(hidden, outputs, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        pooled = x.mean((-3, -2))
        return self.classifier(nnx.hard_swish(self.conv_head(pooled)))


class MobileNetV3(Classifier):
    """An untrained MobileNetV3 with BatchNorm in inference mode. `jaxdet.load_classifier` loads trained ones.

    Args:
        size: The variant, "large" or "small".
        width: The multiplier of the channel counts.
        tensorflow: Whether to use SAME padding and a BatchNorm epsilon of 1e-3, as weights from TensorFlow require.
        classes: The class names, or the number of classes.

    Example:
        >>> nnx.eval_shape(lambda: MobileNetV3("large", rngs=nnx.Rngs(0))).trunk.channels
        960
    """

    def __init__(
        self,
        size: Literal["large", "small"],
        *,
        width: float = 1.0,
        tensorflow: bool = False,
        classes: int | Sequence[str] = 1000,
        rngs: nnx.Rngs,
    ) -> None:
        class_names = make_class_names(classes)
        trunk = MobileNetV3Trunk(size, width=width, tensorflow=tensorflow, rngs=rngs)
        head = MobileNetV3Head(trunk.channels, len(class_names), hidden=1280 if size == "large" else 1024, rngs=rngs)
        super().__init__(trunk, head, class_names)
