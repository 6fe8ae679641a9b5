"""`sweep_tiled` against MONAI's sliding-window inference, with ResNet-18.

MONAI averages the scores of windows into a coarse map, so the check uses the outputs of its predictor.
Expected: at least 2x MONAI's speed.
"""

import functools
from collections.abc import Callable

import numpy as np
import torch

import jaxdet
from experiments.benchmarks.common.checks import check_relative_error
from experiments.benchmarks.common.networks import HUB_NAMES
from experiments.benchmarks.common.peer_runtimes import load_timm_classifier
from experiments.benchmarks.common.results import create_parser, write_result
from experiments.benchmarks.common.sample_image import load_float_image
from experiments.benchmarks.common.tables import RATIO, Column, Table
from experiments.benchmarks.common.timing import measure_call, time_call, time_interleaved

WINDOW = 224
STRIDE = 32
TILE = 1024
IMAGE_SIZE = (704, 1472)  # multiples of STRIDE, so that MONAI adds no window at the border
BATCH_SIZES = (1, 4, 16)


@functools.cache
def import_sliding_window_inference() -> Callable[..., torch.Tensor]:
    """Imports MONAI's `sliding_window_inference`.

    Importing MONAI 1.6.2 applies `torch.jit.interface`, which PyTorch 2.16 removed, to classes of a network that this
    benchmark does not use. An identity decorator replaces it.
    """
    if not hasattr(torch.jit, "interface"):
        torch.jit.interface = lambda cls: cls
    from monai.inferers import sliding_window_inference

    return sliding_window_inference


@torch.inference_mode()
def run_monai(model: torch.nn.Module, pixels: torch.Tensor, batch_size: int) -> np.ndarray:
    """Returns the `[windows, classes]` scores of a normalized `[1, 3, H, W]` image."""
    scores = []

    def predict_batch(crops: torch.Tensor) -> torch.Tensor:
        scores.append(model(crops.contiguous(memory_format=torch.channels_last)))
        return scores[-1][..., None, None]

    overlap = 1 - (STRIDE + 0.5) / WINDOW  # MONAI truncates the stride that it derives from this
    sliding_window_inference = import_sliding_window_inference()
    sliding_window_inference(pixels, WINDOW, batch_size, predict_batch, overlap=overlap)
    return torch.cat(scores).numpy()


def select_batch_size(model: torch.nn.Module, pixels: torch.Tensor) -> int:
    """Returns the batch size with which MONAI is fastest on 4x4 windows of the image."""
    side = WINDOW + 3 * STRIDE
    trials = {size: functools.partial(run_monai, model, pixels[..., :side, :side], size) for size in BATCH_SIZES}
    timings = time_interleaved(trials, round_count=2)
    return min(timings, key=lambda size: timings[size].seconds)


def main() -> None:
    parser = create_parser(__doc__)
    arguments = parser.parse_args()
    import_sliding_window_inference()  # outside inference mode
    image = load_float_image((256, 288) if arguments.quick else IMAGE_SIZE)
    classifier = jaxdet.load_classifier(HUB_NAMES["ResNet-18"])
    peer_model = load_timm_classifier(HUB_NAMES["ResNet-18"]).to(memory_format=torch.channels_last)
    normalized = np.float32((image - classifier.mean) / classifier.std)
    pixels = torch.tensor(normalized[None]).permute(0, 3, 1, 2)

    run_sweep = functools.partial(jaxdet.sweep_tiled(classifier, window=WINDOW, stride=STRIDE, tile=TILE), image)
    first_call = measure_call(run_sweep)
    batch_size = select_batch_size(peer_model, pixels)  # also the warm-up of MONAI
    seconds_before = time_call(run_sweep)[1]
    expected, peer_seconds = time_call(lambda: run_monai(peer_model, pixels, batch_size))
    seconds = (seconds_before + time_call(run_sweep)[1]) / 2
    check_relative_error("sweep_tiled", first_call.output.reshape(expected.shape), expected)

    table = Table(
        section="large-images",
        title="`sweep_tiled` against MONAI",
        method=(
            f"ResNet-18, window {WINDOW}, stride {STRIDE}, on a {image.shape[1]}x{image.shape[0]} image in tiles of "
            f"{TILE}. MONAI is timed once, between two calls of jaxdet."
        ),
        columns=[
            Column("jaxdet, s"),
            Column("MONAI, s"),
            Column("Speedup", RATIO),
            Column("First call, s"),
            Column("Added memory, GB"),
        ],
    )
    table.add_row(seconds, peer_seconds, peer_seconds / seconds, first_call.seconds, first_call.added_bytes / 1e9)
    write_result([table], parser, arguments, libraries=["torch", "monai"])


if __name__ == "__main__":
    main()
