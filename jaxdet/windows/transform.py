"""`sweep`: the function transformation that returns the sliding-window version of a classifier."""

from collections.abc import Callable, Sequence

import jax
from jax.typing import ArrayLike

from jaxdet.devices import get_default_devices
from jaxdet.images.sources import ImageSource
from jaxdet.images.unit_range import check_unit_range
from jaxdet.structures import PyTree
from jaxdet.validation import Size
from jaxdet.windows.grid import Borders, Grid, check_borders
from jaxdet.windows.planning.memory_limit import get_memory_limit
from jaxdet.windows.planning.schedule import plan_schedule
from jaxdet.windows.planning.tiling import allocate_outputs, plan_tiling
from jaxdet.windows.tracing import compilation
from jaxdet.windows.tracing.classifier import as_image, check_no_side_effects, trace_classifier
from jaxdet.windows.tracing.graph import Graph


def sweep(
    f: Callable[..., PyTree],
    *,
    window: Size,
    stride: Size,
    cover: bool = False,
    borders: Borders = "crop",
    memory: int | None = None,
) -> Callable[..., PyTree]:
    """Transforms a classifier of one crop into a function that scores every window of an image.

    Values that windows have in common are computed once, and the result matches `sweep_crops` up to rounding. The
    returned function compiles itself, works under `jit`, `vmap` and `grad`, and always uses the current weights. Called
    outside any transformation, on arrays that are not committed to a device, it divides the image among all local
    devices.

    Args:
        f: The classifier, called as `f(crop, *args, **kwargs)`. It maps an `[h, w, C]` crop in the image's dtype to an
            array or a pytree of arrays.
        window: The crop size in pixels, an int or `(height, width)`.
        stride: The distance between windows in pixels, an int or `(vertical, horizontal)`.
        cover: Whether to add a last row and column of windows aligned with the image's edge, where `stride` would
            leave pixels uncovered.
        borders: Where the classifier's padding is applied. `"crop"` pads at each window's edges. `"image"` pads only at
            the image's edges, as a fully convolutional pass does; this is cheaper, but differs from running `f` on
            each crop if `f` pads.
        memory: The approximate limit on working memory in bytes, excluding the image, the weights and the result. The
            default is 1.25 GiB on CPU and a quarter of an accelerator's memory.

    Returns:
        A function `swept(image, *args, **kwargs)`. For an `[H, W, C]` image, each leaf of its result is
        `[rows, cols, *shape]`, with `rows = (H - h) // stride + 1`. `window_boxes` returns each window's box.

    Raises:
        InputError: The image is smaller than the window, `f` has side effects, or `borders="image"` is undefined for
            `f` at this stride. Or `f` passes the crop to a jaxdet classifier, and the image has concrete floats
            outside [0, 1].

    Example:
        >>> import jax.numpy as jnp
        >>> def score_edges(crop):
        ...     return jnp.abs(crop[1:] - crop[:-1]).mean()
        >>> sweep(score_edges, window=16, stride=4)(jnp.ones((32, 48, 3))).shape
        (5, 9)
    """
    check_borders(borders)
    grid = Grid.from_arguments(window, stride, cover)

    def sweep_image(image: ArrayLike, *args: PyTree, **kwargs: PyTree) -> PyTree:
        pixels = as_image(image)
        graph, weights, result_structure = trace_classifier(f, pixels, grid, args, kwargs)
        if graph.requires_unit_range:
            check_unit_range(image)
        memory_limit = get_memory_limit(memory)
        check_no_side_effects(graph)
        devices = get_default_devices()
        if len(devices) > 1 and _is_placement_unconstrained([pixels, *weights]):
            outputs = _sweep_on_devices(graph, grid, borders, memory_limit, pixels, weights, devices)
        else:
            static_args = (grid, pixels.shape, borders, memory_limit)
            outputs = compilation.run_compiled(_build_sweep, graph, static_args, pixels, weights)
        return result_structure.unflatten(outputs)

    return sweep_image


def _build_sweep(
    graph: Graph, grid: Grid, image_shape: tuple[int, ...], borders: Borders, memory_limit: int, *, differentiable: bool
) -> compilation.SweepFunction:
    schedule = plan_schedule(
        graph, grid, image_shape, borders=borders, memory_limit=memory_limit, differentiable=differentiable
    )
    return schedule.run


def _is_placement_unconstrained(arrays: Sequence[ArrayLike]) -> bool:
    """Returns whether no transformation, mesh or committed array determines the devices."""
    if compilation.is_being_traced(arrays) or not jax.sharding.get_abstract_mesh().empty:
        return False
    return not any(isinstance(array, jax.Array) and array.committed for array in arrays)


def _sweep_on_devices(
    graph: Graph,
    grid: Grid,
    borders: Borders,
    memory_limit: int,
    image: jax.Array,
    weights: Sequence[ArrayLike],
    devices: Sequence[jax.Device],
) -> list[jax.Array]:
    """Sweeps one tile on each device. The results are assembled on the host, so they are committed to no device."""
    image_size = (image.shape[0], image.shape[1])
    tiling = plan_tiling(graph, grid, image.shape, borders=borders, max_tile_size=image_size, device_count=len(devices))
    outputs = allocate_outputs(graph, grid.count_windows(image_size))
    for tile, tile_outputs in tiling.run(ImageSource(image), weights, devices, memory_limit):
        for output, tile_output in zip(outputs, tile_outputs, strict=True):
            output[tile.window_region] = tile_output
    return jax.device_put(outputs)
