"""The settings common to all detectors, their validation, and their derivation from dataset statistics."""

import math
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

import msgspec

from jaxdet.detectors.dataset_statistics import MAX_CAPACITY, Census
from jaxdet.detectors.inference.preprocessing import get_bucket_shape, get_resized_shape
from jaxdet.errors import InputError
from jaxdet.images.white_level import WhiteLevel
from jaxdet.validation import Count, Fraction, ImageSize, ValidatedDataclass, check_setting_names

_MAX_WINDOW_COUNT = 2**22

# A padded array length. It determines no weight shape, so the size of the weights file does not bound it.
Capacity = Annotated[int, msgspec.Meta(ge=1, le=MAX_CAPACITY)]


@dataclass(frozen=True, kw_only=True)
class Settings(ValidatedDataclass):
    """The settings common to all detectors. Lengths are in pixels of the resized image.

    Attributes:
        image_size: The short side that `detect` and `train` resize images to.
        max_detections: The maximum number of detections per image.
        min_score: Boxes with this score or less are discarded, regardless of the `threshold` of `detect`.
        nms_iou: The IoU threshold of class-wise NMS.
        channels: The number of channels of the neck's feature maps.
        norm: Whether the neck applies LayerNorm to the backbone's feature maps.
        hidden: The width of the head's dense layers.
        background_logits: The number of outputs of the head whose probabilities sum to that of the background.
            Fine-tuning adds one for each class that it removes, which preserves the scores of the other classes.
        precision: The compute dtype of the network. Weights, scores, boxes and losses are always float32.
        white_level: The value of white in uint16 images whose file declares none, such as 4095 for a 12-bit camera.
            `train` derives it from 16-bit training images. "auto" infers it from the values of each image. "dtype" uses
            65535 even if the file declares another level.
    """

    image_size: ImageSize = 384
    max_detections: Capacity = 100
    min_score: Fraction = 1e-3
    nms_iou: Fraction = 0.5
    channels: Count = 128
    norm: bool = True
    hidden: Count = 512
    background_logits: Count = 1
    precision: Literal["float32", "bfloat16"] = "float32"
    white_level: WhiteLevel = "auto"

    @property
    def neck_strides(self) -> tuple[int, ...]:
        """The strides of the neck's feature maps."""
        return (16,)

    def workspace(self, canvas: tuple[int, ...]) -> tuple[int, ...]:
        """Returns the byte sizes of the temporary buffers that `detect` reuses on CPU for padded shape `canvas`."""
        return ()

    def check_windows(self, sizes: tuple[float, ...], per_window: float) -> None:
        """Raises `InputError` if the window `sizes` yield too many windows, at `per_window` windows per window area."""
        window_count = per_window * sum((self.image_size / size) ** 2 for size in sizes)
        if window_count > _MAX_WINDOW_COUNT:
            raise InputError(
                f"window_sizes {sizes} give {window_count:,.0f} windows at image_size {self.image_size}, and the limit "
                f"is {_MAX_WINDOW_COUNT:,}; increase the smallest window size, or decrease image_size and use tiles"
            )

    def resized_shape(self, shape: tuple[int, ...]) -> tuple[int, int]:
        """Returns the `(height, width)` that an image of `shape` is resized to."""
        return get_resized_shape(shape, self.image_size)

    def canvas_shape(self, shape: tuple[int, ...]) -> tuple[int, int]:
        """Returns the `(height, width)` that `detect` pads an image of `shape` to after resizing."""
        return get_bucket_shape(self.resized_shape(shape), self.image_size)

    @classmethod
    def of(cls, statistics: Census | None = None, /, **overrides: Any) -> Self:
        """Creates settings from `overrides`. Other fields are derived from `statistics`, if given, or use defaults."""
        check_setting_names(overrides, cls.get_field_names(), "this method")
        validated = cls(**overrides)
        normalized_overrides = {name: getattr(validated, name) for name in overrides}
        derived = cls.fitted(statistics, normalized_overrides) if statistics else {}
        return cls(**(derived | normalized_overrides))

    @classmethod
    def fitted(cls, census: Census, chosen: dict[str, Any]) -> dict[str, Any]:
        """Derives field values from the dataset statistics `census`, given the user's overrides `chosen`."""
        max_detections = min(100 * math.ceil(2 * census.most / 100), MAX_CAPACITY)
        return {"image_size": census.image_size, "max_detections": max_detections}


@dataclass(frozen=True, kw_only=True)
class RegionSettings(Settings):
    """The settings common to R-CNN, Fast R-CNN and Faster R-CNN.

    Attributes:
        proposals: The maximum number of proposals classified per image.
        regions: The number of regions that the loss samples per image.
        positive_fraction: The maximum fraction of the sampled regions that are positive.
    """

    proposals: Capacity = 256
    regions: Capacity = 128
    positive_fraction: Fraction = 0.25
