"""torchvision detectors with random weights that produce as many detections as trained ones, and their inference."""

import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import skimage
import torch
from torchvision.models import detection

import jaxdet

MEMORY_FORMATS = {"channels last": torch.channels_last, "channels first": torch.contiguous_format}
RESNET50_FPN_BUILDERS = {"v1": detection.fasterrcnn_resnet50_fpn, "v2": detection.fasterrcnn_resnet50_fpn_v2}

# The standard deviation of a trained layer's outputs, by the suffix of the layer's name. The default is 1.
_OUTPUT_STDS = {"cls_logits": 2.0, "head.bbox_pred": 0.3, "cls_score": 2.5, "predictor.bbox_pred": 1.0}
_CALIBRATION_IMAGE_SIZE = 256

type _LayerCalibration = Callable[[str, torch.nn.Module, torch.Tensor], None]


def convert_to_tensor(image: np.ndarray) -> torch.Tensor:
    """Converts an `[H, W, 3]` image to `[3, H, W]` floats in [0, 1]."""
    pixels = skimage.util.img_as_float32(np.ascontiguousarray(image))
    return torch.tensor(pixels).permute(2, 0, 1)


def run_torchvision_detector(model: torch.nn.Module, image: np.ndarray) -> jaxdet.Detections:
    """Returns the detections of `model` on the host, with jaxdet's labels. The model may be on any device."""
    device = next(model.parameters()).device
    with torch.inference_mode():
        (output,) = model([convert_to_tensor(image).to(device)])
    boxes, scores, labels = (output[key].cpu().numpy() for key in ("boxes", "scores", "labels"))
    return jaxdet.Detections(boxes, scores, labels - 1)


def import_torchvision_detector(model: torch.nn.Module, **options: object) -> jaxdet.detectors.Detector:
    """Saves the state dict of `model` and loads it with `jaxdet.load_detector(path, **options)`."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "model.pth")
        torch.save(model.state_dict(), path)
        return jaxdet.load_detector(path, **options)


def build_resnet50_fpn(image: np.ndarray, version: str = "v1", checkpoint: Path | None = None) -> detection.FasterRCNN:
    """Returns a Faster R-CNN with the weights of `checkpoint`, or else with random weights calibrated on `image`."""
    torch.manual_seed(0)
    build_model = RESNET50_FPN_BUILDERS[version]
    if checkpoint:
        state_dict = torch.load(checkpoint, map_location="cpu", weights_only=True)
        class_count = len(state_dict["roi_heads.box_predictor.cls_score.bias"])
        model = build_model(weights=None, weights_backbone=None, num_classes=class_count)
        model.load_state_dict(state_dict)
        return model.eval()
    model = build_model(weights=None, weights_backbone=None)
    default_min_size = model.transform.min_size
    model.transform.min_size = (_CALIBRATION_IMAGE_SIZE,)
    calibrate_model(model, image)
    model.transform.min_size = default_min_size
    return model


def calibrate_model(model: detection.FasterRCNN, image: np.ndarray) -> detection.FasterRCNN:
    """Scales each layer of a Faster R-CNN on the CPU, in place, to the output statistics of a trained one on `image`.

    Returns:
        `model`, in evaluation mode.
    """
    for name, layer in model.named_modules():
        is_squeeze_excite = name.endswith(("fc1", "fc2"))  # its output on one image has no spatial variance
        if hasattr(layer, "running_var"):
            _calibrate_on_first_call(name, layer, _calibrate_batch_norm)
        elif getattr(layer, "bias", None) is not None and not is_squeeze_excite:
            _calibrate_on_first_call(name, layer, _calibrate_affine_layer)
    with torch.no_grad():
        model.eval()([convert_to_tensor(image)])
    model.roi_heads.box_roi_pool.scales = None  # the pooler caches the scales of its first image
    return model


def _calibrate_on_first_call(name: str, layer: torch.nn.Module, calibrate_layer: _LayerCalibration) -> None:
    def run_hook(_: torch.nn.Module, inputs: tuple[torch.Tensor]) -> None:
        handle.remove()
        calibrate_layer(name, layer, inputs[0])

    handle = layer.register_forward_pre_hook(run_hook)


def _calibrate_batch_norm(name: str, layer: torch.nn.Module, inputs: torch.Tensor) -> None:
    layer.running_mean.copy_(inputs.mean((0, 2, 3)))
    layer.running_var.copy_(inputs.var((0, 2, 3)) + 0.1 * inputs.var())
    residual_scale = 0.3 if name.endswith(("bn2", "bn3")) else 1
    layer.weight.uniform_(0.5, 1.5).mul_(residual_scale)
    layer.bias.normal_(0, 0.2)


def _calibrate_affine_layer(name: str, layer: torch.nn.Module, inputs: torch.Tensor) -> None:
    layer.bias.zero_()
    outputs_by_channel = layer.forward(inputs).transpose(0, 1).flatten(1)
    target_std = next((std for suffix, std in _OUTPUT_STDS.items() if name.endswith(suffix)), 1.0)
    scale = target_std / outputs_by_channel.std(1).mean()
    layer.weight.mul_(scale)
    layer.bias.normal_(0, 0.1).sub_(outputs_by_channel.mean(1) * scale)
