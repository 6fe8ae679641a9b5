"""A feature pyramid network (FPN, Lin et al. 2017) with one or more output levels."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import nnx

from jaxdet.errors import InputError
from jaxdet.kernels.geometry import ceil_divide
from jaxdet.nn.initializers import fan_in_uniform


class Neck(nnx.Module):
    """Merges a backbone's feature maps top-down, and returns one `[N, rows, columns, channels]` map per stride.

    Args:
        inputs: The stride and the channel count of each backbone feature map. Maps that are finer than all `strides`
            are not used.
        strides: The output strides, as increasing powers of two. A level that is finer than all backbone maps is
            upsampled, and a level that is coarser is subsampled.
        channels: The channel count of each output level.
        norm: Whether to apply a LayerNorm after each lateral convolution. Unlike GroupNorm, its output at one position
            does not depend on other positions.
    """

    def __init__(
        self, inputs: Sequence[tuple[int, int]], strides: Sequence[int], channels: int, *, norm: bool, rngs: nnx.Rngs
    ) -> None:
        is_increasing = list(strides) == sorted(set(strides))
        if not is_increasing or not all(map(_is_power_of_two, strides)):
            raise InputError(f"strides must be increasing powers of two, such as (8, 16, 32), not {tuple(strides)}")
        self.inputs = tuple(stride for stride, _ in inputs)
        self.strides = tuple(strides)
        max_input_stride = max(self.inputs)
        kernel_init = fan_in_uniform(1)

        self.laterals: nnx.Dict[nnx.Sequential] = nnx.Dict()
        for stride, in_channels in inputs:
            if stride >= min(strides[0], max_input_stride):
                conv = nnx.Conv(in_channels, channels, (1, 1), kernel_init=kernel_init, rngs=rngs)
                norm_layers = [nnx.LayerNorm(channels, rngs=rngs)] if norm else []
                self.laterals[f"stride{stride}"] = nnx.Sequential(conv, *norm_layers)

        self.outputs: nnx.Dict[nnx.Conv] = nnx.Dict()
        for stride in strides:
            if stride <= max(strides[0], max_input_stride):
                conv = nnx.Conv(channels, channels, (3, 3), padding=1, kernel_init=kernel_init, rngs=rngs)
                self.outputs[f"stride{stride}"] = conv

    def __call__(self, maps: Sequence[jax.Array], size: tuple[int, ...]) -> list[jax.Array]:
        """Merges the backbone's `maps` of images of `size`. Each output level has `ceil(size / stride)` cells."""
        inputs = dict(zip(self.inputs, maps, strict=True))
        finest_stride = self.strides[0]
        levels = {}
        merged = None
        previous_stride = 0
        for stride in sorted({*inputs, *self.strides}, reverse=True):
            key = f"stride{stride}"
            shape = [ceil_divide(length, stride) for length in size]
            if merged is not None and stride >= finest_stride:
                merged = _crop_or_pad(_upsample_nearest(merged, previous_stride // stride), shape)
            if key in self.laterals:
                lateral = _crop_or_pad(self.laterals[key](inputs[stride]), shape)
                merged = lateral if merged is None else merged + lateral
            if merged is not None and key in self.outputs:
                levels[stride] = self.outputs[key](merged)
            previous_stride = stride

        if not levels:  # All output strides are coarser than the backbone's.
            assert merged is not None
            pooled = _downsample_max(merged, finest_stride // max(inputs))
            levels[finest_stride] = self.outputs[f"stride{finest_stride}"](pooled)

        top_stride = max(levels)
        for stride in self.strides:
            if stride not in levels:
                step = stride // top_stride
                levels[stride] = levels[top_stride][:, ::step, ::step]
        return [levels[stride] for stride in self.strides]


def _is_power_of_two(value: int) -> bool:
    return value >= 1 and value & (value - 1) == 0


def _upsample_nearest(x: jax.Array, factor: int) -> jax.Array:
    return x.repeat(factor, axis=1).repeat(factor, axis=2)


def _downsample_max(x: jax.Array, factor: int) -> jax.Array:
    padding = [(0, -length % factor) for length in x.shape[1:3]]
    return nnx.max_pool(x, (factor, factor), (factor, factor), padding)


def _crop_or_pad(x: jax.Array, shape: Sequence[int]) -> jax.Array:
    """Returns `[N, *shape, C]`: crops at the bottom and right, or pads all sides if unpadded layers shrank the map."""
    x = x[:, : shape[0], : shape[1]]
    missing_counts = (shape[0] - x.shape[1], shape[1] - x.shape[2])
    if not any(missing_counts):
        return x
    padding = [(count // 2, count - count // 2) for count in missing_counts]
    return jnp.pad(x, [(0, 0), *padding, (0, 0)])
