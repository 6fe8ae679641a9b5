"""The `tuned` transformation, which replaces convolutions and max pools by primitives with CPU-specific lowerings."""

import functools
import weakref
from collections.abc import Callable, Sequence

import jax
from jax import lax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jaxdet.kernels.cpu import dispatch

_TUNED_PRIMITIVES: dict[core.Primitive, core.Primitive] = {}
# JAX recompiles an inner jaxpr whenever it is a new object, so each is rewritten once. `None` means unchanged.
_REWRITE_CACHE: weakref.WeakKeyDictionary[core.Jaxpr, core.Jaxpr | None] = weakref.WeakKeyDictionary()


def tuned[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Returns `function` with faster CPU lowerings of its channels-last convolutions, their gradients and max pools.

    Each lowering is selected from the final shapes, after any enclosing `vmap` or `grad`. Other platforms run the
    default operations. The rounding error of 3x3 layers with many channels is a few times 1e-5 of their largest output,
    and a NaN may propagate to a few outputs that do not read it.

    Args:
        function: A function that takes and returns pytrees of arrays. It is traced on each call, so it cannot branch
            on their values or update a module. It may close over any value, including traced weights.

    Example:
        >>> import jax.numpy as jnp
        >>> from flax import nnx
        >>> layer = nnx.Conv(3, 16, (3, 3), rngs=nnx.Rngs(0))
        >>> jax.jit(tuned(layer))(jnp.ones((2, 8, 8, 3))).shape
        (2, 8, 8, 16)
    """

    def call_tuned(*args: P.args, **kwargs: P.kwargs) -> T:
        # JAX caches traces by function object. Tracing a new lambda picks up changes to a closed-over model.
        trace = jax.make_jaxpr(lambda args, kwargs: function(*args, **kwargs), return_shape=True)
        jaxpr, output_shapes = trace(args, kwargs)
        outputs = core.jaxpr_as_fun(_rewrite_jaxpr(jaxpr) or jaxpr)(*jax.tree.leaves((args, kwargs)))
        return jax.tree.unflatten(jax.tree.structure(output_shapes), outputs)

    return call_tuned


def _rewrite_jaxpr(jaxpr: core.Jaxpr) -> core.Jaxpr | None:
    """Substitutes tuned primitives in `jaxpr` and in its calls, loops and branches. Returns `None` if it has none."""
    equations = []
    has_changed = False
    for equation in jaxpr.eqns:
        params = {name: _rewrite_param(value) for name, value in equation.params.items()}
        has_new_params = any(params[name] is not value for name, value in equation.params.items())
        if has_new_params or equation.primitive in _TUNED_PRIMITIVES:
            primitive = _TUNED_PRIMITIVES.get(equation.primitive, equation.primitive)
            equation = equation.replace(primitive=primitive, params=params)
            has_changed = True
        equations.append(equation)
    return jaxpr.replace(eqns=equations) if has_changed else None


def _rewrite_param(value: object) -> object:
    """Rewrites the jaxprs in an equation's parameter. Returns `value` itself if nothing changes."""
    if isinstance(value, core.Jaxpr):
        if value not in _REWRITE_CACHE:
            _REWRITE_CACHE[value] = _rewrite_jaxpr(value)
        return _REWRITE_CACHE[value] or value
    if type(value) is tuple:
        items = tuple(_rewrite_param(item) for item in value)
        if any(new_item is not item for new_item, item in zip(items, value, strict=True)):
            return items
    return value


def _define_primitive(default_primitive: core.Primitive, lowering: Callable[..., jax.Array | None]) -> core.Primitive:
    """Defines and registers a primitive with the semantics of `default_primitive`, except for its derivative rules.

    On CPU it lowers through `lowering`, unless that returns `None` or an operand is not supported.
    """
    primitive = core.Primitive(f"tuned_{default_primitive.name}")
    _TUNED_PRIMITIVES[default_primitive] = primitive

    def lower_on_cpu(*args: jax.Array, **params: object) -> jax.Array:
        result = lowering(*args, **params) if all(map(_is_supported_operand, args)) else None
        return default_primitive.bind(*args, **params) if result is None else result

    @jax.jit(static_argnums=0)
    def bind_under_jit(params: tuple[tuple[str, object], ...], *args: jax.Array) -> jax.Array:
        return primitive.bind(*args, **dict(params))

    def evaluate_eagerly(*args: jax.Array, **params: object) -> jax.Array:
        with jax.disable_jit(False):
            return bind_under_jit(tuple(params.items()), *args)

    def batch_primitive(
        axis_data: object, args: Sequence[jax.Array], batch_axes: Sequence[int | None], **params: object
    ) -> tuple[jax.Array, int | None]:
        """Applies the default batching rule, and tunes the operations that it emits."""
        default_rule = batching.fancy_primitive_batchers[default_primitive]
        output_axis = None

        def apply_default_rule() -> jax.Array:
            nonlocal output_axis
            output, output_axis = default_rule(axis_data, args, batch_axes, **params)
            return output

        output = tuned(apply_default_rule)()
        return output, output_axis

    primitive.def_impl(evaluate_eagerly)
    primitive.def_effectful_abstract_eval(default_primitive.abstract_eval)
    batching.fancy_primitive_batchers[primitive] = batch_primitive
    mlir.register_lowering(primitive, mlir.lower_fun(default_primitive.bind, multiple_results=False))
    mlir.register_lowering(primitive, mlir.lower_fun(lower_on_cpu, multiple_results=False), platform="cpu")
    return primitive


def _is_supported_operand(x: jax.Array) -> bool:
    """Returns whether `x` is float32, has a static non-empty shape, and has no explicit sharding in its type."""
    has_static_shape = all(isinstance(length, int) and length > 0 for length in x.shape)
    return has_static_shape and x.dtype == "float32" and not any(jax.typeof(x).sharding.spec)


def _transpose_convolution(operand_index: int, cotangent: jax.Array, *args: jax.Array, **params: object) -> jax.Array:
    """Applies the default transpose rule for one operand, and tunes the convolution that it emits."""
    operands = [ad.UndefinedPrimal(arg.aval) if index == operand_index else arg for index, arg in enumerate(args)]
    default_rule = ad.primitive_transposes[lax.conv_general_dilated_p]

    def apply_default_rule() -> jax.Array:
        return ad.instantiate_zeros(default_rule(cotangent, *operands, **params)[operand_index])

    return tuned(apply_default_rule)()


def _compute_max_pool_tangent(tangent: jax.Array, x: jax.Array, **params: object) -> jax.Array:
    _, output_tangent = jax.jvp(functools.partial(lax.reduce_window_max_p.bind, **params), (x,), (tangent,))
    return output_tangent


_convolution_p = _define_primitive(lax.conv_general_dilated_p, dispatch.lower_convolution)
ad.defbilinear(
    _convolution_p, functools.partial(_transpose_convolution, 0), functools.partial(_transpose_convolution, 1)
)

_max_pool_p = _define_primitive(lax.reduce_window_max_p, dispatch.lower_max_pool)
ad.defjvp(_max_pool_p, _compute_max_pool_tangent)
