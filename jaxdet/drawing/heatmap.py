"""Computes heatmaps from window scores and draws them on an image."""

import matplotlib
import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from jaxdet.drawing.image_files import as_rgb_uint8
from jaxdet.errors import InputError
from jaxdet.images.conversion import ImageLike

_MAX_HEATMAP_SIDE = 256
_WINDOWS_PER_CHUNK = 2**15


def draw_heat(image: ImageLike, heat: ArrayLike, *, opacity: float = 0.55) -> np.ndarray:
    """Returns a copy of `image` with a heatmap overlay that runs from transparent through purple and red to yellow.

    Args:
        image: Any image that `Detector.detect` accepts. uint16 is scaled by its declared or inferred white level.
        heat: `[h, w]` values in [0, 1], resized bilinearly to the size of `image`. NaN counts as 0.
        opacity: The opacity of the overlay at high values, in [0, 1].

    Returns:
        `[H, W, 3]` uint8.

    Example:
        >>> draw_heat(np.zeros((1, 2, 3), np.uint8), [[0.0, 1.0]], opacity=1).tolist()
        [[[0, 0, 0], [246, 215, 70]]]
    """
    canvas = Image.fromarray(as_rgb_uint8(image))
    values = np.asarray(heat, np.float32)
    if values.ndim != 2 or values.size == 0:
        raise InputError(f"heat must have shape [h, w], not {list(values.shape)}")
    if not 0 <= opacity <= 1:
        raise InputError(f"opacity must lie between 0 and 1, not {opacity}")
    palette_indices = np.rint(255 * np.nan_to_num(values).clip(0, 1)).astype(np.uint8)
    indexed_overlay = Image.fromarray(palette_indices).resize(canvas.size, Image.Resampling.BILINEAR)
    indexed_overlay.putpalette(_make_palette(opacity).tobytes(), "RGBA")
    overlay = indexed_overlay.convert("RGBA")
    canvas.paste(overlay, mask=overlay)
    return np.array(canvas)


def window_heat(boxes: ArrayLike, scores: ArrayLike, size: tuple[int, int]) -> np.ndarray:
    """Converts window scores to a heatmap for `draw_heat`.

    Each cell is a weighted mean of the scores of the windows that cover it. A window's weight peaks at its center and
    is zero at its edge. The weight is inversely proportional to the area, because a small window localizes better.

    Args:
        boxes: `[..., 4]` windows as `[x1, y1, x2, y2]`. Their sizes may differ.
        scores: `[...]` window scores. Windows with a NaN score are ignored.
        size: The image's `(height, width)`.

    Returns:
        `[h, w]` float32 with the image's aspect ratio and at most 256 cells a side. Cells outside all windows are 0.

    Example:
        >>> window_heat([[0, 0, 2, 1], [2, 0, 4, 1]], [0.25, 1.0], (1, 5)).round(2).tolist()
        [[0.25, 0.25, 1.0, 1.0, 0.0]]
    """
    windows = np.asarray(boxes, np.float32)
    values = np.asarray(scores, np.float32)
    if windows.shape != (*values.shape, 4):
        raise InputError(f"boxes {list(windows.shape)} and scores {list(values.shape)} must be [..., 4] and [...]")
    is_valid = np.isfinite(values) & (windows[..., 2:] > windows[..., :2]).all(axis=-1)
    windows = windows[is_valid]
    values = values[is_valid]

    cells_per_pixel = min(1, _MAX_HEATMAP_SIDE / max(size))
    row_centers = _compute_cell_centers(size[0], cells_per_pixel)
    column_centers = _compute_cell_centers(size[1], cells_per_pixel)
    sums = np.zeros((2, len(row_centers), len(column_centers)), np.float32)
    for start in range(0, len(values), _WINDOWS_PER_CHUNK):
        chunk = slice(start, start + _WINDOWS_PER_CHUNK)
        x1, y1, x2, y2 = windows[chunk].T
        # The weights are separable, so the sum over windows is a matrix product.
        row_weights = _compute_axis_weights(y1, y2, row_centers).T
        column_weights = _compute_axis_weights(x1, x2, column_centers)
        sums += np.stack([row_weights * values[chunk], row_weights]) @ column_weights
    weighted_scores, total_weights = sums
    return np.divide(weighted_scores, total_weights, out=np.zeros_like(total_weights), where=total_weights > 0)


def _make_palette(opacity: float) -> np.ndarray:
    """Returns `[256, 4]` uint8 RGBA colors whose alpha rises from 0 to `opacity` over the first half."""
    ramp = np.linspace(0, 1, 256)
    colors = matplotlib.colormaps["inferno"](0.25 + 0.65 * ramp, alpha=opacity * np.minimum(1, 2 * ramp))
    return np.rint(255 * colors).astype(np.uint8)


def _compute_cell_centers(length: int, cells_per_pixel: float) -> np.ndarray:
    """Returns the pixel coordinates of the heatmap's cell centers along an image axis of `length` pixels."""
    cell_count = max(1, round(length * cells_per_pixel))
    return (np.arange(cell_count, dtype=np.float32) + 0.5) * (length / cell_count)


def _compute_axis_weights(starts: np.ndarray, stops: np.ndarray, centers: np.ndarray) -> np.ndarray:
    """Returns the `[N, C]` biweight kernels of `[N]` intervals at `[C]` `centers`, divided by the interval lengths."""
    lengths = (stops - starts)[:, None]
    relative_offsets = (2 * centers - starts[:, None] - stops[:, None]) / lengths
    return np.maximum(0, 1 - relative_offsets**2) ** 2 / lengths
