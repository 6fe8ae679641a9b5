import numpy as np

import jaxdet
from jaxdet.detectors import FasterRCNN
from jaxdet.training import settings_for


def test_settings_for_scales_anchors_by_limit_on_long_side():
    dataset = jaxdet.Dataset.from_arrays([np.zeros((100, 300), np.uint8)], [[[0, 0, 40, 40]]], [[0]], ["a"])
    assert settings_for(dataset, image_size=200)["anchor_sizes"] == (80,)
    assert settings_for(dataset, FasterRCNN, image_size=200, torchvision=True, max_size=300)["anchor_sizes"] == (40,)
