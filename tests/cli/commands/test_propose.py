import json
from pathlib import Path

import numpy as np
import pytest
import skimage
from PIL import Image

from jaxdet import read_image, selective_search

IMAGE = skimage.data.astronaut()[:384:4, ::4]


@pytest.fixture
def run_propose(run_command, tmp_path):
    """Returns a function that runs the command in a directory that contains image.png."""
    Image.fromarray(IMAGE).save(tmp_path / "image.png")
    return lambda arguments, status=0: run_command("propose", *arguments.split(), status=status)


def parse_boxes(text):
    return [json.loads(line) for line in text.splitlines()]


def test_propose_lists_draws_and_writes_boxes(run_propose):
    output = run_propose("image.png --out a.png --json a.json")
    expected_boxes = selective_search(IMAGE).tolist()
    assert parse_boxes(output.stdout) == expected_boxes
    assert json.loads(Path("a.json").read_text()) == [{"image": "image.png", "box": box} for box in expected_boxes]
    assert output.stderr == f"{len(expected_boxes)} boxes; the output image shows the first 25\n"
    output_image = read_image("a.png")
    assert output_image.shape == IMAGE.shape
    assert (output_image != IMAGE).any()


def test_propose_passes_options_to_selective_search(run_propose):
    output = run_propose("image.png --mode single --seed 3 --max-boxes 7 --out a.png")
    assert output.stderr == "7 boxes\n"
    np.testing.assert_array_equal(parse_boxes(output.stdout), selective_search(IMAGE, "single", seed=3)[:7])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("image.png --mode best", "single, fast, quality"),
        ("missing.png", "missing.png"),
        ("image.png --out image.png", "would replace"),
        ("image.png --out a.txt", "end the name in"),
        ("image.png --json missing/a.json", "no directory"),
    ],
)
def test_propose_reports_invalid_input_in_one_line(run_propose, arguments, message):
    output = run_propose(arguments, status=1)
    assert output.stdout == ""
    (error_line,) = output.stderr.splitlines()
    assert message in error_line
