"""Inferring which feature map each dense layer of a classifier reads, and in which order its axes were flattened.

A dense kernel of shape `[h * w * c, outputs]` records neither, so the axes are propagated through the traced graph.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import jax

from jaxdet.windows.tracing.graph import ALIAS, Node, Var
from jaxdet.windows.tracing.graph_builder import trace_graph

type Factors = tuple[tuple[str, int], ...]
"""The names and sizes of the logical axes that one array axis combines, outermost first. Sizes of 1 are omitted.

A channels-first flatten gives `(("c", 16), ("h", 5), ("w", 5))`.
"""

type _Layout = tuple[Factors, ...]
"""The factors of each axis of an array."""


class MatmulUse(NamedTuple):
    """A matrix product with an operand that depends on the crop.

    Attributes:
        kernel_index: The index of the right operand among the tracked kernels, or None for any other matrix.
        contracted_factors: The factors of the contracted axis, or None if they are unknown.
    """

    kernel_index: int | None
    contracted_factors: Factors | None


def find_matmul_uses(
    classify: Callable[[jax.Array, list[jax.Array]], object], crop: jax.ShapeDtypeStruct, kernels: Sequence[jax.Array]
) -> list[MatmulUse]:
    """Lists the matrix products of `classify(crop, kernels)` that depend on the `[..., h, w, c]` crop."""
    graph, _, _ = trace_graph(classify, crop, list(kernels))
    tracker = _AxisTracker(graph.crop, kernels=graph.inputs[1:])
    tracker.visit_nodes(graph.nodes)
    return tracker.matmul_uses


class _AxisTracker:
    """Propagates layouts and kernel indices through the nodes of a graph.

    Attributes:
        layouts: The layout of each value that depends on the crop, or None if it is unknown.
        kernel_indices: The index of each kernel and of its casts to other dtypes.
        matmul_uses: The matrix products visited so far.
    """

    def __init__(self, crop: Var, kernels: Sequence[Var]) -> None:
        self.layouts: dict[Var, _Layout | None] = {crop: _make_layout("nhwc"[-len(crop.shape) :], crop.shape)}
        self.kernel_indices = {kernel: index for index, kernel in enumerate(kernels)}
        self.matmul_uses: list[MatmulUse] = []

    def visit_nodes(self, nodes: Iterable[Node]) -> None:
        """Processes `nodes`, which are in topological order."""
        for node in nodes:
            if node.body is not None:
                self.visit_nodes(node.body)
            elif node.name in (ALIAS, "convert_element_type"):
                self._copy_annotations(node)
            elif any(var in self.layouts for var in node.inputs):
                for output in node.outputs:
                    self.layouts[output] = self._infer_output_layout(node, output.shape)

    def _copy_annotations(self, node: Node) -> None:
        for source, target in zip(node.inputs, node.outputs, strict=True):
            if source in self.layouts:
                self.layouts[target] = self.layouts[source]
            if source in self.kernel_indices:
                self.kernel_indices[target] = self.kernel_indices[source]

    def _infer_output_layout(self, node: Node, shape: tuple[int, ...]) -> _Layout | None:
        input_layouts = [layout for layout in map(self.layouts.get, node.inputs) if layout is not None]
        # Of a feature map and a statistic that is broadcast against it, the feature map has more factors.
        layout = max(input_layouts, key=_count_factors, default=None)
        if node.name == "dot_general":
            kernel_index = self.kernel_indices.get(node.inputs[1])
            self.matmul_uses.append(MatmulUse(kernel_index, layout[-1] if layout else None))
            if not layout or kernel_index is None:
                return None
            return layout[:-1] + _make_layout("c", shape[-1:])
        if node.name == "conv_general_dilated" and len(shape) == 4:
            return _infer_convolution_layout(node, layout, shape)
        return None if layout is None else _propagate_layout(node, layout, shape)


def _infer_convolution_layout(node: Node, input_layout: _Layout | None, shape: tuple[int, ...]) -> _Layout:
    # A spec lists the batch axis, the channel axis, and the two spatial axes.
    input_spec, _, output_spec = node.params["dimension_numbers"]
    is_transposed = input_layout is not None and _join_names(input_layout[input_spec[2]]) == "w"
    names_by_axis = dict(zip(output_spec, "ncwh" if is_transposed else "nchw", strict=True))
    return _make_layout([names_by_axis[axis] for axis in range(4)], shape)


def _propagate_layout(node: Node, layout: _Layout, shape: tuple[int, ...]) -> _Layout | None:
    """Returns the layout of an output of `node` that has `shape`, given the `layout` of its input."""
    if node.name == "transpose":
        return tuple(layout[axis] for axis in node.params["permutation"])
    if node.name == "reshape" and node.params["dimensions"] is not None:  # The reshape transposes its input first.
        layout = tuple(layout[axis] for axis in node.params["dimensions"])
    if node.name in ("reshape", "squeeze", "broadcast_in_dim"):
        return _reshape_layout(layout, shape)
    if len(shape) < len(layout) and "axes" in node.params:  # A reduction.
        return tuple(factors for axis, factors in enumerate(layout) if axis not in node.params["axes"])
    if len(shape) == len(layout):
        return _resize_layout(layout, shape)
    return None


def _reshape_layout(layout: _Layout, shape: tuple[int, ...]) -> _Layout | None:
    """Assigns the factors to the axes of `shape` in order, or returns None if a factor would have to be split."""
    remaining_factors = [factor for factors in layout for factor in factors]
    new_layout = []
    for length in shape:
        factors: Factors = ()
        while remaining_factors and _get_length(factors) < length:
            factors += (remaining_factors.pop(0),)
        if _get_length(factors) != length:
            return None
        new_layout.append(factors)
    return tuple(new_layout)


def _resize_layout(layout: _Layout, shape: tuple[int, ...]) -> _Layout | None:
    """Returns the layout after an elementwise operation, pool, pad or slice, which can only change axis lengths."""
    new_layout: list[Factors] = []
    for factors, length in zip(layout, shape, strict=True):
        if _get_length(factors) == length:
            new_layout.append(factors)
        elif len(factors) == 1:
            new_layout.append(_make_factors(_join_names(factors), length))
        else:
            return None
    return tuple(new_layout)


def _make_layout(names: Sequence[str], shape: Sequence[int]) -> _Layout:
    return tuple(_make_factors(name, length) for name, length in zip(names, shape, strict=True))


def _make_factors(name: str, length: int) -> Factors:
    return ((name, length),) if length > 1 else ()


def _count_factors(layout: _Layout) -> int:
    return sum(map(len, layout))


def _get_length(factors: Factors) -> int:
    return math.prod(size for _, size in factors)


def _join_names(factors: Factors) -> str:
    return "".join(name for name, _ in factors)
