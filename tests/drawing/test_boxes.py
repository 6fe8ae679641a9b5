import itertools

import numpy as np
import pytest

from jaxdet import InputError
from jaxdet.drawing import class_color, draw_boxes

BLACK = np.zeros((120, 160, 3), np.uint8)


def get_class_mask(image, label=0):
    """Returns an `[H, W]` mask of the pixels that have the color of class `label`."""
    return (image == class_color(label)).all(axis=-1)


def test_class_color_is_distinct_per_label():
    colors = np.array([class_color(label) for label in range(80)])
    assert len(np.unique(colors, axis=0)) == 80
    distances = [np.abs(first - second).sum() for first, second in itertools.combinations(colors[:10], 2)]
    assert min(distances) > 70


def test_draw_boxes_draws_outline_inside_box_on_copy():
    expected = np.zeros(BLACK.shape[:2], bool)
    expected[20:70, 10:90] = True
    expected[21:69, 11:89] = False
    result = draw_boxes(BLACK, [[10, 20, 90, 70]])
    np.testing.assert_array_equal(get_class_mask(result), expected)
    assert not BLACK.any()


@pytest.mark.parametrize(("side", "line_width", "caption_height"), [(64, 1, 14), (3200, 10, 75)])
def test_draw_boxes_scales_lines_and_text_with_image(side, line_width, caption_height):
    result = draw_boxes(np.zeros((side, side), np.uint8), [[0, side / 2, side, side]], [0], classes=["cat"])
    mask = get_class_mask(result)
    assert mask[side * 3 // 4].sum() == 2 * line_width
    assert mask[: side // 2, 0].sum() == caption_height


@pytest.mark.parametrize("box", [[0, 0, 160, 120], [155, 0, 160, 5], [-30, -30, 8, 8], [150, 115, 400, 400]])
def test_draw_boxes_keeps_caption_inside_image(box):
    def count_text_pixels(box):
        result = draw_boxes(np.full_like(BLACK, 255), [box], [0], [0.5], classes=["pedestrian"])
        return (result[..., 1] < 128).sum()

    assert count_text_pixels(box) == count_text_pixels([20, 50, 60, 90]) > 50


def test_draw_boxes_separates_captions_of_equal_boxes():
    result = draw_boxes(BLACK, [[20, 40, 140, 100]] * 3, [0, 1, 2], [0.9, 0.8, 0.7])
    assert min(get_class_mask(result, label).sum() for label in range(3)) > 250


def test_draw_boxes_moves_caption_off_small_box():
    boxes = [[100, 100, 112, 110], [104, 88, 116, 98]]  # The second box is at the first's default caption position.
    result = draw_boxes(np.zeros((200, 300, 3), np.uint8), boxes, [0, 1], classes=["bottle", "cup"])
    for left, top, right, bottom in boxes:
        assert not result[top + 1 : bottom - 1, left + 1 : right - 1].any()


def test_draw_boxes_draws_highest_score_on_top():
    result = draw_boxes(BLACK, [[20, 40, 140, 100]] * 3, [0, 1, 2], [0.2, 0.9, 0.7])
    assert get_class_mask(result, 1)[70, 139]


@pytest.mark.parametrize("names", [["café", "cafè"], ["кот", "кит"], ["개", "새"]])
def test_draw_boxes_distinguishes_names_in_any_script(names):
    first, second = (draw_boxes(BLACK, [[20, 40, 90, 90]], [label], classes=names) for label in range(2))
    assert (get_class_mask(first, 0) != get_class_mask(second, 1)).any()


@pytest.mark.parametrize(("name", "expected"), [("two\nlines", "two lines"), ("x" * 500, "x" * 24 + "..." + "x" * 13)])
def test_draw_boxes_shortens_name_to_one_line(name, expected):
    def draw_name(class_name):
        return draw_boxes(np.zeros((60, 400, 3), np.uint8), [[0, 30, 20, 50]], [0], classes=[class_name])

    result = draw_name(name)
    np.testing.assert_array_equal(result, draw_name(expected))
    assert (result != draw_name(expected[:-1])).any()


def test_draw_boxes_accepts_empty_input():
    assert not draw_boxes(BLACK, [], [], [], classes=["cat"]).any()


def test_draw_boxes_skips_box_outside_image():
    assert not draw_boxes(BLACK, [[200, 0, 300, 50]], [0]).any()


def test_draw_boxes_draws_zero_area_box():
    result = draw_boxes(BLACK, [[30, 40, 30, 40]])
    assert get_class_mask(result)[40, 30]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([[0, 0, 5]],), "boxes must be"),
        (([[9, 0, 5, 5]],), "x1 <= x2"),
        (([[0, 0, np.nan, 5]],), "finite"),
        (([[0, 0, 5, 5]], [0, 0]), "labels must have shape"),
        (([[0, 0, 5, 5]], ["cat"]), "class indices"),
        (([[0, 0, 5, 5]], [-1]), "1 classes"),
        (([[0, 0, 5, 5]], [0], []), "scores must have shape"),
    ],
)
def test_draw_boxes_rejects_invalid_arguments(arguments, message):
    with pytest.raises(InputError, match=message):
        draw_boxes(BLACK, *arguments, classes=["cat"])
