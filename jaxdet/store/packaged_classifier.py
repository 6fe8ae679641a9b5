"""The crop classifier that ships with the packaged model: one dense layer on the model's backbone."""

import jax
import safetensors.numpy
from flax import nnx

from jaxdet.detectors import Detector
from jaxdet.nn import Classifier
from jaxdet.store.detectors import PACKAGED_MODEL_DIRECTORY

_HEAD_PATH = PACKAGED_MODEL_DIRECTORY / "window_head.safetensors"
_WINDOW = (128, 128)


class MeanHead(nnx.Module):
    """Global average pooling followed by one dense layer."""

    def __init__(self, kernel: jax.Array, bias: jax.Array) -> None:
        self.kernel = nnx.Param(kernel)
        self.bias = nnx.Param(bias)

    def __call__(self, x: jax.Array) -> jax.Array:
        return x.mean((-3, -2)) @ self.kernel[...] + self.bias[...]


def load_packaged_classifier(detector: Detector) -> Classifier:
    """Returns a classifier of 128x128 crops. Its classes are the 20 VOC classes followed by "background".

    Args:
        detector: The packaged model, as returned by `load_detector()`.
    """
    head_weights = jax.device_put(safetensors.numpy.load_file(_HEAD_PATH))
    trunk = detector.backbone.trunk  # type: ignore[attr-defined]
    classifier = Classifier(trunk, MeanHead(**head_weights), (*detector.classes, "background"))
    classifier.window = _WINDOW
    return classifier
