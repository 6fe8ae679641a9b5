"""Plots the losses and validation scores of a training run."""

from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.figure import Figure

_MAX_RECORDS_WITH_MARKERS = 19


def plot_training(history: Sequence[Mapping[str, Any]]) -> Figure:
    """Plots the loss terms and the validation scores against the epoch.

    Args:
        history: The parsed lines of a `metrics.jsonl`. Each has `epoch` and `losses`, and may have `ap` and `ap50`.

    Example:
        >>> figure = plot_training([{"epoch": 1, "losses": {"class": 0.7}, "ap": 0.2, "ap50": 0.5}])
        >>> [line.get_label() for line in figure.axes[1].lines]
        ['AP50', 'AP']
    """
    figure = Figure(figsize=(9, 3.6), dpi=110, layout="constrained")
    loss_axes, score_axes = figure.subplots(1, 2, sharex=True)

    if history:
        epochs = [record["epoch"] for record in history]
        line_format = ".-" if len(history) <= _MAX_RECORDS_WITH_MARKERS else "-"
        for name in history[0]["losses"]:
            loss_axes.plot(epochs, [record["losses"][name] for record in history], line_format, label=name)
    loss_axes.set(title="Training loss", xlabel="epoch")
    loss_axes.set_ylim(bottom=0)

    validation_records = [record for record in history if "ap" in record]
    if validation_records:
        epochs = [record["epoch"] for record in validation_records]
        for key in ("ap50", "ap"):
            score_axes.plot(epochs, [record[key] for record in validation_records], "o-", label=key.upper())
    score_axes.set(title="Validation" if validation_records else "No validation", xlabel="epoch", ylim=(0, 1.02))

    for axes in (loss_axes, score_axes):
        axes.grid(color="0.9")
        if axes.lines:
            axes.legend()
    return figure
