"""Running consecutive local steps on microbatches of positions, so that their values stay in the CPU cache."""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
from jax import lax

from jaxdet.ops.arguments import mark_varying_like
from jaxdet.windows.planning import cost_model
from jaxdet.windows.planning.program import SCRATCH_ITEMSIZE, Program
from jaxdet.windows.rules.step import Step
from jaxdet.windows.tracing.graph import Values, Var, eliminate_dead_code, get_value

# The candidate sizes are the largest one that fits in the cache, times these factors.
_BATCH_SIZE_FACTORS = (1, 2, 4, 8, 16)


@dataclass(frozen=True)
class MicrobatchLoop:
    """A loop that runs local steps on one microbatch of positions at a time. To a `Program` it is a single step.

    Attributes:
        program: Local steps on the same positions, of which only the first may gather its operands.
        inputs: The values that the steps read and do not compute.
        outputs: The values that are needed after the loop.
        batch_count: The number of iterations.
        batch_size: The number of positions in each iteration. The last microbatch overlaps the previous one.
    """

    program: Program[Step]
    inputs: list[Var]
    outputs: list[Var]
    batch_count: int
    batch_size: int

    @property
    def position_count(self) -> int:
        """The number of positions in all microbatches together."""
        return self.program.steps[0].layout.position_count

    @property
    def position_fraction(self) -> float:
        """The fraction of the positions that one microbatch holds."""
        return self.batch_size / self.position_count

    @functools.cached_property
    def peak_bytes(self) -> int:
        """The estimated working set of one microbatch."""
        return int(self.program.estimate_peak_bytes() * self.position_fraction)

    @property
    def scratch_size(self) -> int:
        """The number of temporary elements, including the operands that the first step gathers."""
        return self.peak_bytes // SCRATCH_ITEMSIZE + self.program.steps[0].gathered_size

    @property
    def steps(self) -> list[Step]:
        """The steps, with FLOP counts that include the overlap of the last microbatch."""
        return [
            replace(step, flops=round(step.flops * self.position_fraction * self.batch_count))
            for step in self.program.steps
        ]

    def estimate_cost(self) -> float:
        """Estimates the run time of the loop, in the units of `cost_model`."""
        batch_cost = cost_model.estimate_program_cost(self.program, self.peak_bytes, self.position_fraction)
        copied_bytes = self.program.count_bytes(*self.inputs) + 2 * self.program.count_bytes(*self.outputs)
        return self.batch_count * batch_cost + cost_model.estimate_copy_cost(copied_bytes)

    def run(self, *values: jax.Array) -> list[jax.Array]:
        """Returns the data of the outputs, given the data of each input, or its value if it is a constant."""
        first_step, *later_steps = self.program.steps
        input_values = dict(zip(self.inputs, values, strict=True))
        first_operands = first_step.gather_operands(*(get_value(input_values, var) for var in first_step.inputs))
        later_inputs = {var: input_values[var] for step in later_steps for var in step.inputs if var in input_values}

        def run_microbatch(index: jax.Array, buffers: list[jax.Array]) -> list[jax.Array]:
            start = lax.min(index * self.batch_size, self.position_count - self.batch_size)

            def slice_microbatch(var: Var, data: jax.Array) -> jax.Array:
                if not var.depends_on_crop:
                    return data
                return lax.dynamic_slice_in_dim(lax.collapse(data, 0, 2), start, self.batch_size)[None]

            first_outputs = first_step.compute(*map(slice_microbatch, first_step.inputs, first_operands))
            batch_values = dict(zip(first_step.outputs, first_outputs, strict=True))
            batch_values |= {var: slice_microbatch(var, data) for var, data in later_inputs.items()}
            batch_values = Program(later_steps, self.program.layouts).run(batch_values)
            return [
                lax.dynamic_update_slice_in_dim(buffer, batch_values[var][0].astype(buffer.dtype), start, 0)
                for buffer, var in zip(buffers, self.outputs, strict=True)
            ]

        buffers = [self._allocate_output_buffer(var, input_values) for var in self.outputs]
        buffers = lax.fori_loop(0, self.batch_count, run_microbatch, buffers)
        return [
            buffer.reshape(*first_step.layout.unique_counts, *buffer.shape[1:]).astype(var.dtype)
            for buffer, var in zip(buffers, self.outputs, strict=True)
        ]

    def _allocate_output_buffer(self, var: Var, input_values: Values) -> jax.Array:
        """Returns `[positions, ...]` zeros that vary over the same `shard_map` axes as the inputs of `var`."""
        # XLA would copy a 16-bit float buffer in every iteration.
        dtype = jnp.float32 if var.dtype in (jnp.bfloat16, jnp.float16) else var.dtype
        zeros = jnp.zeros((self.position_count, *self.program.layouts[var].get_position_shape(var)), dtype)
        steps = eliminate_dead_code(self.program.steps, [var])
        dependencies = [input_values[source] for step in steps for source in step.inputs if source in input_values]
        return mark_varying_like(zeros, dependencies)


def plan_microbatches(program: Program[Step], outputs: Sequence[Var]) -> Program[Step | MicrobatchLoop]:
    """Replaces each sequence of local steps in `program` with a `MicrobatchLoop`, where that is faster."""
    last_uses = program.find_last_uses() | dict.fromkeys(outputs, len(program.steps))
    new_steps: list[Step | MicrobatchLoop] = []
    group_end = 0
    for steps in _group_local_steps(program.steps):
        group_end += len(steps)
        loop = None
        if steps[0].is_local:
            computed_vars = dict.fromkeys(var for step in steps for var in step.outputs)
            inputs = list(dict.fromkeys(var for step in steps for var in step.inputs if var not in computed_vars))
            live_outputs = [var for var in computed_vars if last_uses.get(var, -1) >= group_end]
            loop = _select_fastest_loop(Program(steps, program.layouts), inputs, live_outputs)
        new_steps += steps if loop is None else [loop]
    return Program(new_steps, program.layouts)


def _group_local_steps(steps: list[Step]) -> Iterator[list[Step]]:
    """Yields maximal sequences of steps that fit in one `MicrobatchLoop`, and every non-local step on its own."""
    group: list[Step] = []
    for step in steps:
        if group and not _can_share_loop(group[0], step):
            yield group
            group = []
        group.append(step)
    if group:
        yield group


def _can_share_loop(first_step: Step, step: Step) -> bool:
    has_same_positions = step.layout.unique_counts == first_step.layout.unique_counts
    return first_step.is_local and step.is_local and not step.gathered_size and has_same_positions


def _select_fastest_loop(program: Program[Step], inputs: list[Var], outputs: list[Var]) -> MicrobatchLoop | None:
    """Returns the loop with the fastest batch size, or `None` if running all positions at once is at least as fast."""
    peak_bytes = program.estimate_peak_bytes()
    if peak_bytes <= cost_model.CACHE_BYTES or not program.estimate_traffic_bytes():
        return None
    position_count = program.steps[0].layout.position_count
    cached_batch_size = max(position_count * cost_model.CACHE_BYTES // peak_bytes, 1)
    batch_counts = {math.ceil(position_count / (cached_batch_size * factor)) for factor in _BATCH_SIZE_FACTORS}

    best_loop = None
    best_cost = cost_model.estimate_program_cost(program, peak_bytes) + cost_model.estimate_allocation_cost(peak_bytes)
    for batch_count in sorted(batch_counts - {1}):
        loop = MicrobatchLoop(program, inputs, outputs, batch_count, math.ceil(position_count / batch_count))
        cost = loop.estimate_cost() + cost_model.estimate_allocation_cost(loop.peak_bytes)
        if cost < best_cost:
            best_loop = loop
            best_cost = cost
    return best_loop
