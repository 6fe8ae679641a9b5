"""The time of `read_dataset` against the size of the dataset, and on a file as large as COCO's train2017.

The script writes 450 MB to the temporary directory. Expected: in every format, ten times the data take at most 12 times
as long, and the large file loads in less time and memory than with pycocotools.
"""

import contextlib
import functools
import io
import resource
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import psutil
from pycocotools.coco import COCO

import jaxdet
from experiments.benchmarks.common.results import create_parser, write_result
from experiments.benchmarks.common.tables import RATIO, Column, Table
from experiments.benchmarks.common.timing import call_in_new_process, time_call, time_interleaved
from experiments.benchmarks.host.dataset_files import (
    COCO_FILE_NAME,
    COCO_IMAGE_COUNT,
    WRITERS,
    get_box_count,
    write_dataset,
)


def load_with_images(directory: Path) -> int:
    """Reads the annotations and the image headers, and returns the number of boxes."""
    return sum(len(example.boxes) for example in jaxdet.read_dataset(directory))


def load_annotations(directory: Path) -> int:
    dataset = jaxdet.read_dataset(directory / COCO_FILE_NAME, require_images=False)
    return sum(len(example.boxes) for example in dataset)


def load_with_pycocotools(directory: Path) -> int:
    with contextlib.redirect_stdout(io.StringIO()):
        return len(COCO(directory / COCO_FILE_NAME).anns)


LARGE_FILE_LOADERS = {
    "jaxdet": load_with_images,
    "jaxdet, annotations only": load_annotations,
    "pycocotools": load_with_pycocotools,
}


def check_box_count(name: str, box_count: int, image_count: int) -> None:
    if box_count != get_box_count(image_count):
        raise AssertionError(f"{name} loaded {box_count:,} boxes; expected {get_box_count(image_count):,}")


def measure_loader(load_dataset: Callable[[Path], int], directory: Path) -> tuple[int, float, int]:
    """Returns the number of boxes, the seconds and the added bytes. The last is valid only in a new process."""
    initial_bytes = psutil.Process().memory_info().rss
    box_count, seconds = time_call(lambda: load_dataset(directory))
    # A sampling thread would miss the peak, because JSON decoders hold the GIL.
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return box_count, seconds, peak_bytes - initial_bytes


def measure_scaling(parent_directory: Path, image_count: int) -> Table:
    table = Table(
        section="datasets-and-evaluation",
        title="Loading a dataset",
        method="Synthetic data with COCO's 7.3 boxes per image. Each image's header is read too, from the page cache.",
        columns=[Column("Format"), Column(f"{image_count:,} images, s"), Column(f"Against {image_count // 10}", RATIO)],
    )
    for format_name in WRITERS:
        functions = {}
        for count in (image_count // 10, image_count):
            functions[count] = functools.partial(load_with_images, write_dataset(parent_directory, format_name, count))
        timings = time_interleaved(functions, min_round_seconds=0.2)
        for count, timing in timings.items():
            check_box_count(format_name, timing.output, count)
        small, large = timings.values()
        table.add_row(format_name, large.seconds, large.seconds / small.seconds)
    return table


def measure_large_file(parent_directory: Path, image_count: int) -> Table:
    # Written by another process, because a child's `ru_maxrss` starts at the peak of its parent on Linux.
    directory = call_in_new_process(write_dataset, parent_directory, "COCO", image_count)
    megabytes = (directory / COCO_FILE_NAME).stat().st_size / 1e6
    table = Table(
        section="datasets-and-evaluation",
        title="Loading a large COCO file",
        method=(
            f"{megabytes:.0f} MB with {image_count:,} images and {get_box_count(image_count):,} polygons, once each in "
            "a new process. pycocotools reads only the annotations."
        ),
        columns=[Column("Reader"), Column("Time, s"), Column("Added memory, GB")],
    )
    for name, load_dataset in LARGE_FILE_LOADERS.items():
        box_count, seconds, added_bytes = call_in_new_process(measure_loader, load_dataset, directory)
        check_box_count(name, box_count, image_count)
        table.add_row(name, seconds, added_bytes / 1e9)
    return table


def main() -> None:
    parser = create_parser(__doc__)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        scaling = measure_scaling(Path(directory), 50 if arguments.quick else 5000)
        large_file = measure_large_file(Path(directory), 100 if arguments.quick else COCO_IMAGE_COUNT)
    write_result([scaling, large_file], parser, arguments, libraries=["pycocotools"])


if __name__ == "__main__":
    main()
