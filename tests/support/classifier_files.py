"""A ResNet-18 in timm's format, with weights that are constructed to recognize the color red."""

import json

import numpy as np
from safetensors.numpy import save_file

CLASSES = ["background", "red square, tomato", "crane", "crane"]


def write_red_classifier(directory):
    """Writes the classifier to `directory` and returns `directory`.

    Channel 0 carries the mean of red minus green, so class 1 has the top score if over half of a 32x32 crop is red.
    """
    tensors = {}

    def add_conv_norm(conv_name, norm_name, out_channels, in_channels, kernel_size):
        """Adds a zero convolution and an identity BatchNorm, and returns the kernel."""
        kernel = np.zeros((out_channels, in_channels, kernel_size, kernel_size), np.float16)
        tensors[f"{conv_name}.weight"] = kernel
        for suffix, value in {"weight": 1, "bias": 0, "running_mean": 0, "running_var": 1}.items():
            tensors[f"{norm_name}.{suffix}"] = np.full(out_channels, value, np.float16)
        return kernel

    stem_kernel = add_conv_norm("conv1", "bn1", 64, 3, 7)
    stem_kernel[0, 0, 3:5, 3:5] = 0.25
    stem_kernel[0, 1, 3:5, 3:5] = -0.25
    for stage, channels in enumerate([64, 128, 256, 512], start=1):
        for block_index in range(2):
            block = f"layer{stage}.{block_index}"
            is_strided = stage > 1 and block_index == 0
            in_channels = channels // 2 if is_strided else channels
            first_kernel = add_conv_norm(f"{block}.conv1", f"{block}.bn1", channels, in_channels, 3)
            second_kernel = add_conv_norm(f"{block}.conv2", f"{block}.bn2", channels, channels, 3)
            if is_strided:  # The block computes a 2x2 average pool of channel 0.
                first_kernel[0, 0, 1:, 1:] = 0.25
                second_kernel[0, 0, 1, 1] = 1
                add_conv_norm(f"{block}.downsample.0", f"{block}.downsample.1", channels, in_channels, 1)
    tensors["fc.weight"] = np.zeros((4, 512), np.float16)
    tensors["fc.weight"][1, 0] = 16
    tensors["fc.bias"] = np.float16([0, -8, -8, -8])
    save_file(tensors, directory / "model.safetensors")

    preprocessing = {"input_size": [3, 32, 32], "mean": [0, 0, 0], "std": [1, 1, 1]}
    config = {"architecture": "resnet18", "num_classes": 4, "label_names": CLASSES, "pretrained_cfg": preprocessing}
    (directory / "config.json").write_text(json.dumps(config))
    return directory
