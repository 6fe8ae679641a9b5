import pytest

from jaxdet.cli.window_search import get_default_stride, get_default_window_sizes


@pytest.mark.parametrize(
    ("image_shape", "expected_sizes"),
    [
        ((720, 1280), [576, 384, 256]),
        ((8000, 6000), [4800, 3200, 2133]),
        ((1000, 4000), [800, 533]),
        ((80, 100), [64, 43]),
        ((1, 1), [1]),
        ((2, 5000), [64]),
    ],
)
def test_default_window_sizes_follow_image_shape(image_shape, expected_sizes):
    assert get_default_window_sizes(image_shape, (224, 224)) == expected_sizes


@pytest.mark.parametrize(("side", "expected_stride"), [(3, 1), (32, 4), (224, 32), (256, 32), (384, 64)])
def test_default_stride_is_power_of_two_near_seventh_of_window(side, expected_stride):
    assert get_default_stride((side, side)) == expected_stride
