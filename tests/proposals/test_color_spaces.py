import numpy as np
import pytest
import skimage
from PIL import Image

from jaxdet.proposals.color_spaces import as_rgb_planes, convert_to_hsv, convert_to_lab, convert_to_rgi, smooth_planes

IMAGE = np.random.default_rng(0).integers(0, 256, (30, 40, 3), np.uint8)
IMAGE[0, :3] = [(0, 0, 0), (255, 255, 255), (3, 5, 5)]
RGB = as_rgb_planes(IMAGE, 10_000)


def test_convert_to_hsv_matches_scikit_image():
    expected = skimage.color.rgb2hsv(IMAGE) * 255
    np.testing.assert_allclose(convert_to_hsv(RGB).transpose(1, 2, 0), expected, atol=0.01)


def test_convert_to_lab_matches_scikit_image():
    expected = skimage.color.rgb2lab(IMAGE) * (2.55, 1, 1) + (0, 128, 128)
    np.testing.assert_allclose(convert_to_lab(RGB).transpose(1, 2, 0), expected, atol=0.05)


def test_convert_to_rgi_gives_neutral_chromaticity_for_black():
    rgb = np.float32([[0, 0, 0], [100, 50, 100]]).T[:, None]
    np.testing.assert_allclose(convert_to_rgi(rgb)[:, 0].T, [[85, 85, 0], [102, 51, 70.65]], atol=0.01)


def test_smooth_planes_matches_scikit_image():
    expected = skimage.filters.gaussian(RGB, 0.8, mode="reflect", truncate=2.5, channel_axis=0, preserve_range=True)
    np.testing.assert_allclose(smooth_planes(RGB), expected, atol=0.001)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_as_rgb_planes_downscales_without_seams_between_strips(dtype):
    gray = np.random.default_rng(0).integers(0, 256, (900, 1200), np.uint8)
    expected = Image.fromarray(gray.astype(np.float32)).resize((400, 300), Image.Resampling.BILINEAR)
    image = np.dstack([gray] * 3).astype(dtype) * (np.iinfo(dtype).max // 255)
    actual = as_rgb_planes(image, 120_100)
    np.testing.assert_allclose(actual, [np.asarray(expected)] * 3, atol=0.001)
