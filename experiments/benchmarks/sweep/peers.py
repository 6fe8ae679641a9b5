"""`sweep` against PyTorch, ONNX Runtime and OpenVINO.

Expected in float32 at stride 32: at least 2x the fastest peer on ResNet-18 and 4x on VGG-16; 1x on the textbook
network. The speedup falls as the stride grows.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jaxdet
from experiments.benchmarks.common.checks import check_relative_error
from experiments.benchmarks.common.networks import HUB_NAMES, apply_model
from experiments.benchmarks.common.results import create_parser, write_result
from experiments.benchmarks.common.sample_image import load_float_image
from experiments.benchmarks.common.tables import RATIO, Cell, Column, Table
from experiments.benchmarks.common.timing import call_in_new_process, measure_call, measure_median_seconds

TEXTBOOK = "Textbook"
PEER_NAMES = ("PyTorch", "ONNX Runtime", "OpenVINO")
TOLERANCES = {"float32": 1e-4, "bfloat16": 1e-1}
TIMED_CROP_COUNTS = {"ResNet-18": 32, "VGG-16": 16, "ResNet-50": 16, "MobileNetV3": 64}
CHECKED_CROP_COUNT = 4


@dataclass(frozen=True)
class Case:
    """One sweep of a classifier.

    Attributes:
        stride: The stride between windows, in pixels.
        window: The side of a window, in pixels.
        borders: The `borders` argument of `sweep`.
        closes_over_weights: Whether the model is the swept function, instead of an argument under `jit`.
    """

    stride: int
    window: int = 224
    borders: str = "crop"
    closes_over_weights: bool = False

    @property
    def description(self) -> str:
        if self.closes_over_weights:
            return f"{self.stride}, weights closed over"
        return str(self.stride) if self.borders == "crop" else f'{self.stride}, `borders="{self.borders}"`'

    def load_image(self, quick: bool) -> np.ndarray:
        """Returns a 1280x720 image, or one with 7x9 windows at a stride that would leave too few in that."""
        if self.stride <= 32 and not quick:
            return load_float_image()
        row_count, column_count = (2, 3) if quick else (7, 9)
        height = self.window + (row_count - 1) * self.stride + 3
        width = self.window + (column_count - 1) * self.stride + 1
        return load_float_image((height, width))

    def bind_sweep(self, model: nnx.Module, image: np.ndarray) -> Callable[[], jax.Array]:
        options = {"window": self.window, "stride": self.stride, "borders": self.borders}
        if self.closes_over_weights:
            return functools.partial(jaxdet.sweep(model, **options), jax.device_put(image))
        return functools.partial(jax.jit(jaxdet.sweep(apply_model, **options)), jax.device_put(image), model)


# The peers are timed on the crops of a classifier's first case. Their time per crop does not depend on the stride.
CASES = {
    "ResNet-18": [Case(32), Case(32, closes_over_weights=True), Case(32, borders="image"), Case(112), Case(224)],
    "VGG-16": [Case(32)],
    "ResNet-50": [Case(32), Case(224)],
    "MobileNetV3": [Case(32), Case(224)],
    TEXTBOOK: [Case(2, window=14)],
}


def load_model(name: str, dtype: str) -> nnx.Module:
    """Returns the classifier `name`, a key of `CASES`, with weights of `dtype`."""
    if name != TEXTBOOK:
        return jaxdet.load_classifier(HUB_NAMES[name], dtype=jnp.dtype(dtype))
    network = jaxdet.nn.TextbookNet(rngs=nnx.Rngs(0))
    return jax.tree.map(lambda weight: weight.astype(dtype), network)


def prepare_peers(
    name: str, model: nnx.Module, scores: dict[Case, np.ndarray], dtype: str, quick: bool
) -> tuple[dict[str, Callable[[], np.ndarray]], int]:
    """Tunes the peers, and checks them against the `[windows, classes]` scores of each case.

    Returns:
        A function for each peer, and the number of windows that one call of it classifies.
    """
    # Deferred, so that the peak memory of the first sweep does not include the peers.
    import torch

    from experiments.benchmarks.common import peer_runtimes

    def sample_windows(case: Case, crop_count: int) -> tuple[np.ndarray, np.ndarray]:
        image = case.load_image(quick)
        boxes = jaxdet.window_boxes(image.shape, window=case.window, stride=case.stride).reshape(-1, 4)
        indices = np.linspace(0, len(boxes) - 1, crop_count).astype(int)
        return peer_runtimes.extract_normalized_crops(image, boxes[indices], model), scores[case][indices]

    first_case, *other_cases = scores
    if name == TEXTBOOK:
        peer_model = peer_runtimes.convert_textbook_network(model)
        inputs = first_case.load_image(quick).transpose(2, 0, 1)[None].copy()
        sweep_scores = scores[first_case]
    else:
        peer_model = peer_runtimes.load_timm_classifier(HUB_NAMES[name])
        inputs, sweep_scores = sample_windows(first_case, 2 if quick else TIMED_CROP_COUNTS[name])
    peers = peer_runtimes.tune_peers(peer_model, inputs, dtype)
    for peer_name, run_peer in peers.items():
        expected = np.moveaxis(run_peer(), 1, -1).reshape(sweep_scores.shape)
        check_relative_error(f"{name} against {peer_name}", sweep_scores, expected, TOLERANCES[dtype])
    for case in other_cases:
        if case.borders == "crop":
            crops, actual = sample_windows(case, CHECKED_CROP_COUNT)
            with torch.inference_mode():
                expected = peer_model(torch.tensor(crops)).numpy()
            check_relative_error(f"{name}, stride {case.description}", actual, expected, TOLERANCES[dtype])
    return peers, len(sweep_scores)


def measure_classifier(name: str, dtype: str, round_count: int, quick: bool) -> list[list[Cell]]:
    """Returns a table row for each case of a classifier. The peak memory is valid only in a new process."""
    model = load_model(name, dtype)
    sweeps = {case: case.bind_sweep(model, case.load_image(quick)) for case in CASES[name]}
    first_calls = {case: measure_call(run_sweep) for case, run_sweep in sweeps.items()}
    scores = {case: np.float32(call.output).reshape(-1, call.output.shape[-1]) for case, call in first_calls.items()}
    peers, peer_window_count = prepare_peers(name, model, scores, dtype, quick)
    seconds = measure_median_seconds(sweeps | peers, round_count=round_count, min_round_seconds=0 if quick else 0.5)

    rows: list[list[Cell]] = []
    for case, first_call in first_calls.items():
        peer_seconds = {}
        speedup = None
        if case.borders == "crop":
            peer_seconds = {peer: seconds[peer] * len(scores[case]) / peer_window_count for peer in peers}
            speedup = min(peer_seconds.values()) / seconds[case]
        peak_gigabytes = None if rows else first_call.peak_bytes / 1e9
        peer_cells = [peer_seconds.get(peer) for peer in PEER_NAMES]
        rows.append([name, case.description, seconds[case], *peer_cells, speedup, first_call.seconds, peak_gigabytes])
    return rows


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--classifiers", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--dtype", choices=TOLERANCES, default="float32")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    table = Table(
        section="sweep",
        title="Against PyTorch, ONNX Runtime and OpenVINO",
        method=(
            f"Windows of 224 pixels, in {arguments.dtype}, on a 1280x720 image (544 windows), or on 7x9 windows at "
            "strides above 32. The peers classify 16 to 64 prepared crops, and their time is scaled to all windows. "
            "For the textbook network (window 14) they run its convolutional form, so they share work too. "
            '`borders="image"` computes a different function. The speedup is against the fastest peer.'
        ),
        columns=[
            Column("Classifier"),
            Column("Stride"),
            Column("`sweep`, s"),
            *(Column(f"{peer}, s") for peer in PEER_NAMES),
            Column("Speedup", RATIO),
            Column("First call, s"),
            Column("Peak, GB"),
        ],
    )
    round_count = 1 if arguments.quick else arguments.rounds
    for name in arguments.classifiers:
        for row in call_in_new_process(measure_classifier, name, arguments.dtype, round_count, arguments.quick):
            table.add_row(*row)
    write_result([table], parser, arguments, libraries=["torch", "timm", "onnxruntime", "openvino"])


if __name__ == "__main__":
    main()
