"""Detection heads, which map features to logits and box deltas. Background is the last class logit."""

from collections.abc import Iterable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from jaxdet import kernels
from jaxdet.nn.initializers import fan_in_uniform

_HIDDEN_INIT = fan_in_uniform(1)
_OUTPUT_INIT = fan_in_uniform(0.003)


def _build_conv(channels: int, rngs: nnx.Rngs) -> nnx.Conv:
    return nnx.Conv(channels, channels, (3, 3), padding=1, kernel_init=_HIDDEN_INIT, rngs=rngs)


def _apply_convs(convs: Iterable[nnx.Conv], x: jax.Array) -> jax.Array:
    for conv in convs:
        x = nnx.relu(conv(x))
    return x


def _merge_background_logits(logits: jax.Array, background_count: int) -> jax.Array:
    """Maps `[..., K + background_count]` logits to `[..., K + 1]` with the same softmax for the K classes."""
    if background_count == 1:
        return logits
    background_logit = jax.nn.logsumexp(logits[..., -background_count:], axis=-1, keepdims=True)
    return jnp.concatenate([logits[..., :-background_count], background_logit], axis=-1)


class ProposalHead(nnx.Module):
    """The head of a region proposal network (RPN): 3x3 convolutions, then an objectness logit and 4 deltas per anchor.

    Args:
        channels: The channel count of the input and of each convolution.
        anchors: The number of anchors per feature map cell.
        convs: The number of 3x3 convolutions.
    """

    def __init__(self, channels: int, anchors: int, *, convs: int = 1, rngs: nnx.Rngs) -> None:
        self.conv = _build_conv(channels, rngs)
        self.further = nnx.List(_build_conv(channels, rngs) for _ in range(convs - 1))
        self.logits = nnx.Linear(channels, anchors, kernel_init=_OUTPUT_INIT, rngs=rngs)
        self.deltas = nnx.Linear(channels, 4 * anchors, kernel_init=_OUTPUT_INIT, rngs=rngs)

    def __call__(self, features: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Maps `[rows, columns, C]` to logits `[N]` and deltas `[N, 4]`, in the order of `ops.anchor_grid`."""
        x = _apply_convs([self.conv, *self.further], features)
        return self.logits(x).reshape(-1), self.deltas(x).reshape(-1, 4)


class BoxHead(nnx.Module):
    """The RoI head: dense layers on the features of each region, then class logits and per-class box deltas.

    Args:
        inputs: The flattened size `height * width * C` of the features of one region.
        hidden: The width of the dense layers.
        classes: The number of classes K, excluding background.
        regress: Whether to predict box deltas.
        layers: The number of dense layers, 1 or 2.
        convs: The channel count of each 3x3 convolution before the dense layers. Each must equal C.
        background_logits: The number of outputs that are merged into the background logit.
    """

    def __init__(
        self,
        inputs: int,
        hidden: int,
        classes: int,
        *,
        regress: bool = True,
        layers: int = 2,
        convs: Sequence[int] = (),
        background_logits: int = 1,
        rngs: nnx.Rngs,
    ) -> None:
        self.background_logits = background_logits
        self.convs = nnx.List(_build_conv(channels, rngs) for channels in convs)
        self.fc1 = nnx.Linear(inputs, hidden, kernel_init=_HIDDEN_INIT, rngs=rngs)
        self.fc2 = nnx.Linear(hidden, hidden, kernel_init=_HIDDEN_INIT, rngs=rngs) if layers > 1 else None
        self.logits = nnx.Linear(hidden, classes + background_logits, kernel_init=_OUTPUT_INIT, rngs=rngs)
        self.deltas = nnx.Linear(hidden, 4 * classes, kernel_init=_OUTPUT_INIT, rngs=rngs) if regress else None

    def __call__(self, features: jax.Array, context: jax.Array | None = None) -> tuple[jax.Array, jax.Array]:
        """Maps `[R, height, width, C]` to logits `[R, K + 1]` and deltas `[R, K, 4]`, which are 0 without `regress`.

        `context`, of shape `[R, hidden]`, is added to the input of the logits layer.
        """
        x = kernels.tuned(partial(_apply_convs, self.convs))(features)
        x = nnx.relu(self.fc1(lax.collapse(x, 1)))
        if self.fc2 is not None:
            x = nnx.relu(self.fc2(x))
        logits = _merge_background_logits(self.logits(x if context is None else x + context), self.background_logits)
        deltas_shape = (len(x), logits.shape[-1] - 1, 4)
        deltas = jnp.zeros(deltas_shape) if self.deltas is None else self.deltas(x).reshape(deltas_shape)
        return logits, deltas


class ContextHead(nnx.Module):
    """A dense layer on the backbone's last feature map, averaged over each region and over the entire image.

    A pretrained classifier predicts from the mean of that map, and a narrow neck discards most of its channels.
    """

    def __init__(self, channels: int, hidden: int, *, rngs: nnx.Rngs) -> None:
        self.region_norm = nnx.LayerNorm(channels, rngs=rngs)
        self.scene_norm = nnx.LayerNorm(channels, rngs=rngs)
        self.region = nnx.Linear(channels, hidden, kernel_init=_HIDDEN_INIT, rngs=rngs)
        self.scene = nnx.Linear(channels, hidden, kernel_init=nnx.initializers.zeros, use_bias=False, rngs=rngs)

    def __call__(self, region_means: jax.Array, image_mean: jax.Array) -> jax.Array:
        """Maps `region_means` `[R, C]` and `image_mean` `[C]` to `[R, hidden]`."""
        region_features = self.region(self.region_norm(region_means))
        image_features = self.scene(self.scene_norm(image_mean))
        return nnx.relu(region_features + image_features)


class WindowHead(nnx.Module):
    """OverFeat's head: a 2x2 max pool with stride 1, then dense layers on 3x3 pooled cells, applied as convolutions.

    Pooling with stride 1 and dilating the next layer halves the output stride. A window covers 6x6 input cells.

    Args:
        channels: The channel count C of the input.
        hidden: The width of the dense layers.
        classes: The number of classes K, excluding background.
        background_logits: The number of outputs that are merged into the background logit.
    """

    def __init__(self, channels: int, hidden: int, classes: int, *, background_logits: int = 1, rngs: nnx.Rngs) -> None:
        self.background_logits = background_logits
        self.fc1 = nnx.Conv(channels, hidden, (3, 3), kernel_dilation=2, padding=2, kernel_init=_HIDDEN_INIT, rngs=rngs)
        self.fc2 = nnx.Linear(hidden, hidden, kernel_init=_HIDDEN_INIT, rngs=rngs)
        self.logits = nnx.Linear(hidden, classes + background_logits, kernel_init=_OUTPUT_INIT, rngs=rngs)
        self.deltas = nnx.Linear(hidden, 4, kernel_init=_OUTPUT_INIT, rngs=rngs)

    def __call__(self, features: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Maps `[rows, columns, C]` to logits `[rows * columns, K + 1]` and deltas `[rows * columns, 4]`."""
        # Pool with slices, because the gradient of an overlapping `reduce_window` is slow.
        x = jnp.pad(features, ((0, 1), (0, 1), (0, 0)), constant_values=-jnp.inf)
        x = jnp.maximum(x[:-1], x[1:])
        x = jnp.maximum(x[:, :-1], x[:, 1:])
        x = nnx.relu(self.fc1(x))
        x = nnx.relu(self.fc2(lax.collapse(x, 0, 2)))
        return _merge_background_logits(self.logits(x), self.background_logits), self.deltas(x)
