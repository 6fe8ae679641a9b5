import numpy as np
import pytest

from jaxdet.images.white_level import attach_white_level, get_declared_white_level, resolve_white_level


@pytest.mark.parametrize(
    ("maximum", "declared_level", "setting", "expected"),
    [
        pytest.param(0, None, "auto", 255, id="black"),
        pytest.param(4095, None, "auto", 4095, id="12 bits"),
        pytest.param(4096, None, "auto", 16383, id="13 bits"),
        pytest.param(200, None, 65535, 65535, id="dark frame, level of the model"),
        pytest.param(200, 65535, "auto", 65535, id="dark frame, level of the file"),
        pytest.param(200, 4095, 1023, 4095, id="file before model"),
        pytest.param(200, 4095, "dtype", 65535, id="dtype before file"),
        pytest.param(60000, None, 4095, 65535, id="deeper than the model"),
        pytest.param(65520, 4095, "auto", 65535, id="12 bits in the high bits"),
    ],
)
def test_resolve_white_level_prefers_file_then_model_then_values(maximum, declared_level, setting, expected):
    regions = [np.zeros(4, np.uint16), np.full(4, maximum, np.uint16), np.zeros(4, np.uint16)]
    assert resolve_white_level(regions, declared_level, setting) == expected


def test_resolve_white_level_keeps_known_level_despite_hot_pixel():
    image = np.full((20, 20), 3000, np.uint16)
    image[0, 0] = 65535
    assert resolve_white_level([image], None, 4095) == 4095


def test_attached_white_level_survives_slicing_but_not_arithmetic():
    image = attach_white_level(np.ones((4, 4, 3), np.uint16), 4095)
    assert get_declared_white_level(image[1:, ::-1].copy()) == 4095
    assert type(image * 16) is np.ndarray
    assert type(image.max()) is np.uint16
