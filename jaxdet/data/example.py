"""One annotated image."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxdet.errors import InputError
from jaxdet.images.decoding import MAX_PIXELS, read_image


class Dropped(NamedTuple):
    """The `M` boxes of one image in a COCO file that are unusable for training, with the file's values.

    Attributes:
        labels: `[M]` int32 indices into the dataset's `classes`.
        xywh: `[M, 4]` float64 `[x, y, width, height]`.
        area: `[M]` float64, the annotation's `area`, or else the box area.
        crowd: `[M]` bool, COCO's `iscrowd`.
        original_indices: `[M]` indices among all boxes of the image in file order, which break ties in evaluation.
    """

    labels: np.ndarray
    xywh: np.ndarray
    area: np.ndarray
    crowd: np.ndarray
    original_indices: np.ndarray


@dataclass(frozen=True, eq=False, slots=True, kw_only=True)
class Example:
    """One image and its `N` objects. `read_dataset` and `Dataset.from_arrays` create examples.

    Attributes:
        name: The image file name that the annotation gives. For an array, the image's index as a string.
        path: The image file. None for an array, or for a missing image with `require_images=False`.
        size: The upright `(height, width)`. None if the image is missing and the annotation declares no size.
        boxes: `[N, 4]` float32 `[x1, y1, x2, y2]` in continuous pixels of the upright image.
        labels: `[N]` int32 indices into the dataset's `classes`.
        crowd: `[N]` bool, COCO's `iscrowd`.
        difficult: `[N]` bool, PASCAL VOC's `difficult`.
        area: `[N]` float64, the annotation's `area` (in COCO, the mask area), or else the box area.
        xywh: `[N, 4]` float64 `[x, y, width, height]`, for evaluation. For COCO these are the file's unclipped
            values, so that overlaps round as in pycocotools. Otherwise they are `boxes` in full precision.
        image_id: The image's id in its COCO file, else None.
        dropped: The boxes that were dropped from a COCO file, else None. The COCO protocol still counts them.
        pixels: The `[H, W, 3]` array that the example was created from, or None for a file. `read_image` handles both.
    """

    name: str
    path: Path | None
    size: tuple[int, int] | None
    boxes: np.ndarray
    labels: np.ndarray
    crowd: np.ndarray
    difficult: np.ndarray
    area: np.ndarray
    xywh: np.ndarray
    image_id: int | str | None = None
    dropped: Dropped | None = None
    pixels: np.ndarray | None = field(default=None, repr=False)

    def read_image(self, *, max_pixels: int = MAX_PIXELS) -> np.ndarray:
        """Returns the upright `[H, W, 3]` image that `boxes` refer to: `pixels`, or else the decoded file."""
        if self.pixels is not None:
            return self.pixels
        if self.path is None:
            raise InputError(f"{self.name}: the dataset was read without this image; pass its directory as `images`")
        return read_image(self.path, max_pixels=max_pixels)
