"""Classifying each region from a resized crop, as in R-CNN and the sliding-window detector."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from jaxdet import ops
from jaxdet.detectors.dataset_statistics import Census
from jaxdet.detectors.settings import Settings
from jaxdet.images.resizing import PADDING_VALUE
from jaxdet.kernels.geometry import ceil_divide
from jaxdet.nn.heads import BoxHead
from jaxdet.validation import Count, ImageSize


@dataclass(frozen=True, kw_only=True)
class CropSettings(Settings):
    """The settings of the methods that classify crops.

    Attributes:
        crop_size: The side length that each region is resized to, including one eighth of context on each side.
    """

    crop_size: ImageSize = 96
    channels: Count = 64
    hidden: Count = 256

    @property
    def neck_strides(self) -> tuple[int]:
        return (16 if self.crop_size >= 64 else 8,)

    @property
    def context(self) -> int:
        """The margin around the region on each side of a crop, in pixels of the crop."""
        return self.crop_size // 8

    @classmethod
    def fitted(cls, census: Census, chosen: dict[str, Any]) -> dict[str, Any]:
        return super().fitted(census, chosen) | {"crop_size": 96 if census.large else 48}


def build_crop_head(settings: CropSettings, class_count: int, *, regress: bool, rngs: nnx.Rngs) -> BoxHead:
    """Builds the head that classifies the neck's feature map of a crop."""
    feature_map_side = ceil_divide(settings.crop_size, settings.neck_strides[0])
    in_features = feature_map_side**2 * settings.channels
    return BoxHead(
        in_features,
        settings.hidden,
        class_count,
        regress=regress,
        background_logits=settings.background_logits,
        rngs=rngs,
    )


def extract_crops(
    image: jax.Array, boxes: jax.Array, settings: CropSettings, *, output_size: int | None = None
) -> jax.Array:
    """Returns `[R, S, S, 3]` crops of `[R, 4]` boxes with their context. `S` is `output_size`, or else `crop_size`."""
    return ops.crop_and_resize(
        image, boxes, output_size=output_size or settings.crop_size, context=settings.context, fill=PADDING_VALUE
    )


def map_where[T](function: Callable[[jax.Array], T], rows: jax.Array, mask: jax.Array) -> T:
    """Applies `lax.map` to the `rows` where `mask` is true. The other rows are skipped and yield zeros."""
    jitted_function = jax.jit(function)  # `eval_shape` and `cond` then share one trace
    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(jitted_function, rows[0]))

    def apply_if_selected(row_and_flag: tuple[jax.Array, jax.Array]) -> T:
        row, is_selected = row_and_flag
        return lax.cond(is_selected, jitted_function, lambda _: zeros, row)

    return lax.map(apply_if_selected, (rows, mask))
