import jax
import jax.numpy as jnp
import numpy as np

from jaxdet.detectors.components.crops import extract_crops
from tests.support.synthetic_data import make_tiny_detector


def test_score_windows_matches_classifying_training_crops():
    detector = make_tiny_detector("sliding-window", window_sizes=(18, 30), aspect_ratios=(0.5, 2))

    @jax.jit
    def score_every_seventh_window(detector, image):
        windows, sweep_logits, valid = detector.score_windows(image, jnp.array([64.0, 96.0]))
        crop_logits = detector.classify(extract_crops(image, windows[::7], detector.settings))
        return sweep_logits[::7], crop_logits, valid[::7]

    vertical_ramp, horizontal_ramp = np.mgrid[0:1:64j, 0:1:96j]
    image = np.dstack([vertical_ramp, horizontal_ramp, np.full((64, 96), 0.5)]).astype(np.float32)
    sweep_logits, crop_logits, valid = jax.device_get(score_every_seventh_window(detector, image))
    assert valid.sum() > 50
    assert np.abs(sweep_logits - crop_logits)[valid].mean() < 0.05 * crop_logits[valid].std(axis=0).mean()
