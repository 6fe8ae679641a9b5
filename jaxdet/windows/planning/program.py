"""A sequence of steps, and estimates of the memory that it uses."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import jax
import numpy as np

from jaxdet.windows.indexing.layout import Layout
from jaxdet.windows.rules.dispatch import plan_node
from jaxdet.windows.rules.step import RuleContext, Step
from jaxdet.windows.tracing import primitives
from jaxdet.windows.tracing.graph import Node, Operation, Values, Var, eliminate_dead_code, get_value

SCRATCH_ITEMSIZE = 4
"""The bytes that are assumed for each element of a step's `scratch_size`."""


class Runnable(Operation, Protocol):
    """A `Step`, or a loop over microbatches of several steps."""

    @property
    def scratch_size(self) -> int: ...

    def run(self, *values: jax.Array) -> Sequence[jax.Array]: ...


@dataclass(frozen=True)
class Program[T: Runnable]:
    """Steps in execution order, and the layouts of the values that they read and write."""

    steps: list[T]
    layouts: dict[Var, Layout]

    def run(self, values: Values) -> Values:
        """Adds the data of each step's outputs to `values` in place and returns `values`."""
        for step in self.steps:
            inputs = [get_value(values, var) for var in step.inputs]
            values.update(zip(step.outputs, step.run(*inputs), strict=True))
        return values

    def count_bytes(self, *variables: Var) -> int:
        """Returns the total bytes of the data of `variables`. Constants count as zero."""
        return sum(
            self.layouts[var].count_elements(var) * var.dtype.itemsize for var in variables if var in self.layouts
        )

    def find_last_uses(self) -> dict[Var, int]:
        """Returns the index of the last step that reads each value."""
        return {var: index for index, step in enumerate(self.steps) for var in step.inputs}

    def estimate_peak_bytes(self) -> int:
        """Estimates the maximum number of bytes that are live at once, excluding the program's inputs."""
        last_uses = self.find_last_uses()
        byte_changes = np.zeros(len(self.steps) + 1, np.int64)
        for index, step in enumerate(self.steps):
            for var in step.outputs:
                byte_count = self.count_bytes(var)
                byte_changes[index] += byte_count
                byte_changes[last_uses.get(var, index) + 1] -= byte_count
        live_bytes = byte_changes.cumsum().tolist()
        step_bytes = (live_bytes[index] + SCRATCH_ITEMSIZE * step.scratch_size for index, step in enumerate(self.steps))
        return max(step_bytes, default=0)

    def estimate_im2col_bytes(self: Program[Step]) -> int:
        """Estimates the bytes of the convolutions' input patches, which the backward pass on CPU stores."""
        steps = (step for step in self.steps if step.node.name in ("conv_general_dilated", "dot_general"))
        # Each 4-byte patch element takes part in one multiply-add, or two FLOPs, per output feature.
        return sum(2 * step.flops // primitives.count_output_features(step.node) for step in steps)

    def estimate_traffic_bytes(self: Program[Step]) -> int:
        """Estimates the bytes written to and read from memory. XLA fuses elementwise steps and data movement."""
        steps = (step for step in self.steps if step.node.name not in primitives.FUSIBLE or step.sharing_end_reason)
        return sum(2 * self.count_bytes(*step.outputs) + SCRATCH_ITEMSIZE * step.scratch_size for step in steps)


def plan_program(nodes: Sequence[Node], context: RuleContext, outputs: Sequence[Var]) -> Program[Step]:
    """Plans the steps that compute `outputs` from the values whose layouts are in `context`."""
    steps = [plan_node(node, context) for node in nodes]
    return Program(eliminate_dead_code(steps, outputs), context.layouts)
