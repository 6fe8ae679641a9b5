"""Warning that a model divides an image by 65535 although the image has fewer than 16 bits."""

import threading
import weakref
from collections.abc import Iterable

from jaxdet.detectors.inference.protocols import InferenceSettings
from jaxdet.errors import warn_about_data
from jaxdet.images.full_range import find_white_level
from jaxdet.images.sources import Region, SliceableArray
from jaxdet.images.white_level import FULL_RANGE

# Keyed by identity, since two models can have equal settings, and the replicas of one model share the object.
_warned_settings = weakref.WeakValueDictionary[int, InferenceSettings]()
_lock = threading.Lock()


def warn_about_bit_depth(
    settings: InferenceSettings, image: SliceableArray, regions: Iterable[Region] | None = None
) -> None:
    """Warns, once per model, if `white_level` is "dtype" and a uint16 image's metadata or values show fewer bits.

    Args:
        settings: The settings of the model.
        image: The image with its stored values.
        regions: The regions that the model processes. By default, the entire image.
    """
    if getattr(settings, "white_level", "auto") != "dtype" or id(settings) in _warned_settings:
        return
    level = find_white_level(image, "auto", regions)
    with _lock:
        if level == FULL_RANGE or id(settings) in _warned_settings:
            return
        _warned_settings[id(settings)] = settings
    warn_about_data(
        f"a uint16 image appears to have {level.bit_length()} bits, but the model divides it by {FULL_RANGE} because "
        'its white_level is "dtype", as in every model saved before jaxdet 0.4. Unless the model was trained on such '
        'images, they are too dark for it; use --set white_level=auto, or load_detector(model, white_level="auto")'
    )
