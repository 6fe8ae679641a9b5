"""The hyperparameters of a training run."""

from dataclasses import dataclass
from typing import Annotated

import msgspec

from jaxdet.validation import Count, ImageSize, ValidatedDataclass


@dataclass(frozen=True, kw_only=True)
class Options(ValidatedDataclass):
    """The training hyperparameters, as opposed to the detector's `Settings`.

    Attributes:
        seed: The seed of the heads' initial weights, the image order, the augmentation and the sampling in the losses.
        batch_size: The number of images in one step, over all devices. The default is two per device.
        learning_rate: The peak learning rate of AdamW. It warms up over the first 5% of the run and then decays to 0.
        backbone_rate: The backbone's learning rate relative to `learning_rate`. The default is 0.25 if the backbone
            has frozen stages, otherwise 1.
        weight_decay: The weight decay of AdamW.
        augment: Whether to randomize each image's scale, position and colors.
        flip: Whether `augment` also flips half of the images horizontally.
        crop: The `(height, width)` that training images are cropped or padded to. By default, most images fit
            without cropping.
        max_objects: The number of rows that each image's objects are padded to. The default is the largest number of
            objects in an image.
    """

    seed: Annotated[int, msgspec.Meta(ge=0, lt=2**31)] = 0
    batch_size: Count | None = None
    learning_rate: Annotated[float, msgspec.Meta(gt=0, le=1e30)] = 8e-4
    backbone_rate: Annotated[float, msgspec.Meta(ge=0, le=100)] | None = None
    weight_decay: Annotated[float, msgspec.Meta(ge=0, le=100)] = 0.05
    augment: bool = True
    flip: bool = True
    crop: tuple[ImageSize, ImageSize] | None = None
    max_objects: Count | None = None
