"""Benchmark cases for NMS, Soft-NMS, merging and voting."""

import functools
from collections.abc import Iterator

import cv2
import jax
import numpy as np
import torch
import torchvision

from experiments.benchmarks.common.cases import Case
from experiments.benchmarks.common.sample_image import make_random_boxes
from jaxdet import ops

IMAGE_SIZE = (600, 800)
SIDE_RANGE = (20, 300)


def generate_cases(quick: bool) -> Iterator[Case]:
    """Yields all cases, or with `quick` a small one for each function."""
    if quick:
        yield make_nms_case(37, 10, object_count=5)
        yield make_nms_case(37, 10, class_count=3)
        yield make_soft_nms_case(37, 10)
        yield from generate_merging_cases(37, 10)
        return
    yield make_nms_case(1000, 1000)
    yield make_nms_case(1000, 1000, object_count=20)
    yield make_nms_case(1000, 100, class_count=20)
    yield make_nms_case(4999, 100, class_count=500, is_default=False)
    yield make_nms_case(6000, 300, iou_threshold=0.7)
    yield make_nms_case(12_000, 2000, iou_threshold=0.7, is_default=False)
    yield make_nms_case(12_000, 2000, iou_threshold=0.7, object_count=100)
    yield make_soft_nms_case(37, 10)
    yield make_soft_nms_case(1000, 20)
    yield make_soft_nms_case(23_011, 301, is_default=False)
    yield from generate_merging_cases(1000, 20)
    yield from generate_merging_cases(23_011, 301, is_default=False)


def make_scored_boxes(box_count: int, object_count: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """Returns boxes with distinct scores: clustered around `object_count` objects, or scattered if that is 0."""
    rng = np.random.default_rng(0)
    boxes = make_random_boxes(rng, object_count or box_count, IMAGE_SIZE, SIDE_RANGE)
    if object_count:
        boxes = boxes[rng.integers(object_count, size=box_count)]
        sides = np.tile(boxes[:, 2:] - boxes[:, :2], 2)
        boxes += rng.normal(0, 0.07, (box_count, 4)) * sides
    scores = ((rng.permutation(box_count) + 1) / box_count).astype(np.float32)
    return boxes, scores


def make_nms_case(
    box_count: int,
    max_outputs: int,
    *,
    iou_threshold: float = 0.5,
    object_count: int = 0,
    class_count: int = 1,
    is_default: bool = True,
) -> Case:
    arrays = (*make_scored_boxes(box_count, object_count), np.arange(box_count) % class_count)
    boxes, scores, labels = jax.device_put(arrays)
    box_tensor, score_tensor, label_tensor = map(torch.tensor, arrays)

    @torch.inference_mode()
    def run_torchvision() -> torch.Tensor:
        if class_count > 1:
            return torchvision.ops.batched_nms(box_tensor, score_tensor, label_tensor, iou_threshold)[:max_outputs]
        return torchvision.ops.nms(box_tensor, score_tensor, iou_threshold)[:max_outputs]

    def check_indices(actual: tuple[jax.Array, jax.Array], expected: torch.Tensor) -> None:
        indices, valid = map(np.asarray, actual)
        np.testing.assert_array_equal(indices[valid], expected.numpy())

    options = {"iou_threshold": iou_threshold, "max_outputs": max_outputs}
    name = f"`nms`, {len(run_torchvision()):,} of {box_count:,}"
    if object_count:
        name += f", {object_count} clusters"
    if class_count > 1:
        options["labels"] = labels
        name += f", {class_count} classes"
    run_jaxdet = functools.partial(ops.nms, boxes, scores, **options)
    return Case(name, run_jaxdet, {"torchvision": run_torchvision}, check_indices, is_default)


def make_soft_nms_case(box_count: int, max_outputs: int, *, is_default: bool = True) -> Case:
    boxes, scores = make_scored_boxes(box_count)
    boxes = boxes.round()  # OpenCV takes integer rectangles
    rectangles = np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]]).astype(int).tolist()

    def run_opencv() -> np.ndarray:
        return cv2.dnn.softNMSBoxes(rectangles, scores, 1e-3, 0.3, max_outputs, 0.5)[1]

    def check_first_indices(actual: tuple[jax.Array, ...], expected: np.ndarray) -> None:
        np.testing.assert_array_equal(actual[0][:5], expected[:5])

    run_jaxdet = functools.partial(ops.soft_nms, *jax.device_put((boxes, scores)), max_outputs=max_outputs)
    name = f"`soft_nms`, {max_outputs:,} of {box_count:,}"
    return Case(name, run_jaxdet, {"OpenCV": run_opencv}, check_first_indices, is_default)


def generate_merging_cases(box_count: int, max_outputs: int, *, is_default: bool = True) -> Iterator[Case]:
    boxes, scores = jax.device_put(make_scored_boxes(box_count))
    for function_name in ("greedy_merge", "vote_boxes"):
        run_jaxdet = functools.partial(getattr(ops, function_name), boxes, scores, max_outputs=max_outputs)
        yield Case(f"`{function_name}`, {max_outputs:,} of {box_count:,}", run_jaxdet, is_default=is_default)
