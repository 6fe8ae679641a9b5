"""An adapter that makes a Flax Linen module usable as a backbone."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import core, linen, nnx

from jaxdet.errors import InputError
from jaxdet.nn.freezing import Frozen
from jaxdet.structures import PyTree


class LinenBackbone(nnx.Module):
    """An NNX module that stores a Linen module's variables and calls `module.apply(variables, images, **options)`.

    Training updates the `"params"` collection. Other collections, such as `"batch_stats"`, are frozen.

    Args:
        module: Maps `[N, H, W, 3]` floats in [0, 1] to a feature map `[N, rows, columns, C]` or a list of them.
        variables: All collections of `module`, as `module.init` returns them.
        options: Keyword arguments of `module.apply`: those that select inference mode, such as `train=False`, and
            `method=` if a method other than `__call__` computes the feature maps.

    Example:
        >>> conv = linen.Conv(8, (3, 3), strides=4)
        >>> images = jnp.zeros((1, 32, 48, 3))
        >>> LinenBackbone(conv, conv.init(jax.random.key(0), images))(images).shape
        (1, 8, 12, 8)
    """

    def __init__(self, module: linen.Module, variables: Mapping[str, PyTree], **options: Any) -> None:
        if not isinstance(module, linen.Module):
            raise InputError(f"module must be an instance of flax.linen.Module, not a {type(module).__name__}")
        if not isinstance(variables, Mapping) or "params" not in variables:
            raise InputError('variables must contain all collections, as module.init returns them: {"params": ...}')
        if options.keys() & {"mutable", "rngs"}:
            raise InputError("a backbone runs in inference mode, so options may contain neither mutable nor rngs")
        self.module = module
        self.options = tuple(options.items())

        unboxed = core.unfreeze(linen.meta.unbox(dict(variables)))
        collections = {}
        for name, arrays in jax.tree.map(jnp.asarray, unboxed).items():
            variable_class = nnx.Param if name == "params" else Frozen
            collections[name] = jax.tree.map(variable_class, arrays)
        self.collections = nnx.data(collections)

    @property
    def variables(self) -> dict[str, PyTree]:
        """The current variables, in the form that `module.apply` takes."""
        return jax.tree.map(
            lambda variable: variable.get_value(), self.collections, is_leaf=lambda node: isinstance(node, nnx.Variable)
        )

    def __call__(self, images: jax.Array) -> PyTree:
        return self.module.apply(self.variables, images, **dict(self.options))
