"""`jaxdet train`: trains a detector on an annotated dataset and saves it."""

from __future__ import annotations

import inspect
import logging
import shlex
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from jaxdet.cli.evaluation_split import TRAINING_SPLITS
from jaxdet.cli.options.dataset import DataArgument, FormatOption, ImagesOption, resolve_split_option
from jaxdet.cli.options.distributed import CoordinatorOption, DistributedOption, ProcessOption, join_distributed_run
from jaxdet.cli.options.model import ClassesOption, load_model
from jaxdet.cli.options.settings import parse_setting, split_settings
from jaxdet.cli.output.console import create_progress_bar, escape_control_characters, stderr, stdout
from jaxdet.cli.training_display import TrainingDisplay
from jaxdet.errors import InputError

if TYPE_CHECKING:
    from jaxdet.data import Dataset
    from jaxdet.detectors import Detector

_STARTUP_SECONDS = 0.5  # An estimate of the time between the start of the process and the call of the command.


class Method(StrEnum):
    """The values of `--method`."""

    faster_rcnn = "faster-rcnn"
    fast_rcnn = "fast-rcnn"
    rcnn = "rcnn"
    overfeat = "overfeat"
    sliding_window = "sliding-window"


def train_model(
    data: DataArgument,
    output_directory: Annotated[
        Path, typer.Option("--out", metavar="MODEL", help="The directory to save the model in.")
    ],
    method: Annotated[
        Method | None, typer.Option(case_sensitive=False, help="The detection method. Default: faster-rcnn.")
    ] = None,
    backbone: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="A timm model's name or directory, or 'small'. Default: MobileNetV3-large."),
    ] = None,
    initial_model: Annotated[
        str | None,
        typer.Option("--from", metavar="MODEL", help="Fine-tune a saved model, a torchvision file, or 'packaged'."),
    ] = None,
    classes: ClassesOption = None,
    split: Annotated[
        str | None, typer.Option(metavar="NAME", help="The split to train on, or 'all'. Default: train.")
    ] = None,
    images: ImagesOption = None,
    format: FormatOption = None,
    minutes: Annotated[float | None, typer.Option(metavar="N", help="The total wall time. Default: 5.")] = None,
    epochs: Annotated[
        int | None, typer.Option(metavar="N", help="The number of passes over the images, instead of --minutes.")
    ] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Continue from the checkpoint in MODEL.")] = False,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace a model in MODEL once the new run has finished.")
    ] = False,
    seed: Annotated[int | None, typer.Option(metavar="N", help="The random seed. Default: 0.")] = None,
    batch_size: Annotated[
        int | None, typer.Option(metavar="N", help="The number of images per step. Default: 2 per device.")
    ] = None,
    learning_rate: Annotated[
        float | None, typer.Option(metavar="X", help="The peak learning rate. Default: 0.0008.")
    ] = None,
    image_size: Annotated[
        int | None,
        typer.Option(metavar="N", help="The short side that images are resized to. Default: derived from the data."),
    ] = None,
    settings: Annotated[
        list[str] | None,
        typer.Option(
            "--set",
            metavar="NAME=VALUE",
            help="Any setting that the command prints, such as anchor_sizes=16,32,64 or flip=false. May be repeated.",
        ),
    ] = None,
    distributed: DistributedOption = False,
    coordinator: CoordinatorOption = None,
    process: ProcessOption = None,
) -> None:
    """Train a detector. The image size, anchors and capacities are derived from the data."""
    start_time = time.monotonic() - _STARTUP_SECONDS
    if initial_model and (method or backbone):
        raise InputError("--from determines the method and the backbone; omit --method and --backbone")
    if classes and not initial_model:
        raise InputError("--classes names the classes of the model in --from; a dataset has its class names already")
    dataset, validation = _read_datasets(data, split, images, format)

    from rich.progress import BarColumn, TaskProgressColumn, TextColumn

    from jaxdet import training
    from jaxdet.cli.compilation_cache import cache_compilations

    import_settings, training_settings = split_settings(initial_model, settings)
    reserved_names = inspect.signature(training.train).parameters
    overrides = dict(parse_setting(text, reserved_names) for text in training_settings)
    named_options = {"seed": seed, "batch_size": batch_size, "learning_rate": learning_rate, "image_size": image_size}
    overrides |= {name: value for name, value in named_options.items() if value is not None}
    cache_compilations()
    logging.getLogger("absl").disabled = True  # Orbax logs a traceback for each error that it also raises.
    progress_bar = create_progress_bar(BarColumn(), TaskProgressColumn(), TextColumn("{task.description}"))
    with join_distributed_run(distributed, coordinator, process), _report_interrupt(), progress_bar:
        method_or_detector: str | Detector | None = method.value if method else None
        if initial_model:
            source = None if initial_model == "packaged" else initial_model
            method_or_detector = load_model(source, import_settings, classes)
        display = TrainingDisplay(progress_bar)
        training.train(
            dataset,
            method_or_detector,
            backbone=backbone,
            minutes=minutes,
            epochs=epochs,
            validation=validation,
            out=output_directory,
            resume=resume,
            overwrite=overwrite,
            progress=display,
            started=start_time,
            **overrides,
        )
    summary = f"{display.summary}. Saved in {output_directory}, with metrics.jsonl and curves.png"
    stdout.print(escape_control_characters(summary))
    eval_command = _format_eval_command(data, images, format, output_directory)
    stderr.print(escape_control_characters(f"To see the model's errors: {eval_command}"))


@contextmanager
def _report_interrupt() -> Iterator[None]:
    """Prints the message of a `KeyboardInterrupt`, which names the saved checkpoint, and raises it again."""
    try:
        yield
    except KeyboardInterrupt as interrupt:
        stderr.print(escape_control_characters(f"Stopped. {interrupt}"))
        raise


def _read_datasets(
    data: Path, split: str | None, images: Path | None, format: str | None
) -> tuple[Dataset, Dataset | None]:
    """Returns the training set, and the val split if it has objects and shares no image with the training set."""
    from jaxdet.data import list_splits, read_dataset

    splits = list_splits(data, images, format=format)
    if split is None and splits:
        split = _select_default_split(data, splits)
    if split:
        split = resolve_split_option(split, splits)
    dataset = read_dataset(data, split, images, format=format)

    validation = None
    validation_note = ""
    if split and split != "val" and "val" in splits:
        val_split = read_dataset(data, "val", images, format=format)
        train_paths = {example.path for example in dataset}
        is_disjoint = train_paths.isdisjoint(example.path for example in val_split)
        has_objects = any(len(example.labels) for example in val_split)
        if is_disjoint and has_objects:
            validation = val_split
            validation_note = ", validating on the val split"
        else:
            reason = "has no objects" if is_disjoint else "shares image files with it"
            validation_note = f", not validating on the val split, which {reason}"

    message = f"Training on the {split} split" if split else "Training on all images"
    stderr.print(escape_control_characters(message + validation_note))
    return dataset, validation


def _select_default_split(data: Path, splits: Sequence[str]) -> str:
    for name in TRAINING_SPLITS:
        if name in splits:
            return name
    if len(splits) > 1 or splits[0] in ("val", "test"):
        raise InputError(f"{data} has no train split; choose one of {', '.join(splits)}, or all, with --split")
    return splits[0]


def _format_eval_command(data: Path, images: Path | None, format: str | None, model_directory: Path) -> str:
    arguments = ["jaxdet", "eval", str(data)]
    if images:
        arguments.append(f"--images={images}")
    if format:
        arguments.append(f"--format={format}")
    return shlex.join([*arguments, "--model", str(model_directory), "--draw", "mistakes"])
