"""Adapting any module as a backbone, and inferring the strides and channel counts of its feature maps."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import errors, linen, nnx

from jaxdet.errors import InputError
from jaxdet.nn.backbone import Backbone
from jaxdet.nn.classifiers.base import Classifier
from jaxdet.nn.linen import LinenBackbone

# With an aspect ratio of 3:5, the (channels, rows) of a channels-first map cannot be mistaken for (rows, columns).
_PROBE_SHAPE = (1, 768, 1280, 3)
# The image pixels that a feature map can lose to unpadded layers, and gain from padding.
_MAX_CROPPED_PIXELS = 384
_MAX_PADDED_PIXELS = 256
_TRAINING_MODE_ERRORS = (errors.TraceContextError, errors.ModifyScopeVariableError, errors.InvalidRngError)


class FeatureMapSpec(NamedTuple):
    """The stride in image pixels and the channel count of one feature map."""

    stride: int
    channels: int


def as_backbone(module: object) -> nnx.Module:
    """Returns the backbone of a classifier, or a copy of a custom module in inference mode."""
    if isinstance(module, Classifier) and hasattr(module.trunk, "stages"):
        return Backbone.of(module)
    if isinstance(module, linen.Module):
        if module.scope is None:
            raise InputError("a Linen backbone needs its variables: pass jaxdet.nn.LinenBackbone(module, variables)")
        return LinenBackbone(*module.unbind())
    if not isinstance(module, nnx.Module) or not callable(module):
        description = f"the class {module.__name__}" if isinstance(module, type) else f"a {type(module).__name__}"
        raise InputError(
            "backbone must be a classifier from jaxdet.load_classifier, or an nnx.Module or jaxdet.nn.LinenBackbone "
            f"that maps [N, H, W, 3] to a feature map or a list of feature maps, not {description}"
        )
    backbone = nnx.clone(module)
    backbone.eval()
    for _, submodule in nnx.iter_modules(backbone):
        if isinstance(submodule, nnx.bridge.ToNNX):
            # The bridge would advance its random streams on every call, even if no layer uses a key.
            submodule.to_nnx__rngs = None
    return backbone


def compute_feature_maps(backbone: nnx.Module, images: jax.Array) -> list[jax.Array]:
    """Returns the output of `backbone` as a list, whether that is one feature map or a list, tuple or dict of them."""
    try:
        outputs = backbone(images)
    except _TRAINING_MODE_ERRORS as error:
        raise InputError(
            "backbone updates its state or uses random numbers, as BatchNorm and Dropout do in training mode, but a "
            "detector requires inference mode: call eval() on an NNX module, or pass the inference arguments of a "
            "Linen module, as in jaxdet.nn.LinenBackbone(module, variables, train=False)"
        ) from error
    # `jax.tree.leaves` would sort a dict by key.
    return list(outputs.values()) if isinstance(outputs, dict) else jax.tree.leaves(outputs)


def infer_backbone_spec(backbone: nnx.Module) -> list[FeatureMapSpec]:
    """Infers the stride and the channel count of each feature map from the output shapes on an abstract image."""
    shapes = _get_probe_output_shapes(backbone)
    strides = []
    for shape in shapes:
        stride = _infer_stride(shape[1], shape[2]) if len(shape) == 4 else None
        if stride is not None:
            strides.append(stride)

    if not shapes or len(strides) < len(shapes):
        is_channels_first = any(len(shape) == 4 and _infer_stride(shape[2], shape[3]) for shape in shapes)
        hint = "; put their channels last" if is_channels_first else ""
        raise InputError(
            "backbone must return feature maps of shape [N, rows, columns, channels], "
            f"but returns {shapes} for an input of shape {list(_PROBE_SHAPE)}{hint}"
        )

    are_powers_of_two = all(stride >= 1 and math.log2(stride).is_integer() for stride in strides)
    if not are_powers_of_two or len(set(strides)) < len(strides):
        formatted = ", ".join(f"{stride:.2g}" if stride < 10 else f"{stride:.0f}" for stride in strides)
        raise InputError(f"backbone feature maps must have distinct strides that are powers of two, not {formatted}")
    return [FeatureMapSpec(int(stride), shape[3]) for stride, shape in zip(strides, shapes, strict=True)]


def _get_probe_output_shapes(backbone: nnx.Module) -> list[list[int]]:
    try:
        outputs = jax.eval_shape(compute_feature_maps, backbone, jax.ShapeDtypeStruct(_PROBE_SHAPE, jnp.float32))
    except InputError:
        raise
    except Exception as error:  # A custom module can raise any exception.
        raise InputError(
            "backbone must accept channels-last [N, H, W, 3] images of any size as its only argument, "
            f"but for shape {list(_PROBE_SHAPE)} raises {type(error).__name__}: {error}"
        ) from error
    return [list(getattr(output, "shape", ())) for output in outputs]


def _infer_stride(row_count: int, column_count: int) -> float | None:
    """Returns the stride of a feature map of the probe image, or None if no stride explains its size.

    Padding changes both sides by the same amount, so the difference between the sides depends only on the stride.
    """
    _, height, width, _ = _PROBE_SHAPE
    if column_count <= row_count:
        return None
    stride = (width - height) / (column_count - row_count)
    extra_pixels = row_count * stride - height
    return stride if -_MAX_CROPPED_PIXELS < extra_pixels < _MAX_PADDED_PIXELS else None
