"""Sliding-window versions of any classifier, which compute the values that windows have in common only once.

`sweep` traces the classifier on one crop (`tracing`), numbers the equal values of all windows (`indexing`), plans one
step for each primitive (`rules`), and divides the windows into blocks that fit in memory (`planning`).
"""

from jaxdet.windows.grid import window_boxes
from jaxdet.windows.multiscale import SizeScores, sweep_sizes
from jaxdet.windows.reference import sweep_crops
from jaxdet.windows.report import Layer, Plan, explain
from jaxdet.windows.tiled import sweep_tiled
from jaxdet.windows.transform import sweep

__all__ = [
    "Layer",
    "Plan",
    "SizeScores",
    "explain",
    "sweep",
    "sweep_crops",
    "sweep_sizes",
    "sweep_tiled",
    "window_boxes",
]
