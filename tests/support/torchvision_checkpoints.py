"""A small torchvision Faster R-CNN. This module requires torchvision, so import it with `pytest.importorskip`."""

import skimage
import torch
from torchvision.models.detection import backbone_utils, faster_rcnn
from torchvision.ops import FeaturePyramidNetwork

from experiments.benchmarks.common.torchvision_models import calibrate_model

CALIBRATION_IMAGE = skimage.data.coffee()
SIZE_OPTIONS = {"min_size": 160, "max_size": 288, "rpn_pre_nms_top_n_test": 150, "rpn_post_nms_top_n_test": 120}
ANCHOR_SIZES = ((16,), (32,), (64,), (128,), (256,))

_CHANNELS = 16
_HIDDEN = 32


def build_small_faster_rcnn(*, v2=False, returned_layers=(1, 2, 3, 4), anchor_sizes=ANCHOR_SIZES, **options):
    """Returns a ResNet-18 with a narrow FPN and v1 or v2 heads, whose random weights give many detections.

    The model has five classes besides background. `options` are passed to torchvision's `FasterRCNN`.
    """
    torch.manual_seed(0)
    backbone = backbone_utils.resnet_fpn_backbone(
        backbone_name="resnet18", weights=None, returned_layers=returned_layers
    )
    norm_layer = torch.nn.BatchNorm2d if v2 else None
    stage_channels = [32 << layer for layer in returned_layers]
    backbone.fpn = FeaturePyramidNetwork(stage_channels, _CHANNELS, backbone.fpn.extra_blocks, norm_layer)
    backbone.out_channels = _CHANNELS

    aspect_ratios = (0.5, 1, 2)
    rpn_head = faster_rcnn.RPNHead(_CHANNELS, len(aspect_ratios) * len(anchor_sizes[0]), conv_depth=2 if v2 else 1)
    if v2:
        box_head = faster_rcnn.FastRCNNConvFCHead((_CHANNELS, 7, 7), [_CHANNELS, _CHANNELS], [_HIDDEN], norm_layer)
    else:
        box_head = faster_rcnn.TwoMLPHead(_CHANNELS * 7 * 7, _HIDDEN)
    model = faster_rcnn.FasterRCNN(
        backbone,
        rpn_anchor_generator=faster_rcnn.AnchorGenerator(anchor_sizes, (aspect_ratios,) * len(anchor_sizes)),
        rpn_head=rpn_head,
        box_head=box_head,
        box_predictor=faster_rcnn.FastRCNNPredictor(_HIDDEN, 6),
        **SIZE_OPTIONS | options,
    )
    return calibrate_model(model, CALIBRATION_IMAGE)


def write_small_checkpoint(path, class_count):
    """Saves the state dict of `build_small_faster_rcnn` with a new, uncalibrated predictor of `class_count` classes."""
    model = build_small_faster_rcnn()
    model.roi_heads.box_predictor = faster_rcnn.FastRCNNPredictor(_HIDDEN, class_count + 1)
    torch.save(model.state_dict(), path)
