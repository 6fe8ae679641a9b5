"""The progress of a run, measured in steps or in wall time, and the learning rate schedule that follows from it."""

import math
import time
from dataclasses import dataclass
from typing import Self

from jaxdet.errors import InputError
from jaxdet.training.checkpoints import CheckpointMetadata

_WARMUP_FRACTION = 0.05
_MAX_WARMUP_STEPS = 300
_MIN_WARMUP_FACTOR = 0.02  # Nonzero, so that the first step also updates the weights.
_STEP_TIME_SMOOTHING = 0.05  # The weight of the latest step in `mean_step_seconds`.


@dataclass
class Schedule:
    """The progress of a run that ends after `total_steps`, or else at `deadline`. Times are `time.monotonic` values.

    Attributes:
        start_time: The time at which the run would have started if it had never been interrupted.
        total_steps: The length of a run in epochs, or None for a timed run.
        deadline: The time at which a timed run ends.
        step: The number of completed steps.
        fraction: The completed fraction of the run.
        mean_step_seconds: An exponential moving average of the duration of a step.
    """

    start_time: float
    total_steps: int | None = None
    deadline: float = math.inf
    step: int = 0
    fraction: float = 0.0
    mean_step_seconds: float = 0.0

    @classmethod
    def from_metadata(
        cls,
        metadata: CheckpointMetadata,
        resume_metadata: CheckpointMetadata | None,
        start_time: float,
        steps_per_epoch: int,
    ) -> Self:
        """Creates the schedule for the length in `metadata`, at the position in `resume_metadata` if that is given.

        A resumed run with a new length continues at the point that a run of that length would have reached.
        """
        position = resume_metadata or metadata
        start_time -= position.seconds
        if metadata.epochs:
            total_steps = metadata.epochs * steps_per_epoch
            if total_steps < position.step:
                completed_epochs = position.step / steps_per_epoch
                raise InputError(f"cannot resume with epochs={metadata.epochs}: {completed_epochs:.3g} are completed")
            return cls(start_time, total_steps=total_steps, step=position.step, fraction=position.step / total_steps)

        assert metadata.minutes
        total_seconds = 60 * metadata.minutes
        fraction = position.fraction if position.minutes == metadata.minutes else position.seconds / total_seconds
        if fraction > 1:
            raise InputError(
                f"cannot resume with minutes={metadata.minutes:g}, which is the total for the run: "
                f"{position.seconds / 60:.3g} have elapsed"
            )
        return cls(start_time, deadline=start_time + total_seconds, step=position.step, fraction=fraction)

    @property
    def is_finished(self) -> bool:
        """Whether the last step has run."""
        return self.fraction >= 1

    @property
    def learning_rate_factor(self) -> float:
        """The next step's learning rate relative to the peak: a linear warmup times a linear decay."""
        warmup_factor = max(self.fraction / _WARMUP_FRACTION, self.step / _MAX_WARMUP_STEPS, _MIN_WARMUP_FACTOR)
        return min(warmup_factor, 1) * (1 - self.fraction)

    @property
    def elapsed_seconds(self) -> float:
        """The wall time since `start_time`."""
        return time.monotonic() - self.start_time

    @property
    def remaining_seconds(self) -> float:
        """An estimate of the wall time until the run ends."""
        if self.total_steps is None:
            return max(self.deadline - time.monotonic(), 0)
        return max((self.total_steps - self.step) * self.mean_step_seconds, 0)

    def record_step(self, step_seconds: float | None, *, reserved_seconds: float) -> None:
        """Advances the schedule by one step.

        In a timed run, a step consumes its proportion of the remaining time. The learning rate therefore reaches 0 at
        the deadline, however long the work between steps takes.

        Args:
            step_seconds: The duration of the step, or None if it included compilation.
            reserved_seconds: The time before the deadline that is needed for the final validation and save.
        """
        self.step += 1
        if step_seconds is not None:
            weight = _STEP_TIME_SMOOTHING if self.mean_step_seconds else 1
            self.mean_step_seconds += (step_seconds - self.mean_step_seconds) * weight
        if self.total_steps is not None:
            self.fraction = self.step / self.total_steps
            return
        available_seconds = self.remaining_seconds - reserved_seconds
        if available_seconds <= self.mean_step_seconds:
            self.fraction = 1
        elif step_seconds is not None:
            self.fraction += (1 - self.fraction) * step_seconds / (step_seconds + available_seconds)
