"""The images and the untrained detectors of the experiments on PASCAL VOC 2007."""

import dataclasses
from typing import NamedTuple

import numpy as np
from flax import nnx
from PIL import Image

import jaxdet
from jaxdet.detectors import METHODS, Census, Detector

IMAGE_SIZE = 288
PADDING_VALUE = 0.45  # detectors are trained with this value beyond the image
WINDOW_SIZES = (72, 112, 172, 268)
# Fewer windows and proposals than `train` would select, so that the methods that classify crops are affordable.
METHOD_SETTINGS: dict[str, dict[str, object]] = {
    "sliding-window": {"window_sizes": WINDOW_SIZES, "aspect_ratios": (0.55, 1, 1.8), "crop_size": 64, "steps": 4},
    "overfeat": {"window_sizes": WINDOW_SIZES, "stride": 16},
    "rcnn": {"proposals": 512, "crop_size": 64},
    "fast-rcnn": {"proposals": 512, "strides": (16,)},
    "faster-rcnn": {"strides": (16,)},
}


class PreprocessedImage(NamedTuple):
    """An image in the form that the pure methods of a detector take.

    Attributes:
        resized: The resized uint8 image.
        padded: `resized` as floats, padded at the bottom and the right.
        size: `[2]` height and width of `resized`.
        box_scale: `[4]` factors that map a box from the original image to `resized`.
    """

    resized: np.ndarray
    padded: np.ndarray
    size: np.ndarray
    box_scale: np.ndarray


def preprocess_example(example: jaxdet.Example, image_size: int) -> PreprocessedImage:
    """Resizes and pads an image to a landscape or portrait shape of about 3:2, so that only two shapes compile."""
    original = Image.fromarray(example.read_image())
    landscape_shape = 32 * np.ceil(np.array([1, 1.5]) * image_size / 32).astype(int)
    padded_height, padded_width = landscape_shape if original.width >= original.height else landscape_shape[::-1]
    scale = min(padded_width / original.width, padded_height / original.height)
    width = round(original.width * scale)
    height = round(original.height * scale)
    resized = np.asarray(original.resize((width, height), Image.Resampling.BILINEAR))
    padded = np.full((padded_height, padded_width, 3), PADDING_VALUE, np.float32)
    padded[:height, :width] = resized / np.float32(255)
    box_scale = np.tile([width / original.width, height / original.height], 2)
    return PreprocessedImage(resized, padded, np.array([height, width], np.float32), box_scale)


def build_detector(method: str, train_split: jaxdet.Dataset, *, small_backbone: bool = False) -> Detector:
    """Returns a detector with untrained heads, on the default pretrained backbone unless `small_backbone` is true.

    The settings that `METHOD_SETTINGS` omits come from all of `train_split`, so they do not depend on the sample size.
    """
    statistics = Census.of(
        [example.size for example in train_split],
        [example.boxes for example in train_split],
        [example.labels for example in train_split],
        image_size=IMAGE_SIZE,
    )
    settings = METHODS[method].Settings.of(statistics, **METHOD_SETTINGS[method])
    if small_backbone:
        backbone = jaxdet.nn.Backbone.small(rngs=nnx.Rngs(0))
    else:
        backbone = jaxdet.load_classifier(jaxdet.training.DEFAULT_BACKBONE)
    return METHODS[method](backbone, train_split.classes, rngs=nnx.Rngs(0), **dataclasses.asdict(settings))
