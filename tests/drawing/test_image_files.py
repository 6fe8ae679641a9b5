import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image

from jaxdet import InputError
from jaxdet.drawing import save_picture

GRAY = np.uint8([[0, 51, 255]])


@pytest.mark.parametrize(
    "image",
    [
        GRAY,
        np.dstack([0 * GRAY] * 3 + [255 - GRAY]),
        GRAY[..., None],
        np.dstack([GRAY] * 3),
        GRAY * np.uint16(257),
        GRAY / 255,
        jnp.bfloat16(GRAY / 255),
    ],
)
def test_save_picture_converts_any_layout_and_dtype_to_rgb(tmp_path, image):
    save_picture(tmp_path / "a.png", image)
    with Image.open(tmp_path / "a.png") as saved:
        np.testing.assert_array_equal(saved, np.dstack([GRAY] * 3))


@pytest.mark.parametrize(("name", "expected_format"), [("a.JPG", "JPEG"), ("a.webp", "WEBP"), ("a.tif", "TIFF")])
def test_save_picture_selects_format_by_suffix(tmp_path, name, expected_format):
    save_picture(tmp_path / name, GRAY)
    with Image.open(tmp_path / name) as saved:
        assert saved.format == expected_format


@pytest.mark.parametrize(
    ("name", "image", "message"),
    [
        ("a.txt", GRAY, r"\.png"),
        ("a.h5", GRAY, r"\.png"),
        ("a.png", np.zeros((3, 8, 8)), "shape"),
        ("a.png", GRAY.astype(int), "unsigned"),
        ("a.jpg", np.zeros((1, 70_000), np.uint8), "65,500 pixels"),
    ],
)
def test_save_picture_rejects_invalid_input_without_writing(tmp_path, name, image, message):
    with pytest.raises(InputError, match=message):
        save_picture(tmp_path / name, image)
    assert not list(tmp_path.iterdir())
