"""Draws docs/images/numbering.png from the value numbers that the sweep computes."""

from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from jaxdet.windows.indexing.value_numbering import PAD, Filter, Numbering, number_filter_outputs, number_pixels

OUTPUT_PATH = Path(__file__).parents[1] / "images" / "numbering.png"
ORIGINS = (0, 2, 4, 6)
WINDOW_SIZE = 8
TITLES = ("The image", "After one padded convolution", "After two")
# Indexed by the number of axes along which a position depends on padding.
COLORS = ("#cfe3f7", "#fbd9a8", "#f0a05a")


def draw_value_numbers(panel: Axes, title: str, numbering: Numbering, depends_on_padding: np.ndarray) -> None:
    """Draws each window's value numbers at the window's position in the image."""
    for (window_index, position), value_number in np.ndenumerate(numbering.value_numbers):
        x = ORIGINS[window_index] + position
        color = COLORS[int(depends_on_padding[value_number])]
        panel.add_patch(Rectangle((x, window_index), 1, 1, facecolor=color, edgecolor="white"))
        panel.text(x + 0.5, window_index + 0.55, value_number, ha="center", va="center")
    window_count = len(ORIGINS)
    panel.set(xlim=(0, ORIGINS[-1] + WINDOW_SIZE), ylim=(window_count, 0), xticks=[], frame_on=False)
    panel.set_yticks(np.arange(window_count) + 0.5, [f"window {index}" for index in range(window_count)])
    panel.tick_params(length=0)
    counts = f"{numbering.unique_count} numbers for {numbering.value_numbers.size} positions"
    panel.set_title(f"{title}: {counts}", loc="left", fontsize=11)


def draw_feature_map(panel: Axes, depends_on_padding: np.ndarray) -> None:
    """Draws one window's 2-D feature map, given whether each position along an axis depends on padding."""
    axis_flags = depends_on_padding.astype(int)
    for (y, x), padded_axis_count in np.ndenumerate(np.add.outer(axis_flags, axis_flags)):
        panel.add_patch(Rectangle((x, y), 1, 1, facecolor=COLORS[padded_axis_count], edgecolor="white"))
    panel.text(4, 4, "once for\nall windows", ha="center", va="center")
    panel.text(4, 1, "once for a\nrow of windows", ha="center", va="center")
    panel.text(1, 1, "once per\nwindow", ha="center", va="center")
    panel.text(1, 4, "once for a\ncolumn of windows", ha="center", va="center", rotation=90)
    panel.set(xlim=(-0.6, WINDOW_SIZE), ylim=(WINDOW_SIZE, 0), aspect="equal")
    panel.set_axis_off()
    panel.set_title("One window's map, after two", fontsize=11)


def main() -> None:
    figure = Figure(figsize=(9.4, 5), layout="constrained")
    panels = figure.subplot_mosaic([[title, "map"] for title in TITLES], width_ratios=(3, 2))
    numbering, _ = number_pixels(ORIGINS, WINDOW_SIZE)
    depends_on_padding = np.zeros(numbering.unique_count, bool)
    draw_value_numbers(panels[TITLES[0]], TITLES[0], numbering, depends_on_padding)
    for title in TITLES[1:]:
        numbering, taps = number_filter_outputs(numbering, Filter(3, padding=(1, 1)))
        depends_on_padding = ((taps == PAD) | depends_on_padding[taps]).any(axis=1)
        draw_value_numbers(panels[title], title, numbering, depends_on_padding)
    draw_feature_map(panels["map"], depends_on_padding[numbering.value_numbers[1]])
    figure.savefig(OUTPUT_PATH, dpi=110)


if __name__ == "__main__":
    main()
