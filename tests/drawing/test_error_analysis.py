import itertools

import numpy as np
import pytest

from jaxdet import InputError
from jaxdet.drawing import draw_mistakes
from jaxdet.evaluation.error_analysis import KINDS, Mistakes

WHITE = np.full((400, 800, 3), 255, np.uint8)
MISSED_COLOR = (240, 228, 66)


def make_mistakes(boxes, outcomes, image_indices=None):
    count = len(outcomes)
    return Mistakes(
        classes=("cat", "개"),
        threshold=0.5,
        images=np.array(image_indices or [0] * count, int),
        kinds=np.array(outcomes, str),
        boxes=np.reshape(boxes, (-1, 4)),
        labels=np.zeros(count, int),
        true_labels=np.ones(count, int),
        scores=np.full(count, 0.9),
        image_count=2,
    )


def test_draw_mistakes_distinguishes_outcomes_by_shape_alone():
    masks = []
    for outcome in KINDS:
        result = draw_mistakes(WHITE, make_mistakes([100, 100, 200, 200], [outcome]))
        below_caption = result[102:210, 90:210]
        masks.append((below_caption < 255).any(axis=-1))
    differences = [(first != second).sum() for first, second in itertools.combinations(masks, 2)]
    assert min(differences) > 100


def test_draw_mistakes_upscales_small_objects_without_covering_them():
    top_left_corners = np.array(list(itertools.product(range(10, 235, 15), range(10, 160, 15))))
    boxes = np.hstack([top_left_corners, top_left_corners + 10])
    result = draw_mistakes(WHITE[:170, :250], make_mistakes(boxes, ["missed"] * 150))
    assert result.shape[1] == 1000
    for x, y in 4 * top_left_corners:
        assert (result[y + 4 : y + 36, x + 4 : x + 36] == 255).all()


@pytest.mark.parametrize(("shape", "expected_width"), [((1, 1), 800), ((900, 3), 400), ((9, 9000), 4096)])
@pytest.mark.parametrize("boxes", [[], [[50, 60, -70, -80]]])
def test_draw_mistakes_adds_legend_for_any_image_shape(shape, expected_width, boxes):
    result = draw_mistakes(np.full(shape, 255, np.uint8), make_mistakes(boxes, ["wrong class"] * len(boxes)))
    assert result.shape[1] == expected_width
    assert (result == MISSED_COLOR).all(axis=-1).any()


def test_draw_mistakes_rejects_multiple_images():
    mistakes = make_mistakes([[0, 0, 9, 9]] * 2, ["right"] * 2, image_indices=[0, 1])
    with pytest.raises(InputError, match="in_image"):
        draw_mistakes(WHITE, mistakes)
