import json

import pytest
from PIL import Image

import jaxdet
from tests.support.saved_models import SAVED_MODELS_DIRECTORY
from tests.support.synthetic_data import SETTINGS, make_shapes_dataset, write_yolo_dataset
from tests.support.training_runs import read_metrics

MODEL = SAVED_MODELS_DIRECTORY / "format-1" / "overfeat"
TINY_MODEL_OPTIONS = [f"--set={name}={value}" for name, value in SETTINGS["overfeat"].items()]


def test_train_prints_plan_and_records_held_out_images_for_eval(run_command, tmp_path):
    write_yolo_dataset(tmp_path / "data", make_shapes_dataset(20))
    command = ["train", "data", "--out", "model", "--method", "overfeat", "--backbone", "small", "--epochs", 1]
    command += TINY_MODEL_OPTIONS
    output = run_command(*command, "--set", "flip=False", "--seed", 3)
    assert "all images" in output.stderr
    assert "18 images; 2 more held out" in output.stderr
    for setting in ("image_size=64", "window_sizes=24,36", "seed=3", "flip=false"):
        assert setting in output.stderr
    assert "9 steps" in output.stdout
    assert "on 2 images" in output.stdout
    assert "already holds a model" in run_command(*command, status=1).stderr

    output = run_command("eval", "data", "--model", "model", "--json", "scores.json")
    assert "the 2 images that training held out" in output.stderr
    scores = json.loads((tmp_path / "scores.json").read_text())
    assert scores["ap50"] == pytest.approx(read_metrics(tmp_path / "model")[-1]["ap50"])

    write_yolo_dataset(tmp_path / "same names", make_shapes_dataset(20, seed=1))
    output = run_command("eval", "same names", "--model", "model")
    assert "Scoring all images" in output.stderr
    assert "training images are scored" in output.stderr

    for path in (tmp_path / "data" / "images").glob("*.png"):
        Image.fromarray(jaxdet.read_image(path)).save(path.with_suffix(".jpg"))
        path.unlink()
    jaxdet.save_detector(jaxdet.load_detector("model"), "copy")
    assert "Scoring the 2 images that training held out" in run_command("eval", "data", "--model", "copy").stderr


@pytest.mark.parametrize(
    ("splits", "options", "train_count", "validation_count"),
    [
        (("train", "val", "test"), [], 2, 2),
        (("train", "test"), [], 2, None),
        (("train", "val"), ["--split", "valid"], 2, None),
        (("train", "val"), ["--split", "all"], 4, None),
    ],
)
def test_train_never_validates_on_test_or_training_images(
    run_command, tmp_path, monkeypatch, splits, options, train_count, validation_count
):
    for split in splits:
        write_yolo_dataset(tmp_path / "data" / split, make_shapes_dataset(2))
    image_counts = []

    def record_image_counts(dataset, _method, *, validation, **_kwargs):
        image_counts.append((len(dataset), None if validation is None else len(validation)))

    monkeypatch.setattr(jaxdet.training, "train", record_image_counts)
    run_command("train", "data", "--out", "model", *options)
    assert image_counts == [(train_count, validation_count)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--out", "model", "--from", MODEL, "--method", "rcnn"], "omit --method"),
        (["--out", "model", "--process", "2/2"], "I/N"),
        (["--out", "model", "--coordinator", "127.0.0.1"], "HOST:PORT"),
        (["--out", "model", "--set", "anchors=3"], "no setting anchors"),
        (["--out", "model", "--set", "epochs=3"], "NAME=VALUE"),
        (["--out", "model", "--set", "hidden=wide"], "hidden cannot be 'wide'"),
        (["--out", "model", "--split", "val"], "val"),
        (["--out", "data/images/0.png"], "is a file"),
    ],
)
def test_train_rejects_invalid_option_without_creating_output(run_command, tmp_path, options, message):
    write_yolo_dataset(tmp_path / "data", make_shapes_dataset(1))
    assert message in run_command("train", "data", *options, status=1).stderr
    assert not (tmp_path / "model").exists()
