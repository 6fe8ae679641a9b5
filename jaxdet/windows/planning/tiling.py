"""Dividing an image's windows into tiles of one shape, and sweeping the tiles on several devices in parallel."""

import contextlib
import itertools
import math
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxdet.errors import InputError
from jaxdet.images.sources import TILE_PREFETCH_BYTES, ImageSource, Region
from jaxdet.images.unit_range import check_unit_range
from jaxdet.prefetch import map_with_prefetch
from jaxdet.windows.grid import Borders, Grid
from jaxdet.windows.planning.schedule import plan_schedule
from jaxdet.windows.planning.strips import Strips, compute_halo, split_into_strips
from jaxdet.windows.tracing import compilation
from jaxdet.windows.tracing.graph import Graph

_MESH_AXIS = "tiles"


class Tile(NamedTuple):
    """One region of an image, and the windows whose results it provides.

    Attributes:
        pixel_region: The pixels to read.
        window_region: The provided windows, as slices of the image's grid of windows.
        local_window_region: The same windows, as slices of the tile's grid of windows.
    """

    pixel_region: Region
    window_region: Region
    local_window_region: Region

    @property
    def window_count(self) -> int:
        """The number of provided windows."""
        rows, cols = self.window_region
        return (rows.stop - rows.start) * (cols.stop - cols.start)


type TileResult = tuple[Tile, list[np.ndarray]]
"""A tile, and each output of the classifier for its `window_region`."""


@dataclass(frozen=True)
class Tiling:
    """Tiles of one shape that together provide each window of an image once.

    Attributes:
        graph: The classifier.
        grid: The windows.
        borders: The `borders` argument of the sweep.
        tile_shape: The shape of each tile's pixels, including channels.
        tiles: The tiles in row-major order.
    """

    graph: Graph
    grid: Grid
    borders: Borders
    tile_shape: tuple[int, ...]
    tiles: list[Tile]

    def run(
        self, source: ImageSource, weights: Sequence[ArrayLike], devices: Sequence[jax.Device], memory_limit: int
    ) -> Generator[TileResult, None, None]:
        """Yields the result of each tile in order.

        While each device computes one tile, a thread reads the next tiles and the caller processes the previous
        results. If a read fails, the results in flight are yielded before the error is raised.
        """
        devices = devices[: len(self.tiles)]
        if not devices:
            return
        device_count = len(devices)
        mesh = jax.sharding.Mesh(np.array(devices), (_MESH_AXIS,))
        tile_placement = devices[0] if device_count == 1 else jax.NamedSharding(mesh, jax.P(_MESH_AXIS))
        weight_placement = devices[0] if device_count == 1 else jax.NamedSharding(mesh, jax.P())
        weights = jax.device_put(weights, weight_placement)
        static_args = (self.grid, self.tile_shape, self.borders, memory_limit, mesh)
        batches = list(itertools.batched(self.tiles, device_count))

        def read_batch(tiles: Sequence[Tile]) -> np.ndarray:
            """Stacks the tiles' pixels vertically, repeating the last tile for idle devices."""
            regions = [source.read(tile.pixel_region) for tile in tiles]
            if self.graph.requires_unit_range:
                for region in regions:
                    check_unit_range(region)
            if device_count == 1:
                return regions[0]
            return np.concatenate(regions + regions[-1:] * (device_count - len(regions)))

        def fetch_results(tiles: Sequence[Tile], outputs: list[jax.Array]) -> Iterator[TileResult]:
            """Waits for the outputs of a batch and yields each tile's part."""
            shards_by_output = [np.split(np.asarray(output), device_count) for output in outputs]
            for index, tile in enumerate(tiles):
                yield tile, [shards[index][tile.local_window_region] for shards in shards_by_output]

        pending_results: Iterator[TileResult] = iter(())
        with contextlib.closing(map_with_prefetch(read_batch, batches, max_bytes=TILE_PREFETCH_BYTES)) as batch_pixels:
            for tiles in batches:
                try:
                    pixels = jax.device_put(next(batch_pixels), tile_placement)
                except InputError:
                    yield from pending_results
                    raise
                # The batch is dispatched before waiting for the previous one, so that the devices stay busy.
                outputs = compilation.run_compiled(_build_sharded_sweep, self.graph, static_args, pixels, weights)
                yield from pending_results
                pending_results = fetch_results(tiles, outputs)
        yield from pending_results


def plan_tiling(
    graph: Graph,
    grid: Grid,
    image_shape: tuple[int, ...],
    *,
    borders: Borders,
    max_tile_size: tuple[int, int],
    device_count: int,
) -> Tiling:
    """Returns the tiling with the least work per device among those whose windows span at most `max_tile_size`."""
    origins = grid.get_origins(image_shape)
    halo = compute_halo(graph, grid, image_shape) if borders == "image" else 0

    def list_candidates(axis: int) -> list[Strips]:
        window = grid.window[axis]
        stride = grid.stride[axis]
        length = image_shape[axis] if borders == "image" else int(origins[axis][-1]) + window
        regular_count = (length - window) // stride + 1
        max_windows_per_tile = max(max_tile_size[axis] - window, 0) // stride + 1
        min_strip_count = math.ceil(regular_count / max_windows_per_tile)
        strip_counts = range(min_strip_count, min_strip_count + device_count)
        window_counts = dict.fromkeys(math.ceil(regular_count / strip_count) for strip_count in strip_counts)
        return [
            split_into_strips(origins[axis], length, window, stride, max_window_count=window_count, halo=halo)[0]
            for window_count in window_counts
        ]

    def count_pixels_per_device(candidate: tuple[Strips, Strips]) -> int:
        rows, cols = candidate
        return math.ceil(len(rows.starts) * len(cols.starts) / device_count) * rows.extent * cols.extent

    rows, cols = min(itertools.product(list_candidates(0), list_candidates(1)), key=count_pixels_per_device)
    slice_pairs = itertools.product(_iterate_tile_slices(rows), _iterate_tile_slices(cols))
    tiles = [Tile(*zip(row_slices, column_slices, strict=True)) for row_slices, column_slices in slice_pairs]
    return Tiling(graph, grid, borders, (rows.extent, cols.extent, *image_shape[2:]), tiles)


def allocate_outputs(graph: Graph, window_counts: tuple[int, int]) -> list[np.ndarray]:
    """Returns an uninitialized `[rows, cols, *shape]` host array for each output of the classifier."""
    return [np.empty((*window_counts, *var.shape), var.dtype) for var in graph.outputs]


def _iterate_tile_slices(strips: Strips) -> Iterator[tuple[slice, slice, slice]]:
    """Yields the three fields of `Tile` along one axis, for each strip."""
    strip_indices, local_indices = np.divmod(strips.window_indices, len(strips.origins))
    window_bounds = np.searchsorted(strip_indices, np.arange(len(strips.starts) + 1)).tolist()
    for pixel_start, (start, stop) in zip(strips.starts.tolist(), itertools.pairwise(window_bounds), strict=True):
        local_start = int(local_indices[start])
        pixel_slice = slice(pixel_start, pixel_start + strips.extent)
        yield pixel_slice, slice(start, stop), slice(local_start, local_start + stop - start)


def _build_sharded_sweep(
    graph: Graph,
    grid: Grid,
    tile_shape: tuple[int, ...],
    borders: Borders,
    memory_limit: int,
    mesh: jax.sharding.Mesh,
    *,
    differentiable: bool,
) -> compilation.SweepFunction:
    """Returns a function that sweeps one tile on each device of `mesh`, given the tiles stacked vertically."""
    schedule = plan_schedule(
        graph, grid, tile_shape, borders=borders, memory_limit=memory_limit, differentiable=differentiable
    )
    if mesh.size == 1:
        return schedule.run
    in_specs = (jax.P(_MESH_AXIS), *[jax.P()] * len(graph.weights))
    return jax.shard_map(schedule.run, mesh=mesh, in_specs=in_specs, out_specs=jax.P(_MESH_AXIS), check_vma=False)
