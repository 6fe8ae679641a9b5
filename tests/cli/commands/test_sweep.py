import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import constants, try_to_load_from_cache
from PIL import Image

from jaxdet import read_image
from jaxdet.ops import box_iou
from tests.support.classifier_files import write_red_classifier

SQUARES = [[16, 24, 64, 72], [120, 40, 168, 88]]


@pytest.fixture(scope="module")
def classifier_directory(tmp_path_factory):
    return write_red_classifier(tmp_path_factory.mktemp("red"))


@pytest.fixture
def run_sweep(run_command, classifier_directory, tmp_path, monkeypatch):
    """Returns a function that runs the command next to image.png: a bright and a darker red square on gray."""
    image = np.full((96, 192, 3), 40, np.uint8)
    for (x1, y1, x2, y2), red in zip(SQUARES, (255, 215), strict=True):
        image[y1:y2, x1:x2] = (red, 0, 0)
    Image.fromarray(image).save(tmp_path / "image.png")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    def run(arguments, status=0):
        return run_command("sweep", "--classifier", classifier_directory, *arguments.split(), status=status)

    return run


def read_records(path):
    return json.loads(Path(path).read_text())


def test_sweep_lists_draws_writes_and_thresholds_boxes(run_sweep):
    grid = "--window 48 --stride 8"
    output = run_sweep(f"image.png --label Tomato --label crane {grid} --out a.png --json a.json")
    expected_labels = ["tomato", "tomato", "crane"]
    assert [line.split()[0] for line in output.stdout.splitlines()] == expected_labels
    assert "65/65" in output.stderr
    assert "classes [2, 3]" in output.stderr
    assert "No box for 'crane'" in output.stderr

    records = read_records("a.json")
    assert [record["label"] for record in records] == expected_labels
    assert {record["image"] for record in records} == {"image.png"}
    scores = [record["score"] for record in records]
    assert 1 >= scores[0] > scores[1] > 0.3 > scores[2] > 0
    tomato_boxes = [record["box"] for record in records[:2]]
    assert (box_iou(tomato_boxes, SQUARES).diagonal() > 0.75).all()

    pixel_changes = np.abs(read_image("a.png").astype(int) - read_image("image.png")).sum(axis=-1)
    assert pixel_changes[50, 40] > 100
    assert pixel_changes[90, 92] < 10

    threshold = (scores[0] + scores[1]) / 2
    output = run_sweep(f"image.png --label 1 --label crane {grid} --threshold {threshold}")
    assert [line.split("  ")[0] for line in output.stdout.splitlines()] == ["red square"]


def test_sweep_of_image_smaller_than_window_compiles_nothing_on_second_run(classifier_directory, tmp_path):
    Image.new("RGB", (30, 24), "red").save(tmp_path / "small.png")
    command = [sys.executable, "-c", "from jaxdet.cli.app import main; main()", "sweep", tmp_path / "small.png"]
    command += ["--classifier", classifier_directory, "--label", "tomato", "--window", "32"]
    command += ["--json", tmp_path / "a.json"]
    cache_directory = tmp_path / "cache"
    environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(cache_directory), "XDG_CACHE_HOME": str(tmp_path)}

    def run_and_list_cache():
        result = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
        assert len(result.stderr.splitlines()) == 1
        return set(cache_directory.iterdir())

    first_cache_entries = run_and_list_cache()
    assert first_cache_entries
    assert run_and_list_cache() == first_cache_entries
    assert [record["box"] for record in read_records(tmp_path / "a.json")] == [[0, 0, 30, 24]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("missing.png --label tomato", "missing.png"),
        ("notes.png --label tomato", "notes.png"),
        ("image.png --label tomtao", "nearest names are 'tomato'"),
        ("image.png --label tomato --classifier nothing", "neither a directory nor a model"),
        ("image.png --label tomato --out a.txt", "end the name in .png"),
        ("image.png --label tomato --out no/a.png", "there is no directory no"),
        ("image.png --label tomato --out ./image.png", "would replace"),
        ("image.png --label tomato --json .", "is a directory"),
        ("image.png --label tomato --window 1 --stride 1", "over the limit"),
        ("image.png --label tomato --window 1000000", "--window 1000000"),
    ],
)
def test_sweep_reports_invalid_input_in_one_line_before_scoring(run_sweep, arguments, message):
    Path("notes.png").write_text("no image")
    output = run_sweep(arguments, status=1)
    assert output.stdout == ""
    (error_line,) = output.stderr.splitlines()
    assert message in error_line


def test_sweep_with_resnet_locates_minivan(run_sweep, shared_data):
    name = "timm/resnet18.tv_in1k"
    has_weights = try_to_load_from_cache(name, "model.safetensors")
    has_class_names = try_to_load_from_cache("microsoft/resnet-50", "config.json")
    if not (has_weights and has_class_names):
        pytest.skip(f"{name} is not in the Hugging Face cache")
    Path("street.jpg").symlink_to(shared_data / "street" / "test.jpg")
    run_sweep(f"street.jpg --classifier {name} --label minivan --window 320 --json a.json")
    nearest_car = [367, 300, 745, 640]  # model-labeled
    assert box_iou([read_records("a.json")[0]["box"]], [nearest_car]) > 0.6
