"""Box arithmetic on the host. `jaxdet.ops` has the operations that run under `jit`."""

import numpy as np


def compute_box_areas(boxes: np.ndarray) -> np.ndarray:
    """Computes the `[N]` areas of `[N, 4]` `[x1, y1, x2, y2]` boxes."""
    return np.prod(boxes[:, 2:] - boxes[:, :2], axis=1)


def convert_xywh_to_corners(xywh: np.ndarray) -> np.ndarray:
    """Converts `[N, 4]` `[x, y, width, height]` boxes to `[x1, y1, x2, y2]`, in the same dtype."""
    return np.concatenate([xywh[:, :2], xywh[:, :2] + xywh[:, 2:]], axis=1)


def scale_boxes(boxes: np.ndarray, shape: tuple[int, ...], new_shape: tuple[int, ...]) -> np.ndarray:
    """Maps `[N, 4]` boxes on an image of `shape` to float32 boxes on that image resized to `new_shape`."""
    xy_scale = np.divide(new_shape[1::-1], shape[1::-1])
    return (boxes * np.tile(xy_scale, 2)).astype(np.float32)


def compute_xywh_iou(boxes: np.ndarray, others: np.ndarray, crowd: np.ndarray | bool = False) -> np.ndarray:
    """Returns the elementwise IoU of broadcastable `[..., 4]` `[x, y, width, height]` boxes.

    Where `crowd` is true, the intersection is divided by the area of `boxes` instead of the union, as in COCO.
    """
    x, y, width, height = np.moveaxis(boxes, -1, 0)
    other_x, other_y, other_width, other_height = np.moveaxis(others, -1, 0)
    intersection_width = np.minimum(x + width, other_x + other_width) - np.maximum(x, other_x)
    intersection_height = np.minimum(y + height, other_y + other_height) - np.maximum(y, other_y)
    intersection = np.maximum(intersection_width, 0) * np.maximum(intersection_height, 0)
    area = width * height
    denominator = np.where(crowd, area, area + other_width * other_height - intersection)
    return np.divide(intersection, denominator, out=np.zeros_like(intersection), where=denominator > 0)
