"""Properties of JAX primitives: the dimensions that each preserves, and its floating-point operation count."""

import math
from collections.abc import Collection, Iterable

from jaxdet.windows.tracing.graph import Node, Var
from jaxdet.windows.tracing.graph_builder import get_subgraphs

ELEMENTWISE = frozenset(
    """abs acos acosh add add_any alias and asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt ceil
    clamp clz complex conj convert_element_type copy cos cosh digamma div eq erf erf_inv erfc exp exp2
    expm1 floor fma ge gt igamma igammac imag integer_pow is_finite le lgamma log log1p log2 logistic lt
    max min mul name ne neg nextafter not one_minus_square or polygamma population_count pow pvary real
    reduce_precision rem round rsqrt select_n shift_left shift_right_arithmetic shift_right_logical sign
    sin sinh sqrt square stage stop_gradient sub tan tanh xor""".split()  # noqa: SIM905
)
REDUCTIONS = frozenset(
    "reduce_sum reduce_max reduce_min reduce_prod reduce_and reduce_or reduce_xor argmax argmin".split()  # noqa: SIM905
)
POOLS = frozenset({"reduce_window_sum", "reduce_window_max", "reduce_window_min"})
CUMULATIVE = frozenset({"cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp"})
DATA_MOVEMENT = frozenset(
    """alias broadcast_in_dim concatenate convert_element_type copy dynamic_slice gather name pad reshape
    rev slice split squeeze stack stop_gradient tile transpose unstack""".split()  # noqa: SIM905
)
FUSIBLE = ELEMENTWISE | DATA_MOVEMENT
"""The primitives that XLA fuses with their neighbors."""

type DimensionMap = dict[int, int]
"""Maps dimensions of an input to the corresponding dimensions of the output."""


def get_preserved_dimensions(node: Node) -> list[DimensionMap]:
    """Returns, for each input, the dimensions along which `node` computes every position independently and equally.

    An unknown primitive preserves no dimension.
    """
    name = node.name
    params = node.params
    input_shape = node.inputs[0].shape
    output_shape = node.outputs[0].shape
    output_dims = range(len(output_shape))
    empty_maps: list[DimensionMap] = [{} for _ in node.inputs[1:]]

    def preserve_all_except(excluded: Collection[int]) -> list[DimensionMap]:
        return [{dim: dim for dim in _get_other_dims(var.shape, excluded)} for var in node.inputs]

    def remove_dims(removed: Collection[int]) -> list[DimensionMap]:
        return [_zip_dims(_get_other_dims(input_shape, removed), output_dims)]

    if name in ELEMENTWISE:
        return preserve_all_except(())
    if name in REDUCTIONS:
        return remove_dims(params["axes"])
    if name in CUMULATIVE or name in ("split", "top_k"):
        return preserve_all_except([params["axis"]])
    if name in POOLS:
        return preserve_all_except(get_pooled_dimensions(node))
    match name:
        case "device_put" | "optimization_barrier" if len(node.inputs) == 1:
            return preserve_all_except(())
        case "concatenate" | "sort":
            return preserve_all_except([params["dimension"]])
        case "tile":
            return preserve_all_except([dim for dim, repeat_count in enumerate(params["reps"]) if repeat_count != 1])
        case "dynamic_slice":
            return [{dim: dim for dim in output_dims if input_shape[dim] == output_shape[dim]}, *empty_maps]
        case "squeeze":
            return remove_dims(params["dimensions"])
        case "unstack":
            return remove_dims([params["axis"]])
        case "stack":
            dimension_map = _zip_dims(range(len(input_shape)), _get_other_dims(output_shape, [params["axis"]]))
            return [dimension_map] * len(node.inputs)
        case "transpose":
            return [_zip_dims(params["permutation"], output_dims)]
        case "broadcast_in_dim":
            pairs = enumerate(params["broadcast_dimensions"])
            return [{dim: output_dim for dim, output_dim in pairs if input_shape[dim] == output_shape[output_dim]}]
        case "reshape" if params["dimensions"] is None:
            return [_get_reshape_map(input_shape, output_shape)]
        case "gather":
            return _get_gather_maps(node)
        case "scatter" | "scatter-add" | "scatter-mul":
            return _get_scatter_maps(node)
        case "dot_general":
            return _get_dot_general_maps(node)
        case "conv_general_dilated" if params["batch_group_count"] == 1:
            specs = params["dimension_numbers"]
            return [{specs.lhs_spec[0]: specs.out_spec[0]}, {}]  # the batch dimension
    return [{}, *empty_maps]


def get_single_position_params(
    node: Node, input_dims: Collection[int], output_dims: Collection[int]
) -> dict[str, object]:
    """Returns the parameter overrides that apply `node` to a single position.

    Args:
        node: The node whose parameters refer to the shapes of one crop.
        input_dims: The dimensions of the first input that have size 1 at a single position.
        output_dims: The corresponding dimensions of the output.
    """

    def override_entries(name: str, dims: Collection[int], value: object) -> dict[str, object]:
        entries = node.params[name]
        if entries is None:
            return {name: None}
        return {name: tuple(value if dim in dims else entry for dim, entry in enumerate(entries))}

    match node.name:
        case "reshape":
            return override_entries("new_sizes", output_dims, 1)
        case "broadcast_in_dim":
            return override_entries("shape", output_dims, 1)
        case "gather" | "dynamic_slice":
            return override_entries("slice_sizes", input_dims, 1)
        case "slice":
            return (
                override_entries("start_indices", input_dims, 0)
                | override_entries("limit_indices", input_dims, 1)
                | override_entries("strides", input_dims, 1)
            )
        case "pad":
            return override_entries("padding_config", input_dims, (0, 0, 0))
    return {}


def get_pooled_dimensions(node: Node) -> list[int]:
    """Returns the dimensions along which a `reduce_window` is not the identity."""
    names = ("window_dimensions", "window_strides", "window_dilation", "base_dilation", "padding")
    params_by_dim = zip(*(node.params[name] for name in names), strict=True)
    return [dim for dim, (*factors, padding) in enumerate(params_by_dim) if max(factors) > 1 or any(padding)]


def is_uniform_along(var: Var, dim: int) -> bool:
    """Returns whether `var` is equal at every position along `dim` by construction, as a broadcast is."""
    if var.shape[dim] == 1:
        return True
    node = var.producer
    if node is None or not (node.name in ELEMENTWISE or node.name in ("broadcast_in_dim", "reshape", "transpose")):
        return False
    sources = []
    for input_var, dimension_map in zip(node.inputs, get_preserved_dimensions(node), strict=True):
        sources += [(input_var, input_dim) for input_dim, output_dim in dimension_map.items() if output_dim == dim]
    if not sources:
        return node.name != "reshape"  # `dim` is broadcast, unless a reshape merged or split it
    return all(is_uniform_along(input_var, input_dim) for input_var, input_dim in sources)


def count_flops(node: Node) -> int:
    """Returns the FLOPs of `node` on one crop. A multiply-add counts as two, and data movement as zero."""
    if node.name in DATA_MOVEMENT:
        return 0
    output_size = sum(var.size for var in node.outputs)
    if node.name == "conv_general_dilated":
        kernel = node.inputs[1]
        output_channels = kernel.shape[node.params["dimension_numbers"].rhs_spec[0]]
        return 2 * output_size * kernel.size // max(output_channels, 1)
    if node.name == "dot_general":
        (lhs_contracting_dims, _), _ = node.params["dimension_numbers"]
        return 2 * output_size * math.prod(node.inputs[0].shape[dim] for dim in lhs_contracting_dims)
    if node.name in POOLS:
        return output_size * math.prod(node.params["window_dimensions"])
    if node.name in REDUCTIONS:
        return node.inputs[0].size
    subgraph_flops = [sum(map(count_flops, graph.get_live_nodes())) for graph in get_subgraphs(node)]
    if subgraph_flops:
        return max(subgraph_flops) * node.params.get("length", 1)
    return output_size


def count_output_features(node: Node) -> int:
    """Returns how many outputs of a convolution or `dot_general` read the same inputs."""
    if node.name == "conv_general_dilated":
        output_channels = node.outputs[0].shape[node.params["dimension_numbers"].out_spec[1]]
        return max(output_channels // node.params["feature_group_count"], 1)
    weight_index = 0 if node.inputs[1].depends_on_crop else 1
    weight_shape = node.inputs[weight_index].shape
    return max(math.prod(weight_shape[dim] for dim in _get_free_dims(node, weight_index)), 1)


def _get_other_dims(shape: tuple[int, ...], excluded: Collection[int]) -> list[int]:
    return [dim for dim in range(len(shape)) if dim not in excluded]


def _zip_dims(input_dims: Iterable[int], output_dims: Iterable[int]) -> DimensionMap:
    return dict(zip(input_dims, output_dims, strict=True))


def _get_reshape_map(input_shape: tuple[int, ...], output_shape: tuple[int, ...]) -> DimensionMap:
    """Pairs dimensions of equal size and equal row-major stride. Dimensions of size 1 are paired from the right."""
    unmatched = {dim: _get_size_and_stride(output_shape, dim) for dim in reversed(range(len(output_shape)))}
    dimension_map: DimensionMap = {}
    for dim in reversed(range(len(input_shape))):
        size_and_stride = _get_size_and_stride(input_shape, dim)
        output_dim = next((candidate for candidate in unmatched if unmatched[candidate] == size_and_stride), None)
        if output_dim is not None:
            dimension_map[dim] = output_dim
            del unmatched[output_dim]
    return dimension_map


def _get_size_and_stride(shape: tuple[int, ...], dim: int) -> tuple[int, int]:
    return shape[dim], math.prod(shape[dim + 1 :])


def _get_gather_maps(node: Node) -> list[DimensionMap]:
    """Preserves the operand's dimensions that are neither indexed nor shortened."""
    numbers = node.params["dimension_numbers"]
    input_shape = node.inputs[0].shape
    output_shape = node.outputs[0].shape
    slice_dims = _get_other_dims(input_shape, numbers.collapsed_slice_dims + numbers.operand_batching_dims)
    operand_map = {
        dim: output_dim
        for dim, output_dim in zip(slice_dims, numbers.offset_dims, strict=True)
        if input_shape[dim] == output_shape[output_dim] and dim not in numbers.start_index_map
    }
    return [operand_map, {}]


def _get_scatter_maps(node: Node) -> list[DimensionMap]:
    """Preserves the dimensions that are not indexed and that the updates cover completely."""
    numbers = node.params["dimension_numbers"]
    operand, _, updates = node.inputs
    window_dims = _get_other_dims(operand.shape, numbers.inserted_window_dims + numbers.operand_batching_dims)
    updates_map = {
        update_dim: dim
        for update_dim, dim in zip(numbers.update_window_dims, window_dims, strict=True)
        if updates.shape[update_dim] == operand.shape[dim] and dim not in numbers.scatter_dims_to_operand_dims
    }
    operand_map = {dim: dim for dim in updates_map.values()}
    return [operand_map, {}, updates_map]


def _get_dot_general_maps(node: Node) -> list[DimensionMap]:
    """Preserves the batch dimensions, then the free dimensions of each operand, in the output's order."""
    _, batch_dims = node.params["dimension_numbers"]
    batch_rank = len(batch_dims[0])
    offset = batch_rank
    dimension_maps = []
    for operand_index in (0, 1):
        free_dims = _get_free_dims(node, operand_index)
        batch_map = _zip_dims(batch_dims[operand_index], range(batch_rank))
        free_map = _zip_dims(free_dims, range(offset, offset + len(free_dims)))
        dimension_maps.append(batch_map | free_map)
        offset += len(free_dims)
    return dimension_maps


def _get_free_dims(node: Node, operand_index: int) -> list[int]:
    """Returns the dimensions of a `dot_general` operand that are neither contracted nor batch dimensions."""
    contracting_dims, batch_dims = node.params["dimension_numbers"]
    excluded = [*contracting_dims[operand_index], *batch_dims[operand_index]]
    return _get_other_dims(node.inputs[operand_index].shape, excluded)
