import json
import re

import numpy as np
import pytest

from jaxdet import read_dataset, read_image
from jaxdet.drawing.boxes import class_color
from tests.support.dataset_files import JPEG, YOLO_ROW, encode_image, make_coco, write_files


@pytest.fixture
def dataset_directory(tmp_path):
    files = {
        "classes.txt": "cat\ndog\nbird",
        "images/train/a.jpg": JPEG,
        "images/train/b.jpg": encode_image((101, 80)),
        "images/val/a.jpg": encode_image(orientation=1),
        "labels/train/a.txt": f"0 {YOLO_ROW}\n1 {YOLO_ROW}",
        "labels/val/a.txt": f"1 {YOLO_ROW}",
    }
    return write_files(tmp_path / "pets", files)


def test_check_prints_counts_and_sizes(run_command, dataset_directory):
    output = run_command("check", dataset_directory)
    assert output.stderr == ""
    rows = {" ".join(line.split()) for line in output.stdout.splitlines()}
    assert rows >= {"train val all", "images 2 1 3", "backgrounds 1 0 1", "cat 1 0 1", "dog 1 1 2"}
    assert "dog 40 40 40 40 40 40" in rows
    assert "Classes without a box: bird" in output.stdout
    assert "No problems" in output.stdout


def test_check_writes_json_report(run_command, dataset_directory, tmp_path):
    assert run_command("check", dataset_directory, "--json", "report.json").stderr == ""
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["splits"]["val"]["per_class"] == {"cat": 0, "dog": 1, "bird": 0}
    assert report["problems"] == []


def test_check_lists_every_problem_with_its_file(run_command, dataset_directory):
    files = {f"labels/train/orphan{index}.txt": f"0 {YOLO_ROW}" for index in range(120)}
    files |= {
        "labels/train/b.txt": "0 30 40 40 40",
        "labels/val/a.txt": "0 0.5 0.5 1.1 1",
        "images/val/a.jpg": JPEG[:-99],
    }
    output = run_command("check", write_files(dataset_directory, files), status=1)
    assert len(re.findall(r"orphan\d+\.txt", output.stdout)) == 120
    for pattern in (r"b\.txt, line 1: .*pixels", r"clipped \(1\)\n.*a\.txt, line 1", r"a\.jpg: .*incomplete"):
        assert re.search(pattern, output.stdout)
    assert re.fullmatch(r"error: .*122 errors.*\n", output.stderr)


def test_check_succeeds_with_only_warnings(run_command, dataset_directory):
    write_files(dataset_directory, {"labels/val/a.txt": "0 0.5 0.5 0 0"})
    assert "warning: Boxes of zero area" in run_command("check", dataset_directory, "--split", "val").stdout


def test_check_draw_into_image_directory_leaves_dataset_unchanged(run_command, dataset_directory):
    run_command("check", dataset_directory, "--draw", dataset_directory / "images/train")
    output_names = sorted(path.name for path in dataset_directory.rglob("*.labels.jpg"))
    assert output_names == ["b.labels.jpg", "train_a.labels.jpg", "val_a.labels.jpg"]
    assert len(read_dataset(dataset_directory)) == 3
    assert (dataset_directory / "images/train/a.jpg").read_bytes() == JPEG


def test_check_draw_applies_exif_orientation_to_image_and_boxes(run_command, tmp_path):
    annotations = make_coco(objects=[(1, 1, (160, 80, 400, 240))], size=(1600, 800))
    write_files(tmp_path, {"x.json": annotations, "a.jpg": encode_image((1600, 800), orientation=6)})
    run_command("check", tmp_path, "--draw", "out")
    image = read_image(tmp_path / "out/a.labels.jpg")
    assert image.shape == (1600, 800, 3)
    np.testing.assert_allclose(image[400, 482], class_color(0), atol=60)


def test_check_escapes_class_names(run_command, tmp_path):
    write_files(tmp_path, {"x.json": make_coco(categories={1: "[red]:cat:\x1b[2J"}), "a.jpg": JPEG})
    output = run_command("check", tmp_path)
    assert "[red]:cat:\\x1b[2J" in output.stdout
    assert "\x1b" not in output.stdout


def test_check_reports_truncated_json_in_one_line(run_command, tmp_path):
    write_files(tmp_path, {"x.json": '{"images": [], "annotations": ['})
    output = run_command("check", tmp_path, status=1)
    assert output.stdout == ""
    assert re.fullmatch(r"error: .*x\.json: the JSON is incomplete.*\n", output.stderr)


@pytest.mark.parametrize("data_name", ["", "annotations.json"])
def test_check_report_never_replaces_annotations(run_command, tmp_path, data_name):
    annotation_path = tmp_path / "annotations.json"
    write_files(tmp_path, {"a.jpg": JPEG, annotation_path.name: make_coco()})
    assert "would replace" in run_command("check", tmp_path / data_name, "--json", annotation_path, status=1).stderr
    assert json.loads(annotation_path.read_text()) == make_coco()
