"""Benchmark cases for RoIAlign, RoIPool and `crop_and_resize`."""

import functools
from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np
import torch
import torchvision
from torchvision.transforms.v2.functional import resized_crop

from experiments.benchmarks.common.cases import Case
from experiments.benchmarks.common.checks import check_relative_error
from experiments.benchmarks.common.sample_image import make_random_boxes
from jaxdet import ops

OUTPUT_SIZE = 7
STRIDE = 16
# The shape of the feature map, the number of regions, and their maximum side in cells.
WORKLOADS = [
    ((38, 50, 256), 16, 30),
    ((38, 50, 256), 300, 30),
    ((38, 50, 256), 512, 8),
    ((38, 50, 64), 2000, 30),
    ((100, 136, 256), 100, 100),
    ((38, 50, 16), 300, 30),
    ((128, 128, 3), 300, 30),
    ((512, 512, 3), 300, 400),
]
DEFAULT_WORKLOADS = {"roi_align": [WORKLOADS[1]], "roi_pool": [WORKLOADS[1], WORKLOADS[6]]}

type Shape = tuple[int, int, int]


def generate_cases(quick: bool) -> Iterator[Case]:
    """Yields all cases, or with `quick` a small one for each function."""
    for function_name, default_workloads in DEFAULT_WORKLOADS.items():
        for workload in [((12, 16, 8), 4, 8)] if quick else WORKLOADS:
            yield from generate_single_map_cases(function_name, *workload, is_default=workload in default_workloads)
    if quick:
        yield from generate_pyramid_cases((128, 128), channel_count=8, region_count=8)
        yield make_crop_case((23, 31, 40), 5, 3)
        return
    yield from generate_pyramid_cases((800, 1088), channel_count=256, region_count=1000)
    yield make_crop_case((23, 31, 40), 5, 3, is_default=False)
    yield make_crop_case((67, 101, 192), 777, 14)
    yield make_crop_case((613, 997, 3), 203, 96, is_default=False)
    yield make_crop_case((2011, 3001, 3), 41, 224)


def convert_feature_map(feature_map: np.ndarray) -> torch.Tensor:
    """Converts `[H, W, C]` to contiguous `[1, C, H, W]`. torchvision's kernels would copy any other layout."""
    return torch.tensor(feature_map).permute(2, 0, 1)[None].contiguous()


def check_arrays(actual: Sequence[jax.Array], expected: Sequence[torch.Tensor]) -> None:
    """Checks channels-last arrays against `[N, C, H, W]` tensors."""
    for array, tensor in zip(actual, expected, strict=True):
        channels_last = tensor.detach().permute(0, 2, 3, 1).numpy()
        check_relative_error("pooled features or gradient", array, channels_last.reshape(array.shape), 2e-4)


def has_exact_bin_edges(boxes: np.ndarray) -> np.ndarray:
    """Returns a mask of the boxes that torchvision's RoIPool bins exactly. Its float32 division moves some edges."""
    cells = np.floor(boxes / STRIDE + 0.5).astype(int)
    lengths = (cells[:, 2:] - cells[:, :2] + 1)[..., None]
    edge_indices = np.arange(OUTPUT_SIZE + 1)
    rounded_edges = np.float32(edge_indices) * (np.float32(lengths) / np.float32(OUTPUT_SIZE))
    exact_edges = edge_indices * lengths / OUTPUT_SIZE
    is_exact = (np.floor(rounded_edges) == np.floor(exact_edges)) & (np.ceil(rounded_edges) == np.ceil(exact_edges))
    return is_exact.all(axis=(1, 2))


def generate_forward_and_gradient_cases(
    name: str,
    feature_maps: list[np.ndarray],
    boxes: np.ndarray,
    pool_jaxdet: Callable[[list[jax.Array], jax.Array], jax.Array],
    pool_torchvision: Callable[[list[torch.Tensor], torch.Tensor], torch.Tensor],
    is_default: bool = True,
) -> Iterator[Case]:
    """Yields a case for the forward pass, and one that adds the gradient with respect to the feature maps."""
    output_shape = (len(boxes), OUTPUT_SIZE, OUTPUT_SIZE, feature_maps[0].shape[2])
    cotangent = np.random.default_rng(1).random(output_shape, np.float32)
    map_tensors = [convert_feature_map(feature_map).requires_grad_() for feature_map in feature_maps]
    box_tensor = torch.tensor(boxes)
    cotangent_tensor = torch.tensor(cotangent).permute(0, 3, 1, 2).contiguous()
    map_arrays, box_array, cotangent_array = jax.device_put((feature_maps, boxes, cotangent))

    @torch.inference_mode()
    def run_torchvision() -> list[torch.Tensor]:
        return [pool_torchvision(map_tensors, box_tensor)]

    def differentiate_torchvision() -> list[torch.Tensor]:
        pooled = pool_torchvision(map_tensors, box_tensor)
        return [pooled, *torch.autograd.grad(pooled, map_tensors, cotangent_tensor)]

    @jax.jit
    def differentiate_jaxdet(maps: list[jax.Array], regions: jax.Array, output_cotangent: jax.Array) -> list[jax.Array]:
        pooled, pullback = jax.vjp(lambda maps: pool_jaxdet(maps, regions), maps)
        (gradients,) = pullback(output_cotangent)
        return [pooled, *gradients]

    yield Case(
        name, lambda: [pool_jaxdet(map_arrays, box_array)], {"torchvision": run_torchvision}, check_arrays, is_default
    )
    yield Case(
        "with the gradient",
        lambda: differentiate_jaxdet(map_arrays, box_array, cotangent_array),
        {"torchvision": differentiate_torchvision},
        check_arrays,
        is_default,
    )


def generate_single_map_cases(
    function_name: str, shape: Shape, region_count: int, max_side: int, *, is_default: bool
) -> Iterator[Case]:
    rng = np.random.default_rng(0)
    candidates = make_random_boxes(rng, 2 * region_count, shape[:2], (2, max_side)) * STRIDE
    boxes = candidates[has_exact_bin_edges(candidates)][:region_count]
    options = {"output_size": OUTPUT_SIZE, "spatial_scale": 1 / STRIDE}
    if function_name == "roi_align":
        options |= {"sampling_ratio": 2, "aligned": True}
    pool_jaxdet = functools.partial(getattr(ops, function_name), **options)
    pool_torchvision = functools.partial(getattr(torchvision.ops, function_name), **options)
    return generate_forward_and_gradient_cases(
        f"`{function_name}`, {len(boxes):,} regions of {format_shape(shape)}",
        [rng.standard_normal(shape, np.float32)],
        boxes,
        lambda maps, regions: pool_jaxdet(maps[0], regions),
        lambda maps, regions: pool_torchvision(maps[0], [regions]),
        is_default,
    )


def generate_pyramid_cases(image_size: tuple[int, int], channel_count: int, region_count: int) -> Iterator[Case]:
    rng = np.random.default_rng(0)
    height, width = image_size
    strides = (4, 8, 16, 32)
    level_names = [str(stride) for stride in strides]
    shapes = [(height // stride, width // stride, channel_count) for stride in strides]
    pooler = torchvision.ops.MultiScaleRoIAlign(level_names, OUTPUT_SIZE, sampling_ratio=2)
    return generate_forward_and_gradient_cases(
        f"`pyramid_roi_align`, {region_count:,} regions, 4 levels from {format_shape(shapes[0])}",
        [rng.standard_normal(shape, np.float32) for shape in shapes],
        make_random_boxes(rng, region_count, image_size, (16, 600)),
        functools.partial(ops.pyramid_roi_align, strides=strides, output_size=OUTPUT_SIZE, aligned=False),
        lambda maps, regions: pooler(dict(zip(level_names, maps, strict=True)), [regions], [image_size]),
    )


def make_crop_case(shape: Shape, region_count: int, output_size: int, *, is_default: bool = True) -> Case:
    rng = np.random.default_rng(0)
    boxes = make_random_boxes(rng, region_count, shape[:2], (3, 0.8 * shape[0])).round()
    image = rng.random(shape, np.float32)
    image_tensor = convert_feature_map(image)
    image_array, box_array = jax.device_put((image, boxes))
    rectangles = [(y1, x1, y2 - y1, x2 - x1) for x1, y1, x2, y2 in boxes.astype(int).tolist()]

    @torch.inference_mode()
    def run_torchvision() -> torch.Tensor:
        return torch.cat([resized_crop(image_tensor, *rectangle, [output_size] * 2) for rectangle in rectangles])

    def check_crops(actual: jax.Array, expected: torch.Tensor) -> None:
        np.testing.assert_allclose(actual, expected.permute(0, 2, 3, 1).numpy(), rtol=1e-3, atol=1e-3)

    return Case(
        f"`crop_and_resize`, {region_count:,} regions of {format_shape(shape)} to {output_size}",
        functools.partial(ops.crop_and_resize, image_array, box_array, output_size=output_size),
        {"torchvision": run_torchvision},
        check_crops,
        is_default,
    )


def format_shape(shape: Shape) -> str:
    return "x".join(map(str, shape))
