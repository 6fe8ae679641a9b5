"""`train`: trains a detector on a dataset."""

import dataclasses
import inspect
import math
import time
import warnings
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any, Literal

import jax
import msgspec
from flax import nnx

from jaxdet.detectors import Detector
from jaxdet.errors import DataWarning, InputError
from jaxdet.evaluation.interfaces import DatasetLike
from jaxdet.training import distributed
from jaxdet.training.arguments import (
    RunConfig,
    check_flags,
    check_run_length,
    check_train_arguments,
    resolve_run_length,
)
from jaxdet.training.checkpoints import CheckpointMetadata
from jaxdet.training.events import Plan, Status
from jaxdet.training.fine_tuning import find_changed_settings, suggest_settings
from jaxdet.training.initialization import create_initial_detector
from jaxdet.training.loop import TrainingLoop
from jaxdet.training.output_directory import open_output_directory
from jaxdet.training.pipeline.batches import InputPipeline
from jaxdet.training.pipeline.examples import compute_fingerprint
from jaxdet.training.pipeline.split import split_dataset
from jaxdet.training.schedule import Schedule
from jaxdet.training.step import Optimiser
from jaxdet.training.validation import Validator

_VALIDATION_TIME_FRACTION = 0.015  # The fraction of a timed run that each validation may take.


def train(
    dataset: DatasetLike,
    method: str | Detector | None = None,
    *,
    backbone: str | Path | nnx.Module | None = None,
    minutes: float | None = None,
    epochs: int | None = None,
    validation: DatasetLike | Literal[False] | None = None,
    out: str | Path | None = None,
    resume: bool = False,
    overwrite: bool = False,
    progress: Callable[[Plan | Status], None] | None = None,
    started: float | None = None,
    **overrides: Any,
) -> Detector:
    """Trains a detector. Its image size, anchors and capacities are derived from the data, unless they are given.

    Training uses every device. After `jax.distributed.initialize` it uses every host, and all processes must then make
    the same call.

    Args:
        dataset: Any sequence of examples that has `classes`, as for `jaxdet.evaluate`.
        method: "faster-rcnn" (the default), "fast-rcnn", "rcnn", "overfeat" or "sliding-window"; or an existing
            detector, which is not modified: a copy gets the dataset's classes and is fine-tuned. If they include one
            of its own, it keeps its image size, strides and anchors, and so starts from its own detections.
        backbone: A name or directory for `load_classifier`, by default MobileNetV3; "small" for a tiny untrained
            network; or a custom module (see `Detector`).
        minutes: The total wall time, including compilation and validation. The default is 5 unless `epochs` is given.
        epochs: The number of passes over the images. Such a run is reproducible, even if it is stopped and resumed.
        validation: The dataset to validate on. By default a tenth of the images is held out, with all copies of an
            image on one side; `False` disables validation.
        out: The directory for the model, its checkpoints, `metrics.jsonl` and `curves.png`.
        resume: Whether to continue from the checkpoint in `out`, if there is one. Only `minutes` or `epochs` may
            change.
        overwrite: Whether to replace a model in `out`, which stays unchanged until the run has finished.
        progress: A callback that receives a `Plan`, and then a `Status` after each step.
        started: The `time.monotonic()` value that `minutes` counts from. The default is the time of this call.
        overrides: Fields of `jaxdet.training.Options`, such as `seed`, `batch_size` and `learning_rate`, and of the
            method's `Settings`, such as `image_size` and `anchor_sizes`.

    Raises:
        InputError: An image is damaged, a setting is invalid, or `out` already holds a model or is in use.
        TrainingError: The run diverged.
        KeyboardInterrupt: After Ctrl-C or SIGTERM, once the run is saved: in `out`, or else in a new directory that the
            message names.

    Example:
        >>> import jaxdet
        >>> dataset = jaxdet.read_dataset("my-data", "train")  # doctest: +SKIP
        >>> detector = train(dataset, minutes=5, out="my-model")  # doctest: +SKIP
    """
    check_train_arguments(dataset, method, backbone, validation, out, progress)
    check_flags(resume=resume, overwrite=overwrite)
    check_run_length(minutes, epochs, started)
    start_time = time.monotonic() if started is None else started
    if resume and out is None:
        raise InputError("resume needs `out`, the output directory of the run")
    if jax.process_count() > 1 and out is None:
        raise InputError("multi-process training needs `out`, a directory that all processes share")
    distributed.initialize_collectives()
    with open_output_directory(out, resume=resume, overwrite=overwrite) as output_directory:
        resume_metadata = output_directory.resume_metadata if output_directory else None
        minutes, epochs = resolve_run_length(minutes, epochs, resume_metadata)
        config = RunConfig.from_arguments(method, backbone, overrides, resume_metadata, _list_parameter_names())

        group_copies = resume_metadata is None or resume_metadata.groups_copies
        split = split_dataset(dataset, validation, group_copies=group_copies)
        category_ids = getattr(dataset, "category_ids", None)
        detector = create_initial_detector(method, backbone, config, split, output_directory, category_ids)
        split.check_validation_classes(detector.classes)
        pipeline = InputPipeline.from_examples(split.train_examples, split.train_classes, detector, config.options)
        metadata = _create_metadata(pipeline, config.backbone_name, minutes, epochs, group_copies=group_copies)
        _check_consistency(metadata, resume_metadata)
        schedule = Schedule.from_metadata(metadata, resume_metadata, start_time, pipeline.steps_per_epoch)

        optimizer = Optimiser(detector, pipeline.options)
        state = optimizer.init()
        if output_directory and resume_metadata:
            state = optimizer.restored(output_directory.load_state(optimizer.stored(state)))
        time_budget_seconds = _VALIDATION_TIME_FRACTION * 60 * minutes if minutes else math.inf
        validator = Validator(
            split.validation_examples, split.validation_classes, time_budget_seconds=time_budget_seconds
        )
        if output_directory:
            output_directory.prepare_for_run()

        if progress:
            plan = Plan(
                detector=detector,
                options=pipeline.options,
                canvas=pipeline.padded_shape,
                images=len(pipeline.examples),
                validation=split.description,
                step=schedule.step,
                devices=optimizer.mesh.size,
                validation_images=split.validation_count,
                shared_images=split.shared_count,
            )
            if isinstance(method, Detector) and detector is not method:
                plan = dataclasses.replace(
                    plan,
                    changed_settings=find_changed_settings(method, detector),
                    suggested_settings=suggest_settings(detector, pipeline.examples, config.explicit_settings),
                )
            progress(plan)
        loop = TrainingLoop(
            optimizer=optimizer,
            peak_learning_rate=pipeline.options.learning_rate,
            schedule=schedule,
            steps_per_epoch=pipeline.steps_per_epoch,
            validator=validator,
            output_directory=output_directory,
            metadata=metadata,
            held_out=split.held_out,
            progress=progress,
        )
        with closing(pipeline.iterate_batches(schedule.step)) as batches:
            detector = loop.run(state, batches)
    if minutes and schedule.step == 1:
        message = f"minutes={minutes:g} elapsed during setup and compilation, so only 1 step ran; increase minutes"
        warnings.warn(message, DataWarning, stacklevel=2)
    return detector


def _list_parameter_names() -> list[str]:
    """Returns the names that `train` accepts besides the fields of `Options` and `Settings`."""
    parameters = inspect.signature(train).parameters.values()
    return [parameter.name for parameter in parameters if parameter.kind != parameter.VAR_KEYWORD]


def _create_metadata(
    pipeline: InputPipeline, backbone_name: str, minutes: float | None, epochs: int | None, *, group_copies: bool
) -> CheckpointMetadata:
    """Returns the checkpoint metadata of the run at step 0."""
    fixed_values = {
        "method": pipeline.detector.method,
        "backbone": backbone_name,
        **msgspec.to_builtins(pipeline.options),
        **msgspec.to_builtins(pipeline.detector.settings),
    }
    fingerprint = compute_fingerprint(pipeline.examples)
    return CheckpointMetadata(
        choices=fixed_values, data=fingerprint, groups_copies=group_copies, minutes=minutes, epochs=epochs
    )


def _check_consistency(metadata: CheckpointMetadata, resume_metadata: CheckpointMetadata | None) -> None:
    """Raises `InputError` if the data differs from the resumed checkpoint's, or if the processes disagree."""
    if resume_metadata and resume_metadata.data != metadata.data:
        raise InputError(
            "cannot resume: the number, sizes or labels of the training images have changed since the run began"
        )
    resume_step = resume_metadata.step if resume_metadata else None
    if not distributed.is_equal_across_processes(msgspec.json.encode([metadata, resume_step])):
        raise InputError("the processes differ in their data, their settings or the checkpoint that they resume from")
