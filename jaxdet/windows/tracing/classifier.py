"""Tracing the user's classifier on one crop, and rejecting classifiers that cannot be swept."""

import dataclasses
from collections.abc import Callable
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import PyTreeDef
from jax.typing import ArrayLike

from jaxdet.errors import InputError
from jaxdet.structures import PyTree
from jaxdet.windows.grid import Grid
from jaxdet.windows.tracing.graph import Graph
from jaxdet.windows.tracing.graph_builder import trace_graph

# Matched by name, because this package does not import Flax.
_FLAX_MUTATION_ERRORS = ("TraceContextError", "ModifyScopeVariableError")
_MUTATION_MESSAGE = (
    "the classifier mutates its state, as BatchNorm and Dropout do in training mode, so its windows would depend "
    "on each other; put the classifier in inference mode first (`.eval()` in NNX, `use_running_average=True` and "
    "`deterministic=True` in Linen)"
)


class ImageSpec(Protocol):
    """An image, or a description of one such as `jax.ShapeDtypeStruct`."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype: ...


def as_image(image: object) -> jax.Array:
    """Converts the first argument of a swept function to an array."""
    if not (hasattr(image, "__array__") or isinstance(image, list | tuple)):
        raise InputError(
            f"image must be an array, not a {type(image).__name__}; the image comes before the classifier's other "
            "arguments, as in `sweep(lambda crop, params: ..., ...)(image, params)`"
        )
    return jnp.asarray(image)


def trace_classifier(
    classifier: Callable[..., PyTree], image: ImageSpec, grid: Grid, args: tuple[PyTree, ...], kwargs: dict[str, PyTree]
) -> tuple[Graph, list[ArrayLike], PyTreeDef]:
    """Traces `classifier(crop, *args, **kwargs)` on one crop of `image`, whose pixels are not read.

    Returns:
        The graph, the values of `graph.weights`, and the pytree structure of the classifier's result. The weights
        are all arrays that the classifier closed over or was passed.

    Raises:
        InputError: `grid` does not fit `image`, or the classifier mutates its state.
    """
    grid.check_image_shape(image.shape)
    crop_shape = (*grid.window, *image.shape[2:])
    if isinstance(image, jax.core.Tracer):  # Under `shard_map` the type also lists the mesh axes that it varies over.
        crop_type = jax.typeof(image).update(shape=crop_shape, weak_type=False)
    else:
        crop_type = jax.ShapeDtypeStruct(crop_shape, jax.dtypes.canonicalize_dtype(image.dtype))

    def classify_crop(crop: jax.Array) -> tuple[PyTree, list[PyTree]]:
        # The classifier receives copies of mutable models, as under `jax.jit`. Flax's transformations write to them.
        old_leaves, structure = jax.tree.flatten((classifier, args, kwargs))
        copies = jax.tree.unflatten(structure, old_leaves)
        classifier_copy, args_copy, kwargs_copy = copies
        result = classifier_copy(crop, *args_copy, **kwargs_copy)
        new_leaves = jax.tree.leaves(copies)
        replaced_leaves = [new for old, new in zip(old_leaves, new_leaves, strict=False) if new is not old]
        return result, replaced_leaves

    try:
        graph, weights, structure = trace_graph(classify_crop, crop_type)
    except Exception as error:
        if type(error).__name__ in _FLAX_MUTATION_ERRORS:
            raise InputError(
                f"{_MUTATION_MESSAGE}. If the model uses `nnx.jit` or a similar transformation, pass the model as an "
                "argument"
            ) from error
        error.add_note(
            f"The classifier was given one crop of shape {crop_shape}, with no batch axis. "
            "For a model that takes a batch, sweep `lambda crop: model(crop[None])[0]`."
        )
        raise
    result_structure, _ = structure.children()
    result_vars = graph.outputs[: result_structure.num_leaves]
    replaced_vars = graph.outputs[result_structure.num_leaves :]
    # A leaf that was written back unchanged has no producer.
    if any(var.producer for var in replaced_vars):
        raise InputError(_MUTATION_MESSAGE)
    return dataclasses.replace(graph, outputs=result_vars), weights, result_structure


def check_no_side_effects(graph: Graph) -> None:
    """Raises `InputError` if the classifier has callbacks or other side effects."""
    if graph.effects:
        raise InputError(
            f"the classifier has side effects ({', '.join(graph.effects)}), which cannot run once per window when "
            "windows share computation; remove the side effects, or use sweep_crops"
        )
