"""`jaxdet eval`: scores a model, or a file of detections, against a dataset."""

from __future__ import annotations

import io
import re
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from jaxdet.cli.evaluation_split import read_evaluation_split
from jaxdet.cli.options.dataset import DataArgument, FormatOption, ImagesOption
from jaxdet.cli.options.model import ClassesOption, ModelOption, SetOption, get_model_paths, load_model
from jaxdet.cli.options.output import OverwriteOption
from jaxdet.cli.output.console import (
    create_progress_bar,
    escape_control_characters,
    format_count,
    format_table,
    stderr,
    stdout,
)
from jaxdet.cli.output.files import OutputFiles, OutputSpec, create_output_directory
from jaxdet.cli.output.json_encoding import encode_json
from jaxdet.cli.output.naming import make_output_names
from jaxdet.cli.output.recognition import is_encoded_by_jaxdet, is_evaluation_report, is_precision_recall_plot
from jaxdet.errors import InputError, warn_about_data

if TYPE_CHECKING:
    import numpy as np

    from jaxdet.data import Dataset, Example
    from jaxdet.detectors import Detector
    from jaxdet.evaluation import Metrics, Mistakes

_PLOT_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".pdf", ".svg")
_ERROR_IMAGE_SUFFIX = ".mistakes.jpg"
_RANK_PREFIX = re.compile(r"\d+-")

_JSON_OUTPUT = OutputSpec("eval --json", is_evaluation_report)
_PLOT_OUTPUT = OutputSpec("eval --plot", is_precision_recall_plot)
_DRAW_OUTPUT = OutputSpec("eval --draw", is_encoded_by_jaxdet)


class ProtocolName(StrEnum):
    """The values of `--protocol`."""

    coco = "coco"
    voc07 = "voc07"
    voc12 = "voc12"


def evaluate_model(
    data: DataArgument,
    model: ModelOption = None,
    settings: SetOption = None,
    classes: ClassesOption = None,
    detections_path: Annotated[
        Path | None,
        typer.Option(
            "--detections",
            metavar="COCO_JSON",
            help="COCO results from any tool, or the --json output of `jaxdet detect --threshold 0`.",
        ),
    ] = None,
    split: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="The split to score, or 'all'. Default: the model's held-out images, else val, else test, else all.",
        ),
    ] = None,
    images: ImagesOption = None,
    format: FormatOption = None,
    protocol: Annotated[
        ProtocolName, typer.Option(case_sensitive=False, help="The evaluation protocol.")
    ] = ProtocolName.coco,
    max_detections: Annotated[
        int | None,
        typer.Option(
            min=1,
            metavar="N",
            help="The maximum number of detections scored per image and class. Default: 100 for COCO, else all.",
        ),
    ] = None,
    first_category: Annotated[
        int | None,
        typer.Option(metavar="N", help="Read category ids as indices of the dataset's classes, from N (0 or 1)."),
    ] = None,
    json_path: Annotated[
        Path | None, typer.Option("--json", metavar="FILE", help="Write all metrics, as fractions.")
    ] = None,
    plot_path: Annotated[
        Path | None,
        typer.Option("--plot", metavar="FILE", help="Plot precision-recall curves (.png, .jpg, .pdf or .svg)."),
    ] = None,
    draw_directory: Annotated[
        Path | None,
        typer.Option("--draw", metavar="DIR", help="Write each image with its errors marked, numbered from the worst."),
    ] = None,
    threshold: Annotated[
        float,
        typer.Option(
            metavar="T", min=0, max=1, help="The minimum score of a box for counts and errors. AP uses all boxes."
        ),
    ] = 0.5,
    overwrite: OverwriteOption = False,
) -> None:
    """Score a model or its detections against labeled images, show its errors, and find the best threshold."""
    from jaxdet.evaluation import evaluate_detections, find_mistakes

    if detections_path and (model or settings or classes):
        raise InputError("give either --detections, or --model with its --set and --classes")
    if not detections_path and first_category is not None:
        raise InputError("--first-category requires --detections; a model's classes are matched by name")
    if plot_path and plot_path.suffix.lower() not in _PLOT_SUFFIXES:
        raise InputError(f"cannot write a plot as {plot_path}: end the name in one of {', '.join(_PLOT_SUFFIXES)}")

    require_images = bool(draw_directory) or not detections_path
    dataset, split = read_evaluation_split(data, split, images, format, model, require_images=require_images)
    create_output_directory(draw_directory)
    image_paths = [example.path for example in dataset]
    input_paths = [data, detections_path, *get_model_paths(model, classes), *dataset.files, *image_paths]
    outputs = OutputFiles(input_paths, overwrite=overwrite)
    outputs.check_paths(_JSON_OUTPUT, [json_path])
    outputs.check_paths(_PLOT_OUTPUT, [plot_path])
    if draw_directory:
        _check_error_images(outputs, dataset, draw_directory)

    if detections_path:
        if dataset.odd_annotation_ids and protocol == ProtocolName.coco:
            stderr.print("An annotation id is 0 or repeated. pycocotools misreads such ids, so its scores may differ.")
        metrics = evaluate_detections(
            detections_path,
            dataset,
            protocol=protocol.value,
            max_detections=max_detections,
            first_category=first_category,
        )
        if not len(metrics.pairing.detections.scores):
            warn_about_data(f"{detections_path} has no detections; if a threshold cut them, use detect --threshold 0")
    else:
        metrics = _score_detector(load_model(model, settings, classes), dataset, protocol, max_detections)

    mistakes = find_mistakes(metrics, threshold)
    stdout.print(_format_report(metrics, mistakes))
    if json_path:
        outputs.write_file(_JSON_OUTPUT, json_path, encode_json({"split": split, **metrics.to_dict()}))
    if plot_path:
        from jaxdet.drawing.precision_recall import plot_curves

        plot_buffer = io.BytesIO()
        plot_curves(metrics).savefig(plot_buffer, format=plot_path.suffix[1:].lower())
        outputs.write_file(_PLOT_OUTPUT, plot_path, plot_buffer.getvalue())
    if draw_directory:
        _write_error_images(outputs, mistakes, dataset, draw_directory)


def _score_detector(
    detector: Detector, dataset: Dataset, protocol: ProtocolName, max_detections: int | None
) -> Metrics:
    import jaxdet
    from jaxdet.cli.compilation_cache import create_cached_predictor

    predictor = create_cached_predictor(detector)
    with create_progress_bar() as progress_bar:
        task_id = progress_bar.add_task("Detecting", total=len(dataset))
        return jaxdet.evaluate(
            predictor,
            dataset,
            protocol=protocol.value,
            max_detections=max_detections,
            progress=lambda *_: progress_bar.advance(task_id),
        )


def _check_error_images(outputs: OutputFiles, dataset: Dataset, output_directory: Path) -> None:
    """Checks every file that `--draw` could replace. The ranks in the file names are not known yet."""
    file_names = set(_make_error_image_names(dataset))
    paths = [path for path in _list_error_images(output_directory) if path.name.partition("-")[2] in file_names]
    # The last name is never written. It verifies that the directory is writable.
    outputs.check_paths(_DRAW_OUTPUT, [*paths, output_directory / _ERROR_IMAGE_SUFFIX])


def _make_error_image_names(dataset: Dataset) -> list[str]:
    return make_output_names([example.path or example.name for example in dataset], _ERROR_IMAGE_SUFFIX)


def _list_error_images(directory: Path) -> list[Path]:
    return [path for path in sorted(directory.glob(f"*{_ERROR_IMAGE_SUFFIX}")) if _RANK_PREFIX.match(path.name)]


def _write_error_images(outputs: OutputFiles, mistakes: Mistakes, dataset: Dataset, output_directory: Path) -> None:
    """Writes each image with its errors marked. The file names start with the image's rank, from the worst."""
    from jaxdet.data import find_unreadable
    from jaxdet.drawing import draw_mistakes

    file_names = _make_error_image_names(dataset)
    rank_width = len(str(len(file_names)))
    index_and_path_by_example = {
        dataset[index]: (index, output_directory / f"{rank:0{rank_width}}-{file_names[index]}")
        for rank, index in enumerate(mistakes.worst_first(), start=1)
    }
    image_count = len(index_and_path_by_example)
    stale_paths = set(_list_error_images(output_directory))  # Their ranks would mix with the new ones.
    with create_progress_bar() as progress_bar:
        task_id = progress_bar.add_task("Drawing", total=image_count)

        def write_error_image(example: Example, pixels: np.ndarray | None) -> None:
            index, output_path = index_and_path_by_example[example]
            if pixels is not None:
                outputs.write_image(_DRAW_OUTPUT, output_path, draw_mistakes(pixels, mistakes.in_image(index)))
                stale_paths.discard(output_path)
            progress_bar.advance(task_id)

        read_errors = find_unreadable(list(index_and_path_by_example), on_image=write_error_image)
    outputs.remove_unedited_outputs(_DRAW_OUTPUT, sorted(stale_paths))
    written_images = format_count(image_count - len(read_errors), "image")
    stderr.print(escape_control_characters(f"Drew {written_images} in {output_directory}, numbered from the worst"))
    for problem in read_errors:
        stderr.print(f"error: {escape_control_characters(problem.detail)}")
    if read_errors:
        raise InputError(f"{len(read_errors):,} of {format_count(image_count, 'image')} could not be read")


def _format_report(metrics: Metrics, mistakes: Mistakes) -> str:
    """Formats the per-class table and the summary. The summary is last, so that it stays visible after a long table."""
    summary_rows = [[_format_metric_name(name), _format_fraction(value)] for name, value in metrics.summary.items()]
    if metrics.protocol != "coco":  # VOC's only IoU threshold is 0.5, so AP50 would repeat AP.
        summary_rows = summary_rows[:1]
    outcome_counts = [f"{outcome} {count:,}" for outcome, count in mistakes.counts().items() if outcome != "ignored"]
    lines = [
        _format_class_table(metrics, mistakes),
        "",
        f"{metrics.protocol} protocol, {format_count(metrics.images, 'image')}",
        format_table(*summary_rows),
        "",
        f"At --threshold {mistakes.threshold:g}: {', '.join(outcome_counts)}",
    ]
    if metrics.best_threshold is not None:
        lines.append(f"Best for counting: --threshold {metrics.best_threshold} (F1 {metrics.best_f1:.3f})")
    return "\n".join(lines)


def _format_class_table(metrics: Metrics, mistakes: Mistakes) -> str:
    import numpy as np

    is_counted = (mistakes.labels >= 0) & (mistakes.kinds != "ignored")
    counts_at_threshold = np.bincount(mistakes.labels[is_counted], minlength=len(metrics.classes))
    header = ["class", "objects", "detections", "AP", "AP50", "recall50", f"counted at {mistakes.threshold:g}"]
    rows = [header]
    for (name, class_metrics), count in zip(metrics.classes.items(), counts_at_threshold, strict=True):
        fractions = map(_format_fraction, (class_metrics.ap, class_metrics.ap50, class_metrics.recall50))
        rows.append([name, f"{class_metrics.objects:,}", f"{class_metrics.detections:,}", *fractions, f"{count:,}"])
    if metrics.protocol != "coco":
        ap50_column = header.index("AP50")
        for row in rows:
            del row[ap50_column]
    return format_table(*rows)


def _format_metric_name(name: str) -> str:
    """Returns the display form of a key of `Metrics.summary`.

    >>> _format_metric_name("ap_small")
    'AP small'
    """
    return name[:2].upper() + name[2:].replace("_", " ")


def _format_fraction(value: float | None) -> str:
    return "n/a" if value is None else f"{value:.4f}"
