import io
import struct
import subprocess
import sys
import zlib

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import ExifTags, Image, ImageOps

from jaxdet import InputError, read_image
from jaxdet.images.decoding import read_header
from tests.support.dataset_files import JPEG, encode_image

RGB_8 = np.random.default_rng(0).integers(0, 256, (20, 40, 3), np.uint8)
RGB_16 = np.random.default_rng(1).integers(0, 65536, (20, 40, 3), np.uint16)
GRAY_16 = np.array([[0, 447, 4095, 65535]], np.uint16)


def encode_netpbm(pixels):
    height, width = pixels.shape[:2]
    magic_number = b"P6" if pixels.ndim == 3 else b"P5"
    return b"%b %d %d 65535\n" % (magic_number, width, height) + pixels.astype(">u2").tobytes()


def encode_tiled_tiff(pixels):
    file = io.BytesIO()
    tifffile.imwrite(file, pixels, tile=(16, 16), compression="lzw")
    return file.getvalue()


def encode_png(width, height, bit_depth, chunks):
    """Returns a grayscale PNG with the given `{type: content}` chunks between the header and the end."""
    header = struct.pack(">IIB4x", width, height, bit_depth)
    content = b"\x89PNG\r\n\x1a\n"
    for chunk_type, data in {b"IHDR": header, **chunks, b"IEND": b""}.items():
        content += struct.pack(">I", len(data)) + chunk_type + data + struct.pack(">I", zlib.crc32(chunk_type + data))
    return content


ENCODERS_16 = {
    "png": imagecodecs.png_encode,
    "tiff": imagecodecs.tiff_encode,
    "jp2": lambda pixels: imagecodecs.jpeg2k_encode(pixels, reversible=True),
    "netpbm": encode_netpbm,
}


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp", "avif"])
def test_read_image_applies_orientation_like_pillow(tmp_path, suffix, orientation):
    path = tmp_path / f"a.{suffix}"
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(RGB_8).save(path, exif=exif)
    with Image.open(io.BytesIO(path.read_bytes())) as stored:
        expected = np.asarray(ImageOps.exif_transpose(stored))
    pixels = read_image(path)
    np.testing.assert_array_equal(pixels, expected)
    assert pixels.shape[:2] == read_header(path).size == ((40, 20) if orientation > 4 else (20, 40))
    assert pixels.flags.c_contiguous
    assert pixels.flags.writeable


def test_read_image_applies_orientation_to_16_bit_tiff(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", RGB_16, extratags=[(ExifTags.Base.Orientation, "H", 1, 6)])
    np.testing.assert_array_equal(read_image(tmp_path / "a.tif"), np.rot90(RGB_16, -1))


@pytest.mark.parametrize("suffix", ["jpg", "png"])
@pytest.mark.parametrize(
    "exif", [b"Exif\0\0garbage!", b"Exif\0\0II*\0\xff\xff\0\0", b"Exif\0\0II*\0\x08\0\0\0\x09\0\x12\x01"]
)
def test_read_image_ignores_damaged_exif(tmp_path, suffix, exif):
    path = tmp_path / f"a.{suffix}"
    Image.fromarray(RGB_8).save(path, exif=exif)
    assert read_image(path).shape == (20, 40, 3)


@pytest.mark.parametrize("pixels", [GRAY_16, RGB_16], ids=["gray", "rgb"])
@pytest.mark.parametrize("file_format", ENCODERS_16)
def test_read_image_preserves_16_bits(tmp_path, file_format, pixels):
    (tmp_path / "a").write_bytes(ENCODERS_16[file_format](pixels))
    actual = read_image(tmp_path / "a")
    assert actual.dtype == np.uint16
    np.testing.assert_array_equal(actual, np.broadcast_to(np.atleast_3d(pixels), (*pixels.shape[:2], 3)))


@pytest.mark.parametrize(
    ("stored", "options", "expected"),
    [
        (np.moveaxis(RGB_16, -1, 0), {"photometric": "rgb", "planarconfig": "separate"}, RGB_16),
        (RGB_16, {"byteorder": ">", "compression": "lzw", "tile": (16, 16)}, RGB_16),
        (RGB_8, {"bigtiff": True, "compression": "zstd"}, RGB_8),
        (GRAY_16, {"photometric": "miniswhite"}, 65535 - GRAY_16[..., None]),
        (np.array([[0, 4095]], np.uint16), {"bitspersample": 12}, [[[0], [65535]]]),
        (np.array([[0, 0.5, 1]], np.float32), {}, [[[0], [32768], [65535]]]),
        (np.array([[0, 447]], np.int32), {}, [[[0], [447]]]),
        (np.array([[True, False]]), {"photometric": "miniswhite", "compression": "zlib"}, [[[0], [255]]]),
        (np.array([[True, False]]), {"photometric": "miniswhite"}, [[[0], [255]]]),
        (np.uint8([[[100, 0, 0, 100]]]), {"photometric": "rgb", "extrasamples": ["assocalpha"]}, [[[255, 155, 155]]]),
        (np.uint8([[[255, 0, 0, 100]]]), {"photometric": "rgb", "extrasamples": ["unassalpha"]}, [[[255, 155, 155]]]),
        (np.uint8([[[1, 2, 3, 0]]]), {"photometric": "rgb", "extrasamples": ["unspecified"]}, [[[1, 2, 3]]]),
        (np.uint16([[[65535, 0, 0, 0]]]), {"photometric": "separated"}, [[[0, 65535, 65535]]]),
        (np.uint8([[1]]), {"colormap": np.tile(np.uint16([[0, 65535]]), (3, 128)), "compression": "zlib"}, [[[255]]]),
    ],
)
def test_read_image_converts_tiff_variants_to_rgb(tmp_path, stored, options, expected):
    tifffile.imwrite(tmp_path / "a.tif", stored, **options)
    actual = read_image(tmp_path / "a.tif")
    np.testing.assert_array_equal(actual, np.broadcast_to(expected, (*np.shape(expected)[:2], 3)))


@pytest.mark.parametrize(
    ("stored", "options", "message"),
    [
        (np.float32([[-3, 900]]), {}, "from -3.0 to 900.0"),
        (np.float32([[np.nan, 1]]), {}, "from nan"),
        (np.zeros((4, 4, 8), np.uint16), {"photometric": "minisblack", "planarconfig": "contig"}, "8 bands"),
        (RGB_8, {"extratags": [(ExifTags.Base.DNGVersion, "B", 4, (1, 4, 0, 0))]}, "raw file"),
    ],
)
def test_read_image_rejects_tiff_without_rgb_conversion(tmp_path, stored, options, message):
    tifffile.imwrite(tmp_path / "a.tif", stored, **options)
    with pytest.raises(InputError, match=rf"a\.tif: .*{message}"):
        read_image(tmp_path / "a.tif")


@pytest.mark.parametrize(
    ("name", "mode", "color", "options", "expected"),
    [
        ("a.png", "L", 77, {}, [77, 77, 77]),
        ("a.bmp", "1", 1, {}, [255, 255, 255]),
        ("a.tif", "1", 0, {"compression": "group4"}, [0, 0, 0]),
        ("a.png", "P", (10, 20, 30), {}, [10, 20, 30]),
        ("a.gif", "P", (10, 20, 30), {"transparency": 0}, [255, 255, 255]),
        ("a.png", "RGB", (1, 2, 3), {"transparency": (1, 2, 3)}, [255, 255, 255]),
        ("a.png", "RGBA", (255, 0, 0, 0), {}, [255, 255, 255]),
        ("a.png", "RGBA", (255, 0, 0, 128), {}, [255, 127, 127]),
        ("a.png", "LA", (0, 51), {}, [204, 204, 204]),
        ("a.jpg", "CMYK", (255, 0, 0, 0), {}, [0, 255, 255]),
        ("a.jpg", "CMYK", (0, 0, 0, 255), {"icc_profile": b"invalid"}, [0, 0, 0]),
        ("a.tif", "CMYK", (0, 255, 0, 0), {}, [255, 0, 255]),
        ("a.tif", "LAB", (255, 128, 128), {}, [255, 255, 255]),
    ],
)
def test_read_image_converts_pillow_modes_to_rgb_on_white(tmp_path, name, mode, color, options, expected):
    Image.new(mode, (8, 8), color).save(tmp_path / name, **options)
    pixels = read_image(tmp_path / name)
    assert pixels.shape == (8, 8, 3)
    assert pixels.dtype == np.uint8
    np.testing.assert_allclose(pixels[0, 0], expected, atol=1)


@pytest.mark.parametrize(("bit_depth", "row", "expected"), [(2, b"\x1b", 170), (4, b"\x01\x2f", 34)])
def test_read_image_applies_transparent_value_of_low_depth_gray_png(tmp_path, bit_depth, row, expected):
    # The row holds the values 0, 1, 2 and the maximum. The value 1 is transparent.
    chunks = {b"tRNS": struct.pack(">H", 1), b"IDAT": zlib.compress(b"\0" + row)}
    (tmp_path / "a.png").write_bytes(encode_png(4, 1, bit_depth, chunks))
    assert read_image(tmp_path / "a.png")[0, :, 0].tolist() == [0, 255, expected, 255]


def test_read_image_decodes_rotated_heic(tmp_path):
    pytest.importorskip("pillow_heif").register_heif_opener()
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.linear_gradient("L").resize((64, 32)).convert("RGB").save(tmp_path / "a.heic", exif=exif.tobytes())
    pixels = read_image(tmp_path / "a.heic")
    assert pixels.shape == (64, 32, 3)
    assert pixels[0, 0, 0] > 200
    assert pixels[0, -1, 0] < 50


@pytest.mark.parametrize("file_format", ["JPEG", "PNG", "TIFF", "WEBP", "BMP"])
def test_read_image_rejects_truncated_8_bit_file(tmp_path, file_format):
    content = encode_image((400, 300), format=file_format)
    (tmp_path / "truncated").write_bytes(content[: len(content) // 2])
    with pytest.raises(InputError, match=r"truncated: .*damaged"):
        read_image(tmp_path / "truncated")


@pytest.mark.parametrize("encode", [*ENCODERS_16.values(), encode_tiled_tiff], ids=[*ENCODERS_16, "tiled-tiff"])
def test_read_image_rejects_truncated_16_bit_file(tmp_path, encode):
    content = encode(RGB_16)
    (tmp_path / "truncated").write_bytes(content[: len(content) // 2])
    with pytest.raises(InputError, match=r"truncated: .*damaged"):
        read_image(tmp_path / "truncated")


def test_read_image_rejects_jpeg_whose_second_half_is_zeros(tmp_path):
    content = encode_image((400, 300))
    (tmp_path / "a.jpg").write_bytes(content[: len(content) // 2].ljust(len(content) * 50, b"\0"))
    with pytest.raises(InputError, match=r"a\.jpg: the image is damaged or incomplete"):
        read_image(tmp_path / "a.jpg")


def test_read_image_accepts_zeros_after_jpeg_end_marker(tmp_path):
    (tmp_path / "a.jpg").write_bytes(encode_image((400, 300)) + bytes(100))
    assert read_image(tmp_path / "a.jpg").shape == (300, 400, 3)


@pytest.fixture(params=[{}, {"subsampling": 0, "progressive": True}, {"subsampling": 1}, {"keep_rgb": True}], ids=str)
def jpeg_path(request, tmp_path):
    path = tmp_path / "a.jpg"
    Image.fromarray(np.tile(RGB_8, (6, 4, 1))[:107, :131]).save(path, **request.param)
    return path


def test_read_image_decodes_jpeg_like_pillow(jpeg_path):
    with Image.open(jpeg_path) as expected:
        assert np.array_equal(read_image(jpeg_path), expected)


@pytest.mark.parametrize("zero_count", [0, 1000])
def test_read_image_rejects_jpeg_without_end(jpeg_path, zero_count):
    jpeg_path.write_bytes(jpeg_path.read_bytes()[:-1000] + bytes(zero_count))
    with pytest.raises(InputError, match="incomplete"):
        read_image(jpeg_path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        (b"", "empty"),
        (b"<html>404</html>", "not an image"),
        (b"%!PS-Adobe-3.0", "not an image"),
    ],
)
def test_read_image_rejects_missing_or_non_image_file(tmp_path, content, message):
    if content is not None:
        (tmp_path / "a.jpg").write_bytes(content)
    with pytest.raises(InputError, match=rf"a\.jpg: .*{message}"):
        read_image(tmp_path / "a.jpg")


def test_read_image_checks_max_pixels_before_decoding(tmp_path):
    (tmp_path / "a.png").write_bytes(encode_png(60_000, 50_000, 8, {b"IDAT": zlib.compress(b"\0")}))
    with pytest.raises(InputError, match=r"60000x50000 .* limit of 268,435,456.*tiles.*max_pixels"):
        read_image(tmp_path / "a.png")


def test_read_image_overrides_and_restores_pillow_limit(tmp_path, monkeypatch):
    (tmp_path / "a.jpg").write_bytes(JPEG)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    assert read_image(tmp_path / "a.jpg", max_pixels=8000).shape == (80, 100, 3)
    with pytest.raises(InputError, match="limit of 7,999"):
        read_image(tmp_path / "a.jpg", max_pixels=7999)
    assert Image.MAX_IMAGE_PIXELS == 10


@pytest.mark.parametrize(
    ("tags", "message"),
    [
        ({"ImageWidth": 0}, "declares the shape"),
        ({"ImageWidth": 16384, "ImageLength": 16384}, "declares 3,072 MiB in one image, tile or strip"),
        ({"TileWidth": 65536, "TileLength": 65536}, "declares 49,152 MiB in one image, tile or strip"),
        ({"PhotometricInterpretation": 99}, "PhotometricInterpretation tag is missing or invalid"),
        ({"BitsPerSample": (7, 7, 7)}, "unsupported samples"),
    ],
)
def test_read_image_rejects_invalid_tiff_tags_before_decoding(tmp_path, tags, message):
    path = tmp_path / "a.tif"
    tifffile.imwrite(path, np.float32(RGB_16 / 65535), photometric="rgb", tile=(32, 48))
    with tifffile.TiffFile(path, mode="r+") as tiff:
        for name, value in tags.items():
            tiff.pages.first.tags[name].overwrite(value)
    with pytest.raises(InputError, match=message):
        read_image(path)


def test_read_image_rejects_jpeg_too_short_for_declared_size(tmp_path):
    content = bytearray(JPEG)
    struct.pack_into(">2H", content, content.index(b"\xff\xc0") + 5, 16000, 16000)
    (tmp_path / "a.jpg").write_bytes(content)
    with pytest.raises(InputError, match="too short for the 256,000,000 pixels"):
        read_image(tmp_path / "a.jpg")


def test_read_image_rejects_jpeg2000_with_inconsistent_sizes(tmp_path):
    content = bytearray(imagecodecs.jpeg2k_encode(RGB_16))
    struct.pack_into(">2I", content, content.index(b"\xff\x4f\xff\x51") + 8, 50_000, 50_000)
    (tmp_path / "a.jp2").write_bytes(content)
    with pytest.raises(InputError, match="different sizes"):
        read_image(tmp_path / "a.jp2")


def test_read_image_does_not_import_jax(tmp_path):
    (tmp_path / "a.jpg").write_bytes(JPEG)
    tifffile.imwrite(tmp_path / "a.tif", RGB_16)
    code = "import sys, jaxdet; [jaxdet.read_image(path) for path in sys.argv[1:]]; assert 'jax' not in sys.modules"
    subprocess.run([sys.executable, "-c", code, tmp_path / "a.jpg", tmp_path / "a.tif"], check=True)


PHONE_TRAILERS = [
    b"",
    b"\0\0\x01\x0a\x0e\0\0\0Image_UTC_Data1700000000000SEFHk\0\0\0\x01\0\0\0\x18\0\0\0SEFT",
    b"\0\0\0\x18ftypmp42" + np.random.default_rng(2).bytes(3000),
    JPEG,
    bytes(5000),
]


@pytest.mark.parametrize("trailer", PHONE_TRAILERS, ids=["none", "samsung", "video", "jpeg", "zeros"])
def test_read_image_accepts_complete_jpeg_without_end_marker(jpeg_path, trailer):
    expected = read_image(jpeg_path)
    jpeg_path.write_bytes(jpeg_path.read_bytes()[:-2] + trailer)
    np.testing.assert_array_equal(read_image(jpeg_path), expected)


@pytest.mark.parametrize("trailer", PHONE_TRAILERS, ids=["none", "samsung", "video", "jpeg", "zeros"])
def test_read_image_rejects_truncated_jpeg_with_trailer(jpeg_path, trailer):
    content = jpeg_path.read_bytes()
    jpeg_path.write_bytes(content[: len(content) // 2] + trailer)
    with pytest.raises(InputError, match="incomplete"):
        read_image(jpeg_path)


@pytest.mark.parametrize(
    ("options", "marker"), [({"progressive": True}, b"\xff\xda"), ({"restart_marker_rows": 1}, b"\xff\xd1")]
)
def test_read_image_rejects_jpeg_truncated_at_marker(tmp_path, options, marker):
    path = tmp_path / "a.jpg"
    Image.fromarray(np.tile(RGB_8, (4, 1, 1))).save(path, **options)
    content = path.read_bytes()
    path.write_bytes(content[: content.rindex(marker)])
    with pytest.raises(InputError, match="incomplete"):
        read_image(path)


@pytest.mark.parametrize("suffix", ["heic", "avif"])
def test_read_image_decodes_file_with_generic_heif_brand(tmp_path, suffix):
    pytest.importorskip("pillow_heif").register_heif_opener()
    path = tmp_path / f"a.{suffix}"
    Image.fromarray(RGB_8).save(path)
    expected = read_image(path)
    content = path.read_bytes()
    path.write_bytes(content[:8] + b"mif1" + content[12:])
    np.testing.assert_array_equal(read_image(path), expected)


def test_read_image_names_missing_heif_plugin(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    (tmp_path / "a.heic").write_bytes(b"\0\0\0\x18ftypmif1\0\0\0\0mif1heic")
    with pytest.raises(InputError, match="pip install pillow-heif"):
        read_image(tmp_path / "a.heic")


@pytest.mark.parametrize(
    ("content", "description"),
    [
        (imagecodecs.jpegxl_encode(RGB_8), "a JPEG XL image"),
        (imagecodecs.jpeg_encode(RGB_16 >> 4, bitspersample=12), "a 12-bit JPEG"),
        (imagecodecs.jpeg2k_encode(np.tile(RGB_16, 2)), "a JPEG 2000 image with 6 bands"),
        (bytes(128) + b"DICM", "a DICOM file"),
        (b"\0\0\0\x18ftypcrx \0\0\0\x01crx isom", "a camera raw file"),
        (b"\0\0\0\x18ftypisom\0\0\0\x01isomavc1", "a video"),
    ],
    ids=["jxl", "jpeg-12", "jp2-bands", "dicom", "cr3", "mp4"],
)
def test_read_image_names_unsupported_file_type(tmp_path, content, description):
    (tmp_path / "a.jpg").write_bytes(content)
    with pytest.raises(InputError, match=f"the file is {description}, not an image"):
        read_image(tmp_path / "a.jpg")


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (imagecodecs.jpeg2k_encode(RGB_16 >> 4, bitspersample=12), 65535),
        (imagecodecs.jpeg2k_encode(RGB_16), None),
        (b"P5 1 1 4095\n\0\x01", 65535),
        (b"P2 1 1 4095\n1\n", 65535),
        (b"P5 1 1 65535\n\0\x01", None),
    ],
    ids=["jp2-12", "jp2-16", "pgm-12", "plain-pgm-12", "pgm-16"],
)
def test_read_header_returns_white_level_of_scaled_samples(tmp_path, content, expected):
    (tmp_path / "a").write_bytes(content)
    assert read_header(tmp_path / "a").white_level == expected
