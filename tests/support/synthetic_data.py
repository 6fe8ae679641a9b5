"""A synthetic dataset of colored squares, and detectors small enough to learn it in seconds."""

import numpy as np
from flax import nnx

import jaxdet
from jaxdet.detectors import METHODS
from jaxdet.nn import Backbone

CLASSES = ["red", "blue"]
_CLASS_COLORS = ((230, 30, 30), (30, 30, 230))

_COMMON_SETTINGS = {"image_size": 64, "channels": 16, "hidden": 32, "max_detections": 10}
_SEARCH_SETTINGS = {**_COMMON_SETTINGS, "proposals": 32, "regions": 16, "search_mode": "single"}
SETTINGS = {
    "faster-rcnn": {
        **_COMMON_SETTINGS,
        "strides": (8,),
        "anchor_sizes": (24,),
        "aspect_ratios": (1,),
        "candidates": 32,
        "proposals": 16,
        "regions": 16,
    },
    "fast-rcnn": {**_SEARCH_SETTINGS, "strides": (8,)},
    "rcnn": {**_SEARCH_SETTINGS, "crop_size": 16, "proposals": 48},
    "overfeat": {**_COMMON_SETTINGS, "window_sizes": (24, 36), "stride": 4, "negatives": 16},
    "sliding-window": {
        **_COMMON_SETTINGS,
        "crop_size": 16,
        "window_sizes": (24,),
        "aspect_ratios": (1,),
        "steps": 8,
        "regions": 16,
        "mined": 16,
    },
}


def make_shapes_dataset(count=4, *, seed=0, classes=CLASSES):
    """Returns `count` noisy gray 64x96 images with one square in each half. A square's color determines its class."""
    rng = np.random.default_rng(seed)
    images = rng.integers(100, 130, (count, 64, 96, 3), np.uint8)
    boxes_by_image = []
    labels_by_image = []
    for index, image in enumerate(images):
        origins = rng.integers(2, (20, 36), (2, 2)) + np.array([[0, 0], [48, 0]])
        sides = rng.integers(22, 27, (2, 1))
        boxes = np.hstack([origins, origins + sides])
        labels = np.array([index, index + 1]) % len(classes)
        for (x1, y1, x2, y2), label in zip(boxes, labels, strict=True):
            image[y1:y2, x1:x2] = _CLASS_COLORS[label]
        boxes_by_image.append(boxes)
        labels_by_image.append(labels)
    return jaxdet.Dataset.from_arrays(images, boxes_by_image, labels_by_image, classes)


def make_tiny_detector(method, backbone=None, *, classes=CLASSES, seed=0, **settings):
    """Returns an untrained detector with `SETTINGS[method]`, overridden by `settings`."""
    rngs = nnx.Rngs(seed)
    backbone = backbone or Backbone.small(rngs=rngs)
    return METHODS[method](backbone, classes, rngs=rngs, **(SETTINGS[method] | settings))


def write_yolo_dataset(directory, dataset):
    """Writes `dataset` to the subdirectories `images` and `labels` of `directory`, and returns `directory`."""
    from jaxdet.data.formats.writers import ImageDetections, write_yolo

    (directory / "images").mkdir(parents=True)
    (directory / "labels").mkdir()
    annotations = []
    for example in dataset:
        file_name = f"{example.name}.png"
        jaxdet.drawing.save_picture(directory / "images" / file_name, example.pixels)
        detections = jaxdet.Detections(example.boxes, None, example.labels)
        annotations.append(ImageDetections(file_name, example.size, detections))
    write_yolo(directory / "labels", annotations, dataset.classes)
    return directory
