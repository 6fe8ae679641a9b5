"""Plots precision-recall curves, with one panel per class."""

import math
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties

from jaxdet.drawing.fonts import find_font_path, format_class_name
from jaxdet.evaluation import CURVE_RECALLS, Metrics

DOTS_PER_INCH = 120

_MIN_PANEL_INCHES = 2.1
_MAX_SINGLE_ROW_PANELS = 4
_MAX_NAME_LENGTH = 26
_CLASS_COLOR = "#1f6fb4"
_MEAN_COLOR = "#666666"


class _Panel(NamedTuple):
    name: str
    precisions: np.ndarray  # At `CURVE_RECALLS`.
    ap50: float | None
    object_count: int
    color: str


def plot_curves(metrics: Metrics, *, max_classes: int = 99) -> Figure:
    """Plots precision against recall at IoU 0.5: the mean over classes, then each class that has objects.

    The curves are interpolated as for AP: each point is the maximum precision at that recall or a higher one.

    Args:
        metrics: The result of `evaluate` or `evaluate_detections`.
        max_classes: The maximum number of class panels. Classes with more objects take precedence. The mean always
            covers all classes.

    Returns:
        A Matplotlib figure that is not registered with `pyplot`, so that no window opens. Write it with `savefig`.

    Example:
        >>> from jaxdet import Dataset, Detections, evaluation
        >>> dataset = Dataset.from_arrays([np.zeros((20, 20, 3), np.uint8)], [[[0, 0, 9, 9]]], [[0]], ["cat"])
        >>> metrics = evaluation.evaluate_detections([Detections([[0, 0, 9, 9]], [0.9], [0])], dataset)
        >>> print(plot_curves(metrics).axes[0].get_title())
        cat
        AP50 1.000, 1 object
    """
    curves = {name: result.curve for name, result in metrics.classes.items() if result.curve is not None}
    names_by_frequency = sorted(curves, key=lambda name: -metrics.classes[name].objects)
    plotted_names = set(names_by_frequency[:max_classes])

    panels = []
    if len(curves) > 1:
        object_count = sum(result.objects for result in metrics.classes.values())
        mean_curve = np.mean(list(curves.values()), axis=0)
        panels.append(_Panel(f"mean of {len(curves):,} classes", mean_curve, metrics.ap50, object_count, _MEAN_COLOR))
    for label, (name, result) in enumerate(metrics.classes.items()):
        if name in plotted_names:
            display_name = format_class_name(name, label, max_length=_MAX_NAME_LENGTH)
            panels.append(_Panel(display_name, curves[name], result.ap50, result.objects, _CLASS_COLOR))

    subset = f", the {len(plotted_names)} classes with most objects" if len(plotted_names) < len(curves) else ""
    return _plot_panel_grid(panels, f"Precision and recall at IoU 0.5 ({metrics.protocol}{subset})")


def get_figure_inches(panel_count: int) -> tuple[float, float]:
    """Returns the width and height of a figure of `plot_curves` with `panel_count` panels."""
    row_count, column_count = _get_grid_shape(panel_count)
    panel_inches = max(_MIN_PANEL_INCHES, 4.5 / column_count)
    return column_count * panel_inches + 0.9, row_count * panel_inches + 1.1


def _get_grid_shape(panel_count: int) -> tuple[int, int]:
    column_count = panel_count if panel_count <= _MAX_SINGLE_ROW_PANELS else math.ceil(math.sqrt(panel_count))
    return math.ceil(panel_count / column_count), column_count


def _plot_panel_grid(panels: list[_Panel], title: str) -> Figure:
    panel_count = len(panels)
    row_count, column_count = _get_grid_shape(panel_count)
    width, height = get_figure_inches(panel_count)
    figure = Figure(figsize=(width, height), dpi=DOTS_PER_INCH)

    # The margins are fixed in inches, because Matplotlib's automatic layout takes seconds for 80 panels.
    margins = {"left": 0.8 / width, "right": 1 - 0.25 / width, "bottom": 0.7 / height, "top": 1 - 0.9 / height}
    grid = figure.add_gridspec(row_count, column_count, wspace=0.15, hspace=0.38, **margins)
    for index, panel in enumerate(panels):
        axes = figure.add_subplot(grid[index], xlim=(0, 1), ylim=(0, 1.03), xticks=[0, 0.5, 1], yticks=[0, 0.5, 1])
        _plot_panel(axes, panel)
        is_first_in_row = index % column_count == 0
        is_last_in_column = index + column_count >= panel_count
        axes.tick_params(labelsize=8, labelleft=is_first_in_row, labelbottom=is_last_in_column)
    figure.suptitle(title, y=1 - 0.12 / height)
    figure.supxlabel("recall", y=0.12 / height)
    figure.supylabel("precision", x=0.12 / width)
    return figure


def _plot_panel(axes: Axes, panel: _Panel) -> None:
    axes.step(CURVE_RECALLS, panel.precisions, where="pre", color=panel.color, linewidth=1.5)
    axes.fill_between(CURVE_RECALLS, panel.precisions, step="pre", color=panel.color, alpha=0.15, linewidth=0)
    noun = "object" if panel.object_count == 1 else "objects"
    title = f"{panel.name}\nAP50 {panel.ap50:.3f}, {panel.object_count:,} {noun}"
    font = FontProperties(fname=find_font_path(title.replace("\n", "")), size=9)
    axes.set_title(title, fontproperties=font, y=1, parse_math=False)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_major_formatter("{x:g}")
    axes.grid(color="0.9")
    axes.set_axisbelow(True)
