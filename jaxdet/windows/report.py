"""`explain`: reporting what a sweep would share, without running it."""

import collections
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import jax

from jaxdet.structures import PyTree
from jaxdet.validation import Size
from jaxdet.windows.grid import Borders, Grid, check_borders
from jaxdet.windows.planning.block import plan_block
from jaxdet.windows.planning.memory_limit import get_memory_limit
from jaxdet.windows.planning.schedule import Schedule, plan_schedule
from jaxdet.windows.rules.step import Step
from jaxdet.windows.tracing import primitives
from jaxdet.windows.tracing.classifier import ImageSpec, check_no_side_effects, trace_classifier
from jaxdet.windows.tracing.graph import Graph, Node

_COLUMN_TITLES = ("layer", "output", "shared", "FLOP", "as crops", "saved", "source")
_COLUMN_ALIGNMENTS = "<><>>><"
_SI_PREFIXES = ("", "k", "M", "G", "T", "P")


@dataclass(frozen=True)
class Layer:
    """One operation of the classifier, together with the elementwise operations that follow it.

    Attributes:
        name: The name of the operation's JAX primitive.
        shape: The output shape for one crop.
        shared: Whether windows share the operation's outputs.
        flops: The floating-point operation count in the sweep.
        crop_flops: The floating-point operation count when each crop is classified separately.
        source: The `file:line` of the code that calls the operation.
    """

    name: str
    shape: tuple[int, ...]
    shared: bool
    flops: int
    crop_flops: int
    source: str


@dataclass(frozen=True, repr=False)
class Plan:
    """How `sweep` processes one image shape. It prints as a table.

    FLOP counts assume direct convolution of every unique output of every block. A multiply-add counts as two.

    Attributes:
        layers: The classifier's layers in execution order.
        windows: The number of rows and columns of windows.
        block: The number of rows and columns of windows in the largest block that is computed at once.
        blocks: The number of blocks.
        memory: The estimated working memory of one block in bytes.
        network_stride: The vertical and horizontal product of the strides of the classifier's convolutions and pools.
        sharing_ends: The last operation at which sharing ends, with its source line and the reason, or `None` if
            windows share computation up to the output.
    """

    layers: tuple[Layer, ...]
    windows: tuple[int, int]
    block: tuple[int, int]
    blocks: int
    memory: int
    network_stride: tuple[int, int]
    sharing_ends: str | None

    @property
    def flops(self) -> int:
        """The floating-point operation count of the sweep."""
        return sum(layer.flops for layer in self.layers)

    @property
    def crop_flops(self) -> int:
        """The floating-point operation count of classifying each crop separately."""
        return sum(layer.crop_flops for layer in self.layers)

    def __repr__(self) -> str:
        rows = [list(_COLUMN_TITLES)]
        for layer in self.layers:
            shape = _format_shape(layer.shape) or "scalar"
            shared = "yes" if layer.shared else "no"
            rows.append([layer.name, shape, shared, *_format_flops(layer), Path(layer.source).name])
        rows.append(["total", "", "", *_format_flops(self), ""])
        block_noun = "blocks" if self.blocks > 1 else "block"
        block_summary = (
            f"{_format_shape(self.windows)} windows in {self.blocks} {block_noun} of up to "
            f"{_format_shape(self.block)}, in about {_format_with_si_prefix(self.memory)}B."
        )
        sharing_summary = f"Sharing ends at {self.sharing_ends}." if self.sharing_ends else "Work is shared to the end."
        return "\n".join([*_format_table(rows), block_summary, sharing_summary])


def explain(
    f: Callable[..., PyTree],
    *,
    window: Size,
    stride: Size,
    cover: bool = False,
    borders: Borders = "crop",
    memory: int | None = None,
) -> Callable[..., Plan]:
    """Returns a function that takes the arguments of the swept function and returns the sweep's `Plan`.

    The options are those of `sweep`. Only shapes and dtypes are read, so the image and the classifier's other arguments
    may be `jax.ShapeDtypeStruct`s.

    Example:
        >>> plan = explain(jax.numpy.mean, window=32, stride=1)(jax.ShapeDtypeStruct((200, 200, 3), "float32"))
        >>> plan.windows, plan.crop_flops > 50 * plan.flops
        ((169, 169), True)
    """
    check_borders(borders)
    grid = Grid.from_arguments(window, stride, cover)

    def explain_sweep(image: ImageSpec, *args: PyTree, **kwargs: PyTree) -> Plan:
        graph = _trace_with_abstract_arguments(f, image, grid, args, kwargs)
        check_no_side_effects(graph)
        schedule = plan_schedule(
            graph, grid, image.shape, borders=borders, memory_limit=get_memory_limit(memory), differentiable=False
        )
        return _summarize_schedule(schedule, grid.count_windows(image.shape))

    return explain_sweep


def _trace_with_abstract_arguments(
    classifier: Callable[..., PyTree], image: ImageSpec, grid: Grid, args: tuple[PyTree, ...], kwargs: dict[str, PyTree]
) -> Graph:
    """Traces the classifier with each `jax.ShapeDtypeStruct` among its arguments replaced by a tracer."""
    leaves, structure = jax.tree.flatten((args, kwargs))
    abstract_leaves = {index: leaf for index, leaf in enumerate(leaves) if isinstance(leaf, jax.ShapeDtypeStruct)}
    graphs = []

    def trace_with_tracers(tracers: dict[int, jax.Array]) -> None:
        traced_leaves = [tracers.get(index, leaf) for index, leaf in enumerate(leaves)]
        traced_args, traced_kwargs = jax.tree.unflatten(structure, traced_leaves)
        graph, _, _ = trace_classifier(classifier, image, grid, traced_args, traced_kwargs)
        graphs.append(graph)

    jax.eval_shape(trace_with_tracers, abstract_leaves)
    return graphs[0]


def _summarize_schedule(schedule: Schedule, window_counts: tuple[int, int]) -> Plan:
    main_block = schedule.blocks[0][0]
    sharing_ends = None
    for step in reversed(main_block.steps):
        if step.sharing_end_reason:
            sharing_ends = f"`{step.node.name}` ({step.node.source_location}): {step.sharing_end_reason}"
            break
    return Plan(
        layers=_summarize_layers(schedule, math.prod(window_counts)),
        windows=window_counts,
        block=main_block.window_counts,
        blocks=sum(run_count for _, run_count in schedule.iterate_blocks()),
        memory=main_block.estimate_peak_bytes(),
        network_stride=_compute_network_stride(schedule.graph),
        sharing_ends=sharing_ends,
    )


def _summarize_layers(schedule: Schedule, window_count: int) -> tuple[Layer, ...]:
    flops_by_node: collections.Counter[Node] = collections.Counter()
    for block, run_count in schedule.iterate_blocks():
        flops_by_node.update({step.node: step.flops * run_count for step in block.steps})
    steps = {step.node: step for step in schedule.blocks[0][0].steps}

    layers = []
    for nodes in _group_nodes_into_layers(schedule.graph, steps):
        first_node = nodes[0]
        flops = sum(flops_by_node[node] for node in nodes)
        crop_flops = window_count * sum(map(primitives.count_flops, nodes))
        if not crop_flops and not _starts_layer(first_node, steps):
            continue
        has_shared_dims = first_node in steps and bool(steps[first_node].layout.shared_dims)
        layer = Layer(
            name=first_node.name,
            shape=first_node.outputs[0].shape,
            shared=has_shared_dims or flops < crop_flops,
            flops=flops,
            crop_flops=crop_flops,
            source=first_node.source_location,
        )
        layers.append(layer)
    return tuple(layers)


def _group_nodes_into_layers(graph: Graph, steps: dict[Node, Step]) -> list[list[Node]]:
    groups: list[list[Node]] = []
    for node in graph.get_live_nodes():
        if not node.depends_on_crop or (node not in steps and not primitives.count_flops(node)):
            continue
        if not groups or _starts_layer(node, steps):
            groups.append([])
        groups[-1].append(node)
    return groups


def _starts_layer(node: Node, steps: dict[Node, Step]) -> bool:
    ends_sharing = node in steps and steps[node].sharing_end_reason is not None
    return node.name not in primitives.FUSIBLE or ends_sharing


def _compute_network_stride(graph: Graph) -> tuple[int, int]:
    """Returns the largest pixel stride of any value, from the plan for a single window."""
    crop_size = (graph.crop.shape[0], graph.crop.shape[1])
    steps = plan_block(graph, ((0,), (0,)), crop_size, borders="crop", differentiable=False).steps
    vertical_stride = max((step.layout.rows.numbering.pixel_stride for step in steps), default=1)
    horizontal_stride = max((step.layout.cols.numbering.pixel_stride for step in steps), default=1)
    return vertical_stride, horizontal_stride


def _format_table(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    format_specs = [f"{alignment}{width}" for alignment, width in zip(_COLUMN_ALIGNMENTS, widths, strict=True)]
    return ["  ".join(map(format, row, format_specs)).rstrip() for row in rows]


def _format_shape(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape))


def _format_flops(entry: Layer | Plan) -> list[str]:
    """Returns the cells of the columns "FLOP", "as crops" and "saved"."""
    saving = f"{entry.crop_flops / entry.flops:.1f}x" if entry.flops else "-"
    return [_format_with_si_prefix(entry.flops), _format_with_si_prefix(entry.crop_flops), saving]


def _format_with_si_prefix(number: float) -> str:
    exponent = min(int(math.log10(max(number, 1))) // 3, len(_SI_PREFIXES) - 1)
    return f"{number / 1000**exponent:.3g} {_SI_PREFIXES[exponent]}".strip()
