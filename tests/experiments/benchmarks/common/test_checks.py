import numpy as np
import pytest

import jaxdet
from experiments.benchmarks.common.checks import check_detections, check_relative_error

DETECTIONS = jaxdet.Detections(np.float32([[0, 0, 9, 9], [5, 5, 20, 20]]), np.float32([0.9, 0.8]), np.array([0, 1]))


@pytest.mark.parametrize("values", [[1.0, -2.0], [0.0, 0.0]])
def test_check_relative_error_accepts_equal_arrays(values):
    assert check_relative_error("case", values, values) == 0


@pytest.mark.parametrize("actual", [[1.0, 2.01], [1.0, np.nan], [[1.0, 2.0]]])
def test_check_relative_error_rejects_different_arrays(actual):
    with pytest.raises(AssertionError, match=r"^case: "):
        check_relative_error("case", actual, [1.0, 2.0])


def test_check_detections_ignores_order():
    reversed_detections = jaxdet.Detections(*(field[::-1] for field in DETECTIONS))
    assert check_detections("case", reversed_detections, DETECTIONS) == 2


@pytest.mark.parametrize("field", jaxdet.Detections._fields)
def test_check_detections_rejects_changed_field(field):
    actual = DETECTIONS._replace(**{field: getattr(DETECTIONS, field) + 1})
    with pytest.raises(AssertionError, match="0 of 2 detections match"):
        check_detections("case", actual, DETECTIONS)
