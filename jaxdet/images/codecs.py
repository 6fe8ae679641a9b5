"""Decoding of the JPEG, PNG, JPEG 2000 and Netpbm files that Pillow truncates to 8 bits or decodes slowly."""

import math
import mmap
import os
import struct
from contextlib import suppress
from typing import BinaryIO

import numpy as np
from PIL import ImageFile

from jaxdet.errors import InputError
from jaxdet.images.pixels import as_uint16

JPEG_END_MARKER = b"\xff\xd9"

_MAX_HEADER_BYTES = 2**20
_PNG_BIT_DEPTH_OFFSET = 24
_JPEG2000_START_MARKERS = b"\xff\x4f\xff\x51"  # SOC (start of codestream), then SIZ (image and tile size)


def needs_codec(image: ImageFile.ImageFile, file: BinaryIO) -> bool:
    """Returns whether `decode_with_codec` is more precise or faster than Pillow, which opened `file` as `image`."""
    match image.format:
        case "JPEG" | "MPO":
            # imagecodecs is faster, but pads a truncated file without an error, so it requires the end marker.
            return image.mode == "RGB" and has_jpeg_end_marker(file)
        case "PNG":
            return _read_bytes(file, _PNG_BIT_DEPTH_OFFSET, 1)[0] == 16
        case "JPEG2000":
            return image.mode in ("RGB", "RGBA", "LA") and _read_jpeg2000_bit_depth(image, file) > 8
        case "PPM":
            return image.mode == "RGB" and _get_netpbm_max_value(image) > 255
        case _:
            return False


def decode_with_codec(image: ImageFile.ImageFile, file: BinaryIO) -> np.ndarray:
    """Decodes an image for which `needs_codec` is true, to `[H, W]` or `[H, W, C]` with any alpha channel last."""
    import imagecodecs

    content = _read_bytes(file)
    match image.format:
        case "JPEG" | "MPO":
            return imagecodecs.jpeg8_decode(content, outcolorspace="RGB")
        case "PNG":
            return imagecodecs.png_decode(content)
        case "JPEG2000":
            max_value = 2 ** _read_jpeg2000_bit_depth(image, file) - 1
            return as_uint16(imagecodecs.jpeg2k_decode(content), max_value)
        case _:
            return _decode_16_bit_netpbm(image, content)


def read_white_level(image: ImageFile.ImageFile, file: BinaryIO) -> int | None:
    """Returns 65535 if the file declares a range that decoding scales to that of uint16, and otherwise None.

    The sBIT chunk of a PNG is ignored: writers store both scaled and unscaled samples under it.
    """
    match image.format:
        case "JPEG2000":
            is_scaled = 8 < _read_jpeg2000_bit_depth(image, file) < 16
        case "PPM":
            is_scaled = image.mode == "F" or 255 < _get_netpbm_max_value(image) < 65535
        case _:
            is_scaled = False
    return 65535 if is_scaled else None


def has_jpeg_end_marker(file: BinaryIO) -> bool:
    """Returns whether the last bytes of `file` are a JPEG end marker."""
    file.seek(-len(JPEG_END_MARKER), os.SEEK_END)
    return file.read() == JPEG_END_MARKER


def describe_unsupported_variant(file: BinaryIO) -> str | None:
    """Returns a description if `file` is a valid JPEG or JPEG 2000 whose depth or band count Pillow rejects."""
    import imagecodecs

    content = _read_bytes(file, 0, _MAX_HEADER_BYTES)
    with suppress(RuntimeError, ValueError):  # The header is damaged.
        if imagecodecs.jpeg_check(content) and (bit_depth := imagecodecs.jpeg_info(content)["bitspersample"]) != 8:
            return f"a {bit_depth}-bit JPEG"
        if (
            imagecodecs.jpeg2k_check(content)
            and (band_count := math.prod(imagecodecs.jpeg2k_info(content)["shape"][2:])) > 4
        ):
            return f"a JPEG 2000 image with {band_count} bands"
    return None


def _read_bytes(file: BinaryIO, offset: int = 0, byte_count: int = -1) -> bytes:
    file.seek(offset)
    return file.read(byte_count)


def _read_jpeg2000_bit_depth(image: ImageFile.ImageFile, file: BinaryIO) -> int:
    """Returns the bit depth of the first component, from the SIZ segment at the start of the codestream."""
    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        start = content.find(_JPEG2000_START_MARKERS, 0)
    if start < 0:
        raise InputError("the image is damaged or incomplete (the file has no JPEG 2000 codestream)")
    right, bottom, left, top, precision = struct.unpack(">8x4I18xB", _read_bytes(file, start, 43))
    # `max_pixels` is checked against `image.size`, which comes from the container's header.
    if (right - left, bottom - top) != image.size:
        raise InputError(
            "the image is damaged (the container and the codestream declare different sizes: "
            f"{image.width}x{image.height} and {right - left}x{bottom - top})"
        )
    return int(precision & 0x7F) + 1


def _get_netpbm_max_value(image: ImageFile.ImageFile) -> int:
    """Returns the `maxval` of a Netpbm file, or 255 if Pillow reads it without scaling or as plain-text color."""
    match image.tile[0]:
        case (decoder, _, _, (*_, int(max_value))) if decoder == "ppm" or (decoder, image.mode) == ("ppm_plain", "I"):
            return max_value
        case _:
            return 255


def _decode_16_bit_netpbm(image: ImageFile.ImageFile, content: bytes) -> np.ndarray:
    sample_count = image.height * image.width * 3
    samples = np.frombuffer(content, ">u2", count=sample_count, offset=image.tile[0].offset)
    return as_uint16(samples.reshape(image.height, image.width, 3), _get_netpbm_max_value(image))
