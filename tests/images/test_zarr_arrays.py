import numpy as np
import pytest

from jaxdet import InputError, open_image

zarr = pytest.importorskip("zarr")

RGB_8 = np.random.default_rng(0).integers(0, 256, (20, 30, 3), np.uint8)
PLANES = np.moveaxis(RGB_8, -1, 0)


def write_ome_zarr(path, pixels, axes, zarr_format=3):
    multiscale = {"datasets": [{"path": "s0"}]}
    if axes:
        multiscale["axes"] = [{"name": axis} for axis in axes]
    metadata = {"multiscales": [multiscale]}
    attributes = {"ome": metadata} if zarr_format == 3 else metadata
    zarr.open_group(path, zarr_format=zarr_format, attributes=attributes).create_array("s0", data=pixels)


@pytest.mark.parametrize("member", ["", "s0"])
@pytest.mark.parametrize(
    ("stored", "axes", "zarr_format", "expected"),
    [
        (PLANES, "cyx", 3, RGB_8),
        (PLANES[None, :, None], "tczyx", 2, RGB_8),
        (PLANES[None, :, None], None, 2, RGB_8),
        (PLANES[:1], "zyx", 3, RGB_8[..., [0, 0, 0]]),
    ],
)
def test_open_image_reads_ome_zarr_by_axes(tmp_path, stored, axes, zarr_format, expected, member):
    write_ome_zarr(tmp_path, stored, axes, zarr_format)
    image = open_image(tmp_path / member)
    assert image.shape == expected.shape
    np.testing.assert_array_equal(image[3:9, 5:], expected[3:9, 5:])


@pytest.mark.parametrize(
    ("stored", "axes", "message"), [(PLANES, "zyx", "3 planes along z"), (PLANES[:2], "cyx", "2 bands or channels")]
)
def test_open_image_rejects_ome_zarr_stack_or_channel_count(tmp_path, stored, axes, message):
    write_ome_zarr(tmp_path, stored, axes)
    with pytest.raises(InputError, match=f"{message}.*zarr, choose"):
        open_image(tmp_path / "s0")


def test_open_image_reads_first_image_of_bioformats2raw_store(tmp_path):
    zarr.open_group(tmp_path, attributes={"ome": {"bioformats2raw.layout": 3}})
    write_ome_zarr(tmp_path / "0", PLANES, "cyx")
    np.testing.assert_array_equal(open_image(tmp_path)[:, :], RGB_8)


@pytest.mark.parametrize("dimension_names", [None, ("band", "y", "x")])
def test_open_image_reads_zarr_array_with_channels_first(tmp_path, dimension_names):
    zarr.create_array(tmp_path, data=PLANES, dimension_names=dimension_names)
    np.testing.assert_array_equal(open_image(tmp_path)[:, :], RGB_8)
