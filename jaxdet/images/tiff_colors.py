"""The meaning of the samples of a TIFF, and their conversion to grayscale or RGB."""

from __future__ import annotations

import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from PIL import Image

from jaxdet.errors import InputError
from jaxdet.images.axes import check_channel_count
from jaxdet.images.pixels import as_uint16
from jaxdet.images.tiff_regions import CODECS_BY_COMPRESSION, RegionReader, get_sample_dtype

if TYPE_CHECKING:
    from tifffile import TiffPage, TiffPageSeries

_GRAYSCALE_SPACES = ("MINISBLACK", "MINISWHITE")
_COLOR_CHANNEL_COUNTS = {"PALETTE": 1, "RGB": 3, "YCBCR": 3, "CIELAB": 3, "SEPARATED": 4}
_APERIO_YCBCR_COMPRESSION = 33003
_ASSOCIATED_ALPHA = 1
_UNASSOCIATED_ALPHA = 2
_MAX_SAMPLE_VALUE_TAGS = (281, 341)  # MaxSampleValue and SMaxSampleValue
_GEOREFERENCE_TAGS = (33550, 33922, 34264, 34735, 42112, 42113)  # GeoTIFF's transforms and keys, and GDAL's tags
_GDAL_COLOR_PATTERN = re.compile(r'<Item(?=[^>]*role="colorinterp")[^>]*sample="(\d+)"[^>]*>(\w+)<')
# ITU-R BT.601 at full range. The rows are the contributions of Y, Cb and Cr to RGB.
_YCBCR_TO_RGB = np.array([[1, 1, 1], [0, -0.344136, 1.772], [1.402, -0.714136, 0]], np.float32)

_ALPHA_WINDOW_LENGTH = 256
_ALPHA_WINDOWS_PER_AXIS = 4
_MIN_OPAQUE_FRACTION = 0.1  # of the nonzero samples; more than clouds and roofs saturate in an infrared band


class SampleLayout(NamedTuple):
    """The meaning of the samples of a pixel.

    Attributes:
        color_space: The name of the photometric interpretation of the decoded samples.
        color_indices: The indices of the color samples, in the order of `color_space`.
        alpha_index: The index of the sample that is tagged as alpha, if there is one.
    """

    color_space: str
    color_indices: tuple[int, ...]
    alpha_index: int | None = None


def parse_sample_layout(series: TiffPageSeries, page_count: int) -> SampleLayout:
    """Returns the layout of the concatenated samples of `page_count` pages of `series`."""
    page = series.keyframe
    color_space = _get_color_space(page)
    if page_count > 1:
        return SampleLayout("MINISWHITE" if color_space == "MINISWHITE" else "RGB", (0, 1, 2))

    sample_count = page.samplesperpixel
    extra_samples = enumerate(page.extrasamples, sample_count - len(page.extrasamples))
    alpha_indices = [index for index, kind in extra_samples if kind in (_ASSOCIATED_ALPHA, _UNASSOCIATED_ALPHA)]
    if color_space == "RGB" and sample_count == 4 and page.dtype == np.uint8 and "ExtraSamples" not in page.tags:
        alpha_indices = [3]  # Some writers omit the tag from RGBA files.
    gdal_indices = {name.lower(): int(index) for index, name in _GDAL_COLOR_PATTERN.findall(_get_gdal_metadata(page))}
    if color_space in ("MINISBLACK", "RGB") and gdal_indices.keys() >= {"red", "green", "blue"}:
        color_indices = [gdal_indices["red"], gdal_indices["green"], gdal_indices["blue"]]
    elif color_space in _GRAYSCALE_SPACES:
        band_count = sample_count
        # A fourth band is alpha or infrared, except in a microscope's file, where it is a channel like the others.
        is_microscopy = series.kind in ("ome", "imagej") or "C" in series.axes
        if (band_count in (2, 4) and band_count - 1 in alpha_indices) or (band_count == 4 and not is_microscopy):
            band_count -= 1
        check_channel_count(band_count, "tifffile")
        color_indices = list(range(band_count))
    elif color_space in _COLOR_CHANNEL_COUNTS:
        color_indices = list(range(_COLOR_CHANNEL_COUNTS[color_space]))
    else:
        raise _make_color_space_error(color_space)
    if max(color_indices) >= sample_count:
        raise InputError(f"the image is damaged (its colors need more than the declared {sample_count} samples)")
    alpha_index = next((index for index in alpha_indices if index not in color_indices), None)
    return SampleLayout(color_space, tuple(color_indices), alpha_index)


def read_white_level(series: TiffPageSeries, layout: SampleLayout) -> int | None:
    """Returns the value of white in the converted uint16 samples, or None if the file declares none."""
    page = series.keyframe
    dtype = get_sample_dtype(page)
    if dtype.itemsize == 1:
        return None
    if dtype.kind == "f" or _get_bit_depth(page) < 16 or layout.color_space == "PALETTE":
        return 65535
    if layout.color_space not in ("MINISBLACK", "RGB"):  # The conversion does not preserve the stored values.
        return None
    bit_depths = re.findall(r'"NBITS"[^>]*>(\d+)<', _get_gdal_metadata(page))
    if series.kind == "ome":
        bit_depths.append(series.attrs.get("bitspersample", 16))  # SignificantBits
    levels = [2 ** int(bit_depth) - 1 for bit_depth in bit_depths if 8 <= int(bit_depth) < 16]
    # Some writers store 255 in these tags for every bit depth.
    max_values = [np.max(page.tags[code].value) for code in _MAX_SAMPLE_VALUE_TAGS if code in page.tags]
    levels += [int(max_value) for max_value in max_values if 255 < max_value < 65535]
    return levels[0] if levels else None


def drop_mistagged_alpha(page: TiffPage, layout: SampleLayout, read_samples: RegionReader) -> SampleLayout:
    """Returns `layout` without its alpha if `page` is georeferenced and that band is rarely opaque.

    GDAL tags a fourth 8-bit band as alpha by default, and in aerial images it is usually infrared. The decision is
    made once for the whole image, from evenly spaced windows.
    """
    if layout.alpha_index is None or not _is_georeferenced(page):
        return layout
    dtype = get_sample_dtype(page)
    opaque_value = 1 if dtype.kind == "f" else min(2 ** _get_bit_depth(page) - 1, 65535)
    opaque_count = 0
    nonzero_count = 0
    is_empty = True
    for rows in _get_window_spans(page.imagelength):
        for columns in _get_window_spans(page.imagewidth):
            samples = read_samples((rows, columns))
            alpha = samples[..., layout.alpha_index]
            opaque_count += int(np.count_nonzero(alpha >= opaque_value))
            nonzero_count += int(np.count_nonzero(alpha))
            is_empty = is_empty and not samples.any()
    is_alpha = is_empty or opaque_count > _MIN_OPAQUE_FRACTION * nonzero_count
    return layout if is_alpha else layout._replace(alpha_index=None)


def make_sample_converter(page: TiffPage, layout: SampleLayout) -> Callable[[np.ndarray], np.ndarray]:
    """Returns a function from decoded `[h, w, samples]` to uint8 or uint16 grayscale or RGB, with any alpha last."""
    color_space = layout.color_space
    if color_space == "CIELAB":
        raise _make_color_space_error(color_space)
    color_count = len(layout.color_indices)
    has_alpha = layout.alpha_index is not None
    indices = [index for index in (*layout.color_indices, layout.alpha_index) if index is not None]
    selection = slice(len(indices)) if indices == list(range(len(indices))) else indices  # A slice avoids a copy.
    is_premultiplied = has_alpha and _ASSOCIATED_ALPHA in page.extrasamples
    bit_depth = _get_bit_depth(page)
    palette = _read_palette(page) if color_space == "PALETTE" else None
    no_data_value = _read_no_data_value(page)

    def convert_samples(samples: np.ndarray) -> np.ndarray:
        samples = samples[..., selection]
        color = samples[..., :color_count]
        is_missing = None if no_data_value is None else _find_no_data(color, no_data_value)
        if is_missing is not None:
            color = np.where(is_missing, color.dtype.type(0), color)
        color = _scale_to_full_range(color, bit_depth) if palette is None else _apply_palette(color[..., 0], palette)
        max_value = np.iinfo(color.dtype).max
        if color_space == "MINISWHITE":
            color = max_value - color
        elif color_space == "SEPARATED":
            color = _convert_cmyk_to_rgb(color)
        elif color_space == "YCBCR":
            color = _convert_ycbcr_to_rgb(color)
        if is_missing is not None and color_space not in ("MINISBLACK", "RGB"):  # Zero samples are not black.
            color[is_missing.all(axis=-1)] = 0
        if not has_alpha:
            return color
        alpha = _scale_to_full_range(samples[..., color_count:], bit_depth)
        if is_premultiplied and color_space != "SEPARATED":
            # Composite onto white here, because `composite_alpha` expects straight alpha.
            return np.minimum(color, alpha) + (max_value - alpha)
        return np.concatenate([color, alpha], axis=-1)

    return convert_samples


def get_converted_dtype(page: TiffPage, layout: SampleLayout) -> np.dtype:
    """Returns the dtype of the arrays that `make_sample_converter`'s function returns."""
    samples = np.zeros((1, 1, max(layout.color_indices) + 1), get_sample_dtype(page))
    return make_sample_converter(page, layout._replace(alpha_index=None))(samples).dtype


def _make_color_space_error(color_space: str) -> InputError:
    return InputError(f"this TIFF's color space, {color_space}, is not supported; save the image as RGB")


def _get_color_space(page: TiffPage) -> str:
    """Returns the photometric interpretation of the samples that the page's codec returns."""
    import tifffile

    if page.photometric not in tifffile.PHOTOMETRIC:
        raise InputError("the image is damaged (the PhotometricInterpretation tag is missing or invalid)")
    name = tifffile.PHOTOMETRIC(page.photometric).name
    if name == "RGB" and page.compression == _APERIO_YCBCR_COMPRESSION:
        name = "YCBCR"
    if name != "YCBCR" or page.shaped[0] > 1:  # A codec cannot convert planes that it decodes separately.
        return name
    codec = CODECS_BY_COMPRESSION.get(page.compression)
    is_converted = _is_converted_by_jpeg2000(page) if codec == "jpeg2k" else codec == "jpeg"
    return "RGB" if is_converted else name


def _is_converted_by_jpeg2000(page: TiffPage) -> bool:
    """Returns whether the codec converts YCbCr to RGB, which it does if the stream is subsampled or tagged as sYCC."""
    import imagecodecs

    index = int(np.argmax(np.greater(page.databytecounts, 0)))
    file = page.parent.filehandle
    file.seek(page.dataoffsets[index])
    stream = imagecodecs.jpeg2k_info(file.read(min(page.databytecounts[index], file.size)))
    return stream["subsampling"] not in (None, (1, 1)) or stream["colorspace"] == imagecodecs.JPEG2K.CLRSPC.SYCC


def _get_bit_depth(page: TiffPage) -> int:
    """Returns the bit depth of the decoded samples. tifffile scales unequal depths, such as RGB565, to the dtype."""
    return page.bitspersample if np.ndim(page.bitspersample) == 0 else 8 * get_sample_dtype(page).itemsize


def _get_gdal_metadata(page: TiffPage) -> str:
    return str(page.tags.valueof("GDAL_METADATA", ""))


def _is_georeferenced(page: TiffPage) -> bool:
    world_file = Path(page.parent.filehandle.path).with_suffix(".tfw")
    return any(code in page.tags for code in _GEOREFERENCE_TAGS) or world_file.is_file()


def _get_window_spans(length: int) -> list[slice]:
    """Returns evenly spaced windows along an axis, or the whole axis if they would cover it."""
    step = length // _ALPHA_WINDOWS_PER_AXIS
    if step <= _ALPHA_WINDOW_LENGTH:
        return [slice(0, length)]
    starts = [index * step + (step - _ALPHA_WINDOW_LENGTH) // 2 for index in range(_ALPHA_WINDOWS_PER_AXIS)]
    return [slice(start, start + _ALPHA_WINDOW_LENGTH) for start in starts]


def _read_palette(page: TiffPage) -> np.ndarray:
    """Returns the `[entries, 3]` colors of a palette image: uint16 for more than 8 bits, and otherwise uint8."""
    if page.colormap is None:
        raise InputError("the image is damaged (a palette image has no ColorMap tag)")
    palette = page.colormap.T.astype(np.uint16)
    if palette.max() <= 255:  # The standard requires 16-bit entries, but some writers store 8-bit ones.
        palette *= 257
    return palette if _get_bit_depth(page) > 8 else (palette >> 8).astype(np.uint8)


def _apply_palette(indices: np.ndarray, palette: np.ndarray) -> np.ndarray:
    """Returns the `[h, w, 3]` colors of `[h, w]` indices."""
    if indices.dtype != np.uint8:
        return palette.take(indices, axis=0)
    image = Image.fromarray(indices)  # Pillow's lookup is three times as fast as NumPy's.
    image.putpalette(palette[:256].tobytes())
    return np.array(image.convert("RGB"))


def _read_no_data_value(page: TiffPage) -> float | None:
    """Returns the sample value that marks missing data, or None if no sample needs to be replaced."""
    dtype = get_sample_dtype(page)
    try:
        # `page.nodata` is 0 for an absent tag, and for values at the limits of the dtype.
        value = float(page.tags.valueof("GDAL_NODATA", "").replace(",", "."))
    except ValueError:
        return np.nan if dtype.kind == "f" and _is_georeferenced(page) else None
    # 8-bit black and white are blank already, and they also occur in shadows and highlights.
    return None if dtype.itemsize == 1 and value in (0, 255) else value


def _find_no_data(color: np.ndarray, no_data_value: float) -> np.ndarray:
    """Returns a mask of the missing samples that broadcasts to `[h, w, C]`."""
    if color.dtype.kind == "f":
        # The tag is a decimal string, and some writers round it.
        with np.errstate(over="ignore", invalid="ignore"):
            return np.isnan(color) | np.isclose(color, no_data_value, rtol=1e-5, atol=0)
    is_equal = color == no_data_value
    # A value in the displayed range also occurs in single bands of valid pixels.
    return is_equal.all(axis=-1, keepdims=True) if 0 <= no_data_value <= 65535 else is_equal


def _scale_to_full_range(samples: np.ndarray, bit_depth: int) -> np.ndarray:
    """Scales unsigned samples of up to 8 bits to the range of uint8, and all others to the range of uint16."""
    if samples.dtype.kind in "bu" and bit_depth < 8:
        return (samples.astype(np.uint16) * 255 // (2**bit_depth - 1)).astype(np.uint8)
    if samples.dtype == np.uint8 or (samples.dtype == np.uint16 and bit_depth == 16):
        return samples
    return as_uint16(samples, max_value=2 ** min(bit_depth, 16) - 1)


def _convert_cmyk_to_rgb(cmyk: np.ndarray) -> np.ndarray:
    max_value = np.iinfo(cmyk.dtype).max
    brightness = 1 - cmyk[..., 3:] / np.float32(max_value)
    return np.rint((max_value - cmyk[..., :3]) * brightness).astype(cmyk.dtype)


def _convert_ycbcr_to_rgb(ycbcr: np.ndarray) -> np.ndarray:
    max_value = np.iinfo(ycbcr.dtype).max
    chroma_offset = (max_value + 1) // 2
    rgb = (ycbcr - np.array([0, chroma_offset, chroma_offset], np.float32)) @ _YCBCR_TO_RGB
    return np.rint(rgb).clip(0, max_value).astype(ycbcr.dtype)
