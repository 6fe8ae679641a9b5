"""Training: `train` runs a complete job, and its settings, batches and step are exported for custom loops."""

from jaxdet.structures import Batch
from jaxdet.training.api import train
from jaxdet.training.arguments import DEFAULT_BACKBONE
from jaxdet.training.events import Plan, Status
from jaxdet.training.initialization import settings_for
from jaxdet.training.options import Options
from jaxdet.training.pipeline.batches import make_batches
from jaxdet.training.step import Optimiser, State, batch_losses

__all__ = [
    "DEFAULT_BACKBONE",
    "Batch",
    "Optimiser",
    "Options",
    "Plan",
    "State",
    "Status",
    "batch_losses",
    "make_batches",
    "settings_for",
    "train",
]
