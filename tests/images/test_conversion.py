import imagecodecs
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import ExifTags, Image

import jaxdet
from jaxdet.drawing.image_files import as_rgb_uint8
from jaxdet.images.conversion import as_pixels
from jaxdet.images.pixels import as_floats

IMAGE = np.random.default_rng(0).integers(0, 256, (10, 12, 3), np.uint8)


def convert_to_levels(image, **options):
    return 255 * as_floats(as_pixels(image, "the image", **options))


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [("P", "png"), ("P", "gif"), ("CMYK", "jpg"), ("LA", "png"), ("1", "png"), ("LAB", "tif"), ("YCbCr", "jpg")],
)
def test_as_pixels_converts_pillow_image_like_its_file(tmp_path, mode, suffix):
    path = tmp_path / f"image.{suffix}"
    Image.fromarray(IMAGE).convert(mode).save(path)
    with Image.open(path) as image:
        np.testing.assert_array_equal(as_pixels(image, "the image"), jaxdet.read_image(path))


@pytest.mark.parametrize("mode", ["HSV", "YCbCr", "RGBX", "RGBa"])
def test_as_pixels_converts_pillow_modes_that_exist_only_in_memory(mode):
    image = Image.fromarray(IMAGE).convert("RGBA" if mode == "RGBa" else "RGB").convert(mode)
    np.testing.assert_allclose(convert_to_levels(image), IMAGE, atol=8)


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
@pytest.mark.parametrize("orientation", [3, 6])
def test_as_pixels_applies_orientation_of_pillow_image_once(tmp_path, suffix, orientation):
    path = tmp_path / f"image.{suffix}"
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(IMAGE).save(path, exif=exif)
    with Image.open(path) as image:
        for source in (image, image, image.copy(), image.convert("RGB")):
            np.testing.assert_array_equal(as_pixels(source, "the image"), jaxdet.read_image(path))


def test_as_pixels_keeps_low_bytes_of_16_bit_color_file_opened_by_pillow(tmp_path):
    path = tmp_path / "image.png"
    path.write_bytes(imagecodecs.png_encode(IMAGE * np.uint16(16)))
    with Image.open(path) as image:
        np.testing.assert_allclose(convert_to_levels(image), IMAGE, atol=1)


def test_as_pixels_reads_lazy_image(tmp_path):
    np.save(tmp_path / "image.npy", IMAGE)
    np.testing.assert_array_equal(as_pixels(jaxdet.open_image(tmp_path / "image.npy"), "the image"), IMAGE)


@pytest.mark.parametrize("bit_depth", [8, 10, 12, 14, 16])
@pytest.mark.parametrize("dtype", ["uint16", ">u2", "uint32", "uint64"])
def test_as_pixels_infers_bit_depth_of_wide_integers(bit_depth, dtype):
    image = (IMAGE.astype(int) << (bit_depth - 8)).astype(dtype)
    np.testing.assert_allclose(convert_to_levels(image), IMAGE, atol=1)


def test_as_pixels_accepts_jax_array():
    np.testing.assert_allclose(convert_to_levels(jnp.asarray(IMAGE * np.uint16(16))), IMAGE, atol=1)


def test_as_pixels_does_not_scale_its_result_again():
    pixels = as_pixels(IMAGE.astype(np.uint16), "the image", white_level=4095)
    np.testing.assert_array_equal(as_pixels(pixels[:5], "the image", white_level=4095), pixels[:5])


@pytest.mark.parametrize(
    "image", [IMAGE * np.uint16(16), Image.fromarray(IMAGE).convert("CMYK")], ids=["12-bit", "CMYK"]
)
def test_drawing_shows_converted_image(image):
    np.testing.assert_allclose(as_rgb_uint8(image).astype(int), IMAGE, atol=1)


def test_selective_search_and_from_arrays_convert_palette_image():
    image = Image.fromarray(IMAGE.repeat(4, axis=0).repeat(4, axis=1)).convert("P")
    expected = np.asarray(image.convert("RGB"))
    np.testing.assert_array_equal(jaxdet.selective_search(image, "single"), jaxdet.selective_search(expected, "single"))
    np.testing.assert_array_equal(jaxdet.Dataset.from_arrays([image], [[]], [[]], ["a"])[0].read_image(), expected)
