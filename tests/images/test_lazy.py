import numpy as np
import pytest
from PIL import Image

from jaxdet import InputError
from jaxdet.data import resized_view
from jaxdet.images import lazy

RGB_8 = np.random.default_rng(0).integers(0, 256, (50, 70, 3), np.uint8)
RGB_16 = RGB_8 * np.uint16(251)


def test_lazy_image_rejects_implicit_conversion_to_array():
    with pytest.raises(InputError, match="sweep_tiled"):
        np.asarray(resized_view(RGB_8, (5, 7)))


def test_lazy_image_rejects_strided_slice():
    with pytest.raises(InputError, match="by regions"):
        resized_view(RGB_8, (5, 7))[::2]


@pytest.mark.parametrize("shape", [(50, 70), (7, 11), (31, 70), (120, 171)])
@pytest.mark.parametrize(
    ("pixels", "output_max_value", "tolerance"), [(RGB_8, 255, 1.01 / 255), (RGB_16, 1, 1e-5)], ids=["uint8", "uint16"]
)
def test_resized_view_matches_pillow_across_blocks(monkeypatch, shape, pixels, output_max_value, tolerance):
    monkeypatch.setattr(lazy, "_MAX_READ_LENGTH", 16)
    planes = np.moveaxis(np.float32(pixels / np.iinfo(pixels.dtype).max), -1, 0)
    expected = np.dstack([Image.fromarray(plane).resize(shape[::-1], Image.Resampling.BILINEAR) for plane in planes])
    expected = np.pad(expected, [(0, max(40 - shape[0], 0)), (0, 0), (0, 0)], mode="edge")
    view = resized_view(pixels, shape, least=(40, 1))
    assert view.shape == expected.shape
    for key in np.s_[:, :], np.s_[35:40, 3:9]:
        np.testing.assert_allclose(view[key] / output_max_value, expected[key], atol=tolerance)
