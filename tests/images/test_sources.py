import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxdet import InputError, window_boxes
from jaxdet.images.sources import ImageSource, RegionMask

IMAGE = np.random.default_rng(0).random((61, 83, 3), np.float32)
REGION = np.s_[24:60, 0:36]


class MinimalArray:
    """An array that has only a shape and slicing."""

    shape = IMAGE.shape

    def __init__(self, read_region):
        self.read_region = read_region

    def __getitem__(self, region):
        return self.read_region(region)


@pytest.mark.parametrize(
    "array",
    [IMAGE, IMAGE.astype(">f4"), MinimalArray(IMAGE.__getitem__)],
    ids=["numpy", "big-endian", "without-dtype"],
)
def test_image_source_reads_region_in_native_dtype(array):
    source = ImageSource(array)
    assert source.shape == IMAGE.shape
    assert source.dtype == np.float32
    np.testing.assert_array_equal(source.read(REGION), IMAGE[REGION], strict=True)


def test_image_source_converts_jax_array_to_numpy():
    source = ImageSource(jnp.asarray(IMAGE))
    assert isinstance(source.array, np.ndarray)
    np.testing.assert_array_equal(source.read(REGION), IMAGE[REGION])


def test_image_source_error_names_region_and_cause():
    def raise_io_error(region):
        raise OSError("bad sector")

    with pytest.raises(InputError, match=r"rows 24:60, columns 0:36 of the image: OSError: bad sector"):
        ImageSource(MinimalArray(raise_io_error)).read(REGION)


def test_image_source_rejects_region_of_wrong_shape():
    with pytest.raises(InputError, match=r"rows 24:60, columns 0:36 .* shape \(26, 36, 3\)"):
        ImageSource(MinimalArray(IMAGE[:50].__getitem__)).read(REGION)


@pytest.mark.parametrize(
    ("array", "message"),
    [
        ("slide.tif", "open_image"),
        (Path("slide.tif"), "open_image"),
        ([[1]], "sliceable"),
        (IMAGE[None], "height, width, channels"),
        (IMAGE[:0], "height, width, channels"),
    ],
)
def test_image_source_rejects_invalid_array(array, message):
    with pytest.raises(InputError, match=message):
        ImageSource(array)


def test_image_source_rejects_tracer():
    with pytest.raises(InputError, match="use sweep"):
        jax.jit(ImageSource)(IMAGE)


@pytest.mark.parametrize("resolution", [(61, 83), (7, 5), (200, 100)])
@pytest.mark.parametrize("first_window", [0, 1])
def test_region_mask_selects_windows_that_overlap_nonzero_cell(resolution, first_window):
    cell = np.array([resolution[0] // 7, resolution[1] // 5])
    mask = np.zeros(resolution, np.uint8)
    mask[*cell] = 255
    cell_top_left = (cell * IMAGE.shape[:2] / resolution)[::-1]
    cell_bottom_right = ((cell + 1) * IMAGE.shape[:2] / resolution)[::-1]
    boxes = np.asarray(window_boxes(IMAGE.shape, window=(16, 12), stride=4), int)[first_window:, first_window:]
    expected = ((boxes[..., :2] < cell_bottom_right) & (boxes[..., 2:] > cell_top_left)).all(axis=-1)
    actual = RegionMask(mask, IMAGE.shape).find_overlapping_windows(boxes[:, 0, 1], boxes[0, :, 0], (16, 12))
    assert expected.any()
    np.testing.assert_array_equal(actual, expected)


def test_region_mask_rejects_array_with_channels():
    with pytest.raises(InputError, match=r"mask must be \[height, width\]"):
        RegionMask(IMAGE, IMAGE.shape)


def test_sources_module_imports_no_image_library():
    code = "import sys, jaxdet.images.sources; assert not {'PIL', 'tifffile', 'imagecodecs'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", code], check=True)
