"""Helpers for starting training runs and inspecting their results."""

import json
import signal
from contextlib import contextmanager

import chex
import jax
import pytest

import jaxdet
from jaxdet.training import Optimiser, Status
from tests.support.synthetic_data import SETTINGS, make_shapes_dataset

DATASET = make_shapes_dataset()
_update_functions = {}


@contextmanager
def share_compiled_steps():
    """Lets runs with equal settings share one jitted step, for tests that differ only in what happens between steps."""
    original_init = Optimiser.__init__

    def init_with_shared_update(self, detector, options):
        original_init(self, detector, options)
        key = type(detector), detector.settings, options.seed
        self.update = _update_functions.setdefault(key, self.update)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Optimiser, "__init__", init_with_shared_update)
        yield


def train_overfeat(dataset=DATASET, **arguments):
    defaults = {"backbone": "small", "validation": False} | SETTINGS["overfeat"]
    return jaxdet.train(dataset, "overfeat", **defaults | arguments)


def call_after_step(step, function, *args):
    """Returns a `progress` callback that calls `function(*args)` after `step`."""

    def handle_event(event):
        if isinstance(event, Status) and event.step == step:
            function(*args)

    return handle_event


def signal_after_step(step, signal_number=signal.SIGINT):
    return call_after_step(step, signal.raise_signal, signal_number)


def read_logged_steps(directory):
    return [row["step"] for row in read_metrics(directory)]


def read_metrics(output_directory):
    """Returns the rows of `metrics.jsonl`."""
    return [json.loads(line) for line in (output_directory / "metrics.jsonl").read_text().splitlines()]


def assert_leaves_equal(actual, expected):
    """Asserts that two pytrees hold identical arrays, whatever their static parts are."""
    chex.assert_trees_all_equal(jax.tree.leaves(actual), jax.tree.leaves(expected))
