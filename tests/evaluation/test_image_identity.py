import io
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from jaxdet.evaluation.image_identity import compute_signature, find_recorded_images, group_image_copies
from tests.support.synthetic_data import make_shapes_dataset

IMAGES = [example.pixels for example in make_shapes_dataset(6)]


def make_examples(images):
    return [SimpleNamespace(name=str(index), image=image, boxes=[[0, 0, 9, 9]]) for index, image in enumerate(images)]


def find_originals(images):
    originals = make_examples(IMAGES)
    names = [example.name for example in originals]
    return find_recorded_images(make_examples(images), names, [0] * len(names), list(map(compute_signature, originals)))


def compress_image(image):
    buffer = io.BytesIO()
    Image.fromarray(image).save(buffer, "JPEG", quality=60)
    return np.asarray(Image.open(buffer))


@pytest.mark.parametrize(
    "convert",
    [compress_image, lambda image: image.repeat(3, axis=0).repeat(3, axis=1), lambda image: image * np.uint16(16)],
    ids=["compressed", "resized", "12-bit"],
)
def test_find_recorded_images_finds_converted_images(convert):
    assert find_originals(map(convert, IMAGES)) == list(range(len(IMAGES)))


def test_find_recorded_images_rejects_other_images_with_same_names():
    assert find_originals(IMAGES[::-1]) == []


def test_compute_signature_is_stable_across_releases():
    image = np.arange(108, dtype=np.uint8).reshape(6, 6, 3)
    assert compute_signature(SimpleNamespace(image=image)).hex() == "40a6070c171e0be3e1425cf31cedb1e5"


def test_group_image_copies_distinguishes_12_bit_images_with_same_boxes():
    examples = make_examples(image * np.uint16(16) for image in IMAGES)
    assert group_image_copies(examples).tolist() == list(range(len(IMAGES)))
