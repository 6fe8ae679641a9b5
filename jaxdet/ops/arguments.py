"""Argument handling for the operations: one compilation per shape, and validation at trace time."""

import functools
import inspect
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxdet.errors import InputError


def jit_operation[**P, T](
    *static_names: str, pytree_names: tuple[str, ...] = ()
) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Returns a `jax.jit` decorator whose functions also accept lists as arguments.

    Args:
        *static_names: Names of the static parameters. Lists and arrays passed to them become tuples.
        pytree_names: Names of the parameters that take pytrees, which are passed on unchanged. A list or tuple
            passed to any other parameter becomes one array.
    """

    def decorate_function(function: Callable[P, T]) -> Callable[P, T]:
        jitted_function = jax.jit(function, static_argnames=static_names)
        parameter_names = list(inspect.signature(function).parameters)

        def convert_argument(name: str, value: object) -> object:
            if name in static_names:
                return _make_hashable(name, value)
            if name in pytree_names or not isinstance(value, list | tuple):
                return value
            if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value)):
                return jnp.asarray(value)
            return np.asarray(value)  # much faster than `jnp.asarray`

        @functools.wraps(function)
        def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
            converted_args = map(convert_argument, parameter_names, args)
            excess_args = args[len(parameter_names) :]  # passed on so that the call raises `TypeError`
            converted_kwargs = {name: convert_argument(name, value) for name, value in kwargs.items()}
            return jitted_function(*converted_args, *excess_args, **converted_kwargs)

        return wrapper

    return decorate_function


def _make_hashable(name: str, value: object) -> object:
    """Converts arrays and lists in the static argument `name` to nested tuples."""
    if isinstance(value, jax.core.Tracer):
        raise InputError(f"{name} determines the shape of the computation and cannot be a traced value")
    if isinstance(value, np.ndarray | jax.Array):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return tuple(_make_hashable(name, item) for item in value)
    return value


def as_boxes(boxes: ArrayLike, name: str = "boxes", *, ndim: int | None = None) -> jax.Array:
    """Returns `boxes` as float32 `[..., 4]`, with `ndim` axes if that is given. An empty list becomes `[0, 4]`."""
    boxes = jnp.asarray(boxes, jnp.float32)
    if boxes.shape == (0,):
        boxes = boxes.reshape(0, 4)
    if boxes.shape[-1:] != (4,) or ndim not in (None, boxes.ndim):
        expected_shape = "[..., 4]" if ndim is None else "[N, 4] (use jax.vmap for a batch)"
        raise InputError(f"{name} must have shape {expected_shape}, not {list(boxes.shape)}")
    return boxes


def as_column(values: ArrayLike, name: str, length: int) -> jax.Array:
    """Returns `values` as an array of shape `[length]`."""
    values = jnp.asarray(values)
    if values.shape != (length,):
        raise InputError(f"{name} must have shape [{length}], one entry for each row, not {list(values.shape)}")
    return values


def as_mask(valid: ArrayLike | None, name: str, length: int) -> jax.Array:
    """Returns `valid` as `[length]` booleans, all true if it is `None`."""
    if valid is None:
        return jnp.ones(length, bool)
    return as_column(valid, name, length).astype(bool)


def as_feature_map(features: ArrayLike, name: str = "features") -> jax.Array:
    """Returns `features` as one `[H, W, C]` array with at least one cell."""
    features = jnp.asarray(features)
    if features.ndim != 3 or 0 in features.shape[:2]:
        raise InputError(
            f"{name} must have shape [H, W, C] with at least one cell (use jax.vmap for a batch), "
            f"not {list(features.shape)}"
        )
    return features


def get_interpolation_dtype(array: jax.Array) -> jnp.dtype:
    """Returns the dtype of values interpolated from `array`: its dtype if that is floating, and float32 otherwise."""
    return array.dtype if jnp.issubdtype(array.dtype, jnp.floating) else jnp.dtype(jnp.float32)


def get_accumulator_dtype(array: jax.Array) -> jnp.dtype:
    """Returns the dtype in which to sum values of `array`: at least float32."""
    return jnp.promote_types(array.dtype, jnp.float32)


def mark_varying_like[T](state: T, *inputs: object) -> T:
    """Marks the initial `state` of a loop as varying over the same mesh axes as the pytrees `inputs`.

    `shard_map` requires a loop's carry to keep its type. Selecting between a value and itself, on a predicate that
    depends on `inputs`, changes only that type, and XLA removes the select.
    """
    first_elements = [jnp.ravel(leaf)[:1] for leaf in jax.tree.leaves(inputs)]
    # Equality is defined for every dtype, including random keys.
    predicate = jnp.concatenate([element == element for element in first_elements]).any()
    return jax.tree.map(lambda leaf: jnp.where(predicate, leaf, leaf), state)
