"""Running a PyTorch classifier on PyTorch, ONNX Runtime and OpenVINO, each with its fastest configuration."""

import copy
import functools
import os
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import timm
import torch

import jaxdet
from experiments.benchmarks.common.timing import measure_median_seconds

# ONNX Runtime and OpenVINO upload usage events from the moment of their import, unless these variables are set.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"

_BATCH_SIZES = (1, 4, 16)
_OPENVINO_PRECISIONS = {"float32": "f32", "bfloat16": "bf16"}
_MIN_TRIAL_SECONDS = 0.3


@dataclass(frozen=True)
class _Configuration[Batch]:
    """A runtime with fixed options, and the inputs in its layout and batch size."""

    run_batches: Callable[[Sequence[Batch]], np.ndarray]
    batches: Sequence[Batch]

    def __call__(self) -> np.ndarray:
        return self.run_batches(self.batches)

    def measure_seconds(self) -> float:
        self.run_batches(self.batches[:2])  # warm-up
        return measure_median_seconds({"trial": self}, round_count=1, min_round_seconds=_MIN_TRIAL_SECONDS)["trial"]


def load_timm_classifier(hub_name: str) -> torch.nn.Module:
    """Returns timm's implementation of a pretrained classifier, which takes normalized `[N, 3, H, W]` crops."""
    return timm.create_model(f"hf-hub:{hub_name}", pretrained=True).eval()


def extract_normalized_crops(image: np.ndarray, boxes: np.ndarray, classifier: jaxdet.nn.Classifier) -> np.ndarray:
    """Returns the `[N, 3, h, w]` crops of a float image, normalized by the mean and std of `classifier`."""
    crops = np.stack([image[y1:y2, x1:x2] for x1, y1, x2, y2 in boxes.astype(int)])
    normalized = (crops - classifier.mean) / classifier.std
    return np.ascontiguousarray(normalized.transpose(0, 3, 1, 2), np.float32)


def convert_textbook_network(network: jaxdet.nn.TextbookNet) -> torch.nn.Module:
    """Returns the convolutional form of the textbook network in PyTorch, with the same weights."""
    layers = jaxdet.convolutionalize(network).layers
    relu = torch.nn.ReLU(inplace=True)
    modules = [
        _convert_convolution(layers.conv.kernel[...], layers.conv.bias[...]),
        relu,
        torch.nn.MaxPool2d(2),
        _convert_convolution(layers.dense1.kernel[...], layers.dense1.bias[...]),
        relu,
        _convert_convolution(layers.dense2.kernel[...], layers.dense2.bias[...]),
        relu,
        _convert_convolution(layers.output.kernel[...], layers.output.bias[...]),
        torch.nn.Softmax(1),
    ]
    return torch.nn.Sequential(*modules).eval()


def tune_peers(model: torch.nn.Module, inputs: np.ndarray, dtype: str) -> dict[str, Callable[[], np.ndarray]]:
    """Returns for each runtime a warmed-up function that applies `model` to all `[N, 3, H, W]` `inputs`.

    A trial selects each runtime's batch size, and OpenVINO's performance hint. For bfloat16, only OpenVINO is returned.
    """
    batch_sizes = [size for size in _BATCH_SIZES if len(inputs) % size == 0]
    with tempfile.TemporaryDirectory() as directory:
        onnx_path = Path(directory, "model.onnx")
        _export_onnx(model, inputs[:1], onnx_path)
        configurations = {"OpenVINO": _configure_openvino(onnx_path, inputs, batch_sizes, dtype)}
        if dtype == "float32":
            configurations["ONNX Runtime"] = _configure_onnx_runtime(onnx_path, inputs, batch_sizes)
            configurations["PyTorch"] = _configure_pytorch(model, inputs, batch_sizes)
        return {name: min(options, key=_Configuration.measure_seconds) for name, options in configurations.items()}


def _convert_convolution(kernel: np.ndarray, bias: np.ndarray) -> torch.nn.Conv2d:
    height, width, input_channels, output_channels = kernel.shape
    layer = torch.nn.Conv2d(input_channels, output_channels, (height, width))
    weight = torch.tensor(np.asarray(kernel, np.float32)).permute(3, 2, 0, 1)
    layer.load_state_dict({"weight": weight, "bias": torch.tensor(np.asarray(bias, np.float32))})
    return layer


def _export_onnx(model: torch.nn.Module, example_input: np.ndarray, path: Path) -> None:
    # The TorchScript exporter is deprecated, but its successor needs onnxscript and is slower to run.
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        dynamic_axes = {"x": {0: "batch"}}
        example = (torch.tensor(example_input),)
        torch.onnx.export(model, example, path, input_names=["x"], dynamic_axes=dynamic_axes, dynamo=False)


def _configure_pytorch(model: torch.nn.Module, inputs: np.ndarray, batch_sizes: list[int]) -> Iterator[_Configuration]:
    model = copy.deepcopy(model).to(memory_format=torch.channels_last)
    tensor = torch.tensor(inputs).contiguous(memory_format=torch.channels_last)

    @torch.inference_mode()
    def run_batches(batches: Sequence[torch.Tensor]) -> np.ndarray:
        return np.concatenate([model(batch).numpy() for batch in batches])

    for batch_size in batch_sizes:
        yield _Configuration(run_batches, tensor.split(batch_size))


def _configure_onnx_runtime(onnx_path: Path, inputs: np.ndarray, batch_sizes: list[int]) -> Iterator[_Configuration]:
    import onnxruntime

    session = onnxruntime.InferenceSession(onnx_path, providers=["CPUExecutionProvider"])

    def run_batches(batches: Sequence[np.ndarray]) -> np.ndarray:
        return np.concatenate([session.run(None, {"x": batch})[0] for batch in batches])

    for batch_size in batch_sizes:
        yield _Configuration(run_batches, np.split(inputs, len(inputs) // batch_size))


def _configure_openvino(
    onnx_path: Path, inputs: np.ndarray, batch_sizes: list[int], dtype: str
) -> Iterator[_Configuration]:
    import openvino

    def run_batches(queue: openvino.AsyncInferQueue, batches: Sequence[np.ndarray]) -> np.ndarray:
        outputs: dict[int, np.ndarray] = {}

        def store_output(request: openvino.InferRequest, index: int) -> None:
            outputs[index] = request.get_output_tensor().data.copy()

        queue.set_callback(store_output)
        for index, batch in enumerate(batches):
            queue.start_async(batch, index, share_inputs=True)
        queue.wait_all()
        return np.concatenate([outputs[index] for index in range(len(batches))])

    core = openvino.Core()
    model = core.read_model(onnx_path)
    for batch_size in batch_sizes:
        model.reshape([batch_size, *inputs.shape[1:]])
        batches = np.split(inputs, len(inputs) // batch_size)
        for hint in ("LATENCY", "THROUGHPUT"):
            # Without the precision hint, OpenVINO selects bfloat16 on processors that support it.
            options = {"INFERENCE_PRECISION_HINT": _OPENVINO_PRECISIONS[dtype], "PERFORMANCE_HINT": hint}
            queue = openvino.AsyncInferQueue(core.compile_model(model, "CPU", options))
            yield _Configuration(functools.partial(run_batches, queue), batches)
