"""Inputs that need no download: a photograph that scikit-image ships, and seeded random boxes."""

import numpy as np
import skimage
from PIL import Image


def load_uint8_image(size: tuple[int, int] = (720, 1280)) -> np.ndarray:
    """Returns the sample photograph as uint8 `[height, width, 3]`, resized to `size`, which is `(height, width)`."""
    height, width = size
    image = Image.fromarray(skimage.data.coffee())
    return np.array(image.resize((width, height), Image.Resampling.BILINEAR))


def load_float_image(size: tuple[int, int] = (720, 1280)) -> np.ndarray:
    """Returns the sample photograph as float32 `[height, width, 3]` in [0, 1]."""
    return load_uint8_image(size) / np.float32(255)


def make_random_boxes(
    rng: np.random.Generator, box_count: int, image_size: tuple[int, int], side_range: tuple[float, float]
) -> np.ndarray:
    """Returns float32 `[box_count, 4]` boxes inside an image, with sides drawn uniformly from `side_range`."""
    extent = np.array(image_size[::-1])
    sides = np.minimum(rng.uniform(*side_range, (box_count, 2)), extent)
    top_left = rng.random((box_count, 2)) * (extent - sides)
    return np.concatenate([top_left, top_left + sides], axis=1).astype(np.float32)
