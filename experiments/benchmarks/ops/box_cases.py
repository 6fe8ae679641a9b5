"""Benchmark cases for box geometry, box coding, matching, sampling, indexing and anchors."""

from collections.abc import Callable, Collection, Iterator

import jax
import numpy as np
import torch
import torchvision
from numpy.typing import ArrayLike
from torchvision.models.detection import _utils as detection_utils
from torchvision.models.detection.anchor_utils import AnchorGenerator

from experiments.benchmarks.common.cases import Case
from experiments.benchmarks.common.sample_image import make_random_boxes
from jaxdet import ops

IMAGE_SIZE = (613, 997)
SIDE_RANGE = (8, 300)
DEFAULT_SMALL_FUNCTIONS = {"top_rows"}
DEFAULT_LARGE_FUNCTIONS = {"encode_boxes", "decode_boxes", "box_iou", "match_boxes", "sample_balanced", "top_rows"}


def generate_cases(quick: bool) -> Iterator[Case]:
    """Yields a small case for each function, and a large one unless `quick` is true."""
    yield from generate_cases_of_size(37, 3, DEFAULT_SMALL_FUNCTIONS)
    if not quick:
        yield from generate_cases_of_size(268_569, 53, DEFAULT_LARGE_FUNCTIONS)


def check_close(actual: ArrayLike, expected: ArrayLike) -> None:
    np.testing.assert_allclose(np.asarray(actual), np.asarray(expected), rtol=1e-3, atol=1e-3)


def copy_to_frameworks(array: np.ndarray) -> tuple[jax.Array, torch.Tensor]:
    return jax.device_put(array), torch.tensor(array)


def generate_cases_of_size(box_count: int, object_count: int, default_functions: Collection[str]) -> Iterator[Case]:
    def make_case(
        function_name: str,
        run_jaxdet: Callable[[], object],
        run_torchvision: Callable[[], object],
        check_outputs: Callable[..., None] = check_close,
        size: str = f"{box_count:,}",
    ) -> Case:
        peers = {"torchvision": torch.inference_mode()(run_torchvision)}
        return Case(f"`{function_name}`, {size}", run_jaxdet, peers, check_outputs, function_name in default_functions)

    rng = np.random.default_rng(0)
    boxes, box_tensor = copy_to_frameworks(make_random_boxes(rng, box_count, IMAGE_SIZE, SIDE_RANGE))
    yield make_case("box_area", lambda: ops.box_area(boxes), lambda: torchvision.ops.box_area(box_tensor))
    yield make_case(
        "box_convert",
        lambda: ops.box_convert(boxes, "xyxy", "cxcywh"),
        lambda: torchvision.ops.box_convert(box_tensor, "xyxy", "cxcywh"),
    )
    yield make_case(
        "clip_boxes",
        lambda: ops.clip_boxes(boxes, (99, 201)),
        lambda: torchvision.ops.clip_boxes_to_image(box_tensor, (99, 201)),
    )
    yield make_case(
        "nonempty_boxes",
        lambda: ops.nonempty_boxes(boxes, min_size=9),
        lambda: torchvision.ops.remove_small_boxes(box_tensor, 9),
        lambda mask, indices: np.testing.assert_array_equal(np.flatnonzero(np.asarray(mask)), indices.numpy()),
    )

    targets, target_tensor = copy_to_frameworks(make_random_boxes(rng, box_count, IMAGE_SIZE, SIDE_RANGE))
    deltas, delta_tensor = copy_to_frameworks(rng.normal(0, 0.2, (box_count, 4)).astype(np.float32))
    coder = detection_utils.BoxCoder((1, 1, 1, 1))
    yield make_case(
        "encode_boxes", lambda: ops.encode_boxes(targets, boxes), lambda: coder.encode_single(target_tensor, box_tensor)
    )
    yield make_case(
        "decode_boxes", lambda: ops.decode_boxes(deltas, boxes), lambda: coder.decode_single(delta_tensor, box_tensor)
    )

    objects, object_tensor = copy_to_frameworks(make_random_boxes(rng, object_count, IMAGE_SIZE, SIDE_RANGE))
    pair_count = f"{box_count:,} x {object_count}"
    matcher = detection_utils.Matcher(0.7, 0.3, allow_low_quality_matches=True)
    yield make_case(
        "box_iou",
        lambda: ops.box_iou(boxes, objects),
        lambda: torchvision.ops.box_iou(box_tensor, object_tensor),
        size=pair_count,
    )
    yield make_case(
        "generalized_box_iou",
        lambda: ops.generalized_box_iou(boxes, objects),
        lambda: torchvision.ops.generalized_box_iou(box_tensor, object_tensor),
        size=pair_count,
    )
    yield make_case(
        "match_boxes",
        lambda: ops.match_boxes(boxes, objects, positive_iou=0.7, negative_iou=0.3, keep_best=True),
        lambda: matcher(torchvision.ops.box_iou(object_tensor, box_tensor)),
        lambda matches, indices: check_close(matches.negative.mean(), (indices == -1).float().mean()),
        size=pair_count,
    )

    labels, label_tensor = copy_to_frameworks(rng.choice([-1, 0, 1], box_count, p=[0.1, 0.85, 0.05]))
    positive = labels > 0
    negative = labels == 0
    key = jax.random.key(0)
    sampler = detection_utils.BalancedPositiveNegativeSampler(256, 0.5)
    yield make_case(
        "sample_balanced",
        lambda: ops.sample_balanced(key, positive, negative, count=256, positive_fraction=0.5),
        lambda: sampler([label_tensor]),
        lambda samples, masks: check_close(samples.positive.sum(), masks[0][0].sum()),
    )

    scores, score_tensor = copy_to_frameworks(rng.permutation(box_count).astype(np.float32))
    indices, index_tensor = copy_to_frameworks(rng.integers(box_count, size=box_count))
    max_outputs = min(box_count, 2000)
    yield make_case(
        "top_rows",
        lambda: ops.top_rows(scores, max_outputs=max_outputs),
        lambda: score_tensor.topk(max_outputs).indices,
        lambda actual, expected: np.testing.assert_array_equal(actual[0], expected.numpy()),
        size=f"{max_outputs:,} of {box_count:,}",
    )
    yield make_case("take_rows", lambda: ops.take_rows(boxes, indices), lambda: box_tensor[index_tensor])

    grid_size = (round(box_count**0.5 / 4) + 1, round(box_count**0.5 / 2))
    anchor_shapes = ops.anchor_shapes((32, 64, 128), rounded=True)
    anchor_generator = AnchorGenerator(((32, 64, 128),), ((0.5, 1, 2),))
    stride_tensors = [[torch.tensor(8)] * 2]
    yield make_case(
        "anchor_grid",
        lambda: ops.anchor_grid(grid_size, anchor_shapes, stride=8, offset=0),
        lambda: anchor_generator.grid_anchors([list(grid_size)], stride_tensors)[0],
        lambda actual, expected: check_close(np.sort(actual, axis=None), np.sort(expected.numpy(), axis=None)),
        size=f"{grid_size[0]}x{grid_size[1]}",
    )
