"""`jaxdet detect`: runs a saved detector on image files and directories."""

from __future__ import annotations

import collections
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from jaxdet.cli.options.model import ClassesOption, ModelOption, SetOption, get_model_paths, load_model
from jaxdet.cli.options.output import OverwriteOption
from jaxdet.cli.output.console import (
    create_progress_bar,
    escape_control_characters,
    format_count,
    print_error,
    stderr,
    stdout,
)
from jaxdet.cli.output.detection_writer import DetectionWriter
from jaxdet.cli.output.files import OutputFiles
from jaxdet.cli.output.formatting import format_detection
from jaxdet.errors import InputError
from jaxdet.signals import defer_signals

if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator, Sequence

    import numpy as np
    from rich.progress import Progress

    from jaxdet.detectors import Detector
    from jaxdet.detectors.inference.predictor import Predictor
    from jaxdet.images.lazy import LazyImage
    from jaxdet.structures import Detections

# A file's image and its detections, or the error that reading the file raised.
type _FileResult = tuple[np.ndarray | LazyImage, Detections] | InputError

_MAX_UNWARNED_THRESHOLD = 0.05  # Up to this threshold nearly every image reaches `max_detections`.


def detect_objects(
    sources: Annotated[
        list[Path], typer.Argument(metavar="IMAGE_OR_DIR", help="Directories are searched recursively.")
    ],
    model: ModelOption = None,
    threshold: Annotated[float, typer.Option(metavar="T", min=0, max=1, help="The minimum score of a box.")] = 0.5,
    tile: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            min=16,
            max=2**14,
            help="Detect in overlapping tiles of N x N pixels, each resized like a separate image: use the short side "
            "of the model's training images. A TIFF, .npy file or Zarr array may then be of any size.",
        ),
    ] = None,
    overlap: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, help="The overlap of adjacent tiles in pixels. Default: a quarter of --tile."),
    ] = None,
    json_path: Annotated[
        Path | None, typer.Option("--json", metavar="FILE", help="Write a list of image, label, score, box.")
    ] = None,
    counts_path: Annotated[
        Path | None,
        typer.Option("--counts", metavar="FILE", help="Write the counts per image and class, as .xlsx or .csv."),
    ] = None,
    draw_directory: Annotated[
        Path | None, typer.Option("--draw", metavar="DIR", help="Write each image with its boxes.")
    ] = None,
    coco_path: Annotated[
        Path | None, typer.Option("--coco", metavar="FILE", help="Write a COCO annotation file, with scores.")
    ] = None,
    yolo_directory: Annotated[
        Path | None, typer.Option("--yolo", metavar="DIR", help="Write YOLO label files and classes.txt.")
    ] = None,
    overwrite: OverwriteOption = False,
    settings: SetOption = None,
    classes: ClassesOption = None,
) -> None:
    """Detect objects in images. An unreadable image is reported and skipped, and makes the exit status 1."""
    if overlap and not (tile and overlap < tile):
        raise InputError(f"--overlap {overlap} needs a --tile larger than {overlap}")
    image_names = _find_images(sources)
    outputs = OutputFiles([*image_names, *get_model_paths(model, classes)], overwrite=overwrite)
    writer = DetectionWriter(outputs, image_names, json_path, counts_path, coco_path, yolo_directory, draw_directory)
    writer.prepare_outputs()

    from rich.progress import BarColumn, MofNCompleteColumn, TextColumn, TimeRemainingColumn

    from jaxdet.cli.compilation_cache import create_cached_predictor

    detector = load_model(model, settings, classes)
    image_paths = list(writer.image_names)
    writer.check_classes(detector.classes)
    predictor = create_cached_predictor(detector)
    progress_bar = create_progress_bar(
        TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    )
    with _write_results_on_exit(writer, detector), progress_bar:
        if tile:
            file_results = _detect_in_tiles(predictor, image_paths, threshold, tile, overlap, progress_bar)
        else:
            file_results = _detect_in_files(predictor, image_paths, threshold)
        # With tiles, `detect_tiled` issues the warning about `max_detections`.
        checks_max_detections = not tile and threshold > _MAX_UNWARNED_THRESHOLD
        max_detections = detector.settings.max_detections if checks_max_detections else None
        tracked_results = progress_bar.track(file_results, total=len(image_paths), description="Images")
        _record_results(tracked_results, writer, detector.classes, max_detections)
    _print_summary(writer, threshold)
    _raise_for_failures(writer)


def _find_images(sources: list[Path]) -> dict[Path, str]:
    """Maps each distinct image to its name in the outputs: its path relative to the common directory of `sources`."""
    from jaxdet.data.formats.file_index import is_image_file, walk_files
    from jaxdet.images.decoding import IMAGE_SUFFIXES
    from jaxdet.images.opening import is_zarr

    paths_by_absolute_path: dict[str, Path] = {}
    source_directories = []
    skipped_suffixes = collections.Counter[str]()
    for source in sources:
        if source.is_dir() and not is_zarr(source):
            file_paths = [Path(path) for path in walk_files(str(source))]
            image_paths = [path for path in file_paths if is_image_file(str(path))]
            if not image_paths:
                raise InputError(f"{source} holds no images")
            suffixes = (path.suffix.lower() for path in file_paths)
            skipped_suffixes.update(suffix for suffix in suffixes if suffix not in IMAGE_SUFFIXES)
            source_directories.append(source)
        else:
            image_paths = [source]
            source_directories.append(source.parent)
        paths_by_absolute_path |= {_get_absolute_path(path): path for path in image_paths}
    if skipped_suffixes:
        _report_skipped_files(skipped_suffixes)
    root = os.path.commonpath([_get_absolute_path(directory) for directory in source_directories])
    return {
        path: Path(absolute_path).relative_to(root).as_posix() for absolute_path, path in paths_by_absolute_path.items()
    }


def _get_absolute_path(path: Path) -> str:
    return os.path.abspath(path)  # noqa: PTH100 (`Path.resolve` would follow symbolic links)


def _report_skipped_files(suffix_counts: collections.Counter[str]) -> None:
    details = ", ".join(f"{count:,} {suffix or 'with no suffix'}" for suffix, count in suffix_counts.most_common(10))
    message = f"Skipping {format_count(suffix_counts.total(), 'file')} without an image suffix: {details}"
    stderr.print(escape_control_characters(message))


@contextmanager
def _write_results_on_exit(writer: DetectionWriter, detector: Detector) -> Iterator[None]:
    """Writes the result files after the block, even after an exception, SIGINT or SIGTERM.

    Signals cannot interrupt the writing. If no image has a result, nothing is written.
    """
    with defer_signals() as signals:
        try:
            with signals.allow_interrupts():
                yield
        finally:
            if writer.results:
                writer.write_result_files(detector)
                if not writer.is_complete:
                    _report_stopped_run(writer)


def _report_stopped_run(writer: DetectionWriter) -> None:
    message = f"Stopped. The results cover {len(writer.results):,} of {len(writer.image_names):,} images"
    if writer.partial_paths:
        message += f", and are in {', '.join(map(str, writer.partial_paths))}"
    stderr.print(escape_control_characters(message))


def _detect_in_files(predictor: Predictor, paths: list[Path], threshold: float) -> Iterator[_FileResult]:
    """Yields the result of each file in order. Later files are decoded while the detector runs."""
    import jaxdet
    from jaxdet.prefetch import map_with_prefetch

    def try_read_image(path: Path) -> np.ndarray | InputError:
        try:
            return jaxdet.read_image(path)
        except InputError as error:
            return InputError(str(error))  # Drop the traceback, which references the partially decoded pixels.

    pending_reads: collections.deque[np.ndarray | InputError] = collections.deque()  # read, but not yet yielded

    def iterate_readable_images() -> Iterator[np.ndarray]:
        for image_or_error in map_with_prefetch(try_read_image, paths, worker_count=2):
            pending_reads.append(image_or_error)
            if not isinstance(image_or_error, InputError):
                yield image_or_error

    for detections in predictor.detect_many(iterate_readable_images(), threshold):
        image_or_error = pending_reads.popleft()
        while isinstance(image_or_error, InputError):
            yield image_or_error
            image_or_error = pending_reads.popleft()
        yield image_or_error, detections
    for trailing_error in pending_reads:
        assert isinstance(trailing_error, InputError)
        yield trailing_error


def _detect_in_tiles(
    predictor: Predictor, paths: list[Path], threshold: float, tile: int, overlap: int | None, progress_bar: Progress
) -> Iterator[_FileResult]:
    """Returns an iterator over the result of each file, and adds a task for its tiles to `progress_bar`."""
    import jaxdet

    task_id = progress_bar.add_task("Tiles", total=None)

    def update_progress(completed: int, total: int) -> None:
        progress_bar.update(task_id, completed=completed, total=total)

    def detect_in_file(path: Path) -> _FileResult:
        try:
            image = jaxdet.open_image(path)
            detections = jaxdet.detect_tiled(
                predictor, image, threshold, tile=tile, overlap=overlap, progress=update_progress
            )
        except InputError as error:
            return error
        return image, detections

    return map(detect_in_file, paths)


def _record_results(
    file_results: Iterable[_FileResult], writer: DetectionWriter, classes: Sequence[str], max_detections: int | None
) -> None:
    """Stores and prints each file's result. Its annotated image is written while the next file is processed.

    An image with exactly `max_detections` boxes gets a note that it may contain more objects.
    """
    from jaxdet.data.formats.writers import ImageDetections

    with ThreadPoolExecutor(1) as executor:
        pending_write = executor.submit(lambda: None)
        for file_result, (path, name) in zip(file_results, writer.image_names.items(), strict=True):
            if isinstance(file_result, InputError):
                writer.notes[path] = f"not read: {file_result}"
                print_error(file_result)
                continue
            image, detections = file_result
            writer.results[path] = ImageDetections(name, (image.shape[0], image.shape[1]), detections)
            if len(detections.scores) == max_detections:
                writer.notes[path] = f"may hold more than the model's max_detections of {max_detections}"
            _print_detections(path, detections, classes)
            pending_write.result()
            pending_write = executor.submit(writer.write_annotated_image, path, image, detections, classes)
        pending_write.result()


def _print_detections(path: Path, detections: Detections, classes: Sequence[str]) -> None:
    printable_path = escape_control_characters(path)
    lines = [
        f"{printable_path}  {format_detection(box, score, label, classes)}"
        for box, score, label in zip(detections.boxes, detections.scores, detections.labels, strict=True)
    ]
    if lines:
        stdout.print("\n".join(lines))


def _print_summary(writer: DetectionWriter, threshold: float) -> None:
    object_count = sum(len(detections.scores) for _, _, detections in writer.results.values())
    objects = format_count(object_count, "object")
    images = format_count(len(writer.results), "image")
    stderr.print(f"Detected {objects} with a score of at least {threshold:g} in {images}")
    saturated_paths = [path for path in writer.notes if path in writer.results]
    if saturated_paths:
        example_path = saturated_paths[0]
        message = (
            f"warning: {format_count(len(saturated_paths), 'image')}, such as {example_path}, "
            f"{writer.notes[example_path]}; increase the limit with --set max_detections=N"
        )
        stderr.print(escape_control_characters(message))


def _raise_for_failures(writer: DetectionWriter) -> None:
    image_count = len(writer.image_names)
    unreadable_count = image_count - len(writer.results)
    failures = []
    if unreadable_count:
        failures.append(f"{unreadable_count:,} of {format_count(image_count, 'image')} could not be read")
    if writer.failed_paths:
        failures.append(f"{format_count(len(writer.failed_paths), 'output')} could not be written")
    if failures:
        raise InputError(", and ".join(failures))
