"""Data augmentation of one example: random scaling, cropping, horizontal flipping and color jitter."""

import numpy as np

from jaxdet.images.pixels import as_floats
from jaxdet.images.resizing import pad_image, resize_image
from jaxdet.numpy_boxes import compute_box_areas, scale_boxes
from jaxdet.structures import Batch, Objects, Proposals
from jaxdet.training.options import Options
from jaxdet.training.pipeline.cache import ImageCache

MAX_SCALE = 1.2
_MIN_SCALE = 0.72
_COLOR_JITTER = 0.25  # The largest relative change of brightness, contrast and saturation.
_OBJECT_CROP_PROBABILITY = 0.8
# By the fraction of its area that remains after cropping, an object is dropped, ignored by the loss, or a target.
_MIN_IGNORED_VISIBILITY = 0.1
_MIN_TARGET_VISIBILITY = 0.5


def load_augmented_example(
    cache: ImageCache,
    index: int,
    padded_shape: tuple[int, int],
    options: Options,
    proposal_capacity: int | None,
    rng: np.random.Generator,
) -> Batch:
    """Returns one example as a `Batch` without the leading axis.

    Args:
        cache: The source of the pixels and proposals.
        index: The index of the example in `cache`.
        padded_shape: The `(height, width)` that the image is cropped or padded to.
        options: The options that enable augmentation and give the object capacity.
        proposal_capacity: The number of rows that proposals are padded to, or None if the detector needs none.
        rng: The source of all random choices.
    """
    example = cache.examples[index]
    pixels = cache.load_pixels(index)
    base_shape = cache.get_resized_shape(index)
    scale = np.exp(rng.uniform(*np.log((_MIN_SCALE, MAX_SCALE)))) if options.augment else 1
    scaled_shape = max(round(base_shape[0] * scale), 1), max(round(base_shape[1] * scale), 1)
    scaled_boxes = scale_boxes(example.boxes, example.shape, scaled_shape)
    crop_shape = np.minimum(scaled_shape, padded_shape)
    crop_height, crop_width = crop_shape
    top, left = _sample_crop_origin(scaled_shape, crop_shape, scaled_boxes[~example.ignored], rng)
    should_flip = options.augment and options.flip and rng.random() < 0.5

    def crop_and_flip_boxes(boxes: np.ndarray) -> np.ndarray:
        shifted_boxes = boxes - (left, top, left, top)
        x1, y1, x2, y2 = shifted_boxes.clip(0, (crop_width, crop_height, crop_width, crop_height)).T
        if should_flip:
            return np.stack([crop_width - x2, y1, crop_width - x1, y2], axis=1)
        return np.stack([x1, y1, x2, y2], axis=1)

    crop = resize_image(pixels, scaled_shape)[top : top + crop_height, left : left + crop_width]
    crop = as_floats(crop[:, ::-1] if should_flip else crop)
    if options.augment:
        crop = _jitter_colors(crop, rng)

    boxes = crop_and_flip_boxes(scaled_boxes)
    visibility = compute_box_areas(boxes) / compute_box_areas(scaled_boxes)
    is_visible = visibility > _MIN_IGNORED_VISIBILITY
    is_truncated = visibility < _MIN_TARGET_VISIBILITY * _compute_max_visibility(scaled_boxes, crop_shape)
    ignored = example.ignored | is_truncated
    objects = Objects.padded(
        boxes[is_visible], example.labels[is_visible], options.max_objects or 0, ignored=ignored[is_visible]
    )

    proposals = None
    if proposal_capacity:
        scaled_proposals = scale_boxes(cache.load_proposals(index, pixels), base_shape, scaled_shape)
        proposals = Proposals.padded(crop_and_flip_boxes(scaled_proposals), proposal_capacity)
    return Batch(pad_image(crop, padded_shape), crop_shape.astype(np.float32), objects, proposals)


def _sample_crop_origin(
    image_shape: tuple[int, int], crop_shape: np.ndarray, boxes: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Samples `(top, left)`, usually so that the crop contains one of `boxes`. Uniform crops miss small objects."""
    min_origin = np.zeros(2)
    max_origin = image_shape - crop_shape
    if len(boxes) and rng.random() < _OBJECT_CROP_PROBABILITY:
        box = rng.choice(boxes)
        origin_at_top_left = box[[1, 0]]
        origin_at_bottom_right = box[[3, 2]] - crop_shape
        min_origin, max_origin = np.sort([origin_at_top_left, origin_at_bottom_right], axis=0).clip(0, max_origin)
    return rng.uniform(min_origin, max_origin).round().astype(int)


def _compute_max_visibility(boxes: np.ndarray, crop_shape: np.ndarray) -> np.ndarray:
    """Returns the largest fraction of each box's area that fits in a crop of `crop_shape`."""
    box_sizes = boxes[:, 2:] - boxes[:, :2]
    return np.minimum(crop_shape[::-1] / box_sizes, 1).prod(axis=1)


def _jitter_colors(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    brightness, contrast, saturation = 1 + rng.uniform(-_COLOR_JITTER, _COLOR_JITTER, 3).astype(np.float32)
    gray = (image[..., :1] + image[..., 1:2] + image[..., 2:]) / 3
    image = saturation * image + (1 - saturation) * gray
    return (brightness * contrast * image + brightness * (1 - contrast) * gray.mean()).clip(0, 1)
