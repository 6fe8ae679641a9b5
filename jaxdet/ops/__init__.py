"""Detection operations on fixed shapes, for use under `jit`, `vmap` and `grad`."""

from jaxdet.ops.anchors import anchor_grid, anchor_shapes
from jaxdet.ops.box_coding import decode_boxes, encode_boxes
from jaxdet.ops.boxes import box_area, box_convert, box_iou, clip_boxes, generalized_box_iou, nonempty_boxes
from jaxdet.ops.indexing import take_rows, top_rows
from jaxdet.ops.matching import Matches, Samples, match_boxes, sample_balanced
from jaxdet.ops.merging import Merged, greedy_merge
from jaxdet.ops.roi.align import pyramid_levels, pyramid_roi_align, roi_align
from jaxdet.ops.roi.crop import crop_and_resize
from jaxdet.ops.roi.pool import roi_pool
from jaxdet.ops.suppression import nms, soft_nms
from jaxdet.ops.voting import vote_boxes

__all__ = [
    "Matches",
    "Merged",
    "Samples",
    "anchor_grid",
    "anchor_shapes",
    "box_area",
    "box_convert",
    "box_iou",
    "clip_boxes",
    "crop_and_resize",
    "decode_boxes",
    "encode_boxes",
    "generalized_box_iou",
    "greedy_merge",
    "match_boxes",
    "nms",
    "nonempty_boxes",
    "pyramid_levels",
    "pyramid_roi_align",
    "roi_align",
    "roi_pool",
    "sample_balanced",
    "soft_nms",
    "take_rows",
    "top_rows",
    "vote_boxes",
]
