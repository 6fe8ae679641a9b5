"""Preparing a host image for `predict`: validation, resizing, and padding to a bucket shape.

Each input shape requires a compilation, so resized images are padded to one of a small set of shapes, the buckets.
"""

import math
from typing import NamedTuple, cast

import numpy as np

from jaxdet.detectors.inference.bit_depth import warn_about_bit_depth
from jaxdet.detectors.inference.protocols import DetectionModel, ProposalSettings
from jaxdet.images.conversion import ImageLike, as_stored_pixels, scale_stored_pixels
from jaxdet.images.resizing import pad_image, round_up_to_stride
from jaxdet.structures import Proposals

_MAX_ASPECT_RATIO = 3.375  # the maximum long side of a resized image, as a multiple of `image_size`
_BUCKET_ASPECT_RATIOS = (1, 1.5, 2.25, _MAX_ASPECT_RATIO)
_TORCHVISION_BUCKET_ASPECT_RATIOS = (1, 4 / 3, 3 / 2, 5 / 3, 16 / 9, 3)  # photographs, video and road scenes


class PreprocessedImage(NamedTuple):
    """The arguments of `predict` for one image, and what is needed to scale its boxes back.

    Attributes:
        pixels: The resized and padded image, as float32 `[*bucket_shape, 3]` in [0, 1].
        proposals: The padded result of the detector's `propose`, or None if the method needs no proposals.
        resized_size: The float32 `(height, width)` after resizing and before padding.
        original_size: The integer `(height, width)` before resizing.
    """

    pixels: np.ndarray
    proposals: Proposals | None
    resized_size: np.ndarray
    original_size: np.ndarray


def preprocess_image(detector: DetectionModel, image: ImageLike) -> PreprocessedImage:
    """Converts, resizes and pads `image`, and computes its proposals if `detector` needs any."""
    stored_pixels = as_stored_pixels(image, "the image")
    warn_about_bit_depth(detector.settings, stored_pixels)
    original_image = scale_stored_pixels(stored_pixels, detector.settings.white_level)
    resized_image, bucket_shape = detector.resized(original_image)
    proposal_boxes = detector.propose(resized_image)
    proposals = None
    if proposal_boxes is not None:
        proposals = Proposals.padded(proposal_boxes, cast(ProposalSettings, detector.settings).proposals)
    return PreprocessedImage(
        pixels=pad_image(resized_image, bucket_shape),
        proposals=proposals,
        resized_size=np.array(resized_image.shape[:2], np.float32),
        original_size=np.array(original_image.shape[:2]),
    )


def get_resized_shape(shape: tuple[int, ...], image_size: int) -> tuple[int, int]:
    """Returns the `(height, width)` with a short side of `image_size`, limiting the long side to 3.375 times that.

    >>> get_resized_shape((480, 640), 288), get_resized_shape((100, 1000), 288)
    ((288, 384), (97, 972))
    """
    scale = min(image_size / min(shape[:2]), _MAX_ASPECT_RATIO * image_size / max(shape[:2]))
    return max(round(shape[0] * scale), 1), max(round(shape[1] * scale), 1)


def get_bucket_shape(shape: tuple[int, ...], image_size: int) -> tuple[int, int]:
    """Returns the smallest of seven bucket shapes that contains `shape`, a result of `get_resized_shape`.

    >>> get_bucket_shape((288, 384), 288), get_bucket_shape((400, 288), 288)
    ((288, 448), (448, 288))
    """
    bucket_lengths = [round_up_to_stride(image_size * ratio) for ratio in _BUCKET_ASPECT_RATIOS]
    height = min(length for length in bucket_lengths if length >= shape[0])
    width = min(length for length in bucket_lengths if length >= shape[1])
    return height, width


def get_torchvision_shape(shape: tuple[int, ...], min_size: int, max_size: int) -> tuple[int, int]:
    """Returns the `(height, width)` that torchvision's detectors resize an image of `shape` to. They round down.

    >>> get_torchvision_shape((720, 1280), 800, 1333)
    (749, 1333)
    """
    scale = min(min_size / min(shape[:2]), max_size / max(shape[:2]))
    return max(int(shape[0] * scale), 1), max(int(shape[1] * scale), 1)


def get_torchvision_bucket_shape(shape: tuple[int, ...], min_size: int, max_size: int) -> tuple[int, int]:
    """Returns the smallest of at most 13 bucket shapes that contains `shape`, a result of `get_torchvision_shape`.

    Images with common aspect ratios get no more padding than in torchvision.

    >>> get_torchvision_bucket_shape((749, 1333), 800, 1333), get_torchvision_bucket_shape((900, 800), 800, 1333)
    ((768, 1344), (1088, 800))
    """
    landscape_sizes = [
        (min(min_size, max_size / ratio), min(max_size, min_size * ratio))
        for ratio in _TORCHVISION_BUCKET_ASPECT_RATIOS
    ]
    landscape_sizes.append((min(min_size, max_size), max_size))  # contains every resized shape
    buckets = [(round_up_to_stride(short), round_up_to_stride(long)) for short, long in landscape_sizes]
    short_side, long_side = sorted(shape[:2])
    fitting_buckets = [(short, long) for short, long in buckets if short >= short_side and long >= long_side]
    bucket = min(fitting_buckets, key=math.prod)
    return bucket if shape[0] <= shape[1] else bucket[::-1]
