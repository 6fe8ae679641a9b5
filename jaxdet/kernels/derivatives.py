"""Pairing a fast implementation of a function with a differentiable one."""

from collections.abc import Callable

import jax
from jax.custom_derivatives import SymbolicZero


def with_derivative_of[T](
    reference: Callable[..., T], fast: Callable[..., T], *, primal: Callable[..., T] | None = None
) -> Callable[..., T]:
    """Returns a function of arrays that takes its values from `fast` and its derivatives from `reference`.

    Args:
        reference: A differentiable implementation.
        fast: An implementation that computes the same values.
        primal: An implementation that computes the primal outputs of the JVP, for a `fast` that cannot be
            differentiated. Inside a `scan`, jax 0.11.2 discards a custom JVP after applying it once, so a second
            derivative would differentiate `fast`.
    """
    function = jax.custom_jvp(lambda *args: fast(*args))

    def compute_jvp(primals: tuple[jax.Array, ...], tangents: tuple[jax.Array | SymbolicZero, ...]) -> tuple[T, T]:
        active_indices = [index for index, tangent in enumerate(tangents) if not isinstance(tangent, SymbolicZero)]

        def call_reference(*active_args: jax.Array) -> T:
            args = list(primals)
            for index, value in zip(active_indices, active_args, strict=True):
                args[index] = value
            return reference(*args)

        active_primals = [primals[index] for index in active_indices]
        active_tangents = [tangents[index] for index in active_indices]
        _, output_tangent = jax.jvp(call_reference, active_primals, active_tangents)
        return (primal or function)(*primals), output_tangent

    function.defjvp(compute_jvp, symbolic_zeros=True)
    return function
