"""The rule for the named axes of scientific images: one plane, with one channel or three."""

from collections.abc import Mapping

from jaxdet.errors import InputError


def check_single_plane(stack_sizes: Mapping[str, int], library: str) -> None:
    """Raises `InputError` if an axis other than rows, columns and channels has more than one element.

    Args:
        stack_sizes: The size of each such axis, by name.
        library: The library that reads the file, for the error message.
    """
    description = " and ".join(f"{size} planes along {axis}" for axis, size in stack_sizes.items() if size > 1)
    if description:
        raise InputError(
            f"the image is a stack of {description}. Read it with {library}, choose one plane by indexing or compute "
            "a projection, and pass that array or save it as a TIFF"
        )


def check_channel_count(channel_count: int, library: str) -> None:
    """Raises `InputError` unless the channels are grayscale or RGB. `library` is as in `check_single_plane`."""
    if channel_count not in (1, 3):
        raise InputError(
            f"the image has {channel_count} bands or channels, which have no standard conversion to RGB. Read it with "
            f"{library}, choose one or three by indexing, and pass that [H, W] or [H, W, 3] array or save it as a TIFF"
        )
