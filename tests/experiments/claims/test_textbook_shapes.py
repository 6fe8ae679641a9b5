import pytest

from experiments.claims.textbook_shapes import measure_layers


@pytest.mark.parametrize(
    ("image_side", "expected_shapes"),
    [
        (14, ["14x14x3", "10x10x16", "5x5x16", "1x1x400", "1x1x400", "1x1x4"]),
        (16, ["16x16x3", "12x12x16", "6x6x16", "2x2x400", "2x2x400", "2x2x4"]),
        (28, ["28x28x3", "24x24x16", "12x12x16", "8x8x400", "8x8x400", "8x8x4"]),
    ],
)
def test_measure_layers_gives_textbook_shapes_and_matches_crops(image_side, expected_shapes):
    shapes, max_difference = measure_layers(image_side)
    assert shapes == expected_shapes
    assert max_difference < 1e-6
