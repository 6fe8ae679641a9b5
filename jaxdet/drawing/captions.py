"""Renders captions on colored backgrounds and positions them next to their boxes."""

import functools
import math
from collections.abc import Sequence
from itertools import product

import numpy as np
from PIL import Image, ImageDraw

from jaxdet.drawing.fonts import get_font

type Color = tuple[int, int, int]

# The cost of covering one pixel of a small box, or of another caption.
_SMALL_BOX_COST = 1
_CAPTION_COST = 3

_LUMA_WEIGHTS = (0.299, 0.587, 0.114)
_MAX_LUMA_FOR_WHITE_TEXT = 125


def draw_captions(
    pixels: np.ndarray,
    pixel_boxes: Sequence[Sequence[int]],
    texts: Sequence[str],
    colors: Sequence[Color],
    font_size: int,
    *,
    required_count: int | None = None,
) -> None:
    """Draws one caption per box. Earlier captions are positioned first and drawn on top.

    Args:
        pixels: The `[H, W, 3]` uint8 image, which is modified.
        pixel_boxes: The inclusive pixel indices `[left, top, right, bottom]` of each box.
        texts: The caption of each box. An empty string draws nothing.
        colors: The background color of each caption.
        font_size: The text height in pixels.
        required_count: If set, captions from this index on are omitted if they would cover a caption or a small box.
    """
    height, width = pixels.shape[:2]
    cost_map = np.zeros((height, width), np.uint8)
    for left, top, right, bottom in pixel_boxes:
        if min(right - left, bottom - top) < 4 * font_size:  # A caption would hide a large part of this box.
            cost_map[top : bottom + 1, left : right + 1] = _SMALL_BOX_COST

    positioned_captions = []
    for index, (pixel_box, text, color) in enumerate(zip(pixel_boxes, texts, colors, strict=True)):
        if not text:
            continue
        caption = _render_caption(text, color, font_size)[:height, :width]
        region = _find_caption_region(pixel_box, caption.shape, cost_map)
        is_required = required_count is None or index < required_count
        if is_required or not cost_map[region].any():
            cost_map[region] = _CAPTION_COST
            positioned_captions.append((region, caption))
    for region, caption in reversed(positioned_captions):
        pixels[region] = caption


@functools.lru_cache(maxsize=256)
def _render_caption(text: str, color: Color, font_size: int) -> np.ndarray:
    """Returns an `[h, w, 3]` uint8 image of `text` in black or white on a background of `color`."""
    font = get_font(text, font_size)
    width = math.ceil(font.getlength(text) + font_size / 2)
    height = round(font_size * 1.3)
    caption = Image.new("RGB", (width, height), color)
    text_color = "black" if np.dot(color, _LUMA_WEIGHTS) > _MAX_LUMA_FOR_WHITE_TEXT else "white"
    ImageDraw.Draw(caption).text((font_size / 4, height / 2), text, text_color, font, anchor="lm")
    return np.asarray(caption)


def _find_caption_region(
    pixel_box: Sequence[int], caption_shape: tuple[int, ...], cost_map: np.ndarray
) -> tuple[slice, slice]:
    """Returns the rows and columns of the first lowest-cost caption position at a corner or side of `pixel_box`."""
    left, top, right, bottom = pixel_box
    height, width = caption_shape[:2]
    corner_positions = product((left, right + 1 - width), (top - height, top, bottom + 1 - height, bottom + 1))
    side_positions = product((right + 1, left - width), (top, bottom + 1 - height))
    regions = []
    for x, y in (*corner_positions, *side_positions):
        clipped_x = max(0, min(x, cost_map.shape[1] - width))
        clipped_y = max(0, min(y, cost_map.shape[0] - height))
        regions.append((slice(clipped_y, clipped_y + height), slice(clipped_x, clipped_x + width)))
    stride = 1 + height // 24  # Subsampling estimates the cost of a large caption well enough.
    return min(regions, key=lambda region: int(cost_map[region][::stride, ::stride].sum()))
