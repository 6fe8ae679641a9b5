"""The white level of 16-bit images, from files through training and saved models to detections and drawings."""

import json
from contextlib import closing
from types import SimpleNamespace

import chex
import numpy as np
import pytest
import tifffile
from flax import nnx

import jaxdet
from jaxdet.detectors.inference.preprocessing import preprocess_image
from jaxdet.drawing.image_files import as_rgb_uint8
from jaxdet.training import make_batches, settings_for
from jaxdet.training.arguments import RunConfig
from jaxdet.training.initialization import create_initial_detector
from jaxdet.training.pipeline.split import split_dataset
from tests.support.saved_models import SAVED_MODELS_DIRECTORY
from tests.support.synthetic_data import make_shapes_dataset, make_tiny_detector

FORMAT_1_DIRECTORY = SAVED_MODELS_DIRECTORY / "format-1" / "overfeat"
DARK_FRAME = np.full((64, 96, 3), 200, np.uint16)


def make_constant_dataset(*values):
    images = [np.full((64, 96), value, np.uint16) for value in values]
    return jaxdet.Dataset.from_arrays(images, [[[8, 8, 32, 32]]] * len(values), [[0]] * len(values), ["red", "blue"])


def make_abstract_detector(**settings):
    return nnx.eval_shape(lambda: make_tiny_detector("overfeat", **settings))


def get_input_value(detector, image):
    return preprocess_image(detector, image).pixels[0, 0, 0]


@pytest.fixture
def declared_path(tmp_path):
    """A dark frame in a file that declares 12 bits."""
    path = tmp_path / "frame.tif"
    tifffile.imwrite(path, DARK_FRAME, extratags=[("MaxSampleValue", "H", 1, 4095)])
    return path


@pytest.mark.parametrize("read", [jaxdet.read_image, jaxdet.open_image, lambda path: jaxdet.open_image(path)[:, :]])
def test_declared_white_level_reaches_detector_and_drawing(declared_path, read):
    image = read(declared_path)
    np.testing.assert_array_equal(image[:, :], DARK_FRAME)
    assert get_input_value(make_abstract_detector(), image) == pytest.approx(200 / 4095, rel=1e-3)
    assert as_rgb_uint8(image).max() == 12


def test_dark_float_file_is_not_brightened(tmp_path):
    tifffile.imwrite(tmp_path / "frame.tif", np.full((64, 96), 0.01, np.float32))
    value = get_input_value(make_abstract_detector(), jaxdet.read_image(tmp_path / "frame.tif"))
    assert value == pytest.approx(0.01, rel=1e-2)


def test_model_without_stored_white_level_divides_by_65535_after_any_save(tmp_path, declared_path):
    jaxdet.save_detector(jaxdet.load_detector(FORMAT_1_DIRECTORY), tmp_path / "copy")
    for directory in (FORMAT_1_DIRECTORY, tmp_path / "copy"):
        with pytest.warns(jaxdet.DataWarning, match="12 bits.*white_level=auto"):
            value = get_input_value(jaxdet.load_detector(directory), jaxdet.read_image(declared_path))
        assert value == np.float32(200) / 65535


def test_model_without_stored_white_level_warns_once_and_only_about_fewer_bits():
    detector = jaxdet.load_detector(FORMAT_1_DIRECTORY)
    preprocess_image(detector, DARK_FRAME.astype(np.uint8))
    preprocess_image(detector, DARK_FRAME * 257)
    with pytest.warns(jaxdet.DataWarning, match="10 bits"):
        preprocess_image(detector, DARK_FRAME * 4)
    preprocess_image(detector, DARK_FRAME * 4)


def test_detect_tiled_warns_about_bit_depth_of_entire_image():
    empty = jaxdet.Detections(np.zeros((0, 4)), np.zeros(0), np.zeros(0, int))
    settings = jaxdet.load_detector(FORMAT_1_DIRECTORY).settings
    detector = SimpleNamespace(settings=settings, detect_many=lambda tiles, threshold: (empty for _ in tiles))
    image = DARK_FRAME.copy()
    image[-1, -1] = 60000
    jaxdet.detect_tiled(detector, image, tile=32)
    image[-1, -1] = 4000
    with pytest.warns(jaxdet.DataWarning, match="12 bits"):
        jaxdet.detect_tiled(detector, image, tile=32)


def test_white_level_override_gives_boxes_of_8_bit_copy_and_is_saved(tmp_path):
    jaxdet.save_detector(jaxdet.load_detector(FORMAT_1_DIRECTORY, white_level=4080), tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["preprocessing"]["white_level"] == 4080
    detector = jaxdet.load_detector(tmp_path)
    image = make_shapes_dataset(1)[0].pixels
    chex.assert_trees_all_close(detector.detect(image * np.uint16(16)), detector.detect(image), atol=1e-3)


def test_packaged_model_infers_white_level():
    assert jaxdet.load_detector().settings.white_level == "auto"


def test_make_batches_applies_one_white_level_to_all_images():
    dataset = make_constant_dataset(200, 4000)
    with closing(make_batches(dataset, make_abstract_detector(), batch_size=2, augment=False)) as batches:
        values = next(batches).images[:, 0, 0, 0]
    np.testing.assert_allclose(sorted(values), [200 / 4095, 4000 / 4095], rtol=1e-3)


def test_settings_for_derives_white_level_from_16_bit_images_only():
    assert settings_for(make_constant_dataset(200, 60000))["white_level"] == 65535
    assert settings_for(make_shapes_dataset())["white_level"] == "auto"


@pytest.mark.parametrize(
    ("initial", "overrides", "expected"),
    [
        ("auto", {}, 4095),
        (1023, {}, 4095),
        (65535, {}, 65535),
        ("dtype", {}, "dtype"),
        ("dtype", {"white_level": 9}, 9),
    ],
)
def test_fine_tuning_only_raises_white_level_unless_overridden(initial, overrides, expected):
    source = make_abstract_detector(white_level=initial)
    config = RunConfig.from_arguments(source, None, overrides, None, ())
    split = split_dataset(make_constant_dataset(200, 4000), False)
    assert create_initial_detector(source, None, config, split, None, None).settings.white_level == expected
    assert source.settings.white_level == initial
