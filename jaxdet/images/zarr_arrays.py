"""Opening Zarr arrays and OME-Zarr images with the axis order `[H, W]` or `[H, W, C]`."""

from __future__ import annotations

import itertools
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxdet.errors import InputError
from jaxdet.images.axes import check_channel_count, check_single_plane
from jaxdet.images.sources import Region, SliceableArray

if TYPE_CHECKING:
    import zarr

_DEFAULT_OME_AXES = ("t", "c", "z", "y", "x")  # implied before version 0.3 of OME-Zarr
_AXIS_ALIASES = {"band": "c", "bands": "c", "channel": "c", "channels": "c", "s": "c"}


class _ChannelsLastView:
    """The `[H, W, C]` view of an array whose axes other than `y`, `x` and `c` have one element."""

    def __init__(self, array: zarr.Array[Any], axes: list[str]) -> None:
        sizes = dict(zip(axes, array.shape, strict=True))
        check_single_plane({axis: size for axis, size in sizes.items() if axis not in ("y", "x", "c")}, "zarr")
        check_channel_count(sizes.get("c", 1), "zarr")
        self.shape = (sizes["y"], sizes["x"], sizes.get("c", 1))
        self._array = array
        self._axes = axes

    def __getitem__(self, region: Region) -> np.ndarray:
        spans = {"y": region[0], "x": region[1]}
        block = np.asarray(self._array[tuple(spans.get(axis, slice(None)) for axis in self._axes)])
        block = np.moveaxis(block, (self._axes.index("y"), self._axes.index("x")), (0, 1))
        return block.reshape(*block.shape[:2], -1)


def is_zarr(path: str | os.PathLike[str]) -> bool:
    """Returns whether `path` is the directory of a Zarr array or group."""
    return any(Path(path, name).is_file() for name in ("zarr.json", ".zarray", ".zgroup"))


def open_zarr(path: Path) -> SliceableArray:
    """Opens a Zarr array, or the full resolution of an OME-Zarr image."""
    try:
        array, array_path = _open_array(path)
        axes = _read_ome_axes(array_path) or _infer_axes(array)
        return array if axes is None else _ChannelsLastView(array, axes)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except ImportError:
        raise InputError(f"{path}: reading a Zarr store requires `pip install zarr`") from None
    except (OSError, ValueError, TypeError, LookupError, AttributeError) as error:
        raise InputError(f"{path}: the Zarr store is damaged ({error})") from error


def _open_array(path: Path) -> tuple[zarr.Array[Any], Path]:
    import zarr

    node = zarr.open(path, mode="r")
    if isinstance(node, zarr.Array):
        return node, path
    metadata = _get_ome_metadata(node)
    if "multiscales" in metadata:  # The levels are listed from the highest resolution to the lowest.
        array_path = path / metadata["multiscales"][0]["datasets"][0]["path"]
        return zarr.open_array(array_path, mode="r"), array_path
    if "bioformats2raw.layout" in metadata and is_zarr(path / "0"):
        return _open_array(path / "0")
    raise InputError(f"the store is a Zarr group; pass the directory of one of its arrays, such as {path / '0'}")


def _get_ome_metadata(node: zarr.Group | zarr.Array[Any]) -> dict[str, Any]:
    attributes: dict[str, Any] = node.attrs.asdict()
    return dict(attributes.get("ome", attributes))


def _read_ome_axes(array_path: Path) -> list[str] | None:
    """Returns the axes from the `multiscales` of the group that lists the array, or None if there is none."""
    import zarr

    array_path = array_path.resolve()
    for group_path in itertools.takewhile(is_zarr, array_path.parents):
        for multiscale in _get_ome_metadata(zarr.open(group_path, mode="r")).get("multiscales", ()):
            if any(group_path / level["path"] == array_path for level in multiscale.get("datasets", ())):
                axes = [_normalize_axis(axis) for axis in multiscale.get("axes", ())]
                return axes if {"y", "x"} <= set(axes) else None
    return None


def _infer_axes(array: zarr.Array[Any]) -> list[str] | None:
    """Returns the axes of an array without OME metadata, or None if it needs no transposition."""
    attributes: dict[str, Any] = array.attrs.asdict()
    names = getattr(array.metadata, "dimension_names", None) or attributes.get("_ARRAY_DIMENSIONS", ())
    axes = [_normalize_axis(name) for name in names]
    if {"y", "x"} <= set(axes):
        return None if axes[:2] == ["y", "x"] and array.ndim <= 3 else axes
    if array.ndim == len(_DEFAULT_OME_AXES):
        return list(_DEFAULT_OME_AXES)
    return ["c", "y", "x"] if array.ndim == 3 and array.shape[0] <= 4 < array.shape[2] else None


def _normalize_axis(axis: dict[str, str] | str | None) -> str:
    """Returns the lowercase name of an axis, or `c` for a channel axis."""
    if isinstance(axis, dict):
        axis = "c" if axis.get("type") == "channel" else axis["name"]
    name = str(axis).lower()
    return _AXIS_ALIASES.get(name, name)
