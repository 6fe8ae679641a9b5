"""The base class of the image classifiers, and their input normalization."""

from collections.abc import Callable, Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import ArrayLike

from jaxdet.errors import InputError
from jaxdet.images.unit_range import require_unit_range
from jaxdet.nn.summary import format_model_summary

type Layer = Callable[[jax.Array], jax.Array]
type Stage = list[Layer]


def scale_pixels(image: ArrayLike) -> jax.Array:
    """Returns `[..., h, w, 3]` pixels as floats in [0, 1].

    Unsigned integers are divided by the maximum of their dtype and become float32. Floats are returned unchanged.
    Signed integers are rejected, because their dtype does not determine the value of white. So are floats on
    another scale, such as 0..255, if they are concrete or are crops of a concrete image in a sweep.

    Example:
        >>> scale_pixels(np.full((1, 1, 3), 65535, np.uint16)).tolist()
        [[[1.0, 1.0, 1.0]]]
    """
    pixels = jnp.asarray(image)
    if pixels.ndim < 3 or pixels.shape[-1] != 3:
        raise InputError(f"image must contain RGB crops of shape [..., h, w, 3], not {list(pixels.shape)}")
    if jnp.issubdtype(pixels.dtype, jnp.unsignedinteger):
        return pixels.astype(jnp.float32) / float(jnp.iinfo(pixels.dtype).max)
    if not jnp.issubdtype(pixels.dtype, jnp.floating):
        raise InputError(f"image must contain unsigned integers or floats in [0, 1], not {pixels.dtype}")
    require_unit_range(image)
    return pixels


def normalize_pixels(image: ArrayLike, mean: Sequence[float], std: Sequence[float]) -> jax.Array:
    """Returns `(scale_pixels(image) - mean) / std`, where `mean` and `std` have one value per channel."""
    return (scale_pixels(image) - np.array(mean, np.float32)) / np.array(std, np.float32)


def apply_stages(stages: Iterable[Stage], x: jax.Array) -> jax.Array:
    """Applies the layers of all `stages` to `x` in order."""
    for stage in stages:
        for layer in stage:
            x = layer(x)
    return x


class Classifier(nnx.Module):
    """An image classifier: input normalization, a convolutional trunk, and a head that computes logits.

    A classifier is a pytree, so it can be an argument of `jax.jit`, `jax.grad` and `jaxdet.sweep`. It computes in the
    dtype of its weights.

    Attributes:
        trunk: Maps normalized pixels `[..., h, w, 3]` to features `[..., h / 32, w / 32, trunk.channels]`.
        head: Maps the trunk's features to `[..., K]` logits.
        classes: The K class names. Synonyms within a name are separated by commas.
        window: The `(height, width)` of the training images. Other input sizes are accepted too.
        mean: The per-channel mean of pixels in [0, 1]. Defaults to ImageNet's.
        std: The per-channel standard deviation of pixels in [0, 1]. Defaults to ImageNet's.
        architecture: timm's name of the architecture if `load_classifier` built the classifier, otherwise None.
    """

    architecture: str | None = None
    window: tuple[int, int] = (224, 224)
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)

    def __init__(
        self, trunk: Callable[[jax.Array], jax.Array], head: Callable[[jax.Array], jax.Array], classes: Sequence[str]
    ) -> None:
        self.trunk = trunk
        self.head = head
        self.classes = tuple(classes)

    def features(self, image: ArrayLike) -> jax.Array:
        """Returns the trunk's feature map of `[..., h, w, 3]` unsigned integers or floats in [0, 1]."""
        weight_dtype = jax.tree.leaves(self.trunk)[0].dtype
        return self.trunk(normalize_pixels(image, self.mean, self.std).astype(weight_dtype))

    def __call__(self, image: ArrayLike) -> jax.Array:
        """Returns `[..., K]` logits, in float32 or wider, of `[..., h, w, 3]` unsigned integers or floats in [0, 1]."""
        logits = self.head(self.features(image))
        return logits.astype(jnp.promote_types(logits.dtype, jnp.float32))

    def __repr__(self) -> str:
        """Returns a one-line summary. `nnx.display(classifier)` shows every layer."""
        return format_model_summary(self, f"architecture {self.architecture or 'custom'}", self.classes)

    __str__ = __repr__


def make_class_names(classes: int | Sequence[str]) -> tuple[str, ...]:
    """Returns `classes` as a tuple of names. A count gives the names "0", "1" and so on."""
    names = range(classes) if isinstance(classes, int) else classes
    return tuple(map(str, names))
