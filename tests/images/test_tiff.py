import tracemalloc

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image, PngImagePlugin

from jaxdet import InputError, open_image, read_image
from jaxdet.images.decoding import read_header

RGB_8 = np.random.default_rng(0).integers(0, 256, (40, 56, 3), np.uint8)
RGB_16 = RGB_8 * np.uint16(16)
PLANES = np.moveaxis(RGB_16, -1, 0)
GRAY = {"photometric": "minisblack"}
BANDS = GRAY | {"planarconfig": "contig"}
TILED = {"tile": (16, 16), "compression": "zlib"}
GEO_KEYS = (34735, "H", 8, (1, 1, 0, 1, 1024, 0, 1, 1))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.tif"


def assert_all_readers_return(path, expected, tolerance=0):
    expected = np.broadcast_to(np.atleast_3d(expected), (*np.shape(expected)[:2], 3))
    pixels = read_image(path)
    image = open_image(path)
    header = read_header(path)
    assert header.size == image.shape[:2] == expected.shape[:2]
    assert header.white_level == image.white_level
    assert pixels.dtype == image.dtype
    np.testing.assert_allclose(pixels.astype(int), expected, atol=tolerance)
    for region in np.s_[:, :], np.s_[5:19, 3:35]:
        np.testing.assert_array_equal(image[region], pixels[region], strict=True)


def assert_all_readers_raise(path, message):
    for read in read_image, read_header, open_image:
        with pytest.raises(InputError, match=message) as error:
            read(path)
        assert "damaged" not in str(error.value).removeprefix(str(path))


def make_no_data_tag(value):
    return (42113, "s", 0, value)


@pytest.mark.parametrize(
    ("stored", "axes", "options"),
    [
        (PLANES, "CYX", {"ome": True}),
        (PLANES, "CYX", {"ome": True} | TILED),
        (PLANES[None, :, None], "TCZYX", {"ome": True, "bigtiff": True, "byteorder": ">"}),
        (PLANES, "CYX", {"imagej": True}),
        (PLANES, "CYX", {"imagej": True, "truncate": True}),
        (PLANES, "CYX", {"imagej": True, "compression": "lzw"}),
        (PLANES, "CYX", {}),
        (PLANES, "SYX", {"planarconfig": "separate"}),
        (RGB_16, "YXS", {"planarconfig": "contig", "extratags": [GEO_KEYS]}),
        (RGB_16[..., [0, 1, 2, 0]], "YXS", {"planarconfig": "contig", "extratags": [GEO_KEYS]}),
    ],
)
def test_tiff_readers_return_three_channels_as_rgb(path, stored, axes, options):
    tifffile.imwrite(path, stored, metadata={"axes": axes}, **GRAY, **options)
    assert_all_readers_return(path, RGB_16)


@pytest.mark.parametrize("options", [{"ome": True}, {"imagej": True}, {}], ids=str)
@pytest.mark.parametrize(
    ("shape", "axes", "message"),
    [
        ((2, 8, 8), "CYX", "2 bands or channels"),
        ((4, 8, 8), "CYX", "4 bands or channels"),
        ((3, 8, 8), "ZYX", "3 planes along Z"),
        ((5, 3, 8, 8), "TCYX", "5 planes along T"),
    ],
)
def test_tiff_readers_reject_stacks_and_other_channel_counts(path, shape, axes, message, options):
    tifffile.imwrite(path, np.zeros(shape, np.uint8), metadata={"axes": axes}, **GRAY, **options)
    assert_all_readers_raise(path, f"{message}.*tifffile, choose")


@pytest.mark.parametrize("options", [{"ome": True}, {"imagej": True}], ids=str)
def test_read_image_rejects_file_truncated_after_first_channel(tmp_path, options):
    path = tmp_path / "a.ome.tif"
    tifffile.imwrite(path, PLANES, metadata={"axes": "CYX"}, **GRAY, **options)
    path.write_bytes(path.read_bytes()[: PLANES.nbytes // 2])
    with pytest.raises(InputError, match="incomplete"):
        read_image(path)


def write_multi_file_ome(directory, axis):
    sizes = " ".join(f'Size{name}="{3 if name == axis else 1}"' for name in "CZT")
    planes = "".join(
        f'<TiffData First{axis}="{index}" IFD="0" PlaneCount="1"><UUID FileName="{index}.tif">urn:uuid:{index}</UUID>'
        "</TiffData>"
        for index in range(3)
    )
    for index, plane in enumerate(PLANES):
        description = (
            f'<?xml version="1.0"?><OME UUID="urn:uuid:{index}"><Image><Pixels DimensionOrder="XYCZT" SizeX="56" '
            f'SizeY="40" {sizes}>{planes}</Pixels></Image></OME>'
        )
        tifffile.imwrite(directory / f"{index}.tif", plane, description=description, metadata=None, **TILED)


@pytest.mark.parametrize("index", [0, 1])
def test_tiff_readers_join_channels_of_multi_file_ome(tmp_path, index):
    write_multi_file_ome(tmp_path, "C")
    assert_all_readers_return(tmp_path / f"{index}.tif", RGB_16)
    (tmp_path / "2.tif").unlink()
    assert_all_readers_return(tmp_path / f"{index}.tif", PLANES[index])


def test_tiff_readers_return_local_time_point_of_multi_file_ome(tmp_path):
    write_multi_file_ome(tmp_path, "T")
    assert_all_readers_return(tmp_path / "1.tif", PLANES[1])


SCN_DESCRIPTION = (
    '<?xml version="1.0"?><scn><collection>'
    '<image name="a"><pixels><dimension r="0" ifd="0"/></pixels></image>'
    '<image name="b"><pixels><dimension r="0" ifd="1"/><dimension r="1" ifd="2"/></pixels></image>'
    "</collection></scn>"
)


@pytest.mark.parametrize(
    ("overview_options", "scan_options"),
    [({"description": SCN_DESCRIPTION} | TILED, TILED), ({}, TILED), ({"subfiletype": 1}, {})],
    ids=["scn", "tiled-scan", "reduced"],
)
def test_tiff_readers_skip_overview_before_scan(path, overview_options, scan_options):
    with tifffile.TiffWriter(path) as writer:
        writer.write(RGB_8[:6, :18], metadata=None, **overview_options)
        writer.write(RGB_8, metadata=None, **scan_options)
        writer.write(RGB_8[::2, ::2], metadata=None, **scan_options)
    assert_all_readers_return(path, RGB_8)


def test_tiff_readers_return_full_resolution_of_ome_pyramid(path):
    with tifffile.TiffWriter(path, ome=True) as writer:
        writer.write(np.zeros((64, 64, 3), np.uint8), metadata={"Name": "macro image"})
        writer.write(PLANES, subifds=1, metadata={"axes": "CYX"}, **GRAY, **TILED)
        writer.write(PLANES[:, ::2, ::2], subfiletype=1, **GRAY, **TILED)
    assert_all_readers_return(path, RGB_16)


@pytest.mark.parametrize("larger_index", [1, 4, None])
def test_tiff_readers_return_first_page_of_document(path, larger_index):
    pages = [Image.fromarray(RGB_8[: 40 if index == larger_index else 20] + index) for index in range(9)]
    pages[0].save(path, save_all=True, append_images=pages[1:])
    assert_all_readers_return(path, RGB_8[:20])


def test_tiff_readers_reject_raw_file_behind_preview(path):
    with tifffile.TiffWriter(path) as writer:
        writer.write(RGB_8[:8, :8], subfiletype=1, subifds=1, metadata=None)
        writer.write(PLANES[0], photometric="cfa", metadata=None)
    assert_all_readers_raise(path, "camera raw file")


def test_tiff_readers_order_bands_by_gdal_color_interpretation(path):
    items = "".join(
        f'<Item name="COLORINTERP" sample="{index}" role="colorinterp">{name}</Item>'
        for index, name in enumerate(["Undefined", "Blue", "Green", "Red", "Undefined"])
    )
    tags = [(42112, "s", 0, f"<GDALMetadata>{items}</GDALMetadata>")]
    tifffile.imwrite(path, RGB_16[..., [0, 2, 1, 0, 1]], extratags=tags, **BANDS)
    assert_all_readers_return(path, RGB_16)


@pytest.mark.parametrize("alpha_type", ["unassalpha", "assocalpha"])
@pytest.mark.parametrize("size", [(8, 8), (1100, 40)])
def test_tiff_readers_drop_infrared_band_tagged_as_alpha(path, size, alpha_type):
    stored = np.full((*size, 4), (20, 40, 60, 10), np.uint8)
    tifffile.imwrite(path, stored, photometric="rgb", extrasamples=[alpha_type], extratags=[GEO_KEYS])
    assert_all_readers_return(path, stored[..., :3])


def test_tiff_readers_composite_alpha_mask_of_geotiff(path):
    is_opaque = np.broadcast_to(np.arange(56)[:, None] >= 40, (40, 56, 1))
    stored = np.dstack([RGB_8, is_opaque * np.uint8(255)])
    tifffile.imwrite(path, stored, photometric="rgb", extrasamples=["unassalpha"], extratags=[GEO_KEYS], **TILED)
    assert_all_readers_return(path, np.where(is_opaque, RGB_8, 255))


@pytest.mark.parametrize(
    ("dtype", "value", "tag"),
    [
        (np.float32, -9999, make_no_data_tag("-9999")),
        (np.float32, np.nan, make_no_data_tag("nan")),
        (np.float32, np.nan, GEO_KEYS),
        (np.float32, np.finfo(np.float32).min, make_no_data_tag("-3.40282e+38")),
        (np.float64, np.finfo(np.float64).min, make_no_data_tag("-1.7976931348623157e+308")),
        (np.int16, -32768, make_no_data_tag("-32768")),
        (np.uint16, 65535, make_no_data_tag("65535")),
    ],
)
def test_tiff_readers_return_no_data_as_black(path, dtype, value, tag):
    stored = (RGB_16 / 65535 if np.issubdtype(dtype, np.floating) else RGB_16).astype(dtype)
    stored[:18] = value
    tifffile.imwrite(path, stored, extratags=[tag], **BANDS, **TILED)
    expected = RGB_16.copy()
    expected[:18] = 0
    assert_all_readers_return(path, expected)


@pytest.mark.parametrize(
    ("compression", "codec_options"),
    [
        (33003, {"codecformat": "j2k", "mct": False}),
        (33003, {"codecformat": "j2k", "colorspace": "sycc", "subsampling": "422"}),
        (33003, {"codecformat": "jp2", "colorspace": "sycc"}),
        (34712, {"codecformat": "j2k", "mct": False}),
    ],
)
def test_tiff_readers_convert_ycbcr_jpeg2000_once(path, compression, codec_options):
    tile = imagecodecs.jpeg2k_encode(np.full((32, 32, 3), (124, 86, 182), np.uint8), **codec_options)
    photometric = "rgb" if compression == 33003 else "ycbcr"
    options = {"compression": compression, "photometric": photometric, "subsampling": (1, 1)}
    tifffile.imwrite(path, iter([tile]), shape=(32, 32, 3), dtype="u1", tile=(32, 32), **options)
    assert_all_readers_return(path, np.full((32, 32, 3), (200, 100, 50)), tolerance=1)


@pytest.mark.parametrize("options", [{}, {"compression": "zstd"}, {"compression": "jpeg"}], ids=str)
def test_tiff_readers_convert_ycbcr(path, options):
    stored = np.full((32, 32, 3), (124, 86, 182), np.uint8)
    tifffile.imwrite(path, stored, photometric="ycbcr", subsampling=(1, 1), **options)
    assert_all_readers_return(path, np.full((32, 32, 3), (200, 100, 50)), tolerance=2)


@pytest.mark.parametrize("compression", ["jpeg", "png", "jpeg2000", "webp", "jpegxl", "jpegxr"])
def test_tiff_readers_reject_oversized_stream_before_decoding(path, compression):
    pixels = np.zeros((1200, 1200, 3), np.uint8)
    stream = tifffile.TIFF.COMPRESSORS[tifffile.COMPRESSION[compression.upper()]](pixels)
    tifffile.imwrite(path, iter([stream]), shape=(64, 64, 3), dtype="u1", tile=(64, 64), compression=compression)
    for read in read_image, lambda path: open_image(path)[:, :]:
        tracemalloc.start()
        try:
            with pytest.raises(InputError, match=r"stream of shape \(1200, 1200, 3\)"):
                read(path)
            _, peak_bytes = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
        assert peak_bytes < pixels.nbytes


@pytest.mark.parametrize("scale", [1, 257])
@pytest.mark.parametrize("options", [{}, TILED], ids=["contiguous", "tiled"])
def test_tiff_readers_apply_8_and_16_bit_colormaps(path, scale, options):
    palette = RGB_8.reshape(-1, 3)[:256]
    tifffile.imwrite(path, RGB_8[..., 0], colormap=palette.T * np.uint16(scale), **options)
    assert_all_readers_return(path, palette[RGB_8[..., 0]])


@pytest.mark.parametrize("xmp", [b'<a tiff:Orientation="6"/>', b"<tiff:Orientation>6</tiff:Orientation>"])
@pytest.mark.parametrize("variant", ["rgb", "cmyk", "uint16", "png", "webp"])
def test_readers_apply_xmp_orientation(path, variant, xmp):
    tags = [(700, "B", len(xmp), xmp)]
    if variant == "cmyk":
        tifffile.imwrite(path, np.dstack([~RGB_8, RGB_8[..., 0] * 0]), photometric="separated", extratags=tags)
    elif variant == "png":
        chunks = PngImagePlugin.PngInfo()
        chunks.add_itxt("XML:com.adobe.xmp", xmp.decode())
        Image.fromarray(RGB_8).save(path, "PNG", pnginfo=chunks)
    elif variant == "webp":
        Image.fromarray(RGB_8).save(path, "WEBP", xmp=xmp, lossless=True)
    else:
        tifffile.imwrite(path, RGB_8.astype(np.uint16 if variant == "uint16" else np.uint8), extratags=tags)
    assert_all_readers_return(path, np.rot90(RGB_8, -1))


@pytest.mark.parametrize(
    ("stored", "options", "expected"),
    [
        (RGB_8, {}, None),
        (RGB_16, {}, None),
        (RGB_16, {"ome": True, "metadata": {"SignificantBits": 12}}, 4095),
        (RGB_16, {"ome": True, "metadata": {"SignificantBits": 16}}, None),
        (RGB_16, {"extratags": [(281, "H", 3, (4095,) * 3)]}, 4095),
        (RGB_16, {"extratags": [(281, "H", 3, (255,) * 3)]}, None),
        (RGB_16, {"extratags": [(42112, "s", 0, '<Item name="NBITS" domain="IMAGE_STRUCTURE">14</Item>')]}, 16383),
        (PLANES[0], {"bitspersample": 12}, 65535),
        (PLANES[0] / np.float32(65535), {}, 65535),
    ],
)
def test_read_header_returns_declared_white_level(path, stored, options, expected):
    tifffile.imwrite(path, stored, **options)
    assert read_header(path).white_level == open_image(path).white_level == expected


def test_tiff_readers_composite_rgba_without_extra_samples_tag(path):
    Image.new("RGBA", (8, 8), (1, 2, 3, 0)).save(path)
    extra_samples_entry = b"\x52\x01\x03\0\x01\0\0\0"
    assert extra_samples_entry in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(extra_samples_entry, b"\xe8\xfd" + extra_samples_entry[2:]))
    assert_all_readers_return(path, np.full((8, 8), 255))


@pytest.mark.parametrize("compression", ["lzw", "packbits"])
def test_read_image_rejects_strip_that_ends_in_zeros(path, compression):
    tifffile.imwrite(path, RGB_8, compression=compression)
    path.write_bytes(path.read_bytes()[:-200] + bytes(200))
    with pytest.raises(InputError, match="incomplete"):
        read_image(path)


def test_tiff_readers_name_unsupported_samples(path):
    tifffile.imwrite(path, np.zeros((8, 8), np.complex64))
    assert_all_readers_raise(path, "unsupported samples.*COMPLEX")


@pytest.mark.parametrize("read", [read_image, open_image])
def test_tiff_readers_name_unsupported_compression(path, read):
    tifffile.imwrite(path, RGB_8, **TILED)
    with tifffile.TiffFile(path, mode="r+") as tiff:
        tiff.pages.first.tags["Compression"].overwrite(tifffile.COMPRESSION.JBIG)
    with pytest.raises(InputError, match="compression JBIG is not supported"):
        read(path)


def test_tiff_readers_skip_tiled_label_and_overview_before_scan(path):
    with tifffile.TiffWriter(path) as writer:
        for pixels in RGB_8[:8, :8], RGB_8[:6, :18], RGB_8, RGB_8[::2, ::2]:
            writer.write(pixels, **TILED)
    assert_all_readers_return(path, RGB_8)


@pytest.mark.parametrize("metadata", [None, {}], ids=["plain", "shaped"])
def test_read_header_parses_only_leading_pages_of_document(path, monkeypatch, metadata):
    tifffile.imwrite(path, np.zeros((50, 8, 8), np.uint8), compression="zlib", metadata=metadata)
    monkeypatch.delattr(tifffile.TiffFile, "series")
    assert read_header(path).size == (8, 8)


def test_tiff_readers_drop_infrared_band_with_saturated_clouds(path):
    infrared = RGB_8[..., 0].clip(1, 254)
    infrared[:2] = 255
    stored = np.dstack([RGB_8, infrared])
    tifffile.imwrite(path, stored, photometric="rgb", extrasamples=["unassalpha"], extratags=[GEO_KEYS])
    assert_all_readers_return(path, RGB_8)
