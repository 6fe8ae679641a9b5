"""The computation for one block of windows, from the block's pixels to each window's outputs."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from jaxdet.windows.grid import Borders
from jaxdet.windows.indexing.gather import gather_positions
from jaxdet.windows.indexing.layout import Layout, gather_windows, make_axis_layout
from jaxdet.windows.indexing.value_numbering import number_pixels
from jaxdet.windows.planning import cost_model
from jaxdet.windows.planning.microbatching import MicrobatchLoop, plan_microbatches
from jaxdet.windows.planning.program import Program, plan_program
from jaxdet.windows.planning.whole_image import plan_trunk, slice_into_windows
from jaxdet.windows.rules.step import RuleContext, Step
from jaxdet.windows.tracing.graph import Graph, Values, Var, get_value

type Origins = tuple[int, ...]
"""The first pixel of each window along one axis, relative to the block."""


@dataclass(frozen=True)
class Block:
    """A rectangle of windows that share computation.

    Attributes:
        graph: The classifier.
        window_counts: The number of rows and columns of windows.
        trunk: The steps that run once on the block's pixels as a single image. Empty unless `borders="image"`.
        head_inputs: For each value that the head reads from the trunk, the rows and columns that the windows cover.
        head: The steps that run on the windows.
    """

    graph: Graph
    window_counts: tuple[int, int]
    trunk: Program[Step]
    head_inputs: dict[Var, tuple[np.ndarray, np.ndarray]]
    head: Program[Step | MicrobatchLoop]

    @property
    def steps(self) -> list[Step]:
        """All steps in execution order, including those inside microbatch loops."""
        steps = list(self.trunk.steps)
        for step in self.head.steps:
            steps += step.steps if isinstance(step, MicrobatchLoop) else [step]
        return steps

    def estimate_peak_bytes(self) -> int:
        """Estimates the maximum number of bytes that the forward pass uses at once."""
        input_bytes = self.trunk.count_bytes(*self.head_inputs) + self.head.count_bytes(*self.head_inputs)
        return input_bytes + max(self.trunk.estimate_peak_bytes(), self.head.estimate_peak_bytes())

    def estimate_residual_bytes(self) -> int:
        """Estimates the number of bytes that the backward pass stores."""
        programs = (self.trunk, self._get_unbatched_head())
        return sum(program.estimate_traffic_bytes() + 2 * program.estimate_im2col_bytes() for program in programs)

    def estimate_cost(self, peak_bytes: int) -> float:
        """Estimates the run time on CPU, in the units of `cost_model`, with a working set of `peak_bytes`."""
        trunk_cost = cost_model.estimate_program_cost(self.trunk, peak_bytes)
        head_cost = cost_model.estimate_program_cost(self._get_unbatched_head(), peak_bytes)
        loop_cost = sum(step.estimate_cost() for step in self.head.steps if isinstance(step, MicrobatchLoop))
        return trunk_cost + head_cost + loop_cost

    def run(self, pixels: jax.Array, constants: Values) -> list[jax.Array]:
        """Returns each output of the classifier as `[window rows, window columns, *shape]`."""
        trunk_values = self.trunk.run(constants | {self.graph.crop: pixels[:, :, None, None]})
        head_inputs = {var: gather_positions(trunk_values[var], *indices) for var, indices in self.head_inputs.items()}
        head_values = self.head.run(constants | head_inputs)
        outputs = []
        for var in self.graph.outputs:
            if var.depends_on_crop:
                outputs.append(gather_windows(head_values[var], self.head.layouts[var]))
            else:
                outputs.append(jnp.broadcast_to(get_value(constants, var), (*self.window_counts, *var.shape)))
        return outputs

    def _get_unbatched_head(self) -> Program[Step]:
        """Returns the head without its microbatch loops. A differentiable block has no such loops."""
        return Program([step for step in self.head.steps if isinstance(step, Step)], self.head.layouts)


def plan_block(
    graph: Graph, origins: tuple[Origins, Origins], extent: tuple[int, int], *, borders: Borders, differentiable: bool
) -> Block:
    """Plans the windows at `origins` on a region of `extent` pixels."""
    nodes = [node for node in graph.get_live_nodes(keep_custom_derivatives=differentiable) if node.depends_on_crop]
    trunk_context = _make_trunk_context(graph.crop, extent, differentiable)
    trunk = plan_trunk(nodes, trunk_context) if borders == "image" else Program[Step]([], trunk_context.layouts)

    trunk_nodes = {step.node for step in trunk.steps}
    head_nodes = [node for node in nodes if node not in trunk_nodes]
    used_vars = [var for node in head_nodes for var in node.inputs] + graph.outputs
    head_layouts = {}
    head_inputs = {}
    for var in dict.fromkeys(var for var in used_vars if var in trunk.layouts):
        row_layout, row_indices = slice_into_windows(var, trunk.layouts[var].rows, origins[0], axis=0)
        column_layout, column_indices = slice_into_windows(var, trunk.layouts[var].cols, origins[1], axis=1)
        head_layouts[var] = Layout(row_layout, column_layout)
        head_inputs[var] = (row_indices, column_indices)

    program = plan_program(head_nodes, RuleContext(head_layouts, differentiable), graph.outputs)
    if cost_model.is_cpu_backend() and not differentiable:
        head = plan_microbatches(program, graph.outputs)
    else:
        head = Program([*program.steps], program.layouts)
    return Block(graph, (len(origins[0]), len(origins[1])), trunk, head_inputs, head)


def _make_trunk_context(crop: Var, extent: tuple[int, int], differentiable: bool) -> RuleContext:
    """Returns a context in which `crop` is a single window of `extent` pixels."""
    row_numbering, _ = number_pixels((0,), extent[0])
    column_numbering, _ = number_pixels((0,), extent[1])
    layout = Layout(make_axis_layout(row_numbering, 0), make_axis_layout(column_numbering, 1))
    extra_pixels = (extent[0] - crop.shape[0], extent[1] - crop.shape[1])
    return RuleContext({crop: layout}, differentiable, extra_pixels)
