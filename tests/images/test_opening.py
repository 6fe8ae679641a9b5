import os

import numpy as np
import pytest
import tifffile
from PIL import ExifTags, Image

from jaxdet import InputError, open_image, read_image
from jaxdet.data import resized_view

RGB_8 = np.random.default_rng(0).integers(0, 256, (50, 70, 3), np.uint8)
RGB_16 = RGB_8 * np.uint16(251)
TILED = {"tile": (16, 32), "compression": "zlib"}
PLANAR = {"photometric": "rgb", "planarconfig": "separate"}


def assert_slices_equal(image, expected):
    assert image.shape == expected.shape
    assert image.dtype == expected.dtype
    for key in np.s_[:, :], np.s_[15:33, 31:49], np.s_[-1:, -3:999], np.s_[5:9], np.s_[9:5, :], np.s_[:4, :4, 1]:
        np.testing.assert_array_equal(image[key], expected[key], strict=True)


@pytest.mark.parametrize(
    ("stored", "options"),
    [
        (RGB_8, {}),
        (RGB_8, TILED),
        (RGB_8, {"tile": (16, 16), "compression": "jpeg", "bigtiff": True}),
        (RGB_8, {"rowsperstrip": 7, "compression": "lzw", "predictor": True}),
        (RGB_16, {"byteorder": ">"}),
        (RGB_16, TILED | {"byteorder": ">"}),
        (np.moveaxis(RGB_16, -1, 0), PLANAR),
        (np.moveaxis(RGB_16, -1, 0), PLANAR | TILED),
        (RGB_8[..., 0] > 99, {"photometric": "miniswhite", "rowsperstrip": 8}),
        (RGB_8[..., 0] / np.float32(255), TILED),
        (RGB_8[..., 0], TILED | {"colormap": np.tile(np.arange(256, dtype=np.uint16)[::-1] * 257, (3, 1))}),
        (RGB_8[..., [0, 1, 2, 0]], TILED | {"photometric": "rgb", "extrasamples": ["unassalpha"]}),
        (RGB_8[..., [0, 1, 2, 0]], {"photometric": "separated"}),
        (RGB_8, {"photometric": "cielab"}),
        *((RGB_16, TILED | {"extratags": [(ExifTags.Base.Orientation, "H", 1, value)]}) for value in range(2, 9)),
    ],
)
def test_open_image_tiff_regions_match_read_image(tmp_path, stored, options):
    tifffile.imwrite(tmp_path / "a.tif", stored, **options)
    assert_slices_equal(open_image(tmp_path / "a.tif"), read_image(tmp_path / "a.tif"))


def test_open_image_reads_png(tmp_path):
    Image.fromarray(RGB_8).save(tmp_path / "a.png")
    assert_slices_equal(open_image(tmp_path / "a.png"), RGB_8)


def test_open_image_suggests_tiled_tiff_for_png_over_max_pixels(tmp_path):
    Image.fromarray(RGB_8).save(tmp_path / "a.png")
    with pytest.raises(InputError, match=r"a\.png: .* by regions, so save it as a tiled TIFF.*sweep_tiled"):
        open_image(tmp_path / "a.png", max_pixels=100)


def test_open_image_reads_big_endian_grayscale_npy(tmp_path):
    np.save(tmp_path / "a.npy", RGB_16[..., 0].astype(">u2"))
    assert_slices_equal(open_image(tmp_path / "a.npy"), RGB_16[..., [0, 0, 0]])


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.zeros((3, 50, 70), np.uint8), "channels last"),
        (np.zeros((5, 5), np.int64), "int64"),
        (np.zeros(5, np.uint8), "height, width"),
        (np.array([[None]]), "Python objects"),
    ],
)
def test_open_image_rejects_npy_that_is_not_an_image(tmp_path, array, message):
    np.save(tmp_path / "a.npy", array)
    with pytest.raises(InputError, match=rf"a\.npy.*{message}"):
        open_image(tmp_path / "a.npy")


@pytest.fixture
def zarr_group_path(tmp_path):
    path = tmp_path / "a.zarr"
    pytest.importorskip("zarr").open_group(path).create_array("0", data=RGB_8, chunks=(16, 16, 3))
    return path


def test_open_image_reads_zarr_array(zarr_group_path):
    assert_slices_equal(open_image(zarr_group_path / "0"), RGB_8)


def test_open_image_rejects_zarr_group(zarr_group_path):
    with pytest.raises(InputError, match="a Zarr group"):
        open_image(zarr_group_path)


@pytest.fixture
def sparse_tiff_path(tmp_path):
    """A TIFF over the default `max_pixels`, in which only the first two tiles of the diagonal are stored."""
    path = tmp_path / "a.tif"
    tiles = (np.full((1024, 1024), 9, np.uint8) if index in (0, 21) else None for index in range(400))
    tifffile.imwrite(path, tiles, shape=(20_000, 20_000), dtype="u1", tile=(1024, 1024), compression="zlib")
    return path


def test_open_image_reads_sparse_tiff_that_read_image_rejects(sparse_tiff_path):
    with pytest.raises(InputError, match=r"jaxdet sweep.*--tile.*sweep_tiled.*open_image"):
        read_image(sparse_tiff_path)
    assert open_image(sparse_tiff_path)[1023:1025, 1023:1025, 0].tolist() == [[9, 0], [0, 9]]


def test_open_image_rejects_tiles_over_max_pixels(sparse_tiff_path):
    with pytest.raises(InputError, match="tiles or strips of 1024x1024"):
        open_image(sparse_tiff_path, max_pixels=1000)


@pytest.fixture
def damaged_tiff_path(tmp_path):
    """A TIFF whose tile at rows 16:32 and columns 32:64 cannot be decoded."""
    path = tmp_path / "a.tif"
    tifffile.imwrite(path, RGB_8, **TILED)
    with tifffile.TiffFile(path) as tiff, path.open("r+b") as file:
        file.seek(tiff.pages.first.dataoffsets[4])
        file.write(bytes(20))
    return path


def test_open_image_reads_intact_tiles_of_damaged_tiff(damaged_tiff_path):
    np.testing.assert_array_equal(open_image(damaged_tiff_path)[:16], RGB_8[:16])


def test_open_image_error_names_damaged_region(damaged_tiff_path):
    image = open_image(damaged_tiff_path)
    with pytest.raises(InputError, match=r"^cannot read rows 10:20, columns 30:40 of \S*a\.tif: "):
        image[10:20, 30:40]


def test_resized_view_error_names_region_of_underlying_file(damaged_tiff_path):
    view = resized_view(open_image(damaged_tiff_path), (5, 7))
    with pytest.raises(InputError, match=r"^cannot read rows 0:50, columns 0:70 of \S*a\.tif: "):
        view[:, :]


def test_open_image_detects_truncation_after_and_before_opening(tmp_path):
    path = tmp_path / "a.tif"
    tifffile.imwrite(path, RGB_8, **TILED)
    image = open_image(path)
    os.truncate(path, path.stat().st_size - 50)
    with pytest.raises(InputError, match="shorter"):
        image[49:, 69:]
    with pytest.raises(InputError, match=r"a\.tif: .*incomplete"):
        open_image(path)
