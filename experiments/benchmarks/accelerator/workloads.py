"""The workloads of the GPU benchmark, each as equivalent calls of jaxdet and PyTorch."""

import copy
import functools
import json
import tempfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import jax
import numpy as np
import safetensors.torch
import timm
import torch
import torchvision

import jaxdet
from experiments.benchmarks.common.checks import check_relative_error, compute_detection_errors
from experiments.benchmarks.common.networks import apply_model
from experiments.benchmarks.common.sample_image import load_float_image, load_uint8_image, make_random_boxes
from experiments.benchmarks.common.torchvision_models import (
    MEMORY_FORMATS,
    build_resnet50_fpn,
    import_torchvision_detector,
)
from jaxdet.training import Batch, Optimiser, Options

RELATIVE_TOLERANCES = {"float32": 1e-3, "tf32": 2e-2, "bfloat16": 0.15}
PRECISIONS = tuple(RELATIVE_TOLERANCES)

WINDOW = 224
STRIDE = 32
LEARNING_RATE = 1e-6


@dataclass(frozen=True)
class Configuration:
    """The settings of one run.

    Attributes:
        precision: One of `PRECISIONS`.
        device: PyTorch's device.
        quick: Whether to use tiny inputs and to skip `torch.compile`.
    """

    precision: str
    device: str
    quick: bool

    @property
    def dtype_name(self) -> str:
        return "bfloat16" if self.precision == "bfloat16" else "float32"

    def synchronize_after[T](self, function: Callable[[], T]) -> Callable[[], T]:
        """Returns `function`, made to wait for PyTorch's device."""

        def run_and_wait() -> T:
            output = function()
            torch.get_device_module(self.device).synchronize()
            return output

        return run_and_wait


@dataclass(frozen=True)
class Comparison:
    """One row of the table.

    Attributes:
        name: The first cell of the row.
        run_jaxdet: The call to time.
        peers: The equivalent calls of PyTorch, by name.
        check_outputs: Takes jaxdet's output and a peer's, and raises if they differ. None if they are not comparable.
        run_crops: For a sweep, the same call with `sweep_crops`.
    """

    name: str
    run_jaxdet: Callable[[], object]
    peers: Mapping[str, Callable[[], object]]
    check_outputs: Callable[..., object] | None = None
    run_crops: Callable[[], object] | None = None


def iterate_variants(
    model: torch.nn.Module, configuration: Configuration
) -> Iterator[tuple[str, torch.nn.Module, torch.memory_format]]:
    """Yields the name, a copy of `model` and its memory format, for each way to run it in PyTorch."""
    for name, layout in MEMORY_FORMATS.items():
        yield name, copy.deepcopy(model).to(configuration.device, memory_format=layout), layout
    if not configuration.quick:
        # cuDNN's channels-last kernels are the faster ones only on tensor cores.
        layout = torch.contiguous_format if configuration.precision == "float32" else torch.channels_last
        compiled_model = copy.deepcopy(model).to(configuration.device, memory_format=layout)
        getattr(compiled_model, "backbone", compiled_model).compile(dynamic=False)
        yield "compiled", compiled_model, layout


def build_classifiers(architecture: str, dtype_name: str) -> tuple[torch.nn.Module, jaxdet.nn.Classifier]:
    """Returns a timm model with random weights and calibrated BatchNorm, and the same model in jaxdet."""
    model = timm.create_model(architecture, num_classes=1000)
    with torch.no_grad():
        for _ in range(10):
            model(torch.randn(2, 3, WINDOW, WINDOW))
    config = {"architecture": architecture, "label_names": [str(label) for label in range(1000)]}
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "config.json").write_text(json.dumps(config))
        safetensors.torch.save_model(model, str(Path(directory, "model.safetensors")))
        classifier = jaxdet.load_classifier(directory, dtype=dtype_name)
    return model.eval().to(getattr(torch, dtype_name)), classifier


def build_sweep(title: str, architecture: str, batch_size: int, configuration: Configuration) -> list[Comparison]:
    """Builds the comparison of `sweep` with PyTorch, which classifies the crops in batches of `batch_size`."""
    image = load_float_image((224, 256) if configuration.quick else (720, 1280))
    model, classifier = build_classifiers(architecture, configuration.dtype_name)
    normalized_image = torch.tensor((image - classifier.mean) / classifier.std, device=configuration.device)
    normalized_image = normalized_image.to(getattr(torch, configuration.dtype_name))

    @torch.inference_mode()
    def classify_crops(model: torch.nn.Module, layout: torch.memory_format) -> torch.Tensor:
        crops = normalized_image.unfold(0, WINDOW, STRIDE).unfold(1, WINDOW, STRIDE).flatten(0, 1)
        return torch.cat([model(batch.contiguous(memory_format=layout)) for batch in crops.split(batch_size)])

    def check_logits(actual: jax.Array, expected: torch.Tensor) -> None:
        tolerance = RELATIVE_TOLERANCES[configuration.precision]
        check_relative_error(title, actual.reshape(expected.shape), expected.float().cpu(), tolerance)

    def bind_sweep(transform: Callable) -> Callable[[], jax.Array]:
        function = jax.jit(transform(apply_model, window=WINDOW, stride=STRIDE))
        return functools.partial(function, jax.device_put(image), classifier)

    peers = {
        name: configuration.synchronize_after(functools.partial(classify_crops, variant, layout))
        for name, variant, layout in iterate_variants(model, configuration)
    }
    run_crops = bind_sweep(jaxdet.sweep_crops)
    return [Comparison(f"Sweep, {title}", bind_sweep(jaxdet.sweep), peers, check_logits, run_crops)]


def build_nms(box_count: int, max_outputs: int, batch_size: int, configuration: Configuration) -> Comparison:
    rng = np.random.default_rng(0)
    object_count = box_count // 30
    objects = make_random_boxes(rng, object_count, (800, 1333), (30, 300))
    boxes = objects[rng.integers(object_count, size=(batch_size, box_count))]
    sides = np.tile(boxes[..., 2:] - boxes[..., :2], 2)
    boxes = np.float32(boxes + sides * rng.normal(0, 0.08, boxes.shape))
    scores = np.float32([rng.permutation(box_count) for _ in range(batch_size)])
    box_tensor = torch.tensor(boxes, device=configuration.device)
    score_tensor = torch.tensor(scores, device=configuration.device)

    def run_torchvision() -> list[torch.Tensor]:
        return [torchvision.ops.nms(*image, 0.7)[:max_outputs] for image in zip(box_tensor, score_tensor, strict=True)]

    def check_indices(actual: tuple[jax.Array, jax.Array], expected: list[torch.Tensor]) -> None:
        for indices, valid, expected_indices in zip(*jax.device_get(actual), expected, strict=True):
            np.testing.assert_array_equal(indices[valid], expected_indices.cpu())

    function = jax.jit(jax.vmap(functools.partial(jaxdet.ops.nms, iou_threshold=0.7, max_outputs=max_outputs)))
    return Comparison(
        f"NMS, {batch_size} x {box_count:,} clustered boxes keeping {max_outputs:,}",
        functools.partial(function, *jax.device_put((boxes, scores))),
        {"torchvision": configuration.synchronize_after(run_torchvision)},
        check_indices,
    )


def build_roi_align(region_count: int, batch_size: int, configuration: Configuration) -> list[Comparison]:
    rng = np.random.default_rng(0)
    features = rng.random((batch_size, 50, 84, 256), np.float32)
    boxes = np.stack([make_random_boxes(rng, region_count, (800, 1333), (30, 400)) for _ in range(batch_size)])
    cotangents = rng.random((batch_size, region_count, 7, 7, 256), np.float32)
    feature_tensor = torch.tensor(features, device=configuration.device).permute(0, 3, 1, 2).contiguous()
    feature_tensor.requires_grad_()
    box_tensors = list(torch.tensor(boxes, device=configuration.device))
    cotangent_tensor = torch.tensor(cotangents, device=configuration.device).flatten(0, 1)
    cotangent_tensor = cotangent_tensor.permute(0, 3, 1, 2).contiguous()
    align = jax.vmap(functools.partial(jaxdet.ops.roi_align, output_size=7, spatial_scale=1 / 16))

    def align_with_gradient(features: jax.Array, boxes: jax.Array, cotangents: jax.Array) -> tuple[jax.Array, ...]:
        output, pull_back = jax.vjp(lambda features: align(features, boxes), features)
        return output, *pull_back(cotangents)

    def run_torchvision() -> torch.Tensor:
        return torchvision.ops.roi_align(feature_tensor, box_tensors, 7, 1 / 16, 2, aligned=True)

    def run_torchvision_with_gradient() -> tuple[torch.Tensor, ...]:
        output = run_torchvision()
        return output, *torch.autograd.grad(output, feature_tensor, cotangent_tensor)

    def check_arrays(actual: object, expected: object) -> None:
        for array, tensor in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
            channels_last = tensor.detach().permute(0, 2, 3, 1).cpu()
            check_relative_error("RoIAlign", array.reshape(channels_last.shape), channels_last)

    arrays = jax.device_put((features, boxes, cotangents))
    forward = Comparison(
        f"RoIAlign, {batch_size} x {region_count} regions of 50x84x256",
        functools.partial(jax.jit(align), *arrays[:2]),
        {"torchvision": configuration.synchronize_after(run_torchvision)},
        check_arrays,
    )
    backward = Comparison(
        "The same with its gradient",
        functools.partial(jax.jit(align_with_gradient), *arrays),
        {"torchvision": configuration.synchronize_after(run_torchvision_with_gradient)},
        check_arrays,
    )
    return [forward, backward]


def build_operations(configuration: Configuration) -> list[Comparison]:
    """Builds the NMS and RoIAlign comparisons. They use no tensor cores, so they are skipped in bfloat16."""
    if configuration.dtype_name != "float32":
        return []
    if configuration.quick:
        return [build_nms(300, 50, 2, configuration), *build_roi_align(8, 2, configuration)]
    suppression = [build_nms(*sizes, 16, configuration) for sizes in ((1000, 100), (12_000, 2000))]
    return [*suppression, *build_roi_align(512, 16, configuration)]


def build_detectors(
    image: np.ndarray, configuration: Configuration
) -> tuple[torch.nn.Module, jaxdet.detectors.Detector]:
    """Returns torchvision's ResNet-50 FPN with frozen BatchNorm and a frozen first stage, and its import."""
    model = build_resnet50_fpn(image)
    image_size = 64 if configuration.quick else 800
    model.transform.min_size = (image_size,)
    detector = import_torchvision_detector(
        model, image_size=image_size, epsilon=1e-5, precision=configuration.dtype_name
    )
    model.backbone.body = timm.layers.freeze_batch_norm_2d(model.backbone.body)
    model.backbone.body.conv1.requires_grad_(False)
    model.backbone.body.layer1.requires_grad_(False)
    return model, detector


def enable_autocast(configuration: Configuration) -> torch.autocast:
    return torch.autocast(configuration.device, torch.bfloat16, enabled=configuration.precision == "bfloat16")


def build_detection(configuration: Configuration) -> list[Comparison]:
    image = load_uint8_image()
    model, detector = build_detectors(image, configuration)
    batch_size = 2 if configuration.quick else 8
    batch_count = 1 if configuration.quick else 8

    @torch.inference_mode()
    def run_torchvision(model: torch.nn.Module) -> list[jaxdet.Detections]:
        detections = []
        for _ in range(batch_count):
            tensors = [torch.from_numpy(image).to(configuration.device) for _ in range(batch_size)]
            with enable_autocast(configuration):
                outputs = model([tensor.permute(2, 0, 1) / 255 for tensor in tensors])
            for output in outputs:
                boxes, scores, labels = (output[key].float().cpu().numpy() for key in ("boxes", "scores", "labels"))
                detections.append(jaxdet.Detections(boxes, scores, labels - 1))
        return detections

    def check_boxes(actual: list[jaxdet.Detections], expected: list[jaxdet.Detections]) -> None:
        box_errors, _ = compute_detection_errors(actual[-1], expected[-1])
        if not np.median(box_errors) < 1:
            raise AssertionError(f"the median box differs by {np.median(box_errors):.2f} pixels")

    images = [image] * (batch_size * batch_count)
    peers = {
        name: functools.partial(run_torchvision, variant) for name, variant, _ in iterate_variants(model, configuration)
    }
    comparison = Comparison(
        f"ResNet-50 FPN, {len(images)} images of 1280x720 in batches of {batch_size}",
        lambda: list(detector.detect_many(images, threshold=0, batch_size=batch_size)),
        peers,
        None if configuration.precision == "bfloat16" else check_boxes,
    )
    return [comparison]


def build_training_step(configuration: Configuration) -> list[Comparison]:
    image = load_float_image((64, 96) if configuration.quick else (800, 1216))
    model, detector = build_detectors(image, configuration)
    batch_size = 1 if configuration.quick else 4
    boxes = make_random_boxes(np.random.default_rng(0), 8, image.shape[:2], (30, 400))
    labels = np.arange(len(boxes))
    example = Batch(image, np.float32(image.shape[:2]), jaxdet.Objects.padded(boxes, labels, capacity=len(boxes)))
    batch = jax.device_put(jax.tree.map(lambda leaf: np.stack([leaf] * batch_size), example))
    optimizer = Optimiser(detector, Options(batch_size=batch_size))
    state = optimizer.init()

    def run_jaxdet_step() -> dict[str, jax.Array]:
        nonlocal state
        state, metrics = optimizer.update(state, optimizer.constants, batch, np.int32(0), np.float32(LEARNING_RATE))
        return metrics

    def make_torch_step(model: torch.nn.Module) -> Callable[[], None]:
        parameters = [parameter for parameter in model.train().parameters() if parameter.requires_grad]
        torch_optimizer = torch.optim.AdamW(parameters, LEARNING_RATE, fused=True)
        images = [torch.tensor(image, device=configuration.device).permute(2, 0, 1)] * batch_size
        target = {"boxes": torch.tensor(boxes), "labels": torch.tensor(labels + 1)}
        targets = [{key: value.to(configuration.device) for key, value in target.items()}] * batch_size

        def run_step() -> None:
            torch_optimizer.zero_grad()
            with enable_autocast(configuration):
                loss = sum(model(images, targets).values())
            loss.backward()
            torch.nn.utils.clip_grad_norm_(parameters, 5.0)
            torch_optimizer.step()

        return configuration.synchronize_after(run_step)

    peers = {name: make_torch_step(variant) for name, variant, _ in iterate_variants(model, configuration)}
    return [Comparison(f"ResNet-50 FPN, a training step on {batch_size} images of 1216x800", run_jaxdet_step, peers)]


WORKLOADS: dict[str, Callable[[Configuration], list[Comparison]]] = {
    "resnet18": functools.partial(build_sweep, "ResNet-18", "resnet18", 544),
    "resnet50": functools.partial(build_sweep, "ResNet-50", "resnet50", 272),
    "vgg16": functools.partial(build_sweep, "VGG-16", "vgg16", 68),
    "operations": build_operations,
    "detection": build_detection,
    "training": build_training_step,
}
