"""Checkpoints written by earlier releases resume. Never regenerate the fixtures in `saved/`."""

import shutil
from pathlib import Path

import chex
import jax
import pytest

import jaxdet
from tests.support.synthetic_data import make_shapes_dataset
from tests.support.training_runs import read_metrics

FORMAT_1_DIRECTORY = Path(__file__).parent / "saved" / "format-1"


def read_losses(directory):
    return {row["step"]: row["loss"] for row in read_metrics(directory)}


def test_resume_format_1_checkpoint_reproduces_weights_and_losses(tmp_path):
    """`interrupted` stopped after step 3 of 6; `expected` is the same release's result after resuming it."""
    output_directory = shutil.copytree(FORMAT_1_DIRECTORY / "interrupted", tmp_path / "run")
    expected_directory = FORMAT_1_DIRECTORY / "expected"

    actual = jaxdet.train(make_shapes_dataset(), out=output_directory, resume=True, validation=False)

    # The last three steps move weights by up to 1e-3, so a lost or permuted Adam moment exceeds the tolerance.
    expected = jaxdet.load_detector(expected_directory)
    chex.assert_trees_all_close(jax.tree.leaves(actual), jax.tree.leaves(expected), atol=5e-5, rtol=0)
    assert read_losses(output_directory) == pytest.approx(read_losses(expected_directory), rel=1e-3)
