"""The white level of uint16 images, which often hold 10-, 12- or 14-bit values."""

from collections.abc import Iterable
from typing import Annotated, Literal, cast

import msgspec
import numpy as np

FULL_RANGE = 65535

WhiteLevel = Annotated[int, msgspec.Meta(ge=1, le=FULL_RANGE)] | Literal["auto", "dtype"]
"""The value of white in uint16 images. See `resolve_white_level`."""

_USUAL_LEVELS = tuple(2**bit_depth - 1 for bit_depth in (8, 10, 12, 14, 16))
_MAX_CLIPPED_FRACTION = 0.01  # allows for hot pixels and no-data markers


class WhiteLevelArray(np.ndarray):
    """A uint16 array whose white level is known.

    Slices and copies keep the level. Arithmetic changes the meaning of the values, so it returns plain arrays.
    """

    white_level: int | None = None

    def __array_finalize__(self, source: object) -> None:
        self.white_level = get_declared_white_level(source)

    def __array_wrap__(  # type: ignore[override]
        self, array: np.ndarray, context: object = None, return_scalar: bool = False
    ) -> np.ndarray:
        return array[()] if return_scalar else array


def attach_white_level(pixels: np.ndarray, white_level: int | None) -> np.ndarray:
    """Returns a view of uint16 `pixels` that declares `white_level`. Otherwise, or for None, returns `pixels`."""
    if white_level is None or pixels.dtype != np.uint16:
        return pixels
    view = pixels.view(WhiteLevelArray)
    view.white_level = white_level
    return view


def get_declared_white_level(image: object) -> int | None:
    """Returns the white level that an array or a lazy image declares, or None."""
    return cast(int | None, getattr(image, "white_level", None))


def resolve_white_level(regions: Iterable[np.ndarray], declared_level: int | None, setting: WhiteLevel) -> int:
    """Returns the value of white in a uint16 image.

    This is `declared_level`, else `setting`, unless over 1% of the samples exceed that level. Otherwise it is the
    maximum of the smallest of 8, 10, 12, 14 and 16 bits that holds all samples.

    Args:
        regions: The samples of the image, in any number of parts. They are consumed only as far as necessary.
        declared_level: The level in the metadata of the image's file, or None.
        setting: The level of a model's training images, "auto" if there is none, or "dtype" for 65535 regardless of
            the metadata.

    Example:
        >>> dark_frame = np.uint16([0, 3000])
        >>> resolve_white_level([dark_frame], None, "auto"), resolve_white_level([dark_frame], None, 65535)
        (4095, 65535)
    """
    if setting == "dtype":
        return FULL_RANGE
    expected_level = declared_level or (None if setting == "auto" else setting)
    if expected_level == FULL_RANGE:
        return FULL_RANGE

    inferred_level = _USUAL_LEVELS[0]
    sample_count = 0
    clipped_count = 0
    for region in regions:
        maximum = int(region.max())
        inferred_level = next(level for level in _USUAL_LEVELS if level >= max(maximum, inferred_level))
        if expected_level is None and inferred_level == FULL_RANGE:
            break
        sample_count += region.size
        if expected_level is not None and maximum > expected_level:
            clipped_count += int(np.count_nonzero(region > expected_level))
    if expected_level is None or clipped_count > _MAX_CLIPPED_FRACTION * sample_count:
        return inferred_level
    return expected_level


def scale_to_full_range(pixels: np.ndarray, white_level: int) -> np.ndarray:
    """Scales uint16 `pixels` so that `white_level` becomes 65535, and clips higher values. Ignores other dtypes.

    The result declares the full range, so it is not scaled a second time.
    """
    if pixels.dtype == np.uint16 and white_level != FULL_RANGE:
        scaled_values = np.rint(np.arange(FULL_RANGE + 1) * (FULL_RANGE / white_level))
        pixels = scaled_values.clip(max=FULL_RANGE).astype(np.uint16)[pixels]
    return attach_white_level(pixels, FULL_RANGE)
