"""Recognizing by its content an output that the history lacks: one of an earlier release, or of another machine."""

from __future__ import annotations

import io
import json
import math
from pathlib import Path
from typing import TYPE_CHECKING

from jaxdet.cli.output.formatting import get_preview_image
from jaxdet.cli.output.json_encoding import encode_json

if TYPE_CHECKING:
    import numpy as np

    from jaxdet.images.lazy import LazyImage

_JPEG_START_OF_SCAN = b"\xff\xda"
_MAX_PANEL_COUNT = 128
_THUMBNAIL_SIZE = (64, 64)
_MIN_EDGE_CORRELATION = 0.3


def is_detection_list(content: bytes) -> bool:
    """Returns whether `content` is what `detect --json` or `sweep --json` writes."""
    return _is_record_list(content, ["image", "label", "score", "box"])


def is_proposal_list(content: bytes) -> bool:
    """Returns whether `content` is what `propose --json` writes."""
    return _is_record_list(content, ["image", "box"])


def is_check_report(content: bytes) -> bool:
    """Returns whether `content` is what `check --json` writes."""
    return _is_report(content, {"format", "classes", "splits", "most_boxes_in_an_image", "problems"})


def is_evaluation_report(content: bytes) -> bool:
    """Returns whether `content` is what `eval --json` writes."""
    return _is_report(content, {"split", "protocol", "ap", "best_threshold", "per_class"})


def _is_record_list(content: bytes, keys: list[str]) -> bool:
    records = _parse_jaxdet_json(content)
    return isinstance(records, list) and all(isinstance(record, dict) and list(record) == keys for record in records)


def _is_report(content: bytes, required_keys: set[str]) -> bool:
    report = _parse_jaxdet_json(content)
    return isinstance(report, dict) and required_keys <= report.keys()


def _parse_jaxdet_json(content: bytes) -> object:
    """Returns the value of `content` if `encode_json` reproduces it byte for byte, and None otherwise."""
    if not content.startswith((b"[\n  ", b"{\n  ", b"[]")):
        return None
    try:
        value = json.loads(content)
        return value if encode_json(value) == content else None
    except (ValueError, RecursionError):
        return None


def is_precision_recall_plot(content: bytes) -> bool:
    """Returns whether `content` is a PNG file from Matplotlib with one of the sizes that `eval --plot` gives it."""
    from PIL import Image

    from jaxdet.drawing.precision_recall import DOTS_PER_INCH, get_figure_inches

    try:
        with Image.open(io.BytesIO(content), formats=("PNG",)) as image:
            is_from_matplotlib = image.info.get("Software", "").startswith("Matplotlib")
            inches = [side / DOTS_PER_INCH for side in image.size]
    except (OSError, ValueError, Image.DecompressionBombError):
        return False
    return is_from_matplotlib and any(
        math.dist(inches, get_figure_inches(panel_count)) < 2 / DOTS_PER_INCH
        for panel_count in range(1, _MAX_PANEL_COUNT)
    )


def is_encoded_by_jaxdet(content: bytes) -> bool:
    """Returns whether `content` is a JPEG or PNG file with jaxdet's encoder settings and no metadata."""
    return _decode_jaxdet_image(content) is not None


def is_drawing_on(image: np.ndarray | LazyImage, content: bytes) -> bool:
    """Returns whether `content` has jaxdet's encoding, and shows `image` below whatever is drawn on it."""
    import numpy as np

    from jaxdet.structures import Detections

    pixels = _decode_jaxdet_image(content)
    if pixels is None:
        return False
    preview, _ = get_preview_image(image, Detections(np.zeros((0, 4)), np.zeros(0), np.zeros(0, int)))
    edges = _compute_edges(pixels)
    source_edges = _compute_edges(preview)
    return bool(edges @ source_edges > _MIN_EDGE_CORRELATION * np.linalg.norm(edges) * np.linalg.norm(source_edges))


def _decode_jaxdet_image(content: bytes) -> np.ndarray | None:
    """Returns the pixels of `content` if encoding them again reproduces the PNG file or the JPEG header."""
    import numpy as np
    from PIL import Image

    from jaxdet.drawing.image_files import encode_image

    try:
        with Image.open(io.BytesIO(content), formats=("JPEG", "PNG")) as image:
            if image.mode != "RGB":
                return None
            pixels = np.asarray(image)
            encoded = encode_image(Path(f"image.{image.format}"), pixels)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        return None
    if image.format == "PNG":
        return pixels if content == encoded else None
    header = encoded[: encoded.index(_JPEG_START_OF_SCAN)]
    return pixels if content.startswith(header) else None


def _compute_edges(pixels: np.ndarray) -> np.ndarray:
    """Returns the signs of a gray thumbnail's gradients as a vector. A smooth overlay changes few of them."""
    import numpy as np
    from PIL import Image

    from jaxdet.drawing.image_files import as_rgb_uint8

    thumbnail = Image.fromarray(as_rgb_uint8(pixels)).convert("L").resize(_THUMBNAIL_SIZE)
    return np.sign(np.gradient(np.asarray(thumbnail, np.float32))).ravel()
