import chex
import jax
import numpy as np

from jaxdet.detectors.components.image_pyramid import PackedImagePyramid


def test_window_boxes_are_centered_on_packed_pixels():
    stride = 4
    pyramid = PackedImagePyramid.from_scales((64, 96), [1, 0.5, 0.25], stride=stride, gap_cells=2)
    y_coordinates, x_coordinates = np.mgrid[0.5:64, 0.5:96]
    coordinate_image = np.stack([x_coordinates, y_coordinates], axis=-1).astype(np.float32)
    packed = np.asarray(jax.jit(pyramid.pack_image)(coordinate_image))
    cells = packed.reshape(pyramid.packed_shape[0] // stride, stride, -1, stride, 2)
    cell_centers = cells.mean(axis=(1, 3)).reshape(-1, 2)

    boxes = pyramid.get_window_boxes(stride, 20)

    widths = boxes[:, 2] - boxes[:, 0]
    on_level = widths > 0
    assert sorted(set(widths[on_level])) == [20, 40, 80]
    box_centers = (boxes[:, :2] + boxes[:, 2:]) / 2
    chex.assert_trees_all_close(box_centers[on_level], cell_centers[on_level], atol=0.3)
