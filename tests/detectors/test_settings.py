import numpy as np
import pytest

from jaxdet import InputError
from jaxdet.detectors import METHODS, Census, FasterRCNN


def test_settings_accept_lists_arrays_and_scalars():
    settings = FasterRCNN.Settings(anchor_sizes=np.array([8, 16]), aspect_ratios=1, strides=[8], hidden=np.int64(4))
    assert settings == FasterRCNN.Settings(anchor_sizes=(8.0, 16.0), aspect_ratios=(1.0,), strides=(8,), hidden=4)


@pytest.mark.parametrize("method", ["sliding-window", "overfeat"])
def test_settings_reject_excessive_window_count(method):
    with pytest.raises(InputError, match="increase the smallest window size"):
        METHODS[method].Settings(window_sizes=(0.5, 64))


def test_derived_settings_suit_many_tiny_objects():
    origins = np.random.default_rng(0).uniform(0, 700, (150, 2))
    boxes = np.hstack([origins, origins + np.array([6, 12])])
    statistics = Census.of([(800, 1000)], [boxes], [np.zeros(150, int)])
    settings = FasterRCNN.Settings.of(statistics, hidden=7)
    assert (settings.image_size, settings.strides, settings.hidden) == (1536, (8,), 7)
    assert (settings.anchor_sizes, settings.aspect_ratios) == ((16,), (2,))
    assert min(settings.max_detections, settings.proposals, settings.regions) > 150


@pytest.mark.parametrize("method", METHODS)
def test_derived_settings_have_capacity_for_thousands_of_objects(method):
    statistics = Census.of([(2000, 2000)], [np.tile([0, 0, 9, 9], (3000, 1))], [np.zeros(3000, int)])
    overrides = {"strides": 8} if "fast" in method else {}  # a scalar must be normalized before `fitted` reads it
    assert METHODS[method].Settings.of(statistics, **overrides).max_detections >= 3000


@pytest.mark.parametrize("method", METHODS)
def test_derived_settings_stay_within_capacity_limit(method):
    statistics = Census(np.full((1, 2), 9.0), np.ones(1), most=10**6, image_size=512)
    assert METHODS[method].Settings.of(statistics).max_detections == 2**17
