"""The terminal display of a training run."""

from __future__ import annotations

import dataclasses
import time
from typing import TYPE_CHECKING

from jaxdet.cli.options.settings import format_setting
from jaxdet.cli.output.console import escape_control_characters, format_count, stderr

if TYPE_CHECKING:
    from rich.progress import Progress

    from jaxdet.training import Plan, Status
    from jaxdet.training.validation import Score

_LINE_INTERVAL_SECONDS = 30


class TrainingDisplay:
    """A `progress` callback for `train` that prints the plan and the scores, and updates a progress bar.

    If standard error is not a terminal, it prints a progress line every 30 seconds instead of the bar.

    Attributes:
        summary: A sentence that describes the run up to the latest step.
    """

    def __init__(self, progress_bar: Progress) -> None:
        self._progress_bar = progress_bar
        self._task = progress_bar.add_task("checking the images", total=None)
        self._last_line_time = 0.0
        self._validation_count = 0
        self._shared_count = 0
        self.summary = "The run was already complete"

    def __call__(self, event: Plan | Status) -> None:
        from jaxdet.training import Plan

        if isinstance(event, Plan):
            self._show_plan(event)
        else:
            self._show_status(event)

    def _show_plan(self, plan: Plan) -> None:
        import jax

        self._validation_count = plan.validation_images
        self._shared_count = plan.shared_images
        detector = plan.detector
        architecture = getattr(detector.backbone, "architecture", None)
        class_count = format_count(len(detector.classes), "class")
        image_count = format_count(plan.images, "image")
        headline = f"{detector.method} on {architecture}, {class_count}, {image_count}; {plan.validation}"
        stderr.print(escape_control_characters(headline))
        for settings in (detector.settings, plan.options):
            fields = dataclasses.asdict(settings)
            assignments = [f"{name}={format_setting(value)}" for name, value in fields.items() if value is not None]
            stderr.print(escape_control_characters(f"  {' '.join(assignments)}"))
        _show_fine_tuning(plan)

        devices = format_count(plan.devices, f"{jax.default_backend().upper()} device")
        if plan.devices < jax.device_count():
            devices += f" of {jax.device_count()}, since their number must divide batch_size"
        resume_note = f", from step {plan.step:,}" if plan.step else ""
        height, width = plan.canvas
        stderr.print(f"Compiling for {width}x{height} pixels on {devices}{resume_note}")
        self._progress_bar.update(self._task, description="compiling")

    def _show_status(self, status: Status) -> None:
        description = f"epoch {status.epoch:.1f}, loss {sum(status.losses.values()):.3f}"
        if status.seconds_left:  # A run in epochs has no estimate before its second step.
            minutes, seconds = divmod(round(status.seconds_left), 60)
            description += f", {minutes}:{seconds:02} left"
        self._progress_bar.update(self._task, total=1, completed=status.fraction, description=description)
        self.summary = f"Trained for {format_count(status.step, 'step')}, {status.epoch:.1f} epochs"
        score = status.score
        if score:
            result = f"AP50 {score.ap50:.3f}, AP {score.ap:.3f} on {self._describe_scored_images(score)}"
            stderr.print(f"epoch {status.epoch:.1f}: {result}")
            self.summary += f": {result}"
        elif not stderr.is_terminal and time.monotonic() > self._last_line_time + _LINE_INTERVAL_SECONDS:
            stderr.print(f"{status.fraction:.0%}: {description}")
            self._last_line_time = time.monotonic()

    def _describe_scored_images(self, score: Score) -> str:
        """Returns a phrase that says how much of the validation set `score` covers, and whether it was trained on."""
        description = format_count(score.images, "image")
        if score.images < self._validation_count:
            description += f", a sample of the {self._validation_count:,} that `jaxdet eval` scores"
        if self._shared_count:
            description += f" ({self._shared_count:,} of {self._validation_count:,} are training images)"
        return description


def _show_fine_tuning(plan: Plan) -> None:
    if plan.changed_settings:
        changes = [
            f"{name} from {format_setting(old_value)} to {format_setting(value)}"
            for name, (old_value, value) in plan.changed_settings.items()
        ]
        stderr.print(escape_control_characters(f"Changed for fine-tuning: {'; '.join(changes)}"))
    if plan.suggested_settings:
        options = " ".join(f"--set {name}={format_setting(value)}" for name, value in plan.suggested_settings.items())
        message = (
            f"Other settings are kept, to start from the model's accuracy. A long run may do better with {options}"
        )
        stderr.print(escape_control_characters(message))
