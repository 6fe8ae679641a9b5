"""Small replacements for the input files, downloads and training runs in the manual's examples."""

import functools
import re
from pathlib import Path

import numpy as np
import pytest
import skimage
import tifffile
from flax import nnx
from huggingface_hub import try_to_load_from_cache

import jaxdet
from jaxdet.drawing import save_picture
from tests.support.synthetic_data import SETTINGS, make_shapes_dataset, make_tiny_detector, write_yolo_dataset

REPOSITORY_ROOT = Path(__file__).resolve().parents[2]
CLASSES = ["cat", "dog"]

_OUTPUT_ARGUMENT_PATTERN = re.compile(r'(--out |out="|save_\w+\(\w+, ")$')
_HUB_CLASSIFIER = "timm/resnet18.tv_in1k"
_HUB_FILES = [
    (_HUB_CLASSIFIER, "config.json"),
    (_HUB_CLASSIFIER, "model.safetensors"),
    ("microsoft/resnet-50", "config.json"),  # ImageNet's class names
]


def _write_photo(path):
    save_picture(path, skimage.data.chelsea())


def _write_photo_directory(path):
    path.mkdir()
    _write_photo(path / "cat.jpg")
    save_picture(path / "coffee.jpg", skimage.data.coffee()[:398])  # Both images share a padded shape and a program.


def _write_dataset(path):
    for seed, split in enumerate(["train", "val"]):
        write_yolo_dataset(path / split, make_shapes_dataset(4, seed=seed, classes=CLASSES))


def _write_model(path):
    jaxdet.save_detector(make_tiny_detector("faster-rcnn", classes=CLASSES), path)


def _write_slide(path):
    pixels = np.tile(skimage.data.immunohistochemistry(), (1, 2, 1))[:, :640]
    tifffile.imwrite(path, pixels, tile=(128, 128))


def _write_torchvision_checkpoint(path):
    pytest.importorskip("torchvision", reason=f"writing {path} requires torch and torchvision")
    from tests.support.torchvision_checkpoints import write_small_checkpoint

    write_small_checkpoint(path, class_count=len(CLASSES))


_WRITERS_BY_FILE_NAME = {
    "photo.jpg": _write_photo,
    "photos": _write_photo_directory,
    "my-data": _write_dataset,
    "my-model": _write_model,
    "slide.tif": _write_slide,
    "model.pth": _write_torchvision_checkpoint,
}


def create_input_files(source):
    """Creates each known file that `source` mentions, unless it exists or its first mention is as an output."""
    for name, write_file in _WRITERS_BY_FILE_NAME.items():
        mention = re.search(rf"(?<![\w./-]){re.escape(name)}(?![\w.-])", source)
        if mention is None or Path(name).exists():
            continue
        if not _OUTPUT_ARGUMENT_PATTERN.search(source[: mention.start()]):
            write_file(Path(name))


def shorten_training(train):
    """Wraps `train` to run one epoch, on a tiny network unless the caller passes a detector."""

    @functools.wraps(train)
    def train_one_epoch(dataset, method=None, **options):
        options |= {"minutes": None, "epochs": 1}
        if not isinstance(method, jaxdet.detectors.Detector):
            options = SETTINGS[method or "faster-rcnn"] | options
            options["backbone"] = options.get("backbone") or "small"
        return train(dataset, method, **options)

    return train_one_epoch


def substitute_uncached_classifier(load_classifier):
    """Wraps `load_classifier` to return an untrained ResNet-18 if the pretrained one is not in the Hub cache."""

    @functools.wraps(load_classifier)
    def load_without_download(source, **options):
        is_cached = all(isinstance(try_to_load_from_cache(*hub_file), str) for hub_file in _HUB_FILES)
        if source == _HUB_CLASSIFIER and not is_cached:
            return jaxdet.nn.ResNet(18, classes=[*CLASSES, "cup"], rngs=nnx.Rngs(0))
        return load_classifier(source, **options)

    return load_without_download
