"""The commands on images that are read in tiles and drawn downscaled."""

import json
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import tifffile

import jaxdet
from jaxdet import windows
from jaxdet.cli.output import formatting
from tests.support.classifier_files import write_red_classifier
from tests.support.saved_models import SAVED_MODELS_DIRECTORY
from tests.support.synthetic_data import make_shapes_dataset

MODEL = SAVED_MODELS_DIRECTORY / "format-1" / "overfeat"


@pytest.fixture(autouse=True)
def lower_large_image_limits(monkeypatch):
    """Makes an image of over 10,000 pixels count as large, and draws it with a long side of 96 pixels."""
    monkeypatch.setattr(formatting, "_LARGE_IMAGE_PIXELS", 10_000)
    monkeypatch.setattr(formatting, "_PREVIEW_LONG_SIDE", 96)


def read_boxes(path):
    return [record["box"] for record in json.loads(Path(path).read_text())]


def test_sweep_uses_sweep_tiled_for_large_image(run_command, tmp_path, monkeypatch):
    image = np.full((96, 192, 3), 40, np.uint8)
    image[24:72, 120:168] = (255, 0, 0)
    image[24:72, 16:64] = (215, 0, 0)
    tifffile.imwrite("a.tif", image, tile=(32, 32))
    sweep_tiled = mock.Mock(wraps=windows.sweep_tiled)
    monkeypatch.setattr(windows, "sweep_tiled", sweep_tiled)

    options = "--label tomato --window 48 --stride 8 --max-boxes 1 --json a.json --out a.png"
    output = run_command("sweep", "a.tif", "--classifier", write_red_classifier(tmp_path), *options.split())

    sweep_tiled.assert_called_once()
    assert "65/65" in output.stderr
    assert "--max-boxes" in output.stderr
    assert jaxdet.ops.box_iou(read_boxes("a.json"), [[120, 24, 168, 72]]).item() > 0.75
    assert jaxdet.read_image("a.png").shape == (48, 96, 3)


def test_detect_tiled_continues_after_damaged_file(run_command):
    dataset = make_shapes_dataset()
    tifffile.imwrite("a.tif", np.hstack([example.pixels for example in dataset]), tile=(32, 32), compression="zlib")
    Path("b.tif").write_bytes(Path("a.tif").read_bytes()[:-3000] + bytes(3000))

    options = "--tile 64 --overlap 30 --json a.json --draw out"
    output = run_command("detect", "b.tif", "a.tif", "--model", MODEL, *options.split(), status=1)

    assert "cannot read rows 0:64, columns 272:336 of b.tif" in output.stderr
    image_offset = np.array([96, 0, 96, 0])
    expected_boxes = np.concatenate([example.boxes + index * image_offset for index, example in enumerate(dataset)])
    boxes = read_boxes("a.json")
    assert len(boxes) == len(expected_boxes)
    assert (jaxdet.ops.box_iou(expected_boxes, boxes).max(axis=1) > 0.5).all()
    assert jaxdet.read_image("out/a.detections.jpg").shape == (16, 96, 3)


@pytest.mark.parametrize("options", ["--overlap 8", "--tile 64 --overlap 64"])
def test_detect_rejects_overlap_without_larger_tile(run_command, options):
    assert "needs a --tile" in run_command("detect", "a.tif", *options.split(), status=1).stderr
