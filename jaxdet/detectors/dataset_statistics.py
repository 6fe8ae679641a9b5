"""Statistics of the objects in a dataset, from which detector settings are derived."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from jaxdet.detectors.inference.preprocessing import get_resized_shape, get_torchvision_shape
from jaxdet.images.resizing import round_up_to_stride

MAX_CAPACITY = 2**17  # the maximum number of proposals, regions or detections per image

_SMALL_OBJECT_QUANTILE = 0.05
_SMALL_OBJECT_TARGET_SIZE = 20  # pixels, after resizing
_IMAGE_SIZE_RANGE = (288, 1536)
_REFERENCE_IMAGE_SIZE = 4096  # large enough that rounding the resized shapes is negligible
_MIN_CLASS_COUNT = 20  # a class with fewer objects has a total weight below 1


@dataclass(frozen=True)
class Census:
    """Statistics of the `G` objects in a dataset.

    Attributes:
        shapes: The `[G, 2]` heights and widths of the objects, in pixels at `image_size`.
        weights: The `[G]` weights of the objects in quantiles. They balance the classes, so that a rare class of small
            objects still affects the settings.
        most: The maximum number of objects in one image.
        image_size: The short side that images are resized to.
    """

    shapes: np.ndarray
    weights: np.ndarray
    most: int
    image_size: int

    @classmethod
    def of(
        cls,
        image_shapes: Sequence[tuple[int, int]],
        boxes: Sequence[np.ndarray],
        labels: Sequence[np.ndarray],
        *,
        image_size: int | None = None,
        max_size: int | None = None,
    ) -> "Census":
        """Computes the statistics of a dataset.

        Args:
            image_shapes: The `(height, width)` of each image.
            boxes: The `[N, 4]` boxes of each image.
            labels: The `[N]` labels of each image.
            image_size: The short side that images are resized to. Defaults to the smallest size >= 288 at which the
                5th-percentile object is 20 pixels, limited to 1536 and to twice the median short side of the images.
            max_size: If given, images are resized as in torchvision, with this limit on the long side.

        >>> statistics = Census.of([(1000, 1500)], [np.array([[0, 0, 40, 40]])], [np.array([0])])
        >>> statistics.image_size, round(statistics.size(0.5))
        (512, 20)
        """
        all_labels = np.concatenate(labels)
        all_boxes = np.concatenate(boxes)
        object_counts = [len(image_boxes) for image_boxes in boxes]
        original_shapes = all_boxes[:, [3, 2]] - all_boxes[:, [1, 0]]

        def scale_object_shapes(resize_shape: Callable[[tuple[int, int]], tuple[int, int]]) -> np.ndarray:
            image_scales = [resize_shape(shape)[0] / shape[0] for shape in image_shapes]
            return original_shapes * np.repeat(image_scales, object_counts)[:, None]

        class_counts = np.bincount(all_labels).clip(min=_MIN_CLASS_COUNT)
        reference = cls(
            shapes=scale_object_shapes(lambda shape: get_resized_shape(shape, _REFERENCE_IMAGE_SIZE)),
            weights=1 / class_counts[all_labels],
            most=max(object_counts),
            image_size=_REFERENCE_IMAGE_SIZE,
        )
        if image_size is None:
            image_size = _select_image_size(reference, image_shapes)
        if max_size:
            shapes = scale_object_shapes(lambda shape: get_torchvision_shape(shape, image_size, max_size))
        else:
            shapes = reference.shapes * image_size / _REFERENCE_IMAGE_SIZE
        return replace(reference, shapes=shapes, image_size=image_size)

    def size(self, quantile: float) -> float:
        """Returns a weighted quantile of the object sizes, which are the square roots of the areas, in pixels."""
        return self._compute_quantile(np.sqrt(self.shapes.prod(axis=1)), quantile)

    def sizes(self, step: float, *, least: float = 4) -> tuple[float, ...]:
        """Returns sizes of `least` or more, at most a factor `step` apart, that cover percentiles 2 to 98."""
        low = max(self.size(0.02), least)
        high = max(self.size(0.98), least)
        return _make_geometric_sequence(low, high, step, decimals=0)

    def aspect_ratios(self, step: float) -> tuple[float, ...]:
        """Returns height-to-width ratios, at most a factor `step` apart, that cover percentiles 5 to 95."""
        ratios = self.shapes[:, 0] / self.shapes[:, 1]
        low = self._compute_quantile(ratios, 0.05)
        high = self._compute_quantile(ratios, 0.95)
        return _make_geometric_sequence(low, high, step, decimals=3)

    @property
    def stride(self) -> int:
        """The feature map stride, 4, 8 or 16, at which the 10th-percentile object spans about two cells or more."""
        small_size = self.size(0.1)
        if small_size >= 32:
            return 16
        return 8 if small_size >= 12 else 4

    @property
    def large(self) -> bool:
        """Whether the 25th-percentile object is at least 56 pixels, which justifies a large crop size."""
        return self.size(0.25) >= 56

    def capacity(self, least: int, per_object: float, limit: int = MAX_CAPACITY) -> int:
        """Returns `least`, doubled until it reaches `per_object` times the maximum object count, capped at `limit`."""
        doubling_count = max(math.ceil(math.log2(per_object * self.most / least)), 0)
        return min(least * 2**doubling_count, limit)

    def _compute_quantile(self, values: np.ndarray, quantile: float) -> float:
        return float(np.quantile(values, quantile, weights=self.weights, method="inverted_cdf"))


def _select_image_size(statistics: Census, image_shapes: Sequence[tuple[int, int]]) -> int:
    """Returns the default `image_size` of `Census.of`, given `statistics` at any image size."""
    required_size = statistics.image_size * _SMALL_OBJECT_TARGET_SIZE / statistics.size(_SMALL_OBJECT_QUANTILE)
    median_short_side = np.median(np.min(image_shapes, axis=1))
    upscaling_limit = max(2 * median_short_side, 64)
    return round_up_to_stride(min(np.clip(required_size, *_IMAGE_SIZE_RANGE), upscaling_limit))


def _make_geometric_sequence(low: float, high: float, max_ratio: float, decimals: int) -> tuple[float, ...]:
    """Splits `[low, high]` into equal log-scale intervals of at most `max_ratio`, and returns their midpoints."""
    interval_count = max(math.ceil(math.log(high / low, max_ratio)), 1)
    midpoints = np.geomspace(low, high, 2 * interval_count + 1)[1::2]
    return tuple(np.unique(midpoints.round(decimals).clip(min=1e-3)).tolist())
