"""`jaxdet check`: reports a dataset's statistics and problems, and draws its annotations."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from jaxdet.cli.options.dataset import DataArgument, FormatOption, ImagesOption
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
from jaxdet.cli.output.recognition import is_check_report, is_encoded_by_jaxdet
from jaxdet.errors import InputError

if TYPE_CHECKING:
    import numpy as np

    from jaxdet.data import Example, Problem

type _Report = dict[str, Any]  # The content of the `--json` file.

_JSON_OUTPUT = OutputSpec("check --json", is_check_report)
_DRAW_OUTPUT = OutputSpec("check --draw", is_encoded_by_jaxdet)


def check_dataset(
    data: DataArgument,
    images: ImagesOption = None,
    draw_directory: Annotated[
        Path | None, typer.Option("--draw", metavar="DIR", help="Write each image with its boxes to this directory.")
    ] = None,
    split: Annotated[str | None, typer.Option(metavar="NAME", help="Check only this split.")] = None,
    format: FormatOption = None,
    json_path: Annotated[
        Path | None, typer.Option("--json", metavar="FILE", help="Also write the report as JSON.")
    ] = None,
    overwrite: OverwriteOption = False,
) -> None:
    """Count a dataset's images and boxes, and list every problem.

    Every image is decoded. The exit status is 1 if there are errors, and 0 if there are only warnings.
    """
    from jaxdet.data import inspect_dataset
    from jaxdet.data.statistics import summarize_dataset

    dataset = inspect_dataset(data, split, images, format=format)
    image_paths = {example: example.path for example in dataset if example.path}
    create_output_directory(draw_directory)
    output_paths = []
    if draw_directory:
        output_names = make_output_names(list(image_paths.values()), ".labels.jpg")
        output_paths = [draw_directory / name for name in output_names]
    outputs = OutputFiles([data, *dataset.files, *image_paths.values()], overwrite=overwrite)
    outputs.check_paths(_DRAW_OUTPUT, output_paths)
    outputs.check_paths(_JSON_OUTPUT, [json_path])

    decoding_problems = _decode_and_draw(list(image_paths), outputs, output_paths, dataset.classes)
    if draw_directory:
        image_count = format_count(len(image_paths) - len(decoding_problems), "image")
        stderr.print(f"Drew {image_count} in {escape_control_characters(draw_directory)}")
    problems = [*dataset.problems, *decoding_problems]
    report = summarize_dataset(dataset) | {"problems": [problem._asdict() for problem in problems]}
    _print_counts(report)
    if report["box_sizes"]:
        _print_sizes(report)
    _print_problems(problems)
    if json_path:
        outputs.write_file(_JSON_OUTPUT, json_path, encode_json(report))
    error_count = sum(problem.fatal for problem in problems)
    if error_count:
        raise InputError(f"{data} cannot be used: {format_count(error_count, 'error')}, listed above")


def _decode_and_draw(
    examples: list[Example], outputs: OutputFiles, output_paths: list[Path], classes: Sequence[str]
) -> list[Problem]:
    """Returns a problem for each undecodable image. Draws the others to `output_paths`, unless that is empty."""
    from jaxdet import drawing
    from jaxdet.data import find_unreadable

    output_path_by_example = dict(zip(examples, output_paths, strict=False))
    with create_progress_bar() as progress_bar:
        task = progress_bar.add_task("Decoding images", total=len(examples))

        def process_image(example: Example, pixels: np.ndarray | None) -> None:
            if output_paths and pixels is not None:
                annotated_image = drawing.draw_boxes(pixels, example.boxes, example.labels, classes=classes)
                outputs.write_image(_DRAW_OUTPUT, output_path_by_example[example], annotated_image)
            progress_bar.advance(task)

        return find_unreadable(examples, on_image=process_image)


def _print_counts(report: _Report) -> None:
    """Prints the totals, and a table of image and box counts with a column per split."""
    image_count = format_count(report["images"], "image")
    box_count = format_count(report["boxes"], "box")
    class_count = format_count(len(report["classes"]), "class")
    stdout.print(f"{report['format'].upper()}: {image_count}, {box_count}, {class_count}\n")

    columns = [*report["splits"].values(), report]
    rows = [["", *report["splits"], "all"]]
    for key in ("images", "backgrounds", "boxes"):
        rows.append([key, *(column[key] for column in columns)])
    unused_classes = []
    for name in report["classes"]:
        if report["per_class"][name]:
            rows.append([f"  {name}", *(column["per_class"][name] for column in columns)])
        else:
            unused_classes.append(name)
    stdout.print(format_table(*rows), end="\n\n")
    if unused_classes:
        stdout.print(f"Classes without a box: {escape_control_characters(', '.join(unused_classes))}\n")


def _print_sizes(report: _Report) -> None:
    """Prints a table of image sizes and per-class box sizes, and the distribution of boxes."""

    def make_row(title: str, sizes: dict[str, list[float]]) -> list[object]:
        return [title, *map(round, sizes["width"] + sizes["height"])]

    header = ["pixels", "width: min", "median", "max", "height: min", "median", "max"]
    class_rows = [make_row(f"  {name}", sizes) for name, sizes in report["box_sizes"].items()]
    stdout.print(format_table(header, make_row("images", report["image_sizes"]), *class_rows), end="\n\n")
    small, medium, large = report["small_medium_large"]
    stdout.print(f"Boxes by area: {small} small (under 32x32), {medium} medium, {large} large (from 96x96).")
    flag_counts = "".join(f" Marked {flag}: {report[flag]}." for flag in ("crowd", "difficult") if report[flag])
    stdout.print(f"Maximum boxes per image: {report['most_boxes_in_an_image']}.{flag_counts}\n")


def _print_problems(problems: Sequence[Problem]) -> None:
    from jaxdet.data.problems import group_by_kind

    for severity, is_fatal in (("warning", False), ("error", True)):
        details_by_category = group_by_kind(problem for problem in problems if problem.fatal == is_fatal)
        for category, details in details_by_category.items():
            stdout.print(f"{severity}: {escape_control_characters(category)} ({len(details)})")
            stdout.print("\n".join(f"  {escape_control_characters(detail)}" for detail in details))
    if not problems:
        stdout.print("No problems found.")
