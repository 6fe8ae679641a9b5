import io

import numpy as np

from jaxdet import Dataset, Detections
from jaxdet.drawing import plot_curves
from jaxdet.evaluation import evaluate_detections

BOXES = [[10 * index, 0, 10 * index + 8, 8] for index in range(4)]


def compute_metrics(classes, labels):
    """Returns the metrics for four objects, of which the first two are detected."""
    dataset = Dataset.from_arrays([np.zeros((10, 40, 3), np.uint8)], [BOXES], [labels], classes)
    return evaluate_detections([Detections(BOXES[:2], [0.9, 0.8], labels[:2])], dataset, protocol="voc12")


def test_plot_curves_shows_mean_and_each_class_with_objects():
    panels = plot_curves(compute_metrics(["cat", "dog", "eel"], [0, 2, 2, 2])).axes
    assert [axes.get_title() for axes in panels] == [
        "mean of 2 classes\nAP50 0.667, 4 objects",
        "cat\nAP50 1.000, 1 object",
        "eel\nAP50 0.333, 3 objects",
    ]
    recall, precision = panels[2].lines[0].get_data()
    np.testing.assert_array_equal(precision, recall <= 1 / 3)
    np.testing.assert_array_equal(panels[0].lines[0].get_ydata(), (1 + precision) / 2)


def test_plot_curves_limits_panels_to_frequent_classes():
    figure = plot_curves(compute_metrics(["cat", "dog", "eel"], [0, 1, 2, 2]), max_classes=1)
    assert [axes.get_title().splitlines()[0] for axes in figure.axes] == ["mean of 3 classes", "eel"]
    assert "with most objects" in figure.get_suptitle()


def test_plot_curves_renders_arbitrary_class_names():
    figure = plot_curves(compute_metrics(["$\\frac{$", "고양이", "a\x00\nb", "x" * 500], [0, 1, 2, 3]))
    for format in ("png", "svg", "pdf"):
        figure.savefig(io.BytesIO(), format=format)  # A missing glyph would issue a warning, which fails the test.
    names = [axes.get_title().splitlines()[0] for axes in figure.axes[1:]]
    assert names[0] == "$\\frac{$"
    assert names[1] in ("고양이", "1: ???")
    assert names[2] == "a b"
    assert len(names[3]) == 26
