"""Estimates of a program's run time on CPU, in units of the time of one floating-point operation."""

import math

import jax

from jaxdet.windows.planning.program import Program
from jaxdet.windows.rules.step import Step

CACHE_BYTES = 24 << 20

COST_PER_STEP = 1e6
COST_PER_CACHED_BYTE = 6
COST_PER_UNCACHED_BYTE = 16
COST_PER_ALLOCATED_BYTE = 100  # page faults
COST_PER_MATRIX_BYTE = 30  # Each run of a step reads its weights.
COST_PER_FILTER_BYTE = 200  # Each run of a spatial convolution also transforms its kernel.


def is_cpu_backend() -> bool:
    """Returns whether the default backend is the CPU, which is the only one that these estimates describe."""
    return jax.default_backend() == "cpu"


def estimate_program_cost(program: Program[Step], peak_bytes: int, position_fraction: float = 1) -> float:
    """Estimates one run of `program` on `position_fraction` of its positions, with a working set of `peak_bytes`."""
    cost_per_byte = COST_PER_CACHED_BYTE if peak_bytes <= CACHE_BYTES else COST_PER_UNCACHED_BYTE
    traffic_cost = program.estimate_traffic_bytes() * cost_per_byte * position_fraction
    return traffic_cost + sum(step.flops * position_fraction + _estimate_fixed_cost(step) for step in program.steps)


def estimate_copy_cost(byte_count: int) -> float:
    """Estimates copying `byte_count` bytes that are not in the cache."""
    return byte_count * COST_PER_UNCACHED_BYTE


def estimate_allocation_cost(peak_bytes: int) -> float:
    """Estimates the page faults of a working set of `peak_bytes`, which occur once per call."""
    return COST_PER_ALLOCATED_BYTE * max(peak_bytes - CACHE_BYTES, 0)


def _estimate_fixed_cost(step: Step) -> float:
    """Estimates the part of one run of `step` that does not depend on the number of positions."""
    weight_bytes = sum(var.nbytes for var in step.inputs if not var.depends_on_crop)
    cost_per_byte = COST_PER_FILTER_BYTE if _is_spatial_convolution(step) else COST_PER_MATRIX_BYTE
    return COST_PER_STEP + weight_bytes * cost_per_byte


def _is_spatial_convolution(step: Step) -> bool:
    if step.node.name == "conv_general_dilated":
        spatial_dims = step.node.params["dimension_numbers"].rhs_spec[2:]
        return math.prod(step.inputs[1].shape[dim] for dim in spatial_dims) > 1
    return step.node.name == "dot_general" and not step.is_local
