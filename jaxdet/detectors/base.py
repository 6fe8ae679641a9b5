"""The base class of all detectors."""

import abc
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen, nnx
from flax.core import FrozenDict
from jax.typing import ArrayLike

from jaxdet import kernels
from jaxdet.detectors.held_out import HeldOut
from jaxdet.detectors.inference.predictor import Predictor, detect_concurrently
from jaxdet.detectors.settings import Settings as BaseSettings
from jaxdet.errors import InputError
from jaxdet.images.conversion import ImageLike
from jaxdet.images.resizing import resize_image
from jaxdet.nn import scale_pixels
from jaxdet.nn.backbone_spec import as_backbone, compute_feature_maps, infer_backbone_spec
from jaxdet.nn.neck import Neck
from jaxdet.nn.summary import format_model_summary
from jaxdet.structures import Detections, Objects, Predictions, Proposals

Losses = dict[str, jax.Array]

_MIXED_PRECISION_LAYER_TYPES = (nnx.Conv, nnx.Linear, nnx.BatchNorm, nnx.LayerNorm)
_FLOAT32_LAYER_NAMES = ("logits", "deltas")


class Detector(nnx.Module, abc.ABC):
    """A backbone, a neck and the heads of one method. A detector is a pytree, so it can be an argument of `jax.jit`.

    `predict` and `loss` are pure functions of one `[H, W, 3]` image of unsigned integers or of floats in [0, 1], and
    do not resize it. For an image that is padded at the bottom and the right, `size` is the unpadded `(height, width)`.

    Args:
        backbone: A classifier from `jaxdet.load_classifier`, or any `nnx.Module` that maps `[N, H, W, 3]` floats in
            [0, 1] to one feature map `[N, rows, columns, C]` or a list of them. The detector holds a copy in inference
            mode. For a Linen module, see `jaxdet.nn.LinenBackbone`.
        classes: The K class names.
        settings: Values for the fields of the method's `Settings`. `jaxdet.training.settings_for` derives them from a
            dataset.

    Attributes:
        method: The name of the method in saved models and messages. It is "custom" unless a subclass sets it.
        category_ids: The category id of each class in the COCO annotation file used for training, or None.
        held_out: The images that `train` held out for validation, or None. It is saved with the model.
        assumed: For a torchvision checkpoint, the values that neither the checkpoint nor the `load_detector` call
            specified, by keyword.
    """

    method: ClassVar[str] = "custom"
    Settings: ClassVar[type[BaseSettings]] = BaseSettings
    settings: BaseSettings  # each method narrows this to its `Settings`
    assumed: Mapping[str, Any] = FrozenDict()

    def __init__(
        self, backbone: nnx.Module | linen.Module, classes: Sequence[str], *, rngs: nnx.Rngs, **settings: object
    ) -> None:
        self.classes = validate_classes(classes)
        self.category_ids: tuple[int | str, ...] | None = None
        self.held_out: HeldOut | None = None
        self.settings = self.Settings.of(**settings)
        self.backbone = as_backbone(backbone)
        backbone_spec = infer_backbone_spec(self.backbone)
        self.neck = Neck(
            backbone_spec, self.settings.neck_strides, self.settings.channels, norm=self.settings.norm, rngs=rngs
        )
        self.build(rngs)
        if self.settings.precision != "float32":
            set_compute_dtype(self.settings.precision, self)

    @abc.abstractmethod
    def build(self, rngs: nnx.Rngs) -> None:
        """Creates the layers that follow the neck."""

    @abc.abstractmethod
    def predict(
        self, image: ArrayLike, proposals: Proposals | None = None, *, size: ArrayLike | None = None
    ) -> Predictions:
        """Returns the `max_detections` highest-scoring boxes. Only R-CNN and Fast R-CNN require `proposals`."""

    @abc.abstractmethod
    def loss(
        self,
        key: jax.Array,
        image: ArrayLike,
        objects: Objects,
        proposals: Proposals | None = None,
        *,
        size: ArrayLike | None = None,
    ) -> Losses:
        """Returns the scalar loss terms by name. Training minimizes their sum. `key` seeds the sampling of boxes."""

    def train(self, *arguments: object, **attributes: Any) -> None:
        """Sets Flax's training mode, which affects custom layers only. To train on a dataset, use `jaxdet.train`.

        The backbone stays in inference mode.
        """
        self._check_mode_arguments("train", arguments, attributes, "jaxdet.train(dataset, detector)")
        super().train(**attributes)
        self.backbone.eval()

    def eval(self, *arguments: object, **attributes: Any) -> None:
        """Sets Flax's inference mode, which affects custom layers only. To score a dataset, use `jaxdet.evaluate`."""
        self._check_mode_arguments("eval", arguments, attributes, "jaxdet.evaluate(detector, dataset)")
        super().eval(**attributes)

    def _check_mode_arguments(
        self, method_name: str, arguments: Sequence[object], attribute_names: Iterable[str], expected_call: str
    ) -> None:
        """Raises `InputError` for positional `arguments`, and for attributes that no layer has, which Flax ignores."""
        layers = [layer for _, layer in nnx.iter_modules(self) if layer is not self]
        unknown_names = [name for name in attribute_names if not any(name in vars(layer) for layer in layers)]
        if arguments or unknown_names:
            rejected_arguments = "positional arguments" if arguments else ", ".join(unknown_names)
            raise InputError(
                f"detector.{method_name}() only sets the mode of Flax layers, and does not take {rejected_arguments}; "
                f"call {expected_call} with a dataset from jaxdet.read_dataset"
            )

    def __repr__(self) -> str:
        """Returns a one-line summary. `nnx.display(detector)` shows every layer."""
        backbone_name = getattr(self.backbone, "architecture", None) or type(self.backbone).__name__
        return format_model_summary(self, f"method {self.method}, backbone {backbone_name}", self.classes)

    __str__ = __repr__

    def features(self, images: jax.Array) -> list[jax.Array]:
        """Computes the neck's feature maps of `[N, H, W, 3]` floats in [0, 1], without the tuned kernels."""
        return self.neck(compute_feature_maps(self.backbone, images), images.shape[1:3])

    def image_features(self, image: jax.Array) -> list[jax.Array]:
        """Computes `features` of one `[H, W, 3]` image with the tuned kernels. The maps have no batch axis."""
        return [feature_map[0] for feature_map in kernels.tuned(self.features)(image[None])]

    def propose(self, image: np.ndarray) -> np.ndarray | None:
        """Computes `[N, 4]` proposals for a resized image on the host, or returns None if the method needs none."""
        return None

    def resized(self, image: np.ndarray) -> tuple[np.ndarray, tuple[int, int]]:
        """Resizes `[H, W, 3]` on the host. Returns the result and the `(height, width)` that `detect` pads it to."""
        resized_image = resize_image(image, self.settings.resized_shape(image.shape))
        return resized_image, self.settings.canvas_shape(image.shape)

    def detect(self, image: ImageLike, threshold: float = 0.5) -> Detections:
        """Detects objects in an image of any size.

        Args:
            image: An `[H, W, 3]` RGB, grayscale or RGBA array of uint8, uint16, or floats in [0, 1]; a Pillow image
                in any mode, whose EXIF orientation is applied; or the result of `open_image`. The setting
                `white_level` determines how uint16 is scaled.
            threshold: The minimum score of a returned box.

        Returns:
            NumPy `boxes` `[N, 4]` in pixels of `image`, `scores` `[N]` in descending order, and `labels` `[N]`, which
            index `classes`.

        Example:
            >>> import jaxdet, skimage
            >>> detector = jaxdet.load_detector()  # doctest: +SKIP
            >>> [detector.classes[label] for label in detector.detect(skimage.data.chelsea()).labels]  # doctest: +SKIP
            ['cat']
        """
        return Predictor(self).detect(image, threshold)

    def detect_many(
        self, images: Iterable[ImageLike], threshold: float = 0.5, *, batch_size: int | None = None
    ) -> Iterator[Detections]:
        """Yields the result of `detect` for each image, in order, using all local devices.

        An image's result does not depend on the other images.

        Args:
            images: An iterable of images of any sizes. It is consumed several batches ahead of the results, and
                may reuse one buffer for all images.
            threshold: The minimum score of a returned box.
            batch_size: The number of images per call, a multiple of the number of devices. Defaults to one per device.
        """
        predictor = Predictor(self, batch_size=batch_size)
        # Batches do not go through `detect`, so they would bypass a subclass's override.
        if predictor.batch_size > 1 and type(self).detect is Detector.detect:
            return predictor.detect_many(images, threshold)
        return detect_concurrently(self.detect, images, threshold)


def set_compute_dtype(precision: str, module: nnx.Module) -> None:
    """Sets the dtype of every layer except those that output logits and box deltas. The weights stay float32."""
    dtype = None if precision == "float32" else jnp.dtype(precision)
    for path, layer in nnx.iter_modules(module):
        is_output_layer = bool(path) and path[-1] in _FLOAT32_LAYER_NAMES
        if isinstance(layer, _MIXED_PRECISION_LAYER_TYPES) and not is_output_layer:
            layer.dtype = dtype


def replace_settings(detector: Detector, settings: BaseSettings) -> None:
    """Replaces `detector.settings` in place. The new `settings` must not change the shape of any weight."""
    if settings.precision != detector.settings.precision:
        set_compute_dtype(settings.precision, detector)
    detector.settings = settings


def get_module_structure(detector: Detector) -> dict[tuple[Hashable, ...], type | tuple[int, ...] | None]:
    """Returns the type of each submodule and the shape of each variable, by path. Replacing a layer changes it."""
    structure: dict[tuple[Hashable, ...], type | tuple[int, ...] | None] = {}
    for path, node in nnx.iter_graph(detector):
        if isinstance(node, nnx.Module):
            structure[path] = type(node)
        elif isinstance(node, nnx.Variable):
            structure[path] = getattr(node, "shape", None)
    return structure


def validate_classes(classes: Sequence[str], count: int | None = None) -> tuple[str, ...]:
    """Returns `classes` as a tuple of strings. They must be distinct, and there must be `count` if it is given."""
    names = () if isinstance(classes, str | int) else tuple(map(str, classes))
    if not names or len(set(names)) < len(names):
        raise InputError(f"classes must be a list of one or more distinct names, not {classes!r}")
    if count is not None and count != len(names):
        raise InputError(f"classes has {len(names):,} names, but the model has {count:,} classes besides background")
    return names


def normalize_image_and_size(image: ArrayLike, size: ArrayLike | None) -> tuple[jax.Array, jax.Array]:
    """Validates the `image` and `size` of `predict` and `loss`, and returns them as float32 `[H, W, 3]` and `[2]`."""
    if isinstance(image, Objects):
        raise InputError("loss takes (key, image, objects), in that order")
    shape = list(np.shape(image))
    if len(shape) != 3 or shape[2] != 3:
        hint = "use jax.vmap for a batch" if len(shape) > 3 else "expected RGB with channels last"
        raise InputError(f"image must have shape [H, W, 3], not {shape}; {hint}")
    pixels = scale_pixels(image).astype(jnp.float32)
    return pixels, jnp.asarray(pixels.shape[:2] if size is None else size, jnp.float32)
