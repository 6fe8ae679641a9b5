"""Dividing an image's windows into blocks that fit in the memory limit, and running the blocks sequentially."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdet.windows.grid import Borders, Grid
from jaxdet.windows.indexing.gather import gather_positions
from jaxdet.windows.planning import cost_model
from jaxdet.windows.planning.block import Block, plan_block
from jaxdet.windows.planning.strips import Strips, compute_halo, split_grid_into_strips
from jaxdet.windows.tracing.graph import Graph, Values, evaluate_constants

# The search for a block size stops at the first size that costs this many times the best so far.
_SEARCH_STOP_COST_RATIO = 1.5


@dataclass(frozen=True)
class Schedule:
    """The blocks of windows for one image shape.

    Attributes:
        graph: The classifier.
        row_strips: The regular strips of rows, followed by the strip that `cover` adds, if any.
        column_strips: The same for the columns.
        blocks: `blocks[i][j]` runs at every combination of a start of `row_strips[i]` and of `column_strips[j]`.
        differentiable: Whether the blocks keep custom derivatives and are recomputed in the backward pass.
    """

    graph: Graph
    row_strips: list[Strips]
    column_strips: list[Strips]
    blocks: list[list[Block]]
    differentiable: bool

    def iterate_blocks(self) -> Iterator[tuple[Block, int]]:
        """Yields each block and the number of times that it runs."""
        for rows, block_row in zip(self.row_strips, self.blocks, strict=True):
            for cols, block in zip(self.column_strips, block_row, strict=True):
                yield block, len(rows.starts) * len(cols.starts)

    def run(self, image: jax.Array, *weights: jax.Array) -> list[jax.Array]:
        """Returns each output of the classifier as `[rows, cols, *shape]`."""
        nodes = self.graph.get_live_nodes(keep_custom_derivatives=self.differentiable)
        constants = evaluate_constants(self.graph, nodes, weights)
        results = []  # indexed by row strips, column strips and output
        for rows, block_row in zip(self.row_strips, self.blocks, strict=True):
            pairs = zip(self.column_strips, block_row, strict=True)
            results.append([self._run_block(block, image, constants, rows, cols) for cols, block in pairs])

        outputs = []
        for index in range(len(self.graph.outputs)):
            output_rows = [lax.concatenate([result[index] for result in result_row], 1) for result_row in results]
            outputs.append(lax.concatenate(output_rows, 0))
        return outputs

    def _run_block(
        self, block: Block, image: jax.Array, constants: Values, rows: Strips, cols: Strips
    ) -> list[jax.Array]:
        """Runs `block` at every start of `rows` and `cols`, and returns the outputs of the windows they provide."""
        block_shape = (rows.extent, cols.extent, *image.shape[2:])
        channel_starts = [np.int32(0)] * (image.ndim - 2)

        def run_at_corner(corner: jax.Array | np.ndarray) -> list[jax.Array]:
            start = (corner[0], corner[1], *channel_starts)
            return block.run(lax.dynamic_slice(image, start, block_shape, allow_negative_indices=False), constants)

        # Recomputing each block in the backward pass keeps the activations of only one block in memory.
        run_block = jax.checkpoint(run_at_corner) if self.differentiable else run_at_corner
        corners = np.array(list(itertools.product(rows.starts, cols.starts)), np.int32)
        if len(corners) == 1:
            results = [result[None] for result in run_block(corners[0])]
        else:
            results = lax.map(run_block, jnp.asarray(corners))
        return [_assemble_windows(result, rows, cols) for result in results]


def plan_schedule(
    graph: Graph, grid: Grid, image_shape: tuple[int, ...], *, borders: Borders, memory_limit: int, differentiable: bool
) -> Schedule:
    """Returns the fastest schedule whose blocks fit in `memory_limit` bytes, or else single-window blocks."""
    halo = compute_halo(graph, grid, image_shape, differentiable=differentiable) if borders == "image" else None
    plan_cached = functools.cache(functools.partial(plan_block, graph, borders=borders, differentiable=differentiable))

    def get_block(rows: Strips, cols: Strips) -> Block:
        return plan_cached((rows.origins, cols.origins), (rows.extent, cols.extent))

    def estimate_cost(block_size: tuple[int, int]) -> float:
        row_strips, column_strips = split_grid_into_strips(grid, image_shape, block_size, halo)
        block = get_block(row_strips[0], column_strips[0])
        peak_bytes = block.estimate_peak_bytes()
        if differentiable:
            peak_bytes += block.estimate_residual_bytes()
        if peak_bytes > memory_limit:
            return math.inf
        return estimate_schedule_cost(block, peak_bytes, _count_strips(row_strips) * _count_strips(column_strips))

    block_size = _select_block_size(estimate_cost, *grid.count_windows(image_shape))
    row_strips, column_strips = split_grid_into_strips(grid, image_shape, block_size, halo)
    blocks = [[get_block(rows, cols) for cols in column_strips] for rows in row_strips]
    return Schedule(graph, row_strips, column_strips, blocks, differentiable)


def estimate_schedule_cost(block: Block, peak_bytes: int, block_count: float) -> float:
    """Estimates the time to run `block` `block_count` times. On an accelerator, fewer blocks are assumed faster."""
    if not cost_model.is_cpu_backend():
        return block_count
    return block_count * block.estimate_cost(peak_bytes) + cost_model.estimate_allocation_cost(peak_bytes)


def _count_strips(strips: list[Strips]) -> float:
    """Counts the strips along one axis. The one that `cover` adds holds a single window, so it counts as a half."""
    regular_strips, *cover_strips = strips
    return len(regular_strips.starts) + len(cover_strips) / 2


def _assemble_windows(results: jax.Array, rows: Strips, cols: Strips) -> jax.Array:
    """Converts `[blocks, block rows, block columns, *shape]` to `[rows, cols, *shape]`, dropping duplicate windows."""
    row_strip_count = len(rows.starts)
    column_strip_count = len(cols.starts)
    _, block_rows, block_columns, *shape = results.shape
    results = results.reshape(row_strip_count, column_strip_count, *results.shape[1:]).swapaxes(1, 2)
    results = results.reshape(row_strip_count * block_rows, column_strip_count * block_columns, *shape)
    return gather_positions(results, rows.window_indices, cols.window_indices)


def _select_block_size(
    estimate_cost: Callable[[tuple[int, int]], float], row_count: int, column_count: int
) -> tuple[int, int]:
    """Returns the block size, in windows, with the lowest cost, or a single window if no cost is finite."""
    costs = {(1, 1): math.inf}
    for size in _generate_block_sizes(row_count, column_count):
        costs[size] = estimate_cost(size)
        if costs[size] == math.inf or costs[size] > _SEARCH_STOP_COST_RATIO * min(costs.values()):
            break
    # Blocks that do not divide the grid compute some windows twice. A block of the same area that spans the grid's
    # full height or width may avoid that.
    area = math.prod(min(costs, key=costs.__getitem__))
    for size in [(row_count, round(area / row_count)), (round(area / column_count), column_count)]:
        if 0 < size[0] <= row_count and 0 < size[1] <= column_count:
            costs[size] = estimate_cost(size)
    return min(costs, key=costs.__getitem__)


def _generate_block_sizes(row_count: int, column_count: int) -> Iterator[tuple[int, int]]:
    """Yields block sizes that are as square as the grid allows and double in area, up to the entire grid."""
    for exponent in range(math.ceil(math.log2(row_count * column_count)) + 1):
        area = 2**exponent
        height = min(row_count, max(round(2 ** (exponent / 2)), math.ceil(area / column_count)))
        yield height, min(column_count, math.ceil(area / height))
    yield row_count, column_count
