"""Converting the tensors of a torchvision Faster R-CNN to the weights of a `FasterRCNN`."""

from collections.abc import Container, Iterator, Mapping
from typing import cast

import jax
import numpy as np
from flax import nnx

from jaxdet.detectors import FasterRCNN
from jaxdet.errors import InputError
from jaxdet.nn import Backbone
from jaxdet.store.importers.state_dict import StateDictReader, to_flax_layout
from jaxdet.store.importers.torchvision_keys import get_dense_layer_names
from jaxdet.store.torch_format.reader import LazyTensor

_MODEL_PREFIXES = ("backbone.", "rpn.", "roi_heads.")

type _Layer = nnx.Conv | nnx.Linear | nnx.BatchNorm


def load_weights(detector: FasterRCNN, state_dict: Mapping[str, LazyTensor], epsilon: float) -> None:
    """Sets every weight of an abstract detector, and checks that no tensor of the model is unused.

    A BatchNorm of the FPN or the box head is folded into the preceding convolution. The statistics of a BatchNorm of
    the backbone are folded into its scale and bias. The detector therefore does not need to store `epsilon`.
    """
    reader = StateDictReader(state_dict, required_names=[key for key in state_dict if key.startswith(_MODEL_PREFIXES)])
    for layer, name in _iterate_layers(detector, state_dict):
        with np.errstate(all="ignore"):  # Non-finite results are reported below.
            if isinstance(layer, nnx.BatchNorm):
                weights = _convert_batch_norm(layer, reader, name, epsilon)
            else:
                weights = _convert_linear_layer(detector, layer, reader, name, epsilon)
        for variable_name, value in weights.items():
            if not np.isfinite(value).all():
                raise InputError(f"layer {name!r} has weights that are not finite after conversion")
            getattr(layer, variable_name).set_value(jax.device_put(np.ascontiguousarray(value)))
    reader.check_all_read()


def _iterate_layers(detector: FasterRCNN, keys: Container[str]) -> Iterator[tuple[_Layer, str]]:
    """Yields each layer that has weights, with its name in torchvision."""
    trunk = cast(nnx.Module, cast(Backbone, detector.backbone).trunk)
    for path, layer in nnx.iter_modules(trunk):
        if isinstance(layer, nnx.Conv | nnx.BatchNorm):
            name = ".".join(str(component) for component in path if component != "layers")
            yield layer, f"backbone.body.{name}"

    neck = detector.neck
    for index, stride in enumerate(detector.settings.strides[:-1]):  # The last level is subsampled and has no weights.
        yield cast(nnx.Conv, neck.laterals[f"stride{stride}"].layers[0]), f"backbone.fpn.inner_blocks.{index}.0"
        yield neck.outputs[f"stride{stride}"], f"backbone.fpn.layer_blocks.{index}.0"

    rpn = detector.rpn
    for index, conv in enumerate([rpn.conv, *rpn.further]):
        yield conv, f"rpn.head.conv.{index}.0"
    yield rpn.logits, "rpn.head.cls_logits"
    yield rpn.deltas, "rpn.head.bbox_pred"

    head = detector.head
    for index, conv in enumerate(head.convs):
        yield conv, f"roi_heads.box_head.{index}.0"
    dense_layer_names = get_dense_layer_names(keys, len(head.convs))
    yield head.fc1, dense_layer_names[0]
    if head.fc2 is not None:
        yield head.fc2, dense_layer_names[1]
    yield head.logits, "roi_heads.box_predictor.cls_score"
    yield cast(nnx.Linear, head.deltas), "roi_heads.box_predictor.bbox_pred"


def _convert_batch_norm(
    layer: nnx.BatchNorm, reader: StateDictReader, name: str, epsilon: float
) -> dict[str, np.ndarray]:
    """Returns the variables with which `layer` computes the same affine function as the BatchNorm `name`."""
    scale, bias = _fold_batch_norm(reader, name, layer.num_features, epsilon)
    zeros = 0 * bias
    return {"scale": scale, "bias": bias, "mean": zeros, "var": zeros + (1 - layer.epsilon)}


def _fold_batch_norm(
    reader: StateDictReader, name: str, channels: int, epsilon: float
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the float32 scale and shift that are equivalent to the BatchNorm `name` in inference mode."""

    def read_vector(suffix: str) -> np.ndarray:
        return reader.read_tensor(f"{name}.{suffix}", (channels,)).astype(np.float64)

    weight = read_vector("weight")
    bias = read_vector("bias")
    mean = read_vector("running_mean")
    variance = read_vector("running_var")
    scale = weight / np.sqrt(variance + epsilon)
    shift = bias - mean * scale
    return scale.astype(np.float32), shift.astype(np.float32)


def _convert_linear_layer(
    detector: FasterRCNN, layer: nnx.Conv | nnx.Linear, reader: StateDictReader, name: str, epsilon: float
) -> dict[str, np.ndarray]:
    """Returns the kernel and, if `layer` has one, the bias of the convolution or dense layer `name`."""
    head = detector.head
    *kernel_size, in_features, out_features = layer.kernel.shape
    if layer is head.deltas:
        out_features += 4  # torchvision also predicts deltas for background.
    is_pointwise_conv = not kernel_size and name.startswith("rpn.")  # These are dense layers in jaxdet.
    torch_kernel_size = [1, 1] if is_pointwise_conv else kernel_size
    kernel = reader.read_tensor(f"{name}.weight", (out_features, in_features, *torch_kernel_size))
    kernel = kernel.astype(np.float32, copy=False)
    if layer is head.fc1:  # torchvision flattens a region channels-first, and jaxdet channels-last.
        channels_first_kernel = kernel.reshape(out_features, detector.settings.channels, -1)
        kernel = channels_first_kernel.swapaxes(1, 2).reshape(out_features, -1)
    kernel = to_flax_layout(kernel).reshape(*kernel_size, in_features, out_features)
    if layer.bias is None:
        return {"kernel": kernel}

    norm_name = _find_following_norm(reader, name)
    if norm_name is None or f"{name}.bias" in reader:
        bias = reader.read_tensor(f"{name}.bias", (out_features,)).astype(np.float32)
    else:
        bias = np.zeros(out_features, np.float32)
    if norm_name is not None:
        if f"{norm_name}.running_var" not in reader:
            raise InputError(f"layer {norm_name!r} is a normalization other than BatchNorm")
        scale, shift = _fold_batch_norm(reader, norm_name, out_features, epsilon)
        kernel = kernel * scale
        bias = bias * scale + shift

    # Background is the first class in torchvision. In jaxdet it is the last class and has no deltas.
    if layer is head.logits:
        return {"kernel": np.roll(kernel, -1, axis=-1), "bias": np.roll(bias, -1)}
    if layer is head.deltas:
        return {"kernel": kernel[..., 4:], "bias": bias[4:]}
    return {"kernel": kernel, "bias": bias}


def _find_following_norm(keys: Container[str], conv_name: str) -> str | None:
    """Returns the name of the normalization that follows a convolution in its `Conv2dNormActivation`, if any."""
    block_name, _, index = conv_name.rpartition(".")
    norm_name = f"{block_name}.1"
    return norm_name if index == "0" and f"{norm_name}.weight" in keys else None
