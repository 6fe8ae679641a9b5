"""How the time of `sweep` grows with the image.

Expected: ten times the pixels take at most about 11 times as long on the textbook network. The number of ResNet-18's
large windows grows faster than the number of pixels, and so does its time.
"""

import functools

import jax

import jaxdet
from experiments.benchmarks.common.results import create_parser, write_result
from experiments.benchmarks.common.sample_image import load_float_image
from experiments.benchmarks.common.tables import RATIO, Column, Table
from experiments.benchmarks.common.timing import time_interleaved
from experiments.benchmarks.sweep.peers import CASES, TEXTBOOK, load_model

IMAGE_SIZES = ((720, 1280), (2277, 4048))
QUICK_IMAGE_SIZES = ((224, 224), (224, 256))


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--classifiers", nargs="+", choices=CASES, default=[TEXTBOOK], help="ResNet-18 takes 4 minutes")
    arguments = parser.parse_args()
    table = Table(
        section="sweep",
        title="Scaling with the image",
        method="From 1280x720 to ten times the pixels.",
        columns=[
            Column("Classifier"),
            Column("Small, s"),
            Column("Large, s"),
            Column("Time", RATIO),
            Column("Windows", RATIO),
            Column("Peak, GB"),
        ],
    )
    sizes = QUICK_IMAGE_SIZES if arguments.quick else IMAGE_SIZES
    images = {size: jax.device_put(load_float_image(size)) for size in sizes}
    for name in arguments.classifiers:
        case = CASES[name][0]
        run_sweep = jaxdet.sweep(load_model(name, "float32"), window=case.window, stride=case.stride)
        functions = {size: functools.partial(run_sweep, image) for size, image in images.items()}
        small, large = time_interleaved(functions, round_count=2).values()
        time_ratio = large.seconds / small.seconds
        window_ratio = large.output.size / small.output.size
        table.add_row(name, small.seconds, large.seconds, time_ratio, window_ratio, large.first_call.peak_bytes / 1e9)
    write_result([table], parser, arguments)


if __name__ == "__main__":
    main()
