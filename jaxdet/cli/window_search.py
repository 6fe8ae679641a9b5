"""Sliding-window search with a classifier, for `jaxdet sweep` and `jaxdet demo`: scoring, box voting and heatmaps.

`window` is the classifier's input `(height, width)` and `stride` is in pixels of that input. A window size is a
window's height in pixels of the image.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from jaxdet.cli.output.console import escape_control_characters, stderr
from jaxdet.cli.output.formatting import get_preview_image, is_large_image
from jaxdet.errors import InputError

if TYPE_CHECKING:
    from collections.abc import Callable

    import jax
    import numpy as np

    from jaxdet.images.lazy import LazyImage
    from jaxdet.nn import Classifier
    from jaxdet.structures import Detections

DEFAULT_MAX_BOXES = 20
MIN_DEFAULT_SCORE = 0.05  # Without a threshold, only a label's best box may score lower.

_DEFAULT_SIZE_FRACTIONS = (0.8, 0.8 / 1.5, 0.8 / 1.5**2)  # Relative to the largest window that fits the image.
_DEFAULT_WINDOW_BUDGET = 900
_STRIDES_PER_WINDOW = 7
_MAX_WINDOWS = 2_000_000
_MAX_TILED_WINDOWS = 10_000_000
_MAX_TILED_PIXEL_RATIO = 64  # Pixels of a resized large image, relative to the original.
_MAX_WINDOW_TO_IMAGE_RATIO = 100
_MIN_HEATMAP_RANGE = 0.2  # Lower scores are never drawn in the brightest color.


def get_default_stride(window: tuple[int, int]) -> int:
    """Returns the power of two nearest to a seventh of `window`. Networks share most computation at powers of two."""
    exponent = round(math.log2(min(window) / _STRIDES_PER_WINDOW))
    return 2 ** max(0, exponent)


def get_default_window_sizes(image_shape: tuple[int, ...], window: tuple[int, int]) -> list[int]:
    """Returns up to three window sizes, largest first, that give at most 900 windows at the default stride."""
    stride = get_default_stride(window)

    def is_within_budget(sizes: list[int]) -> bool:
        return _count_windows(image_shape, window, stride, sizes) <= _DEFAULT_WINDOW_BUDGET

    max_fitting_size = min(image_shape[0], image_shape[1] * window[0] / window[1])
    largest_size, *smaller_sizes = (max(1, round(max_fitting_size * fraction)) for fraction in _DEFAULT_SIZE_FRACTIONS)
    while not is_within_budget([largest_size]):  # The image has an extreme aspect ratio.
        largest_size *= 2
    sizes = [largest_size]
    for size in smaller_sizes:
        if size * _STRIDES_PER_WINDOW >= window[0] and is_within_budget([*sizes, size]):
            sizes.append(size)
    return sizes


def _count_windows(image_shape: tuple[int, ...], window: tuple[int, int], stride: int, sizes: list[int]) -> int:
    window_count = 0
    for size in sizes:
        grid_shape = []
        for image_side, window_side in zip(image_shape, window, strict=True):
            resized_side = round(image_side * window[0] / size)
            last_offset = max(0, resized_side - window_side)
            grid_shape.append(math.ceil(last_offset / stride) + 1)
        window_count += math.prod(grid_shape)
    return window_count


def check_sweep_limits(image_shape: tuple[int, ...], window: tuple[int, int], stride: int, sizes: list[int]) -> None:
    """Raises `InputError` if `sizes` and `stride` would take too much time or memory on a `(height, width)` image."""
    from jaxdet.images.decoding import MAX_PIXELS

    height, width = image_shape
    if is_large_image(image_shape):
        max_pixels = _MAX_TILED_PIXEL_RATIO * height * width
        max_windows = _MAX_TILED_WINDOWS
    else:
        max_pixels = MAX_PIXELS
        max_windows = _MAX_WINDOWS
    max_scale = window[0] / min(sizes)
    if height * width * max_scale**2 > max_pixels:
        raise InputError(f"--window {min(sizes)} would enlarge the image past {max_pixels:,} pixels; increase --window")
    if max(sizes) > _MAX_WINDOW_TO_IMAGE_RATIO * max(height, width, *window):
        raise InputError(f"--window {max(sizes)} is far larger than the image, which is {width}x{height} pixels")
    window_count = _count_windows(image_shape, window, stride, sizes)
    if window_count > max_windows:
        raise InputError(
            f"{window_count:,} windows are over the limit of {max_windows:,}; increase --stride or --window"
        )


def resolve_labels(classifier: Classifier, labels: list[str]) -> tuple[list[str], np.ndarray]:
    """Returns the distinct labels' names, and a `[classes, labels]` matrix with 1 where a class belongs to a label."""
    import numpy as np

    from jaxdet.nn import find_classes

    names_by_class_indices = {}
    for label in labels:
        name, class_indices = find_classes(classifier.classes, label)
        names_by_class_indices[class_indices] = name
    membership = np.zeros((len(classifier.classes), len(names_by_class_indices)), np.float32)
    for label_index, (class_indices, name) in enumerate(names_by_class_indices.items()):
        membership[list(class_indices), label_index] = 1
        if len(class_indices) > 1:
            message = (
                f"{name!r} matches the classes {list(class_indices)}, which are summed. Give an index to select one."
            )
            stderr.print(escape_control_characters(message))
    return list(names_by_class_indices.values()), membership


def _compute_label_probabilities(crop: jax.Array, classifier: Classifier, membership: jax.Array) -> jax.Array:
    import jax

    return jax.nn.softmax(classifier(crop)) @ membership


def score_windows(
    image: np.ndarray | LazyImage, classifier: Classifier, membership: np.ndarray, stride: int, sizes: list[int]
) -> tuple[np.ndarray, np.ndarray]:
    """Returns `[N, 4]` windows and their `[N, labels]` probabilities. A large `image` is read and swept in tiles."""
    import jax
    import numpy as np
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

    from jaxdet.cli.compilation_cache import jit_with_trace_cache
    from jaxdet.data import resized_view
    from jaxdet.images.full_range import make_full_range_view
    from jaxdet.windows import sweep, sweep_tiled
    from jaxdet.windows.grid import Grid
    from jaxdet.windows.multiscale import resize_and_pad, score_each_size

    full_range_image = make_full_range_view(image)
    window = classifier.window
    grid_options: dict[str, Any] = {"window": window, "stride": stride, "cover": True}

    def score_tiled(resized_shape: tuple[int, int], progress: Callable[..., None]) -> np.ndarray:
        view = resized_view(full_range_image, resized_shape, least=window)
        sweep_image = sweep_tiled(_compute_label_probabilities, **grid_options, progress=progress)
        return sweep_image(view, classifier, membership)

    def score_in_memory(resized_shape: tuple[int, int], _progress: Callable[..., None]) -> np.ndarray:
        resized_image = resize_and_pad(full_range_image[:, :], resized_shape, window)
        sweep_image = sweep(_compute_label_probabilities, **grid_options)
        if jax.local_device_count() > 1:  # `sweep` shards the image across devices only if it is not being traced.
            return np.asarray(sweep_image(resized_image, classifier, membership))
        cached_sweep = jit_with_trace_cache(sweep_image, "probabilities", *grid_options.items())
        (probabilities,) = cached_sweep(resized_image, classifier, membership)
        return np.asarray(probabilities)

    score_image = score_tiled if is_large_image(image.shape) else score_in_memory
    window_shapes = [(size, max(1, round(size * window[1] / window[0]))) for size in sizes]
    title = TextColumn(f"Windows of {', '.join(map(str, sizes))} px")
    with Progress(title, BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), console=stderr) as progress_bar:
        task = progress_bar.add_task("", total=None)

        def report_progress(completed: int, total: int) -> None:
            progress_bar.update(task, completed=completed, total=total)

        score_maps = score_each_size(
            score_image, image.shape, window_shapes, Grid.from_arguments(**grid_options), report_progress
        )
    label_count = membership.shape[1]
    windows = np.concatenate([score_map.boxes.reshape(-1, 4) for score_map in score_maps])
    scores = np.concatenate([np.reshape(score_map.scores, (-1, label_count)) for score_map in score_maps])
    return windows, scores


def vote_detections(
    windows: np.ndarray, scores: np.ndarray, threshold: float | None = None, max_boxes: int = DEFAULT_MAX_BOXES
) -> Detections:
    """Merges scored windows into boxes, sorted by descending score and clipped to the image.

    Args:
        windows: `[N, 4]` window boxes.
        scores: `[N, labels]` probabilities.
        threshold: The minimum score of a box. If None, each label keeps its best box, and the boxes that reach both
            `MIN_DEFAULT_SCORE` and a fifth of its score.
        max_boxes: The maximum number of boxes per label.
    """
    import numpy as np

    from jaxdet.ops import vote_boxes
    from jaxdet.structures import Detections

    votes = [vote_boxes(windows, label_scores, max_outputs=max_boxes) for label_scores in scores.T]
    boxes, box_scores, valid = map(np.stack, zip(*votes, strict=True))  # [labels, max_boxes, ...]
    best_scores = box_scores[:, :1]
    default_thresholds = np.minimum(best_scores, np.maximum(best_scores / 5, MIN_DEFAULT_SCORE))
    selected = valid & (box_scores >= (default_thresholds if threshold is None else threshold))
    if selected[:, -1].any():
        stderr.print(f"Only the first {max_boxes} boxes of a label are listed; increase --max-boxes to list more.")
    labels, _ = selected.nonzero()
    order = np.argsort(-box_scores[selected], kind="stable")
    clipped_boxes = boxes[selected].clip(0, windows.max(axis=0))
    clipped_scores = box_scores[selected].clip(0, 1)
    return Detections(clipped_boxes[order], clipped_scores[order], labels[order])


def render_heatmap(
    image: np.ndarray | LazyImage, windows: np.ndarray, scores: np.ndarray, detections: Detections, names: list[str]
) -> np.ndarray:
    """Returns `image` as uint8 RGB, downscaled if large, overlaid with a heatmap of `scores` and with `detections`."""
    import numpy as np

    from jaxdet import drawing

    label_heatmaps = [drawing.window_heat(windows, label_scores, image.shape[:2]) for label_scores in scores.T]
    heatmap = np.max(label_heatmaps, axis=0)
    preview, detections = get_preview_image(image, detections)
    overlay = drawing.draw_heat(preview, heatmap / max(heatmap.max(), _MIN_HEATMAP_RANGE))
    return drawing.draw_boxes(overlay, detections.boxes, detections.labels, detections.scores, classes=names)
