"""`jaxdet detect` and `jaxdet eval` from end to end, with a small saved model."""

import json
import shutil

import chex
import numpy as np
import pytest
from PIL import ExifTags, Image

import jaxdet
from tests.support.saved_models import SAVED_MODELS_DIRECTORY
from tests.support.synthetic_data import make_shapes_dataset, write_yolo_dataset

MODEL = SAVED_MODELS_DIRECTORY / "format-1" / "overfeat"
DATASET = make_shapes_dataset()


@pytest.fixture
def image_directory(tmp_path):
    """An upscaled image, a rotated one with the same stem, one without objects, and a text file."""
    directory = tmp_path / "images"
    (directory / "day 2").mkdir(parents=True)
    Image.fromarray(DATASET[0].pixels).resize((192, 128)).save(directory / "a.PNG")
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(np.rot90(DATASET[1].pixels)).save(directory / "day 2" / "a.png", exif=exif)
    Image.new("L", (96, 64), 115).save(directory / "empty.jpg")
    (directory / "notes.txt").write_text("not an image")
    return directory


def read_json(path):
    return json.loads(path.read_text())


def test_detect_continues_after_truncated_image_and_writes_every_format(run_command, image_directory, tmp_path):
    truncated_path = image_directory / "truncated.png"
    truncated_path.write_bytes((image_directory / "a.PNG").read_bytes()[:500])
    command = ["detect", "images", "--model", MODEL, "--yolo", "labels"]
    output = run_command(*command, "--json", "a.json", "--draw", image_directory, "--coco", "coco.json", status=1)
    assert "truncated.png" in output.stderr
    assert "1 of 4 images could not be read" in output.stderr
    assert len(output.stdout.splitlines()) == 4

    records = read_json(tmp_path / "a.json")
    assert [record["image"] for record in records] == ["images/a.PNG"] * 2 + ["images/day 2/a.png"] * 2
    for record, example_index, scale in zip(records, [0, 0, 1, 1], [2, 2, 1, 1], strict=True):
        assert set(record) == {"image", "label", "score", "box"}
        example = DATASET[example_index]
        label = DATASET.classes.index(record["label"])
        (expected_box,) = example.boxes[example.labels == label] * scale
        assert jaxdet.ops.box_iou([record["box"]], [expected_box]).item() > 0.7
    output_names = sorted(path.name for path in image_directory.glob("*.detections.jpg"))
    assert output_names == ["a.detections.jpg", "day 2_a.detections.jpg", "empty.detections.jpg"]

    truncated_path.unlink()
    expected_boxes = np.float32([record["box"] for record in records])
    for annotation_name in ("coco.json", "labels"):
        exported_dataset = jaxdet.read_dataset(tmp_path / annotation_name, images=image_directory)
        assert exported_dataset.classes == DATASET.classes
        examples = sorted(exported_dataset, key=lambda example: example.path)
        chex.assert_trees_all_close(np.concatenate([example.boxes for example in examples]), expected_boxes, atol=0.01)
    (tmp_path / "labels" / "a.txt").write_text("0 0.5 0.5 0.1 0.1")
    assert "--overwrite" in run_command(*command, status=1).stderr
    assert "in 3 images" in run_command(*command, "--overwrite").stderr


def test_detect_writes_original_category_ids_that_eval_reads(run_command, tmp_path):
    write_yolo_dataset(tmp_path / "data", DATASET)
    config_path = shutil.copytree(MODEL, tmp_path / "model") / "config.json"
    config_path.write_text(json.dumps(read_json(config_path) | {"category_ids": [13, 90]}))
    run_command("detect", "data/images", "--model", "model", "--coco", "coco.json", "--threshold", 0)
    annotations = read_json(tmp_path / "coco.json")["annotations"]
    assert {annotation["category_id"] for annotation in annotations} == {13, 90}
    file_report = run_command("eval", "data", "--detections", "coco.json").stdout
    assert file_report == run_command("eval", "data", "--model", "model").stdout


def test_detect_deduplicates_paths_and_distinguishes_equal_file_names(run_command, tmp_path):
    for split in ("train", "val"):
        write_yolo_dataset(tmp_path / split, make_shapes_dataset(1))
    sources = ["train/images", "val/images/0.png", "val/../train/images/0.png"]
    run_command("detect", *sources, "--model", MODEL, "--coco", "a.json")
    names = [image["file_name"] for image in read_json(tmp_path / "a.json")["images"]]
    assert names == ["train/images/0.png", "val/images/0.png"]


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["detect", "data/labels", "--model", MODEL], "holds no images"),
        (["detect", "missing.jpg", "--model", MODEL], "missing.jpg"),
        (["detect", "data/images", "--model", "data"], "has no config.json"),
        (["detect", "data/images", "--model", MODEL, "--json", "data/images/0.png"], "would replace"),
        (["detect", "data/images", "data/images/0.jpg", "--model", MODEL, "--yolo", "out"], "would share"),
        (["eval", "data", "--model", MODEL, "--detections", "a.json"], "either --detections, or --model"),
    ],
)
def test_detect_and_eval_reject_invalid_input(run_command, tmp_path, args, message):
    write_yolo_dataset(tmp_path / "data", make_shapes_dataset(1))
    assert message in run_command(*args, status=1).stderr
