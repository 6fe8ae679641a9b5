"""Converting detections to JSON records, terminal lines and preview images."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from jaxdet.cli.output.console import escape_control_characters

if TYPE_CHECKING:
    import numpy as np

    from jaxdet.images.lazy import LazyImage
    from jaxdet.structures import Detections

_LARGE_IMAGE_PIXELS = 2**26
_PREVIEW_LONG_SIDE = 4096  # A large image is drawn at this size.


def build_json_records(image_path: Path, detections: Detections, classes: Sequence[str]) -> list[dict[str, object]]:
    """Returns one image's entries in a `--json` file."""
    rows = zip(detections.boxes.tolist(), detections.scores.tolist(), detections.labels.tolist(), strict=True)
    return [
        {"image": str(image_path), "label": classes[label], "score": score, "box": round_box(box)}
        for box, score, label in rows
    ]


def round_box(box: Sequence[float]) -> list[float]:
    """Rounds the coordinates of `box` to the two decimals that JSON outputs have."""
    return [round(coordinate, 2) for coordinate in box]


def format_detection(box: Sequence[float], score: float, label: int, classes: Sequence[str]) -> str:
    """Formats one detection as a line for the terminal."""
    return f"{escape_control_characters(classes[label])}  {score:.2f}  {format_box(box)}"


def format_box(box: Sequence[float]) -> str:
    """Formats `box` with integer coordinates."""
    coordinates = ", ".join(f"{coordinate:.0f}" for coordinate in box)
    return f"[{coordinates}]"


def is_large_image(shape: tuple[int, ...]) -> bool:
    """Returns whether the commands read an image of `shape` in tiles and draw it downscaled."""
    return shape[0] * shape[1] > _LARGE_IMAGE_PIXELS


def get_preview_image(image: np.ndarray | LazyImage, detections: Detections) -> tuple[np.ndarray, Detections]:
    """Returns the pixels to draw on, downscaled if `image` is large, and `detections` in their coordinates."""
    from jaxdet.data import resized_view
    from jaxdet.images.full_range import make_full_range_view
    from jaxdet.numpy_boxes import scale_boxes

    if not is_large_image(image.shape):
        return image[:, :], detections
    long_side = max(image.shape)
    height, width = (max(1, round(side * _PREVIEW_LONG_SIDE / long_side)) for side in image.shape[:2])
    boxes = scale_boxes(detections.boxes, image.shape, (height, width))
    return resized_view(make_full_range_view(image), (height, width))[:, :], detections._replace(boxes=boxes)
