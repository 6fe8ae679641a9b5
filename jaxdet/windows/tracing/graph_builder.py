"""Converting jaxprs to `Graph`s, and computing the keys under which their compiled programs are cached."""

import dataclasses
import hashlib
from collections.abc import Callable, Hashable, Iterator

import jax
import numpy as np
from jax.extend import core
from jax.tree_util import PyTreeDef
from jax.typing import ArrayLike

from jaxdet.images.unit_range import UNIT_RANGE_CALL
from jaxdet.structures import PyTree
from jaxdet.windows.tracing.graph import ALIAS, Graph, Node, Var
from jaxdet.windows.tracing.source_location import is_defined_in_jax, mark_trace_entry

# For each call primitive, the parameter that holds its jaxpr.
_INLINED_CALLS = {"jit": "jaxpr", "remat2": "jaxpr", "closed_call": "call_jaxpr", "custom_vmap_call": "call"}
_CUSTOM_DERIVATIVE_CALLS = {"custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}

# The primitives whose output has the same set of values as their first operand.
_VALUE_PRESERVING_PRIMITIVES = frozenset(
    ["broadcast_in_dim", "convert_element_type", "copy", "reshape", "rev", "squeeze", "stop_gradient", "transpose"]
)

# A constant array within these limits is assumed to be a mask or a table of counts rather than a weight.
_MIN_MASK_SIZE = 17
_MAX_MASK_SIZE = 1 << 18
_MAX_MASK_UNIQUE_VALUES = 16


def trace_graph(function: Callable[..., PyTree], *example_args: PyTree) -> tuple[Graph, list[ArrayLike], PyTreeDef]:
    """Traces `function` on the shapes and dtypes of `example_args`.

    Returns:
        The graph, the values of `graph.weights`, and the pytree structure of the function's result.
    """
    # JAX caches traces by function identity, which would hide updates to a model that `function` closes over.
    # `mark_trace_entry` returns a new function on each call.
    jaxpr, result_shapes = jax.make_jaxpr(mark_trace_entry(function), return_shape=True)(*example_args)
    graph, weights = _build_graph(jaxpr)
    return graph, weights, jax.tree.structure(result_shapes)


def trace_jvp(node: Node) -> Graph | None:
    """Returns the graph of the JVP of `node` with respect to all inputs, or `None` unless all inputs are floats."""
    if not all(jax.dtypes.issubdtype(var.dtype, np.floating) for var in node.inputs):
        return None
    example_args = [jax.ShapeDtypeStruct(var.shape, var.dtype) for var in node.inputs]
    graph, _, _ = trace_graph(lambda *primals: jax.jvp(node.bind, primals, primals), *example_args)
    return graph


def get_subgraphs(node: Node) -> list[Graph]:
    """Returns the graphs of the jaxprs among the parameters of `node`, such as a loop's body or branches."""
    return [_build_graph(jaxpr)[0] for jaxpr in core.jaxprs_in_params(node.params)]


def get_derivative_key(graph: Graph) -> Hashable | None:
    """Returns a cache key for the custom derivatives of `graph`, which graph equality ignores.

    Returns `None` if a derivative cannot be inspected: a `custom_vjp`, a JVP that closes over arrays or has
    non-float inputs, or any custom derivative inside a loop or branch.
    """
    keys = []
    for node in graph.get_live_nodes(keep_custom_derivatives=True):
        jvp_graph = trace_jvp(node) if node.name == "custom_jvp_call" else None
        if jvp_graph is not None and not jvp_graph.weights:
            keys.append(jvp_graph.cache_key)
        elif node.body or any(map(_contains_custom_derivative, core.jaxprs_in_params(node.params))):
            return None
    return tuple(keys)


class _GraphBuilder:
    """Accumulates the weights and the cache key of one graph while its jaxpr is converted."""

    def __init__(self) -> None:
        self.weights: dict[Var, ArrayLike] = {}
        self.key_entries: list[Hashable] = []
        self.var_ids: dict[Var, int] = {}
        self.unit_range_vars: list[Var] = []

    def add_var(
        self,
        aval: jax.core.AbstractValue,
        *,
        depends_on_crop: bool = False,
        literal: ArrayLike | None = None,
        producer: Node | None = None,
    ) -> Var:
        # Tokens have neither shape nor dtype.
        shape = getattr(aval, "shape", ())
        dtype = getattr(aval, "dtype", jax.dtypes.float0)
        var = Var(shape, dtype, depends_on_crop, literal, producer)
        self.var_ids[var] = len(self.var_ids)
        self.key_entries.append((aval, _make_hashable(literal)))
        return var

    def add_constant(self, aval: jax.core.AbstractValue, value: ArrayLike, *, force_literal: bool = False) -> Var:
        """Adds `value` as a literal, which is part of the cache key, or as a weight, which is an argument."""
        if force_literal or _is_mask_like(value):
            return self.add_var(aval, literal=np.array(value) if np.ndim(value) else value)
        var = self.add_var(aval)
        self.weights[var] = value
        return var

    def convert_jaxpr(
        self, jaxpr: core.Jaxpr, args: list[Var], nodes: list[Node], call_site: core.JaxprEqn | None
    ) -> list[Var]:
        """Appends the equations of `jaxpr`, applied to `args`, to `nodes`, and returns its outputs.

        `call_site`, if given, replaces each equation as the origin of the source location.
        """
        environment = dict(zip(jaxpr.invars, args, strict=True))
        for constvar, value in zip(jaxpr.constvars, jaxpr.consts, strict=True):
            environment[constvar] = self.add_constant(constvar.aval, value)

        def read_atom(atom: core.Var | core.Literal) -> Var:
            if isinstance(atom, core.Literal):
                return self.add_constant(atom.aval, atom.val, force_literal=np.ndim(atom.val) == 0)
            return environment[atom]

        for equation in jaxpr.eqns:
            inputs = [read_atom(atom) for atom in equation.invars]
            if equation.primitive.name == "jit" and equation.params["name"] == UNIT_RANGE_CALL:
                self.unit_range_vars += inputs
            if equation.primitive.name in _INLINED_CALLS:
                outputs = self._inline_call(equation, inputs, nodes, call_site)
            else:
                node = self._make_node(equation, inputs, call_site)
                nodes.append(node)
                outputs = node.outputs
            environment.update(zip(equation.outvars, outputs, strict=True))
        return [read_atom(atom) for atom in jaxpr.outvars]

    def _inline_call(
        self, equation: core.JaxprEqn, inputs: list[Var], nodes: list[Node], call_site: core.JaxprEqn | None
    ) -> list[Var]:
        callee = _get_callee(equation)
        # JAX's functions are traced once, so the tracebacks of their equations lead to the first caller only.
        if call_site is None and is_defined_in_jax(callee):
            call_site = equation
        return self.convert_jaxpr(callee, inputs, nodes, call_site)

    def _make_node(self, equation: core.JaxprEqn, inputs: list[Var], call_site: core.JaxprEqn | None) -> Node:
        node = Node(equation.primitive.name, equation.params, inputs, [], equation, call_site or equation)
        key_inputs = inputs
        if node.name in _CUSTOM_DERIVATIVE_CALLS:
            node.body = []
            key_inputs = self._inline_call(equation, inputs, node.body, call_site)
        depends_on_crop = node.depends_on_crop
        node.outputs = [
            self.add_var(outvar.aval, depends_on_crop=depends_on_crop, producer=node) for outvar in equation.outvars
        ]
        if node.body is not None and depends_on_crop and not any(var.depends_on_crop for var in key_inputs):
            # An alias of constants would be a constant, but the outputs count as depending on the crop.
            node.body = [dataclasses.replace(node, body=None)]
        elif node.body is not None:
            node.body.append(Node(ALIAS, {}, key_inputs, node.outputs, equation, node.call_site))
        self.key_entries.append((node.name, _get_params_key(equation), *(self.var_ids[var] for var in key_inputs)))
        return node


def _build_graph(jaxpr: core.Jaxpr) -> tuple[Graph, list[ArrayLike]]:
    """Returns the graph of `jaxpr` and the values of its weights."""
    builder = _GraphBuilder()
    inputs = [builder.add_var(invar.aval, depends_on_crop=True) for invar in jaxpr.invars]
    nodes: list[Node] = []
    outputs = builder.convert_jaxpr(jaxpr, inputs, nodes, call_site=None)
    cache_key = (*builder.key_entries, tuple(builder.var_ids[var] for var in outputs))
    effects = {equation.primitive.name for equation in _iterate_equations(jaxpr) if _has_effects(equation)}
    requires_unit_range = any(_find_value_source(var) in inputs for var in builder.unit_range_vars)
    graph = Graph(inputs, list(builder.weights), nodes, outputs, cache_key, sorted(effects), requires_unit_range)
    return graph, list(builder.weights.values())


def _find_value_source(var: Var) -> Var:
    """Returns the earliest variable of which `var` is a rearrangement or a cast."""
    while var.producer is not None and var.producer.name in _VALUE_PRESERVING_PRIMITIVES:
        var = var.producer.inputs[0]
    return var


def _get_callee(equation: core.JaxprEqn) -> core.Jaxpr:
    name = equation.primitive.name
    return equation.params[_INLINED_CALLS.get(name) or _CUSTOM_DERIVATIVE_CALLS[name]]


def _iterate_equations(jaxpr: core.Jaxpr) -> Iterator[core.JaxprEqn]:
    """Yields the equations of `jaxpr` and, recursively, of the jaxprs among their parameters."""
    for equation in jaxpr.eqns:
        yield equation
        for inner_jaxpr in core.jaxprs_in_params(equation.params):
            yield from _iterate_equations(inner_jaxpr)


def _has_effects(equation: core.JaxprEqn) -> bool:
    return bool(equation.effects) or equation.primitive.name.endswith("callback")


def _contains_custom_derivative(jaxpr: core.Jaxpr) -> bool:
    return any(equation.primitive.name in _CUSTOM_DERIVATIVE_CALLS for equation in _iterate_equations(jaxpr))


def _is_mask_like(value: ArrayLike) -> bool:
    """Returns whether a constant looks like a mask or a table of counts, whose equal rows windows can share."""
    if not isinstance(value, np.ndarray) or value.ndim < 2 or not _MIN_MASK_SIZE <= value.size <= _MAX_MASK_SIZE:
        return False
    # The first 64 elements rule out most weights without sorting the entire array.
    return all(len(np.unique(sample)) <= _MAX_MASK_UNIQUE_VALUES for sample in (value.flat[:64], value))


def _get_params_key(equation: core.JaxprEqn) -> Hashable:
    if equation.primitive.name in _CUSTOM_DERIVATIVE_CALLS:
        return _get_callee(equation).debug_info.func_src_info
    # The "computation" of `lax.reduce` is the function that its jaxpr was traced from, possibly a new object each call.
    params = [(name, _make_hashable(value)) for name, value in equation.params.items() if name != "computation"]
    return repr(equation.ctx), *params


def _make_hashable(value: object) -> Hashable:
    """Returns a key that is equal for equal values, including jaxprs and arrays."""
    if isinstance(value, core.Jaxpr):
        graph, weights = _build_graph(value)
        return graph.cache_key, _make_hashable(weights)
    if isinstance(value, tuple | list):
        return tuple(map(_make_hashable, value))
    if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        return _make_hashable(jax.random.key_data(value))
    if isinstance(value, np.ndarray | np.generic | jax.Array | float):
        array = np.asarray(value)
        return array.dtype, array.shape, hashlib.blake2b(array.tobytes()).digest()
    return value
