"""Identification of the file types that Pillow does not identify, from their first bytes."""

import re

SIGNATURE_LENGTH = 132

_HEIF_BRANDS = {b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"hevm", b"hevs", b"mif1", b"msf1"}
_AVIF_BRANDS = {b"avif", b"avis"}
_UNSUPPORTED_TYPES_BY_PATTERN = {
    rb"IIR[OS]|MMOR|IIU\0|FUJIFILMCCD-RAW|FOVb|....ftypcrx ": "a camera raw file",
    rb"\xff\x0a|\0\0\0\x0cJXL ": "a JPEG XL image",
    rb"II\xbc": "a JPEG XR image",
    rb"8BPS": "a Photoshop document",
    rb"v/1\x01": "an OpenEXR image",
    rb"#\?RADIANCE": "a Radiance HDR image",
    rb"qoif": "a QOI image",
    rb".{128}DICM": "a DICOM file",
    rb"SIMPLE  =": "a FITS file",
    rb"NITF0": "a NITF file",
    rb"ZISRAWFILE": "a Zeiss CZI file",
    rb"\xda\xce\xbe\x0a": "a Nikon ND2 file",
    rb"\x89HDF|CDF[\x01\x02\x05]": "an HDF5 or netCDF file",
    rb"\x93NUMPY": "a NumPy array for `open_image` or `jaxdet detect --tile N`",
    rb"....ftyp(?!avi[fs]|he|mi|msf1)|\x1aE\xdf\xa3|RIFF....AVI ": "a video",
    rb"%PDF|%!PS": "a PDF or PostScript document",
    rb"PK\x03\x04|\x1f\x8b": "a compressed archive",
    rb"version https://git-lfs": "a Git LFS pointer",
    rb"(\xef\xbb\xbf)?\s*<[?!a-zA-Z]": "an SVG, HTML or XML document",
}


def is_heif(signature: bytes) -> bool:
    """Returns whether a file is HEIF but not AVIF. Either can have the generic major brand `mif1` or `msf1`."""
    box_end = min(int.from_bytes(signature[:4]), len(signature))
    brands = {signature[offset : offset + 4] for offset in range(8, box_end, 4)}
    return signature[4:8] == b"ftyp" and signature[8:12] in _HEIF_BRANDS and not brands & _AVIF_BRANDS


def describe_unsupported_type(signature: bytes) -> str | None:
    """Returns a description such as "a DICOM file" if the file is of a known type that cannot be decoded."""
    descriptions = _UNSUPPORTED_TYPES_BY_PATTERN.items()
    return next((description for pattern, description in descriptions if re.match(pattern, signature, re.DOTALL)), None)
