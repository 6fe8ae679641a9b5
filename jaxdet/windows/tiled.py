"""`sweep_tiled`: sweeping an image that does not fit in memory."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import PyTreeDef

from jaxdet.devices import get_default_devices
from jaxdet.errors import InputError
from jaxdet.images.memory_map import release_pages
from jaxdet.images.sources import ImageSource, Region, RegionMask, SliceableArray
from jaxdet.structures import PyTree
from jaxdet.validation import Size, as_size
from jaxdet.windows.grid import Borders, Grid, check_borders
from jaxdet.windows.planning.memory_limit import get_memory_limit
from jaxdet.windows.planning.tiling import Tile, allocate_outputs, plan_tiling
from jaxdet.windows.tracing.classifier import check_no_side_effects, trace_classifier
from jaxdet.windows.tracing.compilation import is_being_traced
from jaxdet.windows.tracing.graph import Graph, Var

_DEFAULT_TILE_SIZE = 2048
_DEFAULT_MASKED_TILE_SIZE = 1024  # Smaller tiles follow a mask more closely, but share less computation.
_MIN_TILE_TO_WINDOW_RATIO = 4
_MAX_TILE_BYTES = 64 << 20  # for a tile's pixels and results together
_DEFAULT_MEMORY_FRACTION = 0.5  # of the default memory limit of `sweep`


class _OutputArray(Protocol):
    def __setitem__(self, region: Region, values: np.ndarray, /) -> None: ...


def sweep_tiled(
    f: Callable[..., PyTree],
    *,
    window: Size,
    stride: Size,
    cover: bool = False,
    borders: Borders = "crop",
    tile: Size | None = None,
    mask: SliceableArray | None = None,
    out: PyTree = None,
    progress: Callable[[int, int], None] | None = None,
    memory: int | None = None,
    devices: Sequence[jax.Device] | None = None,
) -> Callable[..., PyTree]:
    """Applies `sweep` to an image that is read by slicing: a memory map, a Zarr or HDF5 array, or `jaxdet.open_image`.

    The result matches `sweep` up to rounding for any tile size. All tiles have the same shape, so one program is
    compiled. A background thread reads the next tiles while the devices compute.

    Args:
        f: The classifier, as for `sweep`.
        window: The crop size in pixels, an int or `(height, width)`.
        stride: The distance between windows in pixels, an int or `(vertical, horizontal)`.
        cover: Whether to add a last row and column of windows aligned with the image's edge.
        borders: Where the classifier's padding is applied, as for `sweep`.
        tile: The maximum extent of one tile's windows in pixels, an int or `(height, width)`. The default is 2048, or
            1024 with a mask. It is larger for large windows, and smaller if a tile's pixels and results would exceed
            64 MiB.
        mask: A 2-D array of any resolution, which is stretched over the image. Windows that cover only zeros get NaN,
            or 0 in a result that is not a float. A tile that has only such windows is not read.
        out: The destination: an array of the result's shape that supports `out[a:b, c:d] = values`, or a pytree of
            such arrays.
        progress: Called with the number of completed windows and the total, at the start and after each tile. Both
            numbers exclude the tiles that the mask skips.
        memory: The approximate limit on each device's working memory in bytes. The default is 640 MiB on CPU.
        devices: The devices to use, each of which processes one tile at a time. The default is all local devices.

    Returns:
        A function `swept(image, *args, **kwargs)` that returns `out`, or else NumPy arrays `[rows, cols, *shape]`.

    Raises:
        InputError: As for `sweep`, or if a region cannot be read. The message then names the region, and each element
            of `out` either holds its result or is unmodified.

    Example:
        >>> image = np.arange(60 * 80, dtype=np.float32).reshape(60, 80, 1)
        >>> scores = sweep_tiled(jnp.max, window=20, stride=10, tile=40)(image)
        >>> scores.shape, scores[-1, -1].item()
        ((5, 7), 4799.0)
    """
    check_borders(borders)
    grid = Grid.from_arguments(window, stride, cover)
    tile_size = None if tile is None else as_size(tile, "tile")
    if tile_size and (tile_size[0] < grid.window[0] or tile_size[1] < grid.window[1]):
        raise InputError(f"tile, {tile}, must be at least as large as the window, {window}")
    if devices is not None and not _is_list_of_distinct_devices(devices):
        raise InputError(f"devices must be a list of distinct devices, such as jax.local_devices(), not {devices!r}")
    report_progress = progress or (lambda completed_count, total_count: None)

    def sweep_image(image: SliceableArray, *args: PyTree, **kwargs: PyTree) -> PyTree:
        source = ImageSource(image)
        graph, weights, result_structure = trace_classifier(f, source, grid, args, kwargs)
        check_no_side_effects(graph)
        if is_being_traced(weights):
            raise InputError("sweep_tiled runs on the host and cannot be traced; under jit, vmap or grad use sweep")
        memory_limit = get_memory_limit(memory)
        if memory is None:
            memory_limit = int(memory_limit * _DEFAULT_MEMORY_FRACTION)
        selected_devices = devices or get_default_devices()
        region_mask = None if mask is None else RegionMask(mask, source.shape)
        outputs = _get_output_arrays(out, graph, result_structure, grid.count_windows(source.shape))
        max_tile_size = tile_size or _get_default_tile_size(graph, grid, has_mask=mask is not None)
        tiling = plan_tiling(
            graph, grid, source.shape, borders=borders, max_tile_size=max_tile_size, device_count=len(selected_devices)
        )
        row_origins, column_origins = grid.get_origins(source.shape)

        def get_window_mask(tile: Tile) -> np.ndarray | None:
            if region_mask is None:
                return None
            rows, cols = tile.window_region
            return region_mask.find_overlapping_windows(row_origins[rows], column_origins[cols], grid.window)

        active_tiles = []
        for tile in tiling.tiles:
            window_mask = get_window_mask(tile)
            if window_mask is None or window_mask.any():
                active_tiles.append(tile)
            else:
                _write_tile(outputs, tile, [_make_masked_output(var, window_mask) for var in graph.outputs])
        tiling = dataclasses.replace(tiling, tiles=active_tiles)

        completed_count = 0
        total_count = sum(tile.window_count for tile in active_tiles)
        report_progress(completed_count, total_count)
        with contextlib.closing(tiling.run(source, weights, selected_devices, memory_limit)) as results:
            for tile, tile_outputs in results:
                _write_tile(outputs, tile, _apply_window_mask(graph, tile_outputs, get_window_mask(tile)))
                completed_count += tile.window_count
                report_progress(completed_count, total_count)
        return result_structure.unflatten(outputs) if out is None else out

    return sweep_image


def _is_list_of_distinct_devices(devices: object) -> bool:
    if not isinstance(devices, Sequence) or not all(isinstance(device, jax.Device) for device in devices):
        return False
    return 0 < len(devices) == len(set(devices))


def _get_default_tile_size(graph: Graph, grid: Grid, *, has_mask: bool) -> tuple[int, int]:
    preferred_size = _DEFAULT_MASKED_TILE_SIZE if has_mask else _DEFAULT_TILE_SIZE
    output_bytes_per_window = sum(var.nbytes for var in graph.outputs)
    bytes_per_pixel = graph.crop.nbytes / math.prod(grid.window) + output_bytes_per_window / math.prod(grid.stride)
    max_window_offset = math.isqrt(int(_MAX_TILE_BYTES / bytes_per_pixel))
    height, width = (
        min(max(preferred_size, _MIN_TILE_TO_WINDOW_RATIO * window), window + max_window_offset)
        for window in grid.window
    )
    return height, width


def _make_masked_output(var: Var, window_mask: np.ndarray) -> np.ndarray:
    """Returns the `[rows, cols, *shape]` output of a tile in which every window is masked out."""
    fill_value = np.nan if jnp.issubdtype(var.dtype, jnp.inexact) else 0
    return np.full((*window_mask.shape, *var.shape), fill_value, var.dtype)


def _apply_window_mask(
    graph: Graph, tile_outputs: list[np.ndarray], window_mask: np.ndarray | None
) -> list[np.ndarray]:
    if window_mask is None:
        return tile_outputs
    masked_outputs = [_make_masked_output(var, window_mask) for var in graph.outputs]
    for masked_output, tile_output in zip(masked_outputs, tile_outputs, strict=True):
        masked_output[window_mask] = tile_output[window_mask]
    return masked_outputs


def _write_tile(outputs: Sequence[_OutputArray], tile: Tile, tile_outputs: list[np.ndarray]) -> None:
    for output, tile_output in zip(outputs, tile_outputs, strict=True):
        output[tile.window_region] = tile_output
        release_pages(output)


def _get_output_arrays(
    out: PyTree, graph: Graph, result_structure: PyTreeDef, window_counts: tuple[int, int]
) -> Sequence[_OutputArray]:
    """Returns the validated leaves of `out`, or new arrays if `out` is `None`."""
    if out is None:
        return allocate_outputs(graph, window_counts)
    try:
        arrays = result_structure.flatten_up_to(out)
    except (TypeError, ValueError):
        raise InputError(f"out must have the structure of the classifier's result, {result_structure}") from None
    for array, var in zip(arrays, graph.outputs, strict=True):
        _check_output_array(array, (*window_counts, *var.shape), var.dtype)
    return arrays


def _check_output_array(array: object, expected_shape: tuple[int, ...], result_dtype: np.dtype) -> None:
    shape = getattr(array, "shape", None)
    if shape is None or tuple(shape) != expected_shape:
        description = shape or f"a {type(array).__name__}"
        raise InputError(f"out must be an array of shape {expected_shape}, not {description}")
    is_read_only = isinstance(array, np.ndarray) and not array.flags.writeable
    if is_read_only or isinstance(array, jax.Array) or not hasattr(array, "__setitem__"):
        raise InputError("out cannot be written to; pass a NumPy array, or a memory map or store open for writing")
    dtype = getattr(array, "dtype", None)
    if isinstance(dtype, np.dtype) and not _can_store(result_dtype, dtype):
        raise InputError(f"out has dtype {dtype}, which cannot hold the classifier's {result_dtype}")


def _can_store(result_dtype: np.dtype, output_dtype: np.dtype) -> bool:
    """Returns whether the cast is lossless, or only rounds a float to a narrower float."""
    are_floats = jnp.issubdtype(result_dtype, jnp.floating) and jnp.issubdtype(output_dtype, jnp.floating)
    return are_floats or np.can_cast(result_dtype, output_dtype)
