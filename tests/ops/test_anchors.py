import numpy as np
import pytest

from jaxdet import InputError, ops


def test_anchor_grid_returns_known_values():
    anchors = ops.anchor_grid((2, 3), ops.anchor_shapes([8], [0.25, 1]), stride=(10, 20))
    assert anchors.shape == (2, 3, 2, 4)
    assert anchors[1, 2].tolist() == [[42, 13, 58, 17], [46, 11, 54, 19]]


def test_anchor_shapes_preserves_area():
    np.testing.assert_allclose(ops.anchor_shapes([32, 64]).prod(axis=1), [32**2, 64**2] * 3, rtol=1e-6)


def test_anchor_grid_matches_torchvision(torch, torchvision):
    sizes_by_level = ((32, 45, 33), (64, 128, 512))
    aspect_ratios = (0.5, 1.0, 2.0)
    grid_sizes = [(12, 20), (2, 3)]
    detection = torchvision.models.detection
    images = detection.image_list.ImageList(torch.zeros(1, 3, 96, 160), [(96, 160)])
    generator = detection.anchor_utils.AnchorGenerator(sizes_by_level, (aspect_ratios, aspect_ratios))
    (expected,) = generator(images, [torch.zeros(1, 1, *grid_size) for grid_size in grid_sizes])

    anchors_by_level = []
    for grid_size, sizes in zip(grid_sizes, sizes_by_level, strict=True):
        shapes = ops.anchor_shapes(sizes, aspect_ratios, rounded=True)
        stride = 96 // grid_size[0], 160 // grid_size[1]
        anchors_by_level.append(ops.anchor_grid(grid_size, shapes, stride=stride, offset=0).reshape(-1, 4))
    np.testing.assert_array_equal(np.concatenate(anchors_by_level), expected.numpy())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.anchor_shapes([]), "sizes must be"),
        (lambda: ops.anchor_shapes([8], [0]), "aspect_ratios must be"),
        (lambda: ops.anchor_grid(4, [8, 16, 32], stride=8), r"shapes must be \[A, 2\]"),
        (lambda: ops.anchor_grid(4, [[8, 8]], stride=0), "stride must be"),
    ],
)
def test_anchor_functions_reject_invalid_arguments(call, message):
    with pytest.raises(InputError, match=message):
        call()
