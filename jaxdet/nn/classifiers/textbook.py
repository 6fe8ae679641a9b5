"""The small network that textbooks use to introduce convolutional sliding windows."""

import jax
from flax import nnx
from jax.typing import ArrayLike

from jaxdet.errors import InputError
from jaxdet.nn.classifiers.base import scale_pixels


class TextbookNet(nnx.Module):
    """An untrained network: 16 5x5 filters, a 2x2 max pool, two dense layers of width 400, and a four-class softmax.

    Maps `[..., 14, 14, 3]` unsigned integers or floats in [0, 1] to `[..., 4]` probabilities.

    Example:
        >>> import numpy as np
        >>> TextbookNet(rngs=nnx.Rngs(0))(np.zeros((14, 14, 3), np.uint8)).tolist()
        [0.25, 0.25, 0.25, 0.25]
    """

    classes = ("pedestrian", "car", "motorcycle", "background")
    window = (14, 14)

    def __init__(self, *, rngs: nnx.Rngs) -> None:
        self.conv = nnx.Conv(3, 16, (5, 5), padding="VALID", rngs=rngs)
        self.dense1 = nnx.Linear(5 * 5 * 16, 400, rngs=rngs)
        self.dense2 = nnx.Linear(400, 400, rngs=rngs)
        self.output = nnx.Linear(400, len(self.classes), rngs=rngs)

    def __call__(self, crop: ArrayLike) -> jax.Array:
        x = scale_pixels(crop)
        if x.shape[-3:-1] != self.window:
            raise InputError(
                f"TextbookNet requires 14x14 crops, not {x.shape[-3]}x{x.shape[-2]}; "
                "for larger images, use jaxdet.sweep or jaxdet.convolutionalize"
            )
        x = nnx.relu(self.conv(x.astype(self.conv.kernel.dtype)))
        x = nnx.max_pool(x, (2, 2), strides=(2, 2))
        x = x.reshape(*x.shape[:-3], 5 * 5 * 16)
        x = nnx.relu(self.dense1(x))
        x = nnx.relu(self.dense2(x))
        return nnx.softmax(self.output(x))
