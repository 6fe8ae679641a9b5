from types import SimpleNamespace

import numpy as np
import pytest

import jaxdet
from jaxdet.training.pipeline.examples import load_examples


class CustomDataset(list):
    classes = ("a",)


def test_load_examples_clips_boxes_and_warns_about_those_outside_image():
    image = np.zeros((9, 9), np.uint8)
    dataset = CustomDataset([SimpleNamespace(image=image, boxes=[[1, 1, 20, 5], [12, 0, 15, 4]], labels=[0, 0])])
    with pytest.warns(jaxdet.DataWarning, match="1 boxes have no area"):
        (example,) = load_examples(dataset)
    assert example.boxes.tolist() == [[1, 1, 9, 5]]
