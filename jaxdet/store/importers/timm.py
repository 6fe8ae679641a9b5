"""Importing timm's classifiers as Flax modules."""

import warnings
from pathlib import Path
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import msgspec
import numpy as np
from flax import nnx
from huggingface_hub import hf_hub_url
from jax.typing import DTypeLike

from jaxdet.data.parsers import read_json
from jaxdet.errors import DataWarning, InputError, add_error_context
from jaxdet.nn import VGG, Classifier
from jaxdet.store.abstract_modules import build_abstract_module
from jaxdet.store.architectures import ARCHITECTURES
from jaxdet.store.hub import CONFIG_FILENAME, MAX_CONFIG_BYTES, find_config_file, find_weights_file
from jaxdet.store.importers.state_dict import StateDictReader, to_flax_layout
from jaxdet.store.torch_format.reader import open_tensors
from jaxdet.validation import Mean, Std

# timm's configs omit the ImageNet class names. The config of this model lists them.
_IMAGENET_NAMES_REPOSITORY = "microsoft/resnet-50"
_MAX_CLASSES = 1_000_000
# These affect only training, initialization or torch's tracing, as does every dropout rate, named `*_rate`.
_IGNORED_MODEL_ARGS = ("num_classes", "bn_momentum", "zero_init_last", "scriptable", "exportable", "no_jit")
_AVERAGE_POOL_NAMES = ("avg", "fast", "fastavg", "fast_avg")
# These map Flax names to timm names.
_VARIABLE_NAMES = {"kernel": "weight", "scale": "weight", "bias": "bias", "mean": "running_mean", "var": "running_var"}
_VGG_HEAD_LAYER_NAMES = {"fc1": "pre_logits.fc1", "fc2": "pre_logits.fc2", "fc": "head.fc"}

_InputLength = Annotated[int, msgspec.Meta(ge=1, le=8192)]
_LabelNames = list[str | int] | dict[str, str | int]


class _TimmConfig(msgspec.Struct):
    """The fields of timm's config that jaxdet reads. Top-level fields override the same ones in `pretrained_cfg`."""

    architecture: str
    num_classes: int = 1000
    input_size: tuple[int, _InputLength, _InputLength] = (3, *Classifier.window)
    mean: tuple[Mean, ...] | Mean = Classifier.mean
    std: tuple[Std, ...] | Std = Classifier.std
    global_pool: Any = "avg"
    model_args: dict[str, Any] = {}
    label_names: _LabelNames | None = None
    labels: _LabelNames | None = None
    label_descriptions: dict[str, str] | None = None  # Readable names for labels such as WordNet's n02084071.

    def __post_init__(self) -> None:
        if np.size(self.mean) not in (1, 3) or np.size(self.std) not in (1, 3):
            raise ValueError(
                f"mean and std must each have 1 or 3 values, not {np.size(self.mean)} and {np.size(self.std)}"
            )


class _TransformersConfig(msgspec.Struct):
    id2label: dict[str, str | int]


def load_classifier(source: str | Path, *, dtype: DTypeLike = jnp.float32) -> Classifier:
    """Loads a ResNet, VGG or MobileNetV3 that timm saved. The result computes the same logits as timm.

    Args:
        source: A model name on the Hugging Face Hub, or a directory with timm's `config.json` and `model.safetensors`.
            A Hub model is downloaded once and then read from the local Hugging Face cache.
        dtype: The dtype of the weights and the computation, such as `jnp.bfloat16`.

    Returns:
        A module that maps `[..., h, w, 3]` unsigned integers or floats in [0, 1] to `[..., K]` logits, with the
        attributes `classes` (the K names) and `window` (the size of its training images).

    Raises:
        InputError: The model is missing or unreadable, or its architecture is not in `jaxdet.store.ARCHITECTURES`.

    Example:
        >>> classifier = load_classifier("timm/resnet18.tv_in1k")  # doctest: +SKIP
        >>> classifier.window, classifier.classes[656]  # doctest: +SKIP
        ((224, 224), 'minivan')
    """
    if not jnp.issubdtype(dtype, jnp.floating):
        raise InputError(f"dtype must be a floating-point type, not {np.dtype(dtype)}")
    config_path = find_config_file(source)
    config = _read_config(source, config_path)
    classes = _resolve_class_names(source, config, config_path)
    build_classifier = ARCHITECTURES[config.architecture]
    classifier = build_abstract_module(lambda rngs: build_classifier(classes=classes, rngs=rngs))
    classifier.architecture = config.architecture
    classifier.window = config.input_size[1:]
    classifier.mean = tuple(np.broadcast_to(config.mean, 3).tolist())
    classifier.std = tuple(np.broadcast_to(config.std, 3).tolist())
    weights_path = find_weights_file(source, config_path)
    with add_error_context(f"{weights_path} does not contain the weights of a {config.architecture}"):
        _load_weights(classifier, weights_path, dtype)
    return classifier


def _read_config(source: str | Path, path: Path) -> _TimmConfig:
    top_level_fields = read_json(path, dict[str, Any], MAX_CONFIG_BYTES)
    try:
        pretrained_fields = msgspec.convert(top_level_fields.get("pretrained_cfg", {}), dict[str, Any])
        fields = pretrained_fields | top_level_fields
        architecture = fields.get("architecture")
        if not isinstance(architecture, str) or architecture not in ARCHITECTURES:
            problem = f"is a {architecture}" if architecture else "was not saved by timm"
            raise InputError(f"{source} {problem}; jaxdet loads timm's {', '.join(ARCHITECTURES)}")
        config = msgspec.convert(fields, _TimmConfig, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(f"{path} is not a timm config: {error}") from error

    model_args = {"in_chans": config.input_size[0], "global_pool": config.global_pool} | config.model_args
    for name, value in model_args.items():
        if not _has_standard_inference(architecture, name, value):
            raise InputError(f"{source} has {name}={value!r}; jaxdet builds only the standard {architecture}")
    return config


def _has_standard_inference(architecture: str, name: str, value: object) -> bool:
    """Returns whether `architecture` computes its standard logits with the constructor argument `name=value`."""
    if name in _IGNORED_MODEL_ARGS or name.endswith("_rate"):
        return True
    if name == "global_pool":
        return value in _AVERAGE_POOL_NAMES
    is_tensorflow_port = architecture.startswith("tf_")
    default_values = {
        "in_chans": 3,
        "output_stride": 32,
        "bn_eps": 1e-3 if is_tensorflow_port else 1e-5,
        "pad_type": "same" if is_tensorflow_port else "",
        "act_layer": None if "mobilenet" in architecture else "relu",
    }
    return value == default_values.get(name)


def _resolve_class_names(source: str | Path, config: _TimmConfig, config_path: Path) -> tuple[str, ...]:
    """Returns the name of each class. A class without a name gets its index, and a description becomes a synonym."""
    class_count = config.num_classes
    if class_count < 1:
        raise InputError(f"{source} has no classes (num_classes={class_count}): the classification layer was removed")
    if class_count > _MAX_CLASSES:
        raise InputError(f"{source} has {class_count:,} classes; the limit is {_MAX_CLASSES:,}")

    labels = config.label_names or config.labels
    if not labels:
        labels = _read_imagenet_names(source, config_path) if class_count == 1000 else {}
    if isinstance(labels, list):
        if len(labels) != class_count:
            raise InputError(f"{source} has {class_count} classes but {len(labels)} label_names")
        labels = {str(index): label for index, label in enumerate(labels)}

    descriptions = config.label_descriptions or {}
    names = []
    for index in range(class_count):
        label = str(labels.get(str(index), index))
        names.append(f"{label}, {descriptions[label]}" if label in descriptions else label)
    return tuple(names)


def _read_imagenet_names(source: str | Path, config_path: Path) -> dict[str, str | int]:
    """Reads the names from `imagenet.json` next to the config, or else from the Hub. Warns if both are unavailable."""
    local_path = config_path.with_name("imagenet.json")
    try:
        path = local_path if local_path.is_file() else find_config_file(_IMAGENET_NAMES_REPOSITORY, needs_weights=False)
    except InputError:
        warnings.warn(
            f"the 1000 classes of {source} are named by index, because the ImageNet names could not be downloaded. "
            f"Save {hf_hub_url(_IMAGENET_NAMES_REPOSITORY, CONFIG_FILENAME)} as {local_path}",
            DataWarning,
            stacklevel=4,  # The caller of `load_classifier`.
        )
        return {}
    with add_error_context(f"{path} is not the config of {_IMAGENET_NAMES_REPOSITORY}, which lists the ImageNet names"):
        return read_json(path, _TransformersConfig, MAX_CONFIG_BYTES).id2label


def _load_weights(classifier: Classifier, path: Path, dtype: DTypeLike) -> None:
    """Sets every variable of an abstract classifier, and checks that no tensor of the file is unused."""
    with open_tensors(path) as tensors:
        reader = StateDictReader(tensors, required_names=tensors)
        for variable_path, variable in nnx.to_flat_state(nnx.state(classifier)):
            # The first component, "trunk" or "head", and the "layers" of each `nnx.Sequential` do not exist in timm.
            _, *layer_path, variable_name = map(str, variable_path)
            layer_name = ".".join(component for component in layer_path if component != "layers")
            if isinstance(classifier, VGG):
                layer_name = _VGG_HEAD_LAYER_NAMES.get(layer_name, layer_name)

            torch_shape = (*reversed(variable.shape[-2:]), *variable.shape[:-2])
            pointwise_conv_shape = (*torch_shape, 1, 1)  # timm stores some dense layers as 1x1 convolutions.
            tensor_name = f"{layer_name}.{_VARIABLE_NAMES[variable_name]}"
            tensor = reader.read_tensor(tensor_name, torch_shape, pointwise_conv_shape)
            value = to_flax_layout(tensor).reshape(variable.shape).astype(dtype, copy=False)
            variable.set_value(jax.device_put(value))
        reader.check_all_read()
