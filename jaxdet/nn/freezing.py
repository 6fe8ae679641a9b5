"""Excluding weights from training."""

import jax
from flax import nnx


class Frozen(nnx.Variable):
    """A weight that training does not update, unlike an `nnx.Param`."""


def freeze(module: nnx.Module) -> None:
    """Converts every `nnx.Param` of `module` to `Frozen`, in place.

    Example:
        >>> layer = nnx.Linear(2, 3, rngs=nnx.Rngs(0))
        >>> freeze(layer)
        >>> len(nnx.state(layer, nnx.Param))
        0
    """
    for _, submodule in list(nnx.iter_modules(module)):
        for name, value in list(vars(submodule).items()):
            if isinstance(value, nnx.Param):
                setattr(submodule, name, _freeze_param(value))
            elif type(value) in (dict, list, tuple) and nnx.has_data(value):
                container = jax.tree.map(_freeze_param, value, is_leaf=_is_variable_or_module)
                setattr(submodule, name, nnx.data(container))


def _freeze_param(value: object) -> object:
    return Frozen(value.get_value()) if isinstance(value, nnx.Param) else value


def _is_variable_or_module(value: object) -> bool:
    return isinstance(value, nnx.Variable | nnx.Module)
