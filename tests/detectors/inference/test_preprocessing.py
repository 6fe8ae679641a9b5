import chex
import numpy as np
import pytest

from jaxdet.detectors.inference.preprocessing import get_bucket_shape, get_resized_shape
from jaxdet.images.resizing import resize_image


@pytest.mark.parametrize("image_size", [64, 300])
def test_seven_buckets_contain_all_resized_shapes(image_size):
    image_shapes = [*np.random.default_rng(0).integers(20, 3000, (28, 2)).tolist(), (1, 5000), (1, 1)]
    resized_shapes = [get_resized_shape(shape, image_size) for shape in image_shapes]
    bucket_shapes = [get_bucket_shape(shape, image_size) for shape in resized_shapes]
    assert (np.array(resized_shapes) <= bucket_shapes).all()
    assert len(set(bucket_shapes)) <= 7


def test_resize_image_preserves_16_bit_precision():
    levels = np.uint16([0, 447, 4095, 65535])
    image = np.tile(levels.repeat(8)[None, :, None], (8, 1, 3))
    resized_levels = resize_image(image, (4, 16))[0, 1::4, 0] * 65535
    chex.assert_trees_all_close(resized_levels, np.float32(levels), atol=0.1)
