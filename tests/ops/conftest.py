import numpy as np
import pytest


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def make_random_boxes(rng):
    def make_boxes(count, image_size=(100, 100), side_range=(5, 50), margin=0):
        """Returns boxes whose top-left corners lie in an image of `image_size`, or up to `margin` pixels outside it."""
        top_left = rng.uniform(-margin, np.add(image_size[::-1], margin), (count, 2))
        bottom_right = top_left + rng.uniform(*side_range, (count, 2))
        return np.concatenate([top_left, bottom_right], axis=1).astype(np.float32)

    return make_boxes


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def torchvision():
    return pytest.importorskip("torchvision")


@pytest.fixture
def ramp():
    """A 5x5 feature map whose value is `5 * row + column`."""
    return np.arange(25, dtype=np.float32).reshape(5, 5, 1)
