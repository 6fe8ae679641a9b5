"""`sweep_sizes`: sweeping windows of several sizes by resizing the image."""

import math
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxdet.errors import InputError
from jaxdet.structures import PyTree
from jaxdet.validation import Size, as_size
from jaxdet.windows.grid import Grid, window_boxes
from jaxdet.windows.tracing.classifier import as_image
from jaxdet.windows.transform import sweep


class SizeScores(NamedTuple):
    """The result of a sweep at one window size.

    Attributes:
        size: The entry of `sizes` that this result belongs to.
        boxes: The `[rows, cols, 4]` box of each window, in pixels of the original image and clipped to that image.
        scores: The classifier's result, in which each leaf is `[rows, cols, ...]`.
    """

    size: Size
    boxes: np.ndarray
    scores: PyTree


def sweep_sizes(
    f: Callable[..., PyTree],
    *,
    window: Size,
    stride: Size,
    sizes: Sequence[Size],
    cover: bool = True,
    progress: Callable[[int, int], None] | None = None,
) -> Callable[..., list[SizeScores]]:
    """Applies `sweep` with windows of several sizes.

    For each size, the image is resized so that a window of that size becomes the classifier's `window`. Resizing is
    bilinear with antialiasing and keeps the image's dtype. An image smaller than the window is padded with its edge
    pixels.

    Args:
        f: The classifier, as for `sweep`.
        window: The classifier's crop size in pixels, an int or `(height, width)`.
        stride: The distance between windows in pixels of the resized image, and thus the same fraction of every size.
        sizes: The window sizes in pixels of the original image, each an int or `(height, width)`.
        cover: Whether to add a last row and column of windows aligned with the image's edge.
        progress: Called with the number of completed windows and the total, before the first size and after each size.

    Returns:
        A function `swept(image, *args, **kwargs)` that returns one `SizeScores` for each size.

    Example:
        >>> levels = sweep_sizes(jnp.mean, window=8, stride=4, sizes=[16, 32])(jnp.ones((32, 64, 3)))
        >>> [level.scores.shape for level in levels], levels[1].boxes[0, 1].tolist()
        ([(3, 7), (1, 3)], [16.0, 0.0, 48.0, 32.0])
    """
    grid = Grid.from_arguments(window, stride, cover)
    sweep_image = sweep(f, window=window, stride=stride, cover=cover)
    if not isinstance(sizes, Collection):
        raise InputError(f"sizes must be a list of window sizes, not {sizes!r}")

    def sweep_all_sizes(image: ArrayLike, *args: PyTree, **kwargs: PyTree) -> list[SizeScores]:
        pixels = as_image(image)
        if pixels.ndim not in (2, 3) or not pixels.size:
            raise InputError(f"the image must be [height, width, channels], not {pixels.shape}")

        def score_resized_image(shape: tuple[int, int], _: Callable[..., None]) -> PyTree:
            scores = sweep_image(resize_and_pad(pixels, shape, grid.window), *args, **kwargs)
            return jax.block_until_ready(scores) if progress else scores

        return score_each_size(score_resized_image, pixels.shape, sizes, grid, progress)

    return sweep_all_sizes


def score_each_size(
    score_resized_image: Callable[[tuple[int, int], Callable[..., None]], PyTree],
    image_shape: tuple[int, ...],
    sizes: Sequence[Size],
    grid: Grid,
    progress: Callable[[int, int], None] | None,
) -> list[SizeScores]:
    """Computes the boxes for each of `sizes`, and calls `score_resized_image` for the scores.

    Args:
        score_resized_image: Called with the `(height, width)` to resize the image to, and with a callback to which it
            may pass the number of its windows that are complete.
        image_shape: The shape of the original image.
        sizes: The window sizes in pixels of the original image.
        grid: The windows on each resized image.
        progress: Called with the number of completed windows and the total, over all sizes.
    """
    levels = [_plan_level(image_shape, as_size(size, "each size"), grid) for size in sizes]
    window_counts = [math.prod(boxes.shape[:2]) for _, boxes in levels]
    results: list[SizeScores] = []

    def report_progress(completed_in_level: int = 0, *_: int) -> None:
        if progress:
            progress(sum(window_counts[: len(results)]) + completed_in_level, sum(window_counts))

    report_progress()
    for size, (resized_shape, boxes) in zip(sizes, levels, strict=True):
        results.append(SizeScores(size, boxes, score_resized_image(resized_shape, report_progress)))
        report_progress()
    return results


@jax.jit(static_argnums=(1, 2))
def resize_and_pad(image: jax.Array, shape: tuple[int, int], min_shape: tuple[int, int]) -> jax.Array:
    """Resizes `image` to `shape` in its dtype, and pads the bottom and right with edge pixels up to `min_shape`."""
    if shape == image.shape[:2]:
        resized = image
    elif jnp.issubdtype(image.dtype, jnp.inexact):
        # Resizing is a matrix product, which would spread one NaN or infinity over the entire image.
        is_missing = ~jnp.isfinite(image)
        reads_missing = _resize_as_float(is_missing, shape) > 0
        resized = _resize_as_float(jnp.where(is_missing, 0, image), shape)
        resized = jnp.where(reads_missing, jnp.nan, resized).astype(image.dtype)
    else:
        resized = jnp.rint(_resize_as_float(image, shape)).astype(image.dtype)
    spatial_padding = [(0, max(min_shape[axis] - shape[axis], 0)) for axis in (0, 1)]
    return jnp.pad(resized, spatial_padding + [(0, 0)] * (image.ndim - 2), mode="edge")


def _resize_as_float(image: jax.Array, shape: tuple[int, int]) -> jax.Array:
    image = image.astype(jnp.promote_types(image.dtype, jnp.float32))
    return jax.image.resize(image, (*shape, *image.shape[2:]), "linear")


def _plan_level(image_shape: tuple[int, ...], size: tuple[int, int], grid: Grid) -> tuple[tuple[int, int], np.ndarray]:
    """Returns the image shape at which a window of `size` becomes `grid.window`, and the windows' original boxes."""
    original_shape = np.array(image_shape[:2])
    window = np.array(grid.window)
    resized_shape = np.maximum(np.rint(original_shape * (window / size)), 1).astype(int)
    padded_shape = tuple(np.maximum(resized_shape, window))
    scale = tuple(resized_shape / original_shape)
    boxes = window_boxes(padded_shape, window=grid.window, stride=grid.stride, cover=grid.cover, scale=scale)
    clipped_boxes = np.minimum(boxes, np.tile(original_shape[::-1], 2), dtype=np.float32)
    return (int(resized_shape[0]), int(resized_shape[1])), clipped_boxes
