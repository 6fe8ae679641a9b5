import chex
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdet


def test_window_boxes_returns_float32_corners():
    boxes = jaxdet.window_boxes((32, 40), window=12, stride=2)
    chex.assert_trees_all_equal(boxes[3, 5], np.float32([10, 6, 22, 18]), strict=True)


def test_window_boxes_divides_by_scale():
    assert jaxdet.window_boxes((32, 40), window=12, stride=2, scale=0.5)[3, 5].tolist() == [20, 12, 44, 36]


def test_window_boxes_accepts_pairs_in_height_width_order():
    boxes = jaxdet.window_boxes((32, 40), window=(4, 6), stride=(1, 3), scale=(1, 0.5))
    assert boxes[2, 1].tolist() == [6, 2, 18, 6]


@pytest.mark.parametrize(
    ("window", "stride", "expected_count"),
    [(64, 32, 819), (64, 8, 12_699), (128, 64, 190), (128, 8, 10_875), (192, 96, 72), (192, 8, 9_179)],
)
def test_window_boxes_counts_windows_on_720p_frame(window, stride, expected_count):
    assert jaxdet.window_boxes((720, 1280), window=window, stride=stride).size // 4 == expected_count


def test_sweep_without_cover_drops_remaining_pixels():
    chex.assert_shape(jaxdet.sweep(jnp.mean, window=512, stride=256)(jnp.ones((600, 600, 1))), (1, 1))


def test_cover_adds_window_only_along_axis_with_remaining_pixels():
    boxes = jaxdet.window_boxes((600, 768), window=512, stride=256, cover=True)
    assert boxes[:, :, :2].tolist() == [[[0, 0], [256, 0]], [[0, 88], [256, 88]]]
