"""The training loop: steps, interleaved with checkpoints, metrics and validation."""

import math
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import jax
import msgspec
import numpy as np

from jaxdet.detectors import Detector
from jaxdet.detectors.held_out import HeldOut
from jaxdet.errors import InputError, TrainingError
from jaxdet.signals import defer_signals
from jaxdet.structures import Batch
from jaxdet.training import distributed
from jaxdet.training.checkpoints import CheckpointMetadata
from jaxdet.training.events import Status
from jaxdet.training.output_directory import OutputDirectory
from jaxdet.training.schedule import Schedule
from jaxdet.training.step import Optimiser, State
from jaxdet.training.validation import Score, Validator

_LOG_INTERVAL_STEPS = 20
_MAX_CHECKPOINT_INTERVAL_SECONDS = 120
_MIN_TIMED_CHECKPOINT_INTERVAL_SECONDS = 5  # Otherwise a timed run on a tiny dataset would spend its time saving.
_TIMED_VALIDATION_COUNT = 3
_MAX_VALIDATION_COUNT = 10
_SHUTDOWN_SECONDS = 5  # For plotting the metrics and exiting.
_RESERVED_TIME_MARGIN = 1.2
_DIVERGENCE_THRESHOLD = 1e6
_MAX_CAUSE_LENGTH = 300


@dataclass(kw_only=True)
class TrainingLoop:
    """Runs training steps until the end of `schedule`.

    Attributes:
        optimizer: The jitted training step.
        peak_learning_rate: The learning rate that `schedule` scales.
        schedule: The progress of the run, which the loop advances.
        steps_per_epoch: The number of batches in one pass over the training images.
        validator: The evaluation that runs at regular fractions of the schedule.
        output_directory: The destination of checkpoints and metrics. If None, a temporary directory is created when
            the run stops early.
        metadata: The checkpoint metadata at step 0.
        held_out: The images that were held out for validation, which are recorded with the model.
        progress: A callback that receives a `Status` after each step.
    """

    optimizer: Optimiser
    peak_learning_rate: float
    schedule: Schedule
    steps_per_epoch: int
    validator: Validator
    output_directory: OutputDirectory | None
    metadata: CheckpointMetadata
    held_out: HeldOut | None
    progress: Callable[[Status], None] | None
    _unlogged_losses: list[dict[str, float]] = field(default_factory=list, init=False)
    _last_save_time: float = field(default_factory=time.monotonic, init=False)
    _last_save_seconds: float = field(default=0, init=False)

    def run(self, state: State, batches: Iterator[Batch]) -> Detector:
        """Returns the trained detector. After a signal, or an error that leaves `state` valid, saves and raises."""
        schedule = self.schedule
        first_step = schedule.step
        # Signals are handled between steps, because an interrupted step may already have donated its state.
        with defer_signals(first_only=True) as signals:
            try:
                while not schedule.is_finished:
                    is_save_due = schedule.step > first_step and self._is_checkpoint_due()
                    should_stop, should_save = distributed.all_reduce_max(signals.received, is_save_due)
                    if should_stop:
                        break
                    # A state is saved only after the next step has shown that it has not diverged.
                    snapshot = (jax.tree.map(np.array, state), self._get_current_metadata()) if should_save else None

                    start_time = time.monotonic()
                    previous_fraction = schedule.fraction
                    learning_rate = self.peak_learning_rate * schedule.learning_rate_factor
                    state, step_metrics = self.optimizer.step(state, next(batches), schedule.step, learning_rate)
                    losses = self._check_divergence(step_metrics)
                    was_compiled = schedule.step == first_step
                    self._advance_schedule(None if was_compiled else time.monotonic() - start_time)

                    if snapshot:
                        self._save_checkpoint(*snapshot)
                    score = None
                    if self._is_validation_due(previous_fraction):
                        score = self.validator(self.optimizer.detector(state.weights))
                    self._report_step(losses, learning_rate, score)
            except Exception as error:
                if jax.process_count() > 1:
                    raise self._make_multi_process_error(error) from error
                if schedule.step > first_step and not isinstance(error, TrainingError):
                    with suppress(OSError, RuntimeError):  # The disk is full, or the step has donated the state.
                        error.add_note(self._save_unfinished_run(state))
                raise
            (should_stop,) = distributed.all_reduce_max(signals.received)
            if should_stop:
                raise KeyboardInterrupt(self._save_unfinished_run(state))
            if self.output_directory:
                self._save_checkpoint(state, self._get_current_metadata())
                self.output_directory.plot_metrics()
                self.output_directory.finish_run()
        return self._build_detector(state)

    def _build_detector(self, state: State) -> Detector:
        detector = self.optimizer.detector(state.weights)
        detector.held_out = self.held_out
        return detector

    def _check_divergence(self, step_metrics: dict[str, jax.Array]) -> dict[str, float]:
        """Returns a step's loss terms as floats. Raises `TrainingError` if a term or the gradient has diverged."""
        losses = {name: float(value) for name, value in step_metrics.items()}
        gradient_norm = losses.pop("gradient")
        diverged_names = [name for name, value in losses.items() if not abs(value) < _DIVERGENCE_THRESHOLD]  # or NaN
        if diverged_names:
            cause = " and ".join(f"the {name} loss is {losses[name]:g}" for name in diverged_names)
        elif not math.isfinite(gradient_norm):
            cause = f"the gradient norm of the losses ({', '.join(losses)}) is {gradient_norm:g}"
        else:
            return losses
        sentences = [f"training diverged at step {self.schedule.step + 1}: {cause}"]
        if self.output_directory:
            sentences.append(self.output_directory.describe_latest_checkpoint())
        sentences.append(f"Restart with a learning rate below {self.peak_learning_rate:g}")
        raise TrainingError(". ".join(sentences))

    def _advance_schedule(self, step_seconds: float | None) -> None:
        finalization_seconds = self.validator.estimated_seconds + self._last_save_seconds
        reserved_seconds = _RESERVED_TIME_MARGIN * finalization_seconds + _SHUTDOWN_SECONDS
        self.schedule.record_step(step_seconds, reserved_seconds=reserved_seconds)
        (self.schedule.fraction,) = distributed.all_reduce_max(self.schedule.fraction)  # The processes' clocks differ.

    def _is_checkpoint_due(self) -> bool:
        if self.output_directory is None:
            return False
        seconds_since_save = time.monotonic() - self._last_save_time
        is_timed_run = self.schedule.total_steps is None
        if is_timed_run and seconds_since_save < _MIN_TIMED_CHECKPOINT_INTERVAL_SECONDS:
            return False
        is_epoch_end = self.schedule.step % self.steps_per_epoch == 0
        return is_epoch_end or seconds_since_save > _MAX_CHECKPOINT_INTERVAL_SECONDS

    def _is_validation_due(self, previous_fraction: float) -> bool:
        """Returns whether the last step crossed one of the evenly spaced validation points of the schedule."""
        epochs = self.metadata.epochs
        validation_count = min(epochs, _MAX_VALIDATION_COUNT) if epochs else _TIMED_VALIDATION_COUNT
        previous_interval = int(previous_fraction * validation_count + 1e-9)
        current_interval = int(self.schedule.fraction * validation_count + 1e-9)
        return current_interval > previous_interval

    def _get_current_metadata(self) -> CheckpointMetadata:
        schedule = self.schedule
        return msgspec.structs.replace(
            self.metadata, step=schedule.step, fraction=schedule.fraction, seconds=schedule.elapsed_seconds
        )

    def _save_checkpoint(self, state: State, metadata: CheckpointMetadata) -> None:
        assert self.output_directory
        start_time = time.monotonic()
        self.output_directory.save_model_and_state(self._build_detector(state), self.optimizer.stored(state), metadata)
        self._last_save_time = time.monotonic()
        self._last_save_seconds = self._last_save_time - start_time

    def _save_unfinished_run(self, state: State) -> str:
        """Saves `state`, in a new temporary directory if the run has none, and returns a sentence that says where."""
        if self.output_directory is None:
            self.output_directory = OutputDirectory(Path(tempfile.mkdtemp(prefix="jaxdet-")))
            self.output_directory.prepare_for_run()
        self._save_checkpoint(state, self._get_current_metadata())
        self.output_directory.plot_metrics()
        return f"{self.output_directory.describe_latest_checkpoint()}; resume the run to continue"

    def _make_multi_process_error(self, error: Exception) -> TrainingError:
        """Returns the error to raise for a failure with several processes. Saving is impossible, as it needs all."""
        assert self.output_directory
        if isinstance(error, TrainingError):
            return TrainingError(error)
        is_local_failure = isinstance(error, InputError | OSError) and not isinstance(error, TimeoutError)
        if is_local_failure:
            cause = "this process has failed"
        else:
            cause = "another process has stopped, or the network or a device failed"
        detail = str(error).partition("\n")[0][:_MAX_CAUSE_LENGTH]
        return TrainingError(
            f"training stopped at step {self.schedule.step + 1}: {cause} ({detail}). "
            f"{self.output_directory.describe_latest_checkpoint()}; restart all processes and resume"
        )

    def _report_step(self, losses: dict[str, float], learning_rate: float, score: Score | None) -> None:
        schedule = self.schedule
        epoch = schedule.step / self.steps_per_epoch
        self._unlogged_losses.append(losses)
        log_interval = min(_LOG_INTERVAL_STEPS, self.steps_per_epoch)
        if score or schedule.is_finished or schedule.step % log_interval == 0:
            self._log_metrics(epoch, learning_rate, score)
        if self.progress:
            self.progress(Status(schedule.step, epoch, schedule.fraction, schedule.remaining_seconds, losses, score))

    def _log_metrics(self, epoch: float, learning_rate: float, score: Score | None) -> None:
        """Appends a row to `metrics.jsonl`, with the losses averaged over the steps since the previous row."""
        mean_losses = {}
        for name in self._unlogged_losses[-1]:
            mean_losses[name] = float(np.mean([losses[name] for losses in self._unlogged_losses]))
        self._unlogged_losses.clear()
        if self.output_directory is None:
            return
        row = {
            "step": self.schedule.step,
            "devices": self.optimizer.mesh.size,
            "epoch": epoch,
            "seconds": round(self.schedule.elapsed_seconds, 2),
            "learning_rate": learning_rate,
            "loss": sum(mean_losses.values()),
            "losses": mean_losses,
        }
        if score:
            row |= {"ap": score.ap, "ap50": score.ap50, "scored_images": score.images}
        self.output_directory.append_metrics(row)
