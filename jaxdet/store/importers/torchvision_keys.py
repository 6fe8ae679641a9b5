"""Finding torchvision Faster R-CNN state dicts in a checkpoint, and inferring their architecture from the keys."""

import math
import re
from collections.abc import Container, Mapping
from typing import Any, NamedTuple

from jaxdet.errors import InputError
from jaxdet.nn.classifiers import resnet
from jaxdet.store.importers.state_dict import get_tensor
from jaxdet.store.torch_format.reader import LazyTensor

_STEM_KEY = "backbone.body.conv1.weight"
_CLASS_SCORE_KEY = "roi_heads.box_predictor.cls_score.weight"
_MAX_STATE_DICTS = 16
_FPN_STRIDES = (4, 8, 16, 32, 64)

# The key components that `DataParallel`, `torch.compile` and activation checkpointing insert.
_WRAPPER_PATTERN = re.compile(r"(?<![^.])(module|_orig_mod|_checkpoint_wrapped_module)\.")
# Before torchvision 0.13, these convolutions were not wrapped in a `Sequential`.
_LEGACY_KEY_REPLACEMENTS = (
    (re.compile(r"(backbone\.fpn\.(?:inner|layer)_blocks\.\d)\.(weight|bias)"), r"\1.0.\2"),
    (re.compile(r"(rpn\.head\.conv)\.(weight|bias)"), r"\1.0.0.\2"),
)
# Maps a substring of a key to the unsupported model that it indicates.
_UNSUPPORTED_MODELS = {
    "roi_heads.mask_": "a Mask R-CNN",
    "roi_heads.keypoint_": "a Keypoint R-CNN",
    "head.classification_head.": "a RetinaNet, FCOS or SSD",
    "proposal_generator.": "a Detectron2 model",
    "rpn_head.rpn_conv.": "an MMDetection model",
    "backbone.body.0.0.weight": "a detector with a MobileNet backbone",
    "backbone.fpn.extra_blocks.": "an FPN with learned extra levels",
}


class Architecture(NamedTuple):
    """The architecture that the tensor shapes of a state dict determine.

    Attributes:
        backbone: A key of `jaxdet.store.ARCHITECTURES`.
        class_count: The number of classes, excluding background.
        anchors_per_cell: The number of anchors at each position of a feature map.
        settings: The fields of `FasterRCNN.Settings` that determine weight shapes.
    """

    backbone: str
    class_count: int
    anchors_per_cell: int
    settings: dict[str, Any]


def find_state_dicts(tensors: Mapping[str, LazyTensor]) -> dict[str, dict[str, LazyTensor]]:
    """Returns each Faster R-CNN state dict among `tensors` by its key prefix, with current torchvision key names.

    Raises:
        InputError: `tensors` contains no Faster R-CNN, or contains an unsupported model.
    """
    tensors = {_WRAPPER_PATTERN.sub("", key): tensor for key, tensor in tensors.items()}
    prefixes = [key.removesuffix(_CLASS_SCORE_KEY) for key in tensors if key.endswith(_CLASS_SCORE_KEY)]
    state_dicts = {}
    for prefix in prefixes[:_MAX_STATE_DICTS]:
        state_dicts[prefix.rstrip(".")] = {
            _upgrade_key(key.removeprefix(prefix)): tensor for key, tensor in tensors.items() if key.startswith(prefix)
        }

    model_keys = next(iter(state_dicts.values()), tensors)
    for substring, description in _UNSUPPORTED_MODELS.items():
        if any(substring in key for key in model_keys):
            raise InputError(f"the file contains {description}")
    if not tensors:
        raise InputError("the file contains no tensors, so no Faster R-CNN")
    if not state_dicts:
        raise InputError(
            f"the file contains {len(tensors):,} tensors, such as {next(iter(tensors))!r}, but no Faster R-CNN"
        )
    return state_dicts


def infer_architecture(state_dict: Mapping[str, LazyTensor]) -> Architecture:
    """Infers the architecture from the few shapes that determine all others. `load_weights` validates the rest."""
    backbone = _infer_backbone(state_dict)
    lateral_keys = _find_indexed_keys(state_dict, "backbone.fpn.inner_blocks.{}.0.weight")
    lateral_shapes = [_get_shape(state_dict, key, ndim=4) for key in lateral_keys][-4:]
    channels = lateral_shapes[0][0]
    rpn_conv_count = len(_find_indexed_keys(state_dict, "rpn.head.conv.{}.0.weight"))
    head_conv_count = len(_find_indexed_keys(state_dict, "roi_heads.box_head.{}.0.weight"))
    dense_layer_names = get_dense_layer_names(state_dict, head_conv_count)
    hidden, pooled_feature_count = _get_shape(state_dict, f"{dense_layer_names[0]}.weight", ndim=2)
    settings = {
        "strides": _FPN_STRIDES[4 - len(lateral_shapes) :],
        "channels": channels,
        "norm": False,
        "hidden": hidden,
        "pooled_size": max(math.isqrt(pooled_feature_count // channels), 1),
        "proposal_convs": max(rpn_conv_count, 1),
        "head_convs": head_conv_count,
        "dense_layers": len(dense_layer_names),
    }
    class_count = _get_shape(state_dict, _CLASS_SCORE_KEY, ndim=2)[0] - 1
    if class_count < 1:
        raise InputError(f"tensor {_CLASS_SCORE_KEY!r} has no class besides background")
    anchors_per_cell = _get_shape(state_dict, "rpn.head.cls_logits.weight", ndim=4)[0]
    return Architecture(backbone, class_count, anchors_per_cell, settings)


def get_dense_layer_names(keys: Container[str], conv_count: int) -> list[str]:
    """Returns the names of the one or two dense layers of a box head that has `conv_count` convolutions."""
    if "roi_heads.box_head.fc6.weight" in keys:  # `TwoMLPHead`
        first_name = "roi_heads.box_head.fc6"
        second_name = "roi_heads.box_head.fc7"
    else:  # `FastRCNNConvFCHead`, a `Sequential` of the convolutions, a `Flatten`, and pairs of `Linear` and `ReLU`
        first_name = f"roi_heads.box_head.{conv_count + 1}"
        second_name = f"roi_heads.box_head.{conv_count + 3}"
    return [first_name, second_name] if f"{second_name}.weight" in keys else [first_name]


def _infer_backbone(state_dict: Mapping[str, LazyTensor]) -> str:
    if _STEM_KEY not in state_dict or "backbone.fpn.inner_blocks.0.0.weight" not in state_dict:
        raise InputError("the backbone is not a ResNet with an FPN")
    in_channels = _get_shape(state_dict, _STEM_KEY, ndim=4)[1]
    if in_channels != 3:
        raise InputError(f"the model takes images with {in_channels} channels; expected 3 (RGB)")

    block_counts = tuple(
        len(_find_indexed_keys(state_dict, f"backbone.body.layer{stage}.{{}}.conv1.weight")) for stage in (1, 2, 3, 4)
    )
    has_bottlenecks = "backbone.body.layer1.0.conv3.weight" in state_dict
    width, group_width = _get_shape(state_dict, "backbone.body.layer1.0.conv2.weight", ndim=4)[:2]
    for name, variant in resnet.VARIANTS.items():
        if (
            resnet.BLOCK_COUNTS[variant.depth] == block_counts
            and (variant.depth >= resnet.MIN_BOTTLENECK_DEPTH) == has_bottlenecks
            and variant.groups == width // group_width
            and variant.group_width == group_width
        ):
            return name
    raise InputError(
        f"the backbone, with block counts {list(block_counts)} and first-stage width {width}, is not a known ResNet"
    )


def _get_shape(state_dict: Mapping[str, LazyTensor], key: str, *, ndim: int) -> tuple[int, ...]:
    shape = get_tensor(state_dict, key).shape
    if len(shape) != ndim or 0 in shape:
        raise InputError(f"tensor {key!r} has shape {list(shape)}; expected {ndim} non-empty dimensions")
    return shape


def _find_indexed_keys(keys: Container[str], template: str) -> list[str]:
    """Returns `template.format(0)`, `template.format(1)` and so on, until one is not in `keys`."""
    matches: list[str] = []
    while template.format(len(matches)) in keys:
        matches.append(template.format(len(matches)))
    return matches


def _upgrade_key(key: str) -> str:
    for pattern, replacement in _LEGACY_KEY_REPLACEMENTS:
        if match := pattern.fullmatch(key):
            return match.expand(replacement)
    return key
