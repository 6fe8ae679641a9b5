import numpy as np
import pytest

from jaxdet import InputError
from jaxdet.drawing import draw_heat, window_heat


def test_window_heat_peaks_at_center_of_best_window():
    x, y = np.meshgrid(range(0, 825, 8), range(0, 313, 8))
    boxes = np.stack([x, y, x + 200, y + 200], axis=-1)
    scores = (x == 600) & (y == 200)
    heatmap = window_heat(boxes, scores, (512, 1024))
    assert heatmap.shape == (128, 256)
    peak_cell = np.array(np.unravel_index(heatmap.argmax(), heatmap.shape))
    np.testing.assert_allclose(4 * peak_cell, (300, 700), atol=8)
    assert not heatmap[:, :150].any()


def test_window_heat_is_uniform_for_equal_valid_scores():
    boxes = [[0, 0, 30, 20], [5, 5, 15, 15], [0, 0, 9, 9], [3, 3, 3, 3]] * 10_000
    scores = [0.5, 0.5, np.nan, 1] * 10_000
    np.testing.assert_allclose(window_heat(boxes, scores, (20, 30)), 0.5, rtol=1e-3)


def test_window_heat_is_zero_without_windows():
    np.testing.assert_array_equal(window_heat(np.zeros((0, 4)), [], (2, 3)), np.zeros((2, 3)))


def test_window_heat_rejects_mismatched_scores():
    with pytest.raises(InputError, match="scores"):
        window_heat([[0, 0, 1, 1]], [1, 1], (4, 4))


def test_draw_heat_preserves_pixels_at_zero_and_nan():
    image = np.random.default_rng(0).integers(0, 100, (40, 80, 3), np.uint8)
    result = draw_heat(image, [[0, np.nan, 0, 1]])
    np.testing.assert_array_equal(result[:, :48], image[:, :48])
    assert (result[:, 72:, 0] > 130).all()


def test_draw_heat_rejects_invalid_shape():
    with pytest.raises(InputError, match="heat must have shape"):
        draw_heat(np.zeros((4, 4, 3)), np.zeros((4, 4, 2)))


def test_draw_heat_rejects_invalid_opacity():
    with pytest.raises(InputError, match="opacity"):
        draw_heat(np.zeros((4, 4, 3)), [[1]], opacity=50)
