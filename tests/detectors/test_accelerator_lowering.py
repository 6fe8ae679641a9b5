"""Lowering each method for GPU and TPU, and the dtypes under mixed precision."""

import re

import chex
import jax
import numpy as np
import pytest

import jaxdet
from jaxdet.detectors import METHODS, RegionDetector
from jaxdet.training import Batch, Optimiser, Options
from tests.support.saved_models import SAVED_MODELS_DIRECTORY
from tests.support.synthetic_data import make_shapes_dataset, make_tiny_detector

EXAMPLE = make_shapes_dataset(1)[0]
PORTABLE_CUSTOM_CALLS = {"Sharding", "mhlo.topk", "shape_assertion"}


def export_for_accelerators(function, *args):
    """Exports `function` for CUDA and TPU, and asserts that the program contains no host or CPU-specific code."""
    program = jax.export.export(function, platforms=["cuda", "tpu"])(*args)
    text = program.mlir_module()
    assert "callback" not in text
    assert set(re.findall(r"custom_call @([\w.]+)", text)) <= PORTABLE_CUSTOM_CALLS
    return program


def get_hidden_convolutions(program):
    """Returns the StableHLO convolutions, except those for the sweep's three class logits, which are always float32."""
    convolutions = [line for line in program.mlir_module().splitlines() if "stablehlo.convolution" in line]
    return [line for line in convolutions if "x3xf32>" not in line.split("->")[-1]]


@pytest.mark.parametrize(
    ("method", "precision"), [*((method, "bfloat16") for method in METHODS), ("faster-rcnn", "float32")]
)
def test_predict_and_training_step_lower_for_accelerators(method, precision):
    detector = make_tiny_detector(method, precision=precision)
    proposals = None
    if isinstance(detector, RegionDetector):
        proposals = jaxdet.Proposals.padded(EXAMPLE.boxes, detector.settings.proposals)
    predict_program = export_for_accelerators(jax.jit(type(detector).predict), detector, EXAMPLE.pixels, proposals)
    assert [str(output.dtype) for output in predict_program.out_avals] == ["float32", "float32", "int32", "bool"]

    optimizer = Optimiser(detector, Options(batch_size=1))
    objects = jaxdet.Objects.padded(EXAMPLE.boxes, EXAMPLE.labels, 4)
    batch = jax.tree.map(lambda leaf: leaf[None], Batch(EXAMPLE.pixels, np.float32([64, 96]), objects, proposals))
    step_program = export_for_accelerators(optimizer.update, optimizer.init(), optimizer.constants, batch, 0, 1e-3)
    assert {str(output.dtype) for output in step_program.out_avals} == {"float32", "int32"}

    convolutions = get_hidden_convolutions(predict_program) + get_hidden_convolutions(step_program)
    assert {"bf16" in line for line in convolutions} == {precision == "bfloat16"}


def test_bfloat16_detections_are_close_to_float32():
    model_directory = SAVED_MODELS_DIRECTORY / "format-1" / "faster-rcnn"
    float32_detector = jaxdet.load_detector(model_directory, precision="float32")
    bfloat16_detector = jaxdet.load_detector(model_directory, precision="bfloat16")
    assert {leaf.dtype.name for leaf in jax.tree.leaves(bfloat16_detector)} == {"float32"}

    image = make_shapes_dataset()[0].pixels
    expected = float32_detector.detect(image)
    actual = bfloat16_detector.detect(image)
    assert len(expected.boxes) == 2
    assert 0 < np.abs(actual.boxes - expected.boxes).max() < 1
    chex.assert_trees_all_close(expected.scores, actual.scores, atol=0.03)
