"""The schema of a saved detector's `config.json`, and its conversion from and to a detector."""

import dataclasses
import hashlib
import json
from pathlib import Path
from typing import Annotated, Any, Final, Literal, cast

import msgspec

from jaxdet.data.parsers import read_json
from jaxdet.detectors import METHODS, Detector, Settings
from jaxdet.detectors.base import get_module_structure
from jaxdet.detectors.held_out import HeldOut
from jaxdet.errors import InputError
from jaxdet.images.white_level import WhiteLevel
from jaxdet.nn import Backbone
from jaxdet.store.abstract_modules import BACKBONE_NAMES, build_abstract_detector
from jaxdet.store.hub import MAX_CONFIG_BYTES
from jaxdet.validation import Means, Stds

FORMAT_VERSION: Final = 1


class PreprocessingConfig(msgspec.Struct):
    """The input size and normalization. `mean` and `std` are None for a custom backbone, which normalizes its input.

    A file without `white_level` is from a release that divided all uint16 pixels by 65535. It does not record whether
    the model was trained on such images, so that scaling is kept.
    """

    image_size: int
    mean: Means | None = None
    std: Stds | None = None
    white_level: WhiteLevel = "dtype"


class ArchitectureConfig(msgspec.Struct):
    """The arguments that rebuild a detector.

    Attributes:
        backbone: One of `BACKBONE_NAMES`, or None if the detector has custom modules that only the user can build.
        frozen_stride: The argument of `Backbone`.
        settings: The fields of the detector's `Settings`, except `image_size`, `white_level` and a default
            `background_logits`.
    """

    backbone: str | None
    frozen_stride: int
    settings: dict[str, Any]


class DetectorConfig(msgspec.Struct):
    """The content of `config.json`.

    Attributes:
        config_id: A hash of the other fields when the model was saved, which the weights file stores too. It pairs the
            two files, and is not recomputed, so that the config can be edited. Early models have none.
    """

    format_version: Literal[1]
    method: str
    architecture: ArchitectureConfig
    classes: Annotated[list[str], msgspec.Meta(min_length=1)]
    preprocessing: PreprocessingConfig
    category_ids: tuple[int | str, ...] | None = None
    held_out: HeldOut | None = None
    config_id: str | None = None

    def parse_settings(self, detector_class: type[Detector]) -> Settings:
        """Validates the saved settings and returns them as the `Settings` of `detector_class`."""
        fields = self.architecture.settings | {
            "image_size": self.preprocessing.image_size,
            "white_level": self.preprocessing.white_level,
        }
        return detector_class.Settings.of(None, **fields)

    def get_detector_class(self) -> type[Detector]:
        """Returns the built-in class of the detector.

        Raises:
            InputError: The config does not describe a detector that `build_detector` can build.
        """
        if self.method not in METHODS or self.architecture.backbone not in BACKBONE_NAMES:
            raise InputError(f"there is no method {self.method!r} with backbone {self.architecture.backbone!r}")
        if self.preprocessing.mean is None or self.preprocessing.std is None:
            raise InputError("preprocessing must contain mean and std")
        return METHODS[self.method]

    def build_detector(self, settings: Settings) -> Detector:
        """Returns the abstract detector that the config describes, with `settings` instead of the saved settings."""
        return build_abstract_detector(
            self.get_detector_class(),  # This also verifies that the optional fields below are set.
            cast(str, self.architecture.backbone),
            self.classes,
            settings,
            frozen_stride=self.architecture.frozen_stride,
            mean=cast(Means, self.preprocessing.mean),
            std=cast(Stds, self.preprocessing.std),
        )

    def encode_json(self) -> bytes:
        """Returns the content of `config.json`."""
        return json.dumps(msgspec.to_builtins(self), indent=2).encode() + b"\n"


class _VersionHeader(msgspec.Struct):
    format_version: int | None = None


class _IdentifyingFields(msgspec.Struct):
    format_version: int
    method: str
    architecture: dict[str, Any]


def is_detector_config(path: Path) -> bool:
    """Returns whether `path` is the config of a jaxdet detector, even one with invalid settings."""
    try:
        read_json(path, _IdentifyingFields, MAX_CONFIG_BYTES)
    except InputError:
        return False
    return True


def read_config(path: Path) -> DetectorConfig:
    """Reads and validates a `config.json`."""
    # Check the version first, because a newer format can have a different schema.
    version = read_json(path, _VersionHeader, MAX_CONFIG_BYTES).format_version
    if version is None:
        raise InputError(f"{path} is not a jaxdet detector config; for a classifier, use load_classifier")
    if version > FORMAT_VERSION:
        raise InputError(f"{path} has format {version}, but the newest supported is {FORMAT_VERSION}; upgrade jaxdet")
    config = read_json(path, DetectorConfig, MAX_CONFIG_BYTES)
    if config.category_ids and len(config.category_ids) != len(config.classes):
        raise InputError(
            f"{path}: category_ids has {len(config.category_ids)} entries, but classes has {len(config.classes)}"
        )
    return config


def make_config(detector: Detector) -> DetectorConfig:
    """Returns the config of `detector`. The backbone is named only if the config rebuilds the same module structure."""
    settings = dataclasses.asdict(detector.settings)
    preprocessing = PreprocessingConfig(image_size=settings.pop("image_size"), white_level=settings.pop("white_level"))
    if settings["background_logits"] == type(detector.settings).background_logits:
        del settings["background_logits"]  # Release 0.3 rejects unknown settings, and can load the model without it.
    architecture = ArchitectureConfig(backbone=None, frozen_stride=0, settings=settings)
    config = DetectorConfig(
        format_version=FORMAT_VERSION,
        method=detector.method,
        architecture=architecture,
        classes=list(detector.classes),
        preprocessing=preprocessing,
        category_ids=detector.category_ids,
        held_out=detector.held_out,
    )

    backbone = detector.backbone
    is_builtin_class = METHODS.get(detector.method) is type(detector)
    if is_builtin_class and isinstance(backbone, Backbone) and backbone.architecture:
        preprocessing.mean = cast(Means, backbone.mean)
        preprocessing.std = cast(Stds, backbone.std)
        architecture.backbone = backbone.architecture
        architecture.frozen_stride = backbone.frozen_stride
        rebuilt_detector = config.build_detector(detector.settings)
        if get_module_structure(rebuilt_detector) != get_module_structure(detector):
            architecture.backbone = None
    config.config_id = hashlib.sha256(config.encode_json()).hexdigest()[:16]
    return config
