"""A traced classifier as a flat list of nodes, and the basic passes over that list."""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, cast

import jax
import numpy as np
from jax.extend import core
from jax.typing import ArrayLike

from jaxdet.windows.tracing.source_location import get_source_location

ALIAS = "alias"
"""The name of the pseudo-primitive that copies the results of a node's `body` to the node's outputs."""


@dataclass(eq=False)
class Var:
    """A value that the classifier computes or reads for one crop.

    Attributes:
        shape: The value's shape for one crop.
        dtype: The value's dtype.
        depends_on_crop: Whether the value is a function of the crop's pixels.
        literal: The value itself if it is embedded in the program, or `None`.
        producer: The node that computes the value, or `None` for an argument, a weight or a literal.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    depends_on_crop: bool = False
    literal: ArrayLike | None = None
    producer: Node | None = field(default=None, repr=False)

    @property
    def size(self) -> int:
        """The number of elements for one crop."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The number of bytes for one crop."""
        return self.size * self.dtype.itemsize


type Values = dict[Var, jax.Array]


@dataclass(eq=False)
class Node:
    """One application of a JAX primitive.

    Attributes:
        name: The primitive's name, or `ALIAS`.
        params: The primitive's static parameters.
        inputs: The operands.
        outputs: The results.
        equation: The jaxpr equation that the node was built from.
        call_site: The equation whose traceback leads to the user's code: `equation`, or an enclosing call.
        body: For a call with a custom derivative, nodes that compute the same outputs without that derivative.
    """

    name: str
    params: dict[str, Any]
    inputs: list[Var]
    outputs: list[Var]
    equation: core.JaxprEqn = field(repr=False)
    call_site: core.JaxprEqn = field(repr=False)
    body: list[Node] | None = None

    def bind(self, *operands: ArrayLike, **param_overrides: object) -> list[jax.Array]:
        """Applies the primitive to `operands`, with `param_overrides` replacing entries of `params`."""
        if self.name == ALIAS:
            return cast(list[jax.Array], list(operands))
        primitive = self.equation.primitive
        with self.equation.ctx.manager:
            result = primitive.bind(*operands, **primitive.get_bind_params(self.params | param_overrides))
        return list(result) if primitive.multiple_results else [result]

    @property
    def depends_on_crop(self) -> bool:
        """Whether any input depends on the crop."""
        return any(var.depends_on_crop for var in self.inputs)

    @property
    def source_location(self) -> str:
        """The `file:line` at which the classifier calls the primitive."""
        return get_source_location(self.call_site)


@dataclass(eq=False)
class Graph:
    """A traced classifier. Graphs are equal if they compute the same function of the crop and the weights.

    Attributes:
        inputs: The traced function's arguments, flattened. All of them count as depending on the crop.
        weights: The arrays that the traced function closed over.
        nodes: The operations in topological order, with `jit`, `remat` and similar calls inlined.
        outputs: The leaves of the result.
        cache_key: The graph's structure, parameters and literals. Weight values and custom derivatives are excluded.
        effects: The sorted names of the primitives with side effects, such as callbacks.
        requires_unit_range: Whether the crop's values reach `require_unit_range` unchanged.
    """

    inputs: list[Var]
    weights: list[Var]
    nodes: list[Node]
    outputs: list[Var]
    cache_key: tuple[Hashable, ...]
    effects: list[str]
    requires_unit_range: bool = False

    def __hash__(self) -> int:
        return hash(self.cache_key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Graph) and self.cache_key == other.cache_key

    @property
    def crop(self) -> Var:
        """The first input."""
        return self.inputs[0]

    @property
    def weight_bytes(self) -> int:
        """The total number of bytes of the weights."""
        return sum(var.nbytes for var in self.weights)

    def get_live_nodes(self, *, keep_custom_derivatives: bool = False) -> list[Node]:
        """Returns the nodes that the outputs depend on, or all nodes if the graph has side effects.

        Calls with custom derivatives are replaced by their bodies unless `keep_custom_derivatives` is set.
        """
        nodes = self.nodes if keep_custom_derivatives else list(_inline_bodies(self.nodes))
        return nodes if self.effects else eliminate_dead_code(nodes, self.outputs)


class Operation(Protocol):
    """A node, or a planned step, with the values that it reads and writes."""

    @property
    def inputs(self) -> list[Var]: ...

    @property
    def outputs(self) -> list[Var]: ...


def eliminate_dead_code[T: Operation](operations: Sequence[T], outputs: Iterable[Var]) -> list[T]:
    """Returns the `operations` that `outputs` depend on, in their original order."""
    live_vars = set(outputs)
    live_operations = []
    for operation in reversed(operations):
        if live_vars.intersection(operation.outputs):
            live_vars.update(operation.inputs)
            live_operations.append(operation)
    return live_operations[::-1]


def get_value(values: Mapping[Var, jax.Array], var: Var) -> jax.Array:
    """Returns the entry of `var` in `values`, or else its literal, which JAX operations accept as an array."""
    return values.get(var, cast(jax.Array, var.literal))


def evaluate_nodes(nodes: Iterable[Node], values: Values) -> Values:
    """Evaluates `nodes` for one crop, adds their outputs to `values` in place and returns `values`."""
    for node in nodes:
        operands = [get_value(values, var) for var in node.inputs]
        values.update(zip(node.outputs, node.bind(*operands), strict=True))
    return values


def evaluate_constants(graph: Graph, nodes: Iterable[Node], weights: Sequence[jax.Array]) -> Values:
    """Returns the values of `graph.weights` and the outputs of those `nodes` that do not depend on the crop."""
    constant_nodes = (node for node in nodes if not node.depends_on_crop)
    return evaluate_nodes(constant_nodes, dict(zip(graph.weights, weights, strict=True)))


@functools.lru_cache(maxsize=64)
def fold_constant(var: Var) -> np.ndarray | None:
    """Returns the value of `var` if it depends on literals only, or else `None`."""
    node = var.producer
    if node is None:
        return None if var.literal is None else np.asarray(var.literal)
    operands = [value for value in map(fold_constant, node.inputs) if value is not None]
    if len(operands) < len(node.inputs) or jax.dtypes.issubdtype(var.dtype, jax.dtypes.extended):
        return None
    with jax.ensure_compile_time_eval():
        return np.asarray(node.bind(*operands)[node.outputs.index(var)])


def _inline_bodies(nodes: list[Node]) -> Iterator[Node]:
    for node in nodes:
        if node.body is None:
            yield node
        else:
            yield from _inline_bodies(node.body)
