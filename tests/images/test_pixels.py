"""Every package that takes an image accepts and rejects the same arrays."""

import jax.numpy as jnp
import numpy as np
import pytest

from jaxdet import Dataset, InputError
from jaxdet.drawing.image_files import as_rgb_uint8
from jaxdet.images.conversion import as_pixels
from jaxdet.images.pixels import as_floats
from jaxdet.proposals.color_spaces import as_rgb_planes

MASK = np.eye(5, 6, dtype=bool)
# Each function returns `[H, W, 3]` values from 0 to 255.
CONVERTERS = {
    "data": lambda image: 255 * as_floats(Dataset.from_arrays([image], [[]], [[]], ["a"])[0].read_image()),
    "drawing": as_rgb_uint8,
    "proposals": lambda image: as_rgb_planes(as_pixels(image, "image"), 100).transpose(1, 2, 0),
}
EQUIVALENT_IMAGES = {
    "bool": MASK,
    "uint8": MASK * np.uint8(2**8 - 1),
    "uint16": MASK * np.uint16(2**16 - 1),
    "uint32": MASK * np.uint32(2**32 - 1),
    "big-endian": (MASK * np.uint16(2**16 - 1)).astype(">u2"),
    "bfloat16": MASK.astype(jnp.bfloat16),
    "gray-and-alpha": np.float32(np.dstack([0 * MASK, ~MASK])),
}
INVALID_IMAGES_BY_MESSAGE = {
    "from 0 to 255": 255.0 * MASK,
    "nan": np.nan * MASK,
    "int32": np.int32(MASK),
    "complex": 1j * MASK,
    "channels last": np.stack([MASK] * 3),
}


@pytest.mark.parametrize("package", CONVERTERS)
@pytest.mark.parametrize("image_name", EQUIVALENT_IMAGES)
def test_validate_image_gives_same_pixels_for_every_dtype(package, image_name):
    actual = CONVERTERS[package](EQUIVALENT_IMAGES[image_name])
    np.testing.assert_allclose(actual, 255 * np.dstack([MASK] * 3), atol=1e-3)


@pytest.mark.parametrize("package", CONVERTERS)
@pytest.mark.parametrize("message", INVALID_IMAGES_BY_MESSAGE)
def test_validate_image_rejects_invalid_array(package, message):
    with pytest.raises(InputError, match=message):
        CONVERTERS[package](INVALID_IMAGES_BY_MESSAGE[message])
