"""The eight EXIF orientations, applied to pixels, sizes, regions and boxes."""

import re
from typing import NamedTuple

import numpy as np


class _Transform(NamedTuple):
    """The operations that map stored pixels to upright pixels, in the order of application."""

    transpose: bool
    flip_rows: bool
    flip_columns: bool


_TRANSFORMS = {
    1: _Transform(transpose=False, flip_rows=False, flip_columns=False),
    2: _Transform(transpose=False, flip_rows=False, flip_columns=True),
    3: _Transform(transpose=False, flip_rows=True, flip_columns=True),
    4: _Transform(transpose=False, flip_rows=True, flip_columns=False),
    5: _Transform(transpose=True, flip_rows=False, flip_columns=False),
    6: _Transform(transpose=True, flip_rows=False, flip_columns=True),
    7: _Transform(transpose=True, flip_rows=True, flip_columns=True),
    8: _Transform(transpose=True, flip_rows=True, flip_columns=False),
}


def normalize_orientation(tag_value: int) -> int:
    """Returns an orientation tag's value as an int in 1..8. An invalid value counts as 1, as in image viewers."""
    return int(tag_value) if tag_value in range(1, 9) else 1


def parse_xmp_orientation(xmp: bytes | str | None) -> int:
    """Returns the `tiff:Orientation` attribute or element of an XMP packet, in 1..8, or 1 if there is none."""
    text = xmp.decode("latin-1") if isinstance(xmp, bytes) else str(xmp)
    match = re.search(r"""tiff:Orientation\s*(?:=\s*["']|>)\s*([1-8])\b""", text)
    return int(match[1]) if match else 1


def get_upright_size(stored_size: tuple[int, int], orientation: int) -> tuple[int, int]:
    """Returns the `(height, width)` of the image after `orientation` is applied."""
    return stored_size[::-1] if _TRANSFORMS[orientation].transpose else stored_size


def orient_pixels(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """Returns an upright view of stored `[H, W, C]` pixels."""
    transform = _TRANSFORMS[orientation]
    if transform.transpose:
        pixels = pixels.swapaxes(0, 1)
    if transform.flip_rows:
        pixels = pixels[::-1]
    if transform.flip_columns:
        pixels = pixels[:, ::-1]
    return pixels


def get_stored_region(
    region: tuple[slice, slice], stored_size: tuple[int, int], orientation: int
) -> tuple[slice, slice]:
    """Maps the rows and columns of a region of the upright image to those of the stored pixels."""
    transform = _TRANSFORMS[orientation]
    height, width = get_upright_size(stored_size, orientation)
    rows, columns = region
    if transform.flip_rows:
        rows = slice(height - rows.stop, height - rows.start)
    if transform.flip_columns:
        columns = slice(width - columns.stop, width - columns.start)
    return (columns, rows) if transform.transpose else (rows, columns)


def orient_xywh(xywh: np.ndarray, stored_size: tuple[int, int], orientation: int) -> np.ndarray:
    """Maps `[N, 4]` `[x, y, width, height]` boxes on the stored pixels to boxes on the upright image."""
    transform = _TRANSFORMS[orientation]
    image_height, image_width = get_upright_size(stored_size, orientation)
    if transform.transpose:
        xywh = xywh[:, [1, 0, 3, 2]]
    x, y, width, height = xywh.T
    if transform.flip_rows:
        y = image_height - y - height
    if transform.flip_columns:
        x = image_width - x - width
    return np.stack([x, y, width, height], axis=-1)
