"""One-line summaries of models. Flax's own `repr` lists every layer, in over 100,000 characters for a detector."""

import math
from collections.abc import Sequence

import jax
import numpy as np
from flax import nnx

from jaxdet.nn.freezing import Frozen
from jaxdet.text import format_list

_MAX_LISTED_CLASSES = 20


def format_model_summary(model: nnx.Module, description: str, classes: Sequence[str]) -> str:
    """Returns the type of `model`, `description`, the first `classes`, and the number of all parameters."""
    parameters = jax.tree.leaves(nnx.state(model, (nnx.Param, Frozen)))
    parameter_count = sum(math.prod(np.shape(parameter)) for parameter in parameters)
    class_summary = f"{len(classes):,} classes ({format_list(classes, max_count=_MAX_LISTED_CLASSES)})"
    return f"<{type(model).__name__}: {description}, {class_summary}, {parameter_count:,} parameters>"
