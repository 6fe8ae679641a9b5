import subprocess
import sys

import jax
import numpy as np
import pytest
import skimage

import jaxdet
from jaxdet.detectors.inference.export import resize_like_pillow, resize_like_torchvision
from jaxdet.images.resizing import resize_image, resize_without_antialiasing
from tests.support.saved_models import SAVED_MODELS_DIRECTORY
from tests.support.synthetic_data import make_shapes_dataset, make_tiny_detector

RESIZED_SHAPES = [(300, 451), (150, 225), (401, 611), (31, 47)]
SCRIPT_WITHOUT_JAXDET = """
import sys, pathlib, jax, numpy as np
sys.modules["jaxdet"] = sys.modules["flax"] = None
program = jax.export.deserialize(bytearray(pathlib.Path("detector.bin").read_bytes()))
np.savez("predictions.npz", **program.call(np.load("image.npy")))
"""


def test_exported_program_matches_detect_without_jaxdet(tmp_path):
    detector = jaxdet.load_detector(SAVED_MODELS_DIRECTORY / "format-1" / "overfeat")
    image = resize_image(make_shapes_dataset()[0].pixels, (203, 270))
    program = jaxdet.export_detector(detector, image.shape[:2], platforms=["cpu", "cuda"])
    (tmp_path / "detector.bin").write_bytes(program.serialize())
    np.save(tmp_path / "image.npy", image)

    subprocess.run([sys.executable, "-c", SCRIPT_WITHOUT_JAXDET], cwd=tmp_path, check=True)

    expected = detector.detect(image)
    assert len(expected.labels) == 2
    with np.load(tmp_path / "predictions.npz") as actual:
        selected = actual["valid"] & (actual["scores"] >= 0.5)
        np.testing.assert_array_equal(actual["labels"][selected], expected.labels)
        np.testing.assert_allclose(actual["boxes"][selected], expected.boxes, atol=0.05)
        np.testing.assert_allclose(actual["scores"][selected], expected.scores, atol=1e-3)


@pytest.mark.parametrize("shape", RESIZED_SHAPES)
def test_resize_like_pillow_matches_host_resizing(shape):
    image = skimage.data.chelsea()
    actual = np.asarray(jax.jit(resize_like_pillow, static_argnums=(1, 2))(image, *shape))
    errors = np.abs(actual - resize_image(image, shape))
    assert errors.max() <= 1
    assert errors.mean() < 0.05


@pytest.mark.parametrize("shape", RESIZED_SHAPES)
def test_resize_like_torchvision_matches_host_resizing(shape):
    image = skimage.data.chelsea()
    actual = np.asarray(jax.jit(resize_like_torchvision, static_argnums=(1, 2))(image, *shape))
    np.testing.assert_allclose(actual / 255, resize_without_antialiasing(image, shape), atol=1e-4)


@pytest.mark.parametrize(("size", "message"), [((64, 96), "selective search"), ((4, 4, 3), "size"), (0, "size")])
def test_export_detector_rejects_host_proposals_and_invalid_size(size, message):
    with pytest.raises(jaxdet.InputError, match=message):
        jaxdet.export_detector(make_tiny_detector("fast-rcnn"), size)
