"""Draws the correct and incorrect boxes of one image, with a shape and a color per outcome, above a legend."""

import math
from typing import Literal, NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from jaxdet.drawing.boxes import round_to_pixel_boxes
from jaxdet.drawing.captions import Color, draw_captions
from jaxdet.drawing.fonts import format_class_name, get_font
from jaxdet.drawing.image_files import as_rgb_uint8
from jaxdet.errors import InputError
from jaxdet.evaluation import Mistakes
from jaxdet.images.conversion import ImageLike

# Bounds on the longer side of the output, in pixels.
_MIN_LONG_SIDE = 800
_MAX_UPSCALED_LONG_SIDE = 2400
_MAX_LONG_SIDE = 4096

_MIN_LEGIBLE_BOX_SIDE = 40
_MIN_LEGEND_WIDTH = 400
_MIN_FONT_SIZE = 13
_MAX_NAME_LENGTH = 24


class _BoxStyle(NamedTuple):
    color: Color
    relative_line_width: float = 1.5
    is_dashed: bool = False
    marker: Literal["diamond", "cross", "slash"] | None = None


# From the top layer down. The colors are from the Okabe-Ito palette, which color-blind readers can distinguish.
_STYLE_BY_OUTCOME = {
    "wrong class": _BoxStyle((204, 121, 167), marker="diamond"),
    "missed": _BoxStyle((240, 228, 66), is_dashed=True),
    "false alarm": _BoxStyle((213, 94, 0), marker="cross"),
    "duplicate": _BoxStyle((86, 180, 233), marker="slash"),
    "right": _BoxStyle((0, 158, 115), relative_line_width=1),
    "ignored": _BoxStyle((200, 200, 200), relative_line_width=1, is_dashed=True),
}


def draw_mistakes(image: ImageLike, mistakes: Mistakes) -> np.ndarray:
    """Returns `image` with its mistakes and correct detections drawn on it, above a legend with their counts.

    The image is upscaled until small objects are visible, or downscaled to 4,096 pixels a side. A wrong class always
    has a caption; other mistakes have one if there is free space.

    Args:
        image: Any image that `Detector.detect` accepts. uint16 is scaled by its declared or inferred white level.
        mistakes: The mistakes in `image`, from `find_mistakes(metrics, threshold).in_image(index)`.

    Returns:
        `[h, w, 3]` uint8.

    Example:
        >>> from jaxdet import Dataset, Detections, evaluation
        >>> image = np.zeros((300, 400, 3), np.uint8)
        >>> dataset = Dataset.from_arrays([image], [[[10, 10, 90, 90]]], [[0]], ["cat"])
        >>> metrics = evaluation.evaluate_detections([Detections([[200, 10, 290, 90]], [0.9], [0])], dataset)
        >>> draw_mistakes(image, evaluation.find_mistakes(metrics).in_image(0)).shape[1:]
        (800, 3)
    """
    image_count = len(np.unique(mistakes.images))
    if image_count > 1:
        raise InputError(f"mistakes covers {image_count} images; select one with mistakes.in_image(index)")
    source = Image.fromarray(as_rgb_uint8(image))
    corners = np.sort(mistakes.boxes.reshape(-1, 2, 2), axis=1)  # Inverted boxes from a file are also evaluated.
    short_sides = (corners[:, 1] - corners[:, 0]).min(axis=1).clip(1)

    long_side = _choose_long_side(max(source.size), short_sides)
    width, height = (max(1, round(length * long_side / max(source.size))) for length in source.size)
    canvas = source.resize((width, height), Image.Resampling.BILINEAR)
    boxes = (corners * (width / source.width, height / source.height)).reshape(-1, 4)
    font_size = _choose_font_size(long_side, short_sides * width / source.width)

    order: list[int] = []
    for outcome in _STYLE_BY_OUTCOME:
        order += np.flatnonzero(mistakes.kinds == outcome).tolist()
    pixel_boxes = round_to_pixel_boxes(boxes[order], width, height)
    styles = [_STYLE_BY_OUTCOME[outcome] for outcome in mistakes.kinds[order]]
    draw = ImageDraw.Draw(canvas)
    for pixel_box, style in zip(reversed(pixel_boxes), reversed(styles), strict=True):
        _draw_styled_box(draw, pixel_box, style, font_size)

    pixels = np.array(canvas)
    counts = mistakes.counts()
    captions = [_format_caption(mistakes, index) for index in order]
    colors = [style.color for style in styles]
    draw_captions(pixels, pixel_boxes, captions, colors, font_size, required_count=counts["wrong class"])

    padded_width = max(width, _MIN_LEGEND_WIDTH)
    pixels = np.pad(pixels, ((0, 0), (0, padded_width - width), (0, 0)), constant_values=255)
    return np.vstack([pixels, _render_legend(counts, mistakes.threshold, padded_width)])


def _choose_long_side(long_side: int, short_sides: np.ndarray) -> float:
    """Returns the output's longer side, at which the 10th percentile of the boxes' `[N]` short sides is legible."""
    legible_side = long_side * _MIN_LEGIBLE_BOX_SIDE / np.percentile(short_sides, 10) if len(short_sides) else 0
    upscaled_side = min(legible_side, _MAX_UPSCALED_LONG_SIDE)
    return min(max(long_side, _MIN_LONG_SIDE, upscaled_side), _MAX_LONG_SIDE)


def _choose_font_size(long_side: float, short_sides: np.ndarray) -> int:
    """Returns a third of the median of the boxes' `[N]` short sides, within bounds that scale with the image."""
    preferred_size = np.median(short_sides) / 3 if len(short_sides) else 0
    min_size = max(_MIN_FONT_SIZE, long_side / 150)
    max_size = max(_MIN_FONT_SIZE, long_side / 60)
    return round(np.clip(preferred_size, min_size, max_size))


def _format_caption(mistakes: Mistakes, index: int) -> str:
    def format_label(label: int) -> str:
        return format_class_name(mistakes.classes[label], label, max_length=_MAX_NAME_LENGTH)

    outcome = mistakes.kinds[index]
    if outcome in ("right", "ignored"):
        return ""
    if outcome == "missed":
        return format_label(mistakes.true_labels[index])
    prediction = f"{format_label(mistakes.labels[index])} {mistakes.scores[index]:.2f}"
    if outcome == "wrong class":
        return f"{prediction}, labeled {format_label(mistakes.true_labels[index])}"
    return prediction


def _draw_styled_box(draw: ImageDraw.ImageDraw, pixel_box: list[int], style: _BoxStyle, font_size: int) -> None:
    """Draws a box with a line width that scales with `font_size`. A black border keeps lines visible on any image."""
    base_width = max(2, round(font_size / 12))
    left, top, right, bottom = pixel_box
    corners = np.array([(left, top), (right, top), (right, bottom), (left, bottom)])
    edges = _get_polygon_edges(corners)
    if style.is_dashed:
        edges = _split_into_dashes(edges, period=9 * base_width)
    segments = [(edge, round(style.relative_line_width * base_width)) for edge in edges]
    segments += [(segment, base_width) for segment in _get_marker_segments(style, corners)]
    for color, extra_width in (((0, 0, 0), 2), (style.color, 0)):
        for segment, width in segments:
            draw.line(segment.ravel().tolist(), color, width + extra_width)


def _get_polygon_edges(vertices: np.ndarray) -> np.ndarray:
    """Returns the `[N, 2, 2]` edges of the closed polygon with `[N, 2]` `vertices`."""
    return np.stack([vertices, np.roll(vertices, 1, axis=0)], axis=1)


def _split_into_dashes(segments: np.ndarray, period: int) -> np.ndarray:
    """Splits each of `[N, 2, 2]` line segments into at least two dashes that repeat about every `period` pixels."""
    endpoints = []
    for start, end in segments:
        dash_count = max(2, round(math.dist(start, end) / period))
        endpoints.append(np.linspace(start, end, 2 * dash_count))
    return np.concatenate(endpoints).reshape(-1, 2, 2)


def _get_marker_segments(style: _BoxStyle, corners: np.ndarray) -> list[np.ndarray]:
    """Returns the `[2, 2]` line segments of the style's marker inside a box with `[4, 2]` clockwise `corners`."""
    match style.marker:
        case "slash":
            return [corners[1::2]]
        case "cross":
            return [corners[::2], corners[1::2]]
        case "diamond":
            midpoints = _get_polygon_edges(corners).mean(axis=1)
            return list(_get_polygon_edges(midpoints))
        case None:
            return []


def _render_legend(counts: dict[str, int], threshold: float, width: int) -> np.ndarray:
    """Returns an `[h, width, 3]` uint8 legend with each outcome's style and count, and the score threshold."""
    entries: list[tuple[str, _BoxStyle | None]] = [
        (f"{outcome}: {count:,}", _STYLE_BY_OUTCOME[outcome])
        for outcome, count in counts.items()
        if count or outcome != "ignored"
    ]
    entries.append((f"threshold {threshold:g}", None))

    font_size = max(14, round(width / 60))
    font = get_font("", font_size)
    line_height = 2 * font_size
    swatch_size = font_size * 3 // 2
    legend = Image.new("RGB", (width, (len(entries) + 1) * line_height), "white")
    draw = ImageDraw.Draw(legend)
    x = font_size
    y = font_size // 2
    for text, style in entries:
        text_offset = line_height if style else 0
        entry_width = text_offset + round(font.getlength(text))
        if x + entry_width > width:
            x = font_size
            y += line_height
        if style:
            _draw_styled_box(draw, [x, y, x + swatch_size, y + swatch_size], style, font_size)
        draw.text((x + text_offset, y + font_size * 3 / 4), text, "black", font, anchor="lm")
        x += entry_width + font_size
    return np.asarray(legend)[: y + line_height]
