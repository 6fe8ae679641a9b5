"""Initializing a rebuilt detector from a trained one, so that it computes what the trained one does."""

import math
from collections.abc import Hashable, Mapping, Sequence

import jax
import numpy as np
from flax import nnx

from jaxdet import ops
from jaxdet.detectors import Detector, FasterRCNN
from jaxdet.nn.heads import BoxHead
from jaxdet.text import casefold_name, normalize_name

type _Path = tuple[Hashable, ...]

_ANCHOR_SETTINGS = ("anchor_sizes", "aspect_ratios")
_ANCHOR_DEPENDENT_LAYERS = (("rpn", "logits"), ("rpn", "deltas"))
_NEW_CLASS_PROBABILITY = 1e-3  # The fraction of the background's probability that all new classes take together.
_ADDED_CONTEXT_SCALE = 1e-3  # Nonzero, because a ReLU follows, whose gradient at 0 is 0.


def match_class_names(source_classes: Sequence[str], classes: Sequence[str]) -> np.ndarray:
    """Returns the index in `source_classes` of each of `classes`, or -1. Case is ignored if no name matches exactly.

    >>> match_class_names(["cat", "dog", "eel"], ["Dog", "ant", "cat", "CAT"]).tolist()
    [1, -1, 0, -1]
    """
    source_labels = np.full(len(classes), -1)
    for get_key in (normalize_name, casefold_name):
        unused_labels = {
            get_key(name): label for label, name in enumerate(source_classes) if label not in source_labels
        }
        for label in np.flatnonzero(source_labels < 0).tolist():
            source_labels[label] = unused_labels.pop(get_key(classes[label]), -1)
    return source_labels


def transfer_weights(source: Detector, target: Detector) -> None:
    """Sets the variables of `target` from `source`, in place.

    Per-class outputs are matched by class name, and added layers start as a no-op. A variable whose shape has changed
    keeps its initial value.
    """
    source_variables = nnx.to_flat_state(nnx.state(source, nnx.Variable))
    source_values: dict[_Path, jax.Array] = {path: variable.get_value() for path, variable in source_variables}
    source_labels = match_class_names(source.classes, target.classes)
    has_same_anchors = all(
        getattr(source.settings, name, None) == getattr(target.settings, name, None) for name in _ANCHOR_SETTINGS
    )
    has_per_class_boxes = isinstance(getattr(target, "head", None), BoxHead)
    for path, variable in nnx.to_flat_state(nnx.state(target, nnx.Variable)):
        layer = path[:2]
        initial_value = variable.get_value()
        value = source_values.get(path)
        if value is None:
            value = _initialize_added_variable(path, initial_value, source_values, has_norm=target.settings.norm)
        elif layer in _ANCHOR_DEPENDENT_LAYERS and not has_same_anchors:
            if (source_labels < 0).all() or not (isinstance(source, FasterRCNN) and isinstance(target, FasterRCNN)):
                continue
            value = _remap_anchor_outputs(value, source, target)
        elif layer == ("head", "logits") and value.shape[:-1] == initial_value.shape[:-1]:
            value = _remap_class_logits(value, initial_value, source_labels, len(source.classes))
        elif layer == ("head", "deltas") and has_per_class_boxes:
            value = _remap_box_deltas(value, source_labels)
        if value.shape == initial_value.shape:
            variable.set_value(value)


def _initialize_added_variable(
    path: _Path, initial_value: jax.Array, source_values: Mapping[_Path, jax.Array], *, has_norm: bool
) -> jax.Array:
    """Returns the value with which a layer that the source lacks changes the features as little as possible."""
    match path:
        case ("neck", "laterals", level, "layers", _, name):
            is_added_level = ("neck", "laterals", level, "layers", 0, "kernel") not in source_values
            if is_added_level and name == ("scale" if has_norm else "kernel"):
                return jax.device_put(np.zeros(initial_value.shape, initial_value.dtype))
        case ("neck", "outputs", level, name):
            source_levels = [source_path[2] for source_path in source_values if source_path[:2] == path[:2]]
            nearest_level = min(source_levels, key=lambda other: abs(_parse_level(other) - _parse_level(level)))
            return source_values["neck", "outputs", nearest_level, name]
        case ("rpn", "further", _, "kernel") | ("head", "convs", _, "kernel") | ("head", "fc2", "kernel"):
            kernel = np.zeros(initial_value.shape, initial_value.dtype)
            center_tap = tuple(length // 2 for length in kernel.shape[:-2])
            kernel[center_tap] = np.eye(*kernel.shape[-2:])
            return jax.device_put(kernel)
        case ("context", "region", "kernel"):
            return initial_value * _ADDED_CONTEXT_SCALE
    return initial_value


def _parse_level(key: Hashable) -> float:
    """Returns the pyramid level of a key of the neck, such as 4 for "stride16"."""
    return math.log2(int(str(key).removeprefix("stride")))


def _remap_anchor_outputs(weights: jax.Array, source: FasterRCNN, target: FasterRCNN) -> jax.Array:
    """Gives each anchor of `target` the `[..., A * outputs]` `weights` of the most similar anchor of `source`."""
    source_shapes = _get_first_level_anchor_shapes(source)
    distances = np.abs(np.log(_get_first_level_anchor_shapes(target)[:, None] / source_shapes)).sum(axis=-1)
    leading_shape = weights.shape[:-1]
    anchor_weights = np.asarray(weights).reshape(*leading_shape, len(source_shapes), -1)
    return jax.device_put(anchor_weights[..., distances.argmin(axis=1), :].reshape(*leading_shape, -1))


def _get_first_level_anchor_shapes(detector: FasterRCNN) -> np.ndarray:
    settings = detector.settings
    sizes_per_level = len(settings.anchor_sizes) // len(settings.strides)
    return ops.anchor_shapes(settings.anchor_sizes[:sizes_per_level], settings.aspect_ratios)


def _remap_class_logits(
    weights: jax.Array, initial_weights: jax.Array, source_labels: np.ndarray, source_class_count: int
) -> jax.Array:
    """Gathers a kernel or bias of class logits: `source_labels`, the background, and then the removed classes.

    The removed classes count as background, and new classes (-1) divide the background's probability with it, so the
    softmax of each shared class is unchanged. If no class is shared, new classes keep `initial_weights`.
    """
    background_columns = np.arange(source_class_count, weights.shape[-1])
    removed_columns = np.setdiff1d(np.arange(source_class_count), source_labels)
    output_count = initial_weights.shape[-1]
    columns = np.concatenate([source_labels, background_columns, removed_columns, np.full(output_count, -1)])
    columns = columns[:output_count]
    is_new = columns < 0
    if (source_labels < 0).all() or not len(background_columns):
        return jax.device_put(np.where(is_new, initial_weights, np.asarray(weights)[..., columns]))

    gathered_weights = np.asarray(weights)[..., np.where(is_new, source_class_count, columns)]
    is_bias = weights.ndim == 1
    if is_bias and is_new.any():
        gathered_weights[is_new] += math.log(_NEW_CLASS_PROBABILITY / is_new.sum())
        gathered_weights[columns == source_class_count] += math.log1p(-_NEW_CLASS_PROBABILITY)
    return jax.device_put(gathered_weights)


def _remap_box_deltas(weights: jax.Array, source_labels: np.ndarray) -> jax.Array:
    """Gathers `source_labels` of `[..., 4 * K]` weights. A new class, marked -1, gets the mean of all old classes."""
    leading_shape = weights.shape[:-1]
    class_weights = np.asarray(weights).reshape(*leading_shape, -1, 4)
    mean_weights = class_weights.mean(axis=-2, keepdims=True)
    weights_with_mean = np.concatenate([class_weights, mean_weights], axis=-2)
    return jax.device_put(weights_with_mean[..., source_labels, :].reshape(*leading_shape, -1))
