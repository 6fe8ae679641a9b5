"""Decoding image files to upright RGB arrays."""

import io
import os
import struct
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageFile

from jaxdet.errors import InputError
from jaxdet.images import codecs, jpeg, signatures, tiff
from jaxdet.images.orientation import get_upright_size, normalize_orientation, orient_pixels
from jaxdet.images.pixels import as_uint16, composite_alpha
from jaxdet.images.tiff_regions import check_decoded_size
from jaxdet.images.white_level import attach_white_level

MAX_PIXELS = 2**28
"""The default limit on the number of pixels in an image: 16,384 squared, which admits 200-megapixel photographs."""

SUFFIXES_BY_FORMAT = {
    "JPEG": (".jpg", ".jpeg", ".jpe", ".jfif", ".mpo"),
    "PNG": (".png",),
    "TIFF": (".tif", ".tiff"),
    "WEBP": (".webp",),
    "BMP": (".bmp",),
    "GIF": (".gif",),
    "AVIF": (".avif",),
    "JPEG2000": (".jp2", ".j2k"),
    "PPM": (".ppm", ".pgm", ".pbm", ".pnm"),
    "HEIF": (".heic", ".heif", ".hif"),
}
IMAGE_SUFFIXES = frozenset(suffix for suffixes in SUFFIXES_BY_FORMAT.values() for suffix in suffixes)
"""The lowercase suffixes that identify the image files in a directory."""

_PILLOW_FORMATS = [name for name in SUFFIXES_BY_FORMAT if name != "HEIF"]
_PILLOW_MAX_PIXELS = Image.MAX_IMAGE_PIXELS or MAX_PIXELS
_pillow_lock = threading.Lock()


class ImageHeader(NamedTuple):
    """The metadata of an image file.

    Attributes:
        format: The format of the file's content, as a key of `SUFFIXES_BY_FORMAT`.
        stored_size: The `(height, width)` before the orientation is applied.
        orientation: The EXIF orientation, in 1..8.
        white_level: The value of white in the uint16 pixels that `read_image` returns, if the file declares it: 4095
            for 12 significant bits in 16-bit samples, and 65535 for samples that `read_image` scales to the full
            range. None for 8-bit files, and for 16-bit files that declare only the range of their data type.
    """

    format: str
    stored_size: tuple[int, int]
    orientation: int
    white_level: int | None = None

    @property
    def size(self) -> tuple[int, int]:
        """The upright `(height, width)`."""
        return get_upright_size(self.stored_size, self.orientation)


def read_image(path: str | os.PathLike[str], *, max_pixels: int = MAX_PIXELS) -> np.ndarray:
    """Reads an image file as a viewer displays it: upright, in RGB, and with transparency composited onto white.

    The format is detected from the content, not the suffix. Of an animation or a multi-page document, the first frame
    or page is read. Of a slide or a microscope's TIFF, the largest image is read, with three channels as RGB. The
    no-data pixels of a GeoTIFF are black.

    Args:
        path: A JPEG, PNG, TIFF, WebP, BMP, GIF, AVIF, JPEG 2000 or Netpbm file, or a HEIC file if `pillow-heif` is
            installed.
        max_pixels: The maximum number of pixels. It is checked against the header, before any pixel is decoded.

    Returns:
        `[H, W, 3]` uint8, or uint16 for files with more than 8 bits per sample. 16-bit samples keep their stored
        values. If the file declares their white level, the array has the attribute `white_level`, which detection,
        training and drawing apply.

    Raises:
        InputError: The file is missing, damaged, incomplete, too large or not an image. Or it is a stack in z or
            time, or has channels that are neither grayscale nor RGB.

    Example:
        >>> import skimage
        >>> read_image(f"{skimage.data.data_dir}/astronaut.png").shape
        (512, 512, 3)
    """
    with open_image_file(path) as file:
        header, image = _identify_image(file)
        _check_pixel_count(header, max_pixels)
        if isinstance(image, tiff.TiffImage):
            return attach_white_level(_decode_tiff(image, file, max_pixels), header.white_level)
        channels = _decode_jpeg(image, file) if header.format == "JPEG" else _decode_channels(image, file)
    return attach_white_level(as_upright_rgb(channels, header.orientation), header.white_level)


def read_header(path: str | os.PathLike[str]) -> ImageHeader:
    """Reads the format, size and orientation of an image file without decoding its pixels."""
    with open_image_file(path) as file:
        header, _ = _identify_image(file)
    return header


def as_upright_rgb(channels: np.ndarray, orientation: int) -> np.ndarray:
    """Converts decoded grayscale or RGB channels, with any alpha last, to upright, contiguous, writable `[H, W, 3]`."""
    return np.require(orient_pixels(composite_alpha(channels), orientation), requirements=["C", "W"])


@contextmanager
def open_image_file(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Opens a file for reading, and converts any exception in the block to an `InputError` that names `path`."""
    try:
        with Path(path).open("rb") as file:
            yield file
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except MemoryError:
        raise InputError(f"{path}: decoding needs more memory than there is; the file may be damaged") from None
    except NotImplementedError as error:
        raise InputError(f"{path}: this variant of the format is not supported ({error})") from error
    except Exception as error:  # Each decoder raises different exception types for a damaged file.
        cause = getattr(error, "strerror", None) or f"the image is damaged or incomplete ({error})"
        raise InputError(f"{path}: {cause}") from error


@contextmanager
def _suspend_pillow_checks() -> Iterator[None]:
    """Disables Pillow's global pixel limit, which `max_pixels` replaces, and its warnings about unused metadata."""
    with _pillow_lock, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="PIL")
        previous_limit = Image.MAX_IMAGE_PIXELS
        Image.MAX_IMAGE_PIXELS = None
        try:
            yield
        finally:
            Image.MAX_IMAGE_PIXELS = previous_limit


def _identify_image(file: BinaryIO) -> tuple[ImageHeader, ImageFile.ImageFile | tiff.TiffImage]:
    """Returns the header and the undecoded image."""
    signature = file.read(signatures.SIGNATURE_LENGTH)
    file.seek(0)
    if not signature:
        raise InputError("the file is empty")
    if signature.startswith(tiff.TIFF_SIGNATURES):
        tiff_image = tiff.parse_tiff(file)
        return ImageHeader("TIFF", tiff_image.stored_size, tiff_image.orientation, tiff_image.white_level), tiff_image
    formats = _PILLOW_FORMATS
    if signatures.is_heif(signature):
        _register_heif_plugin()
        formats = ["HEIF"]
    with _suspend_pillow_checks():
        try:
            image = Image.open(file, formats=formats)
        except Image.UnidentifiedImageError:
            raise _make_unidentified_error(file, signature) from None
        orientation = read_exif_orientation(image)
    white_level = codecs.read_white_level(image, file)
    format_name = "JPEG" if image.format == "MPO" else str(image.format)
    return ImageHeader(format_name, (image.height, image.width), orientation, white_level), image


def _make_unidentified_error(file: BinaryIO, signature: bytes) -> InputError:
    file_type = signatures.describe_unsupported_type(signature) or codecs.describe_unsupported_variant(file)
    format_names = ", ".join(SUFFIXES_BY_FORMAT)
    if file_type is None:
        return InputError(f"the file is damaged, or not an image in one of {format_names}")
    return InputError(f"the file is {file_type}, not an image that can be decoded; convert it to TIFF, PNG or JPEG")


def _decode_tiff(image: tiff.TiffImage, file: BinaryIO, max_pixels: int) -> np.ndarray:
    """Decodes a TIFF to upright `[H, W, 3]`."""
    if image.prefers_pillow:
        pillow_image = _open_with_pillow(file, "TIFF")
        pillow_image.getexif()[ExifTags.Base.Orientation] = image.orientation  # Pillow applies it while loading.
        return as_upright_rgb(_decode_channels(pillow_image, file), orientation=1)
    check_decoded_size((len(image.pages), *image.keyframe.shaped), image.keyframe, max_pixels)
    read_channels = tiff.make_channel_reader(image, max_pixels, use_cache=False)
    height, width = image.stored_size
    return as_upright_rgb(read_channels(np.s_[0:height, 0:width]), image.orientation)


def _decode_jpeg(image: ImageFile.ImageFile, file: BinaryIO) -> np.ndarray:
    """Decodes a JPEG whose pixel data is complete, even if its end marker is missing."""
    _check_jpeg_payload(file, image.height * image.width)
    component_count = len(image.getbands())
    variants = None if codecs.has_jpeg_end_marker(file) else jpeg.make_terminated_variants(file, component_count)
    if variants is None:
        try:
            return _decode_channels(image, file)
        except (OSError, RuntimeError):  # the error types of Pillow and imagecodecs
            # The marker at the end of the file may belong to an appended image.
            variants = jpeg.make_terminated_variants(file, component_count)
            if variants is None:
                raise
    streams = map(io.BytesIO, variants)
    channels, filled_channels = (_decode_channels(_open_with_pillow(stream, "JPEG"), stream) for stream in streams)
    if not np.array_equal(channels, filled_channels):
        raise InputError("the image is damaged or incomplete (the JPEG data ends before the last pixel)")
    return channels


def _decode_channels(image: ImageFile.ImageFile, file: BinaryIO) -> np.ndarray:
    """Decodes the image that Pillow opened from `file`, to `[H, W]` or `[H, W, C]` with any alpha last."""
    if codecs.needs_codec(image, file):
        return codecs.decode_with_codec(image, file)
    # The context holds a lock, so only images over Pillow's limit are decoded inside it.
    with _suspend_pillow_checks() if image.height * image.width > _PILLOW_MAX_PIXELS else nullcontext():
        image.load()
    return convert_pillow_image(image)


def _open_with_pillow(file: BinaryIO, format_name: str) -> ImageFile.ImageFile:
    with _suspend_pillow_checks():
        return Image.open(file, formats=[format_name])


def _register_heif_plugin() -> None:
    try:
        import pillow_heif
    except ImportError:
        raise InputError("reading a HEIC image requires `pip install pillow-heif`") from None
    pillow_heif.register_heif_opener()


def read_exif_orientation(image: Image.Image) -> int:
    """Returns the EXIF orientation, or 1 if the EXIF data is damaged, as image viewers do."""
    try:
        # Bypass the PNG plugin's override, which decodes all pixels to search for a chunk that must precede them.
        tag_value = Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)
    except (SyntaxError, ValueError, OSError, struct.error):
        return 1
    return normalize_orientation(tag_value)


def _check_pixel_count(header: ImageHeader, max_pixels: int) -> None:
    height, width = header.size
    if height * width <= max_pixels:
        return
    conversion_hint = ""
    if header.format != "TIFF":
        conversion_hint = (
            f"A {header.format} file cannot be decoded by regions, so save it as a tiled TIFF, for example with "
            "`vips tiffsave IN OUT.tif --tile --bigtiff`. "
        )
    raise InputError(
        f"{width}x{height} is {height * width:,} pixels, over the limit of {max_pixels:,}. {conversion_hint}A TIFF of "
        "any size is read in tiles by `jaxdet sweep` and `jaxdet detect --tile N`, and in Python by "
        "sweep_tiled and detect_tiled on open_image(path). Or raise the limit with max_pixels=..."
    )


def _check_jpeg_payload(file: BinaryIO, pixel_count: int) -> None:
    """Raises `InputError` if a JPEG file is too short for `pixel_count` pixels. A decoder would pad it."""
    file_size = file.seek(0, os.SEEK_END)
    # Huffman coding takes at least one bit for each block of 64 pixels. The rare arithmetic coding can take less, so
    # images of up to 2**24 pixels are exempt.
    if pixel_count > max(64 * 8 * file_size, 2**24):
        raise InputError(f"the image is damaged (the file is too short for the {pixel_count:,} pixels in its header)")


def convert_pillow_image(image: Image.Image) -> np.ndarray:
    """Converts a loaded image to uint16 `[H, W]` if it has more than 8 bits, and otherwise to uint8 RGB or RGBA."""
    if image.mode.startswith(("I", "F")):
        return as_uint16(np.asarray(image))
    if image.mode == "CMYK" and image.info.get("icc_profile"):
        from PIL import ImageCms

        # If the profile is invalid, `convert` below applies the standard CMYK formula, as image viewers do.
        with suppress(ImageCms.PyCMSError):
            profile = io.BytesIO(image.info["icc_profile"])
            image = ImageCms.profileToProfile(image, profile, ImageCms.createProfile("sRGB"), outputMode="RGB") or image
    mode = "RGBA" if image.has_transparency_data else "RGB"
    return np.asarray(image if image.mode == mode else image.convert(mode))
