"""Recovery of JPEG files that have all their pixel data but no end marker, as some phones write them."""

import re
from typing import BinaryIO

from jaxdet.images.codecs import JPEG_END_MARKER

_START_OF_SCAN = 0xDA
_COEFFICIENT_COUNT = 64
_MAX_TRAILING_ZERO_COUNT = 16  # More zeros are padding, or the unwritten part of an interrupted copy.
# Inside a scan, 0xFF is followed only by a stuffed zero, a restart marker or another 0xFF.
_MARKER_PATTERN = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]")
# Arbitrary scan data, repeated after each of the eight restart markers.
_SCAN_FILLER = b"".join(bytes(range(1, 255)) * 4 + bytes([0xFF, 0xD0 + index % 8]) for index in range(9))


def make_terminated_variants(file: BinaryIO, component_count: int) -> tuple[bytes, bytes] | None:
    """Returns the JPEG with an end marker after its last scan, without and with filler data before the marker.

    A decoder reads the filler only if the scan is incomplete, so the file is complete if both variants decode to
    the same pixels. The result is None if the end marker is present, or if a whole scan is missing.
    """
    file.seek(0)
    content = file.read()
    end = _find_last_scan_end(content, component_count)
    if end is None or content.startswith(JPEG_END_MARKER, end):
        return None
    return content[:end] + JPEG_END_MARKER, content[:end] + _SCAN_FILLER + JPEG_END_MARKER


def _find_last_scan_end(content: bytes, component_count: int) -> int | None:
    """Returns the offset of the first marker, or of the end of the data, after the scan that completes the image."""
    complete_coefficients: set[tuple[int, int]] = set()
    offset = 2
    while len(complete_coefficients) < component_count * _COEFFICIENT_COUNT:
        marker = _MARKER_PATTERN.search(content, offset)
        if marker is None or marker[0] == JPEG_END_MARKER:
            return None
        offset = marker.end() + int.from_bytes(content[marker.end() : marker.end() + 2])
        if offset > len(content):
            return None
        segment = content[marker.end() + 2 : offset]
        # A scan header ends with the first and last coefficient, and the number of low bits left to later scans.
        if marker[0][1] == _START_OF_SCAN and len(segment) > 3 and segment[-1] & 0x0F == 0:
            coefficients = range(segment[-3], segment[-2] + 1)
            complete_coefficients.update((component, index) for component in segment[1:-3:2] for index in coefficients)
    marker = _MARKER_PATTERN.search(content, offset)
    return marker.start() if marker else min(len(content), len(content.rstrip(b"\0")) + _MAX_TRAILING_ZERO_COUNT)
