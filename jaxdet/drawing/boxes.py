"""Draws boxes and their captions on an image."""

import colorsys
import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from jaxdet.drawing.captions import Color, draw_captions
from jaxdet.drawing.fonts import format_class_name
from jaxdet.drawing.image_files import as_rgb_uint8
from jaxdet.errors import InputError
from jaxdet.images.conversion import ImageLike

_MIN_FONT_SIZE = 11
_MAX_NAME_LENGTH = 40

_FIRST_HUE = 0.367
_HUE_STEP = (math.sqrt(5) - 1) / 2
_SATURATIONS_AND_VALUES = ((0.85, 1.0), (0.9, 0.7), (0.45, 1.0))  # Each pair applies to five consecutive labels.


def class_color(label: int) -> tuple[int, int, int]:
    """Returns the RGB color of the class with index `label`. The color is the same in every image.

    Hues advance by the golden section of the color wheel, so that the first K classes are well separated for any K.

    Example:
        >>> class_color(0)
        (38, 255, 82)
    """
    saturation, value = _SATURATIONS_AND_VALUES[label // 5 % len(_SATURATIONS_AND_VALUES)]
    hue = (_FIRST_HUE + label * _HUE_STEP) % 1
    red, green, blue = colorsys.hsv_to_rgb(hue, saturation, value)
    return round(red * 255), round(green * 255), round(blue * 255)


def draw_boxes(
    image: ImageLike,
    boxes: ArrayLike,
    labels: ArrayLike | None = None,
    scores: ArrayLike | None = None,
    *,
    classes: Sequence[str] | None = None,
) -> np.ndarray:
    """Returns a copy of `image` with each box drawn in its class color and with a caption.

    Line width and font size scale with the image; text is at least 11 pixels high. Captions stay inside the image,
    and move to another corner of their box to avoid other captions and small boxes. Higher scores are drawn on top.

    Args:
        image: Any image that `Detector.detect` accepts. uint16 is scaled by its declared or inferred white level.
        boxes: `[N, 4]` `[x1, y1, x2, y2]` in pixels. Each outline lies just inside its box, clipped to the image.
        labels: `[N]` class indices.
        scores: `[N]` scores, shown with two decimals.
        classes: The name of each class index. If None, captions show the indices.

    Returns:
        `[H, W, 3]` uint8.

    Example:
        >>> result = draw_boxes(np.zeros((80, 100, 3), np.uint8), [[10, 20, 90, 70]], [0], [0.9], classes=["cat"])
        >>> tuple(result[50, 10].tolist()) == class_color(0)
        True
    """
    pixels = as_rgb_uint8(image).copy()
    corners = _validate_boxes(boxes)
    label_array = _validate_column(labels, "labels", len(corners))
    score_array = _validate_column(scores, "scores", len(corners))
    if labels is not None:
        _validate_labels(label_array, classes)

    height, width = pixels.shape[:2]
    is_visible = ((corners[:, :2] <= (width, height)) & (corners[:, 2:] >= 0)).all(axis=1)
    order = np.argsort(-score_array.astype(float), kind="stable")
    order = order[is_visible[order]]
    pixel_boxes = round_to_pixel_boxes(corners[order], width, height)
    colors = []
    captions = []
    for label, score in zip(label_array[order].tolist(), score_array[order], strict=True):
        colors.append(class_color(label))
        caption = ""
        if labels is not None:
            name = label if classes is None else classes[label]
            caption = format_class_name(name, label, max_length=_MAX_NAME_LENGTH)
        if scores is not None:
            caption = f"{caption} {score:.2f}".lstrip()
        captions.append(caption)

    image_scale = math.sqrt(width * height)
    line_width = max(1, round(image_scale / 320))
    font_size = max(_MIN_FONT_SIZE, round(image_scale / 55))
    for pixel_box, color in zip(reversed(pixel_boxes), reversed(colors), strict=True):
        _draw_outline(pixels, pixel_box, color, line_width)
    draw_captions(pixels, pixel_boxes, captions, colors, font_size)
    return pixels


def round_to_pixel_boxes(boxes: np.ndarray, width: int, height: int) -> list[list[int]]:
    """Converts `[N, 4]` continuous boxes to inclusive pixel indices `[left, top, right, bottom]` inside the image."""
    max_indices = (width - 1, height - 1)
    top_left = np.rint(boxes[:, :2]).clip(0, max_indices)
    bottom_right = np.rint(boxes[:, 2:] - 1).clip(top_left, max_indices)
    return np.hstack([top_left, bottom_right]).astype(int).tolist()


def _draw_outline(pixels: np.ndarray, pixel_box: Sequence[int], color: Color, line_width: int) -> None:
    left, top, right, bottom = pixel_box
    region = pixels[top : bottom + 1, left : right + 1]
    # Broadcasting a row of pixels is faster than broadcasting a single color.
    row = np.full(region.shape[1:], color, np.uint8)
    region[:line_width] = row
    region[-line_width:] = row
    region[:, :line_width] = row[:line_width]
    region[:, -line_width:] = row[:line_width]


def _validate_boxes(boxes: ArrayLike) -> np.ndarray:
    corners = np.asarray(boxes, float) if np.size(boxes) else np.zeros((0, 4))
    if corners.shape[1:] != (4,) or not np.isfinite(corners).all() or (corners[:, 2:] < corners[:, :2]).any():
        raise InputError("boxes must be [N, 4] finite [x1, y1, x2, y2], with x1 <= x2 and y1 <= y2")
    return corners


def _validate_column(values: ArrayLike | None, name: str, box_count: int) -> np.ndarray:
    """Returns `values` as a `[box_count]` array, or zeros for None. Errors refer to `values` as `name`."""
    column = np.zeros(box_count, int) if values is None else np.asarray(values)
    if column.shape != (box_count,):
        raise InputError(f"{name} must have shape [{box_count}], one for each box, not {list(column.shape)}")
    return column


def _validate_labels(labels: np.ndarray, classes: Sequence[str] | None) -> None:
    if labels.dtype.kind not in "iu" and len(labels):
        raise InputError(f"labels must be integer class indices, not {labels.dtype}; pass the names as classes")
    if classes is not None and not np.isin(labels, range(len(classes))).all():
        raise InputError(f"labels range from {labels.min()} to {labels.max()}, but there are {len(classes)} classes")
