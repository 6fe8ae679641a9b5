import jax
import jax.numpy as jnp
import numpy as np

import jaxdet
from tests.support.classifier_files import write_red_classifier


def test_bfloat16_classifier_is_close_to_float32_when_compiled_as_one_program(tmp_path):
    """XLA in jax 0.12.1 returned NaN for these programs on a CPU with AVX-512."""
    directory = write_red_classifier(tmp_path)
    image = np.random.default_rng(0).integers(0, 256, (32, 40, 3), np.uint8)
    crops = np.stack([image[:, :32], image[:, 8:]])
    classify = jax.jit(lambda crop, classifier: classifier(crop))
    expected = classify(crops, jaxdet.load_classifier(directory))

    classifier = jaxdet.load_classifier(directory, dtype=jnp.bfloat16)
    np.testing.assert_allclose(classify(crops, classifier), expected, atol=0.2)
    np.testing.assert_allclose(jaxdet.sweep_crops(classifier, window=32, stride=8)(image)[0], expected, atol=0.2)
