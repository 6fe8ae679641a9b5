import numpy as np

from jaxdet.detectors import Census


def test_image_size_accounts_for_rare_class_of_small_objects():
    boxes = np.array([[0, 0, 200, 200]] * 990 + [[0, 0, 20, 20]] * 10)
    labels = np.array([0] * 990 + [1] * 10)
    assert Census.of([(500, 500)], [boxes], [labels]).image_size == 512
