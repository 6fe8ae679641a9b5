"""Exporting a detector and its preprocessing as one program that runs without jaxdet."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxdet.detectors.inference.protocols import DetectionModel
from jaxdet.errors import InputError
from jaxdet.images.resizing import PADDING_VALUE

_PILLOW_REDUCING_GAP = 3  # the `reducing_gap` of `jaxdet.images.resizing.resize_image`
_PILLOW_FRACTION_BITS = 24  # Pillow's `reduce` divides in fixed point


def export_detector(
    detector: DetectionModel, size: int | tuple[int, int], *, platforms: Sequence[str] | None = None
) -> jax.export.Exported:
    """Exports all steps of `detect` for one image size: resizing, padding, the network, and rescaling the boxes.

    Args:
        detector: A Faster R-CNN, OverFeat or sliding-window detector. Its weights become constants of the program.
        size: The `(height, width)` of the input images, or one int for both.
        platforms: Any of `"cpu"`, `"cuda"`, `"rocm"` and `"tpu"`. Defaults to the current platform.

    Returns:
        A program that maps a uint8 `[height, width, 3]` RGB image to a dict of `boxes` in pixels of that image,
        `scores`, `labels` and `valid`. Each has `max_detections` rows in descending order of score, and `valid` is
        false for padding.

    Example:
        >>> from flax import nnx
        >>> from jaxdet import detectors
        >>> rngs = nnx.Rngs(0)
        >>> detector = detectors.OverFeat(nnx.Conv(3, 8, (16, 16), 16, rngs=rngs), ["cat"], rngs=rngs, image_size=64)
        >>> export_detector(detector, (480, 640)).in_avals
        (ShapedArray(uint8[480,640,3]),)
    """
    if np.shape(size) not in ((), (2,)) or np.asarray(size).dtype.kind not in "iu" or np.min(size) < 1:
        raise InputError(f"size must be a positive int or an image's (height, width), not {size!r}")
    height, width = np.broadcast_to(size, 2).tolist()
    example_image = np.zeros((height, width, 3), np.uint8)
    resized_example, bucket_shape = detector.resized(example_image)
    if detector.propose(resized_example) is not None:
        raise InputError(
            f"{detector.method} takes proposals from selective search, which runs on the host and cannot be exported; "
            "export detector.predict, which takes the proposals as an argument"
        )
    resized_height, resized_width = resized_example.shape[:2]
    # Pillow's resizing preserves uint8, and torchvision's returns floats.
    resize = resize_like_pillow if resized_example.dtype == np.uint8 else resize_like_torchvision
    box_scale = np.array([width / resized_width, height / resized_height] * 2, np.float32)
    max_coordinates = np.array([width, height] * 2, np.float32)

    def detect(image: jax.Array) -> dict[str, jax.Array]:
        pixels = resize(image, resized_height, resized_width) / 255
        padding = jnp.full((*bucket_shape, 3), PADDING_VALUE, jnp.float32)
        padded_pixels = padding.at[:resized_height, :resized_width].set(pixels)
        predictions = detector.predict(padded_pixels, size=np.array([resized_height, resized_width]))
        boxes = jnp.minimum(predictions.boxes * box_scale, max_coordinates)
        return predictions._replace(boxes=boxes)._asdict()

    return jax.export.export(jax.jit(detect), platforms=platforms)(example_image)


def resize_like_pillow(image: jax.Array, height: int, width: int) -> jax.Array:
    """Reproduces `jaxdet.images.resizing.resize_image` for uint8 `[H, W, 3]`, returning float32 in [0, 255].

    Like Pillow, it averages blocks of pixels down to at least three times the target size, resizes the width and then
    the height bilinearly, and rounds to integers after each step.
    """
    scales = np.divide((height, width), image.shape[:2])
    block_height = max(1, image.shape[0] // (_PILLOW_REDUCING_GAP * height))
    block_width = max(1, image.shape[1] // (_PILLOW_REDUCING_GAP * width))
    block_shape = (block_height, block_width, 1)
    pixels = _average_blocks(image, block_shape)
    for axis, output_shape in ((1, (len(pixels), width, 3)), (0, (height, width, 3))):
        scale = jnp.float32([scales[axis] * block_shape[axis]])
        pixels = jax.image.scale_and_translate(pixels, output_shape, [axis], scale, 0 * scale, "linear")
        pixels = jnp.floor(pixels + 0.5)
    return pixels


def resize_like_torchvision(image: jax.Array, height: int, width: int) -> jax.Array:
    """Reproduces `jaxdet.images.resizing.resize_without_antialiasing` for uint8, returning float32 in [0, 255]."""
    return jax.image.resize(image.astype(jnp.float32), (height, width, 3), "linear", antialias=False)


def _average_blocks(image: jax.Array, block_shape: tuple[int, int, int]) -> jax.Array:
    """Returns the rounded float32 mean of each block of a uint8 image. Blocks at the far edges may be partial."""
    padding = [(0, -length % block_length) for length, block_length in zip(image.shape, block_shape, strict=True)]
    sums = jax.lax.reduce_window(image.astype(jnp.uint32), np.uint32(0), jax.lax.add, block_shape, block_shape, padding)
    row_counts = jnp.uint32(np.bincount(np.arange(image.shape[0]) // block_shape[0]))
    column_counts = jnp.uint32(np.bincount(np.arange(image.shape[1]) // block_shape[1]))
    pixel_counts = jnp.outer(row_counts, column_counts)[..., None]
    fixed_point_means = (sums + pixel_counts // 2) * (2**_PILLOW_FRACTION_BITS // pixel_counts)
    return (fixed_point_means >> _PILLOW_FRACTION_BITS).astype(jnp.float32)
