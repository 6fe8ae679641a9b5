"""The output files of `jaxdet detect`, with a fake detector."""

import json
import os
import signal
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from jaxdet import Detections, InputError, read_dataset
from jaxdet.cli.output.naming import make_output_names
from jaxdet.evaluation import evaluate_detections
from tests.support.interruption import read_files
from tests.support.signal_handlers import use_sigint_handler
from tests.support.spreadsheets import read_spreadsheet

TOTAL_COLUMN = 3
RESULT_OPTIONS = ("--json", "a.json", "--coco", "coco.json", "--counts", "a.xlsx", "--yolo", "labels")


class FakeDetector:
    """Detects `width - 1` cats in an image. Before each image it calls `before_image` with that count."""

    classes = ("cat", "dog")
    category_ids = None
    settings = SimpleNamespace(max_detections=3)

    def before_image(self, count):
        pass

    def detect_many(self, images, threshold):
        for image in images:
            count = image.shape[1] - 1
            self.before_image(count)
            yield Detections(np.tile(np.float32([0, 0, 1, 1]), (count, 1)), np.ones(count), np.zeros(count, int))


@pytest.fixture(autouse=True)
def detector(tmp_path, monkeypatch):
    """Makes the command use a `FakeDetector`, and writes the images `in/0.png` to `in/3.png` with 0 to 3 cats."""
    (tmp_path / "in").mkdir()
    for count in range(4):
        Image.new("RGB", (count + 1, 4)).save(tmp_path / f"in/{count}.png")
    detector = FakeDetector()
    monkeypatch.setattr("jaxdet.cli.commands.detect.load_model", lambda *_: detector)
    monkeypatch.setattr("jaxdet.cli.compilation_cache.create_cached_predictor", lambda detector: detector)
    return detector


def read_totals(path):
    return [row[TOTAL_COLUMN] for row in read_spreadsheet(path)]


def count_json_records(path):
    return len(json.loads(Path(path).read_text()))


@pytest.mark.parametrize("file_name", ["counts.csv", "counts.xlsx"])
def test_counts_have_row_for_every_image_including_unreadable(run_command, file_name):
    Path("in/1.png").write_bytes(b"")
    run_command("detect", "in", "--counts", file_name, status=1)
    assert read_spreadsheet(file_name) == [
        ["image", "cat", "dog", "total", "note"],
        ["in/0.png", "0", "0", "0", ""],
        ["in/1.png", "", "", "", "not read: in/1.png: the file is empty"],
        ["in/2.png", "2", "0", "2", ""],
        ["in/3.png", "3", "0", "3", "may hold more than the model's max_detections of 3"],
    ]


def test_detect_reports_unreadable_last_image(run_command):
    Path("in/3.png").write_bytes(b"")
    output = run_command("detect", "in", "--counts", "a.csv", status=1)
    assert "1 of 4 images could not be read" in output.stderr
    assert read_totals("a.csv") == ["total", "0", "1", "2", ""]


def test_detect_reports_skipped_non_image_files(run_command):
    Path("in/raw.CR2").touch()
    assert "Skipping 1 file without an image suffix: 1 .cr2" in run_command("detect", "in").stderr


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--counts", "a.xls"], ".csv or .xlsx"),
        (["--counts", "missing/a.csv"], "no directory"),
        (["--counts", "a.csv", "--json", "in/../A.csv"], "would replace"),
        (["--counts", "link.csv"], "would replace"),
        (["--counts", "a.csv", "--classes", "a.csv"], "would replace"),
        (["--json", "out", "--draw", "out"], "is a directory"),
        (["--json", "out/0.txt", "--yolo", "out"], "would replace"),
        (["--draw", "in/0.png"], "is a file"),
        (["in/0.detections.jpg", "--draw", "in"], "would replace"),
    ],
)
def test_detect_rejects_invalid_outputs_before_loading_model(run_command, monkeypatch, args, message):
    monkeypatch.setattr("jaxdet.cli.commands.detect.load_model", None)
    Path("link.csv").hardlink_to("in/0.png")
    assert message in run_command("detect", "in", *args, status=1).stderr


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_writes_partial_results(run_command, detector, signal_number):
    def raise_signal_at_third_image(count):
        if count == 2:
            signal.raise_signal(signal_number)

    detector.before_image = raise_signal_at_third_image
    with use_sigint_handler():
        original_handler = signal.getsignal(signal_number)
        output = run_command("detect", "in", "--counts", "a.csv", "--json", "a.json", status=130)
        assert signal.getsignal(signal_number) == original_handler
    assert "2 of 4 images" in output.stderr
    totals_and_notes = [row[TOTAL_COLUMN:] for row in read_spreadsheet("a.partial.csv")[2:4]]
    assert totals_and_notes == [["1", ""], ["", "not searched: the run was stopped"]]
    assert "a.json.partial" in output.stderr
    assert len(json.loads(Path("a.json.partial").read_text())["partial_results"]) == 1
    assert not Path("a.json").exists()


def test_exception_writes_partial_results(run_command, detector):
    detector.before_image = lambda count: 1 / (count - 2)
    with pytest.raises(ZeroDivisionError):
        run_command("detect", "in", "--counts", "a.csv")
    assert read_totals("a.partial.csv") == ["total", "0", "1", "", ""]


def test_exception_before_first_result_preserves_existing_file(run_command, detector):
    Path("a.csv").write_text("earlier results")
    detector.before_image = lambda count: 1 / count
    with pytest.raises(ZeroDivisionError):
        run_command("detect", "in", "--counts", "a.csv", "--overwrite")
    assert Path("a.csv").read_text() == "earlier results"


def test_detect_without_readable_image_preserves_earlier_results(run_command):
    run_command("detect", "in", "--json", "a.json")
    run_command("detect", "missing.png", "--json", "a.json", status=1)
    assert count_json_records("a.json") == 6


@pytest.mark.parametrize(("error", "status"), [(KeyboardInterrupt(), 130), (SystemExit(1), 1)], ids=["Ctrl-C", "pipe"])
def test_stopped_run_preserves_complete_files_and_marks_partial_ones(run_command, detector, tmp_path, error, status):
    def stop_at_third_image(count):
        if count == 2:
            raise error  # Rich raises `SystemExit` when it prints to a closed pipe.

    run_command("detect", "in", *RESULT_OPTIONS)
    complete_files = read_files(tmp_path)
    detector.before_image = stop_at_third_image
    run_command("detect", "in", *RESULT_OPTIONS, status=status)

    stopped_files = read_files(tmp_path)
    assert complete_files.items() <= stopped_files.items()
    partial_labels = {f"labels/{stem}.txt.partial" for stem in ("0", "1", "classes")}
    expected_names = {"a.json.partial", "coco.json.partial", "a.partial.xlsx", *partial_labels}
    assert stopped_files.keys() - complete_files.keys() == expected_names
    dataset = read_dataset("coco.json", images="in")
    for name in ("a.json.partial", "coco.json.partial"):
        with pytest.raises(InputError, match="stopped"):
            evaluate_detections(name, dataset)
        Path(name).rename("renamed.json")
        with pytest.raises(InputError):
            evaluate_detections("renamed.json", dataset)
        with pytest.raises(InputError):
            read_dataset("renamed.json", images="in")
        Path("renamed.json").rename(name)

    del detector.before_image
    run_command("detect", "in", *RESULT_OPTIONS)
    assert read_files(tmp_path).keys() == complete_files.keys()


def test_stopped_run_preserves_foreign_file_with_partial_name(run_command, detector):
    Path("a.json.partial").write_text("a download")
    detector.before_image = lambda count: 1 / (count - 2)
    with pytest.raises(ZeroDivisionError):
        run_command("detect", "in", "--json", "a.json", "--overwrite")
    assert Path("a.json.partial").read_text() == "a download"
    assert Path("a.json.2.partial").is_file()


def test_yolo_preserves_class_names_that_other_labels_depend_on(run_command, detector):
    run_command("detect", "in/1.png", "--yolo", "labels")
    run_command("detect", "in/2.png", "--yolo", "labels")
    detector.classes = ("dog", "cat")
    assert "1.txt depend on" in run_command("detect", "in/2.png", "--yolo", "labels", status=1).stderr
    run_command("detect", "in", "--yolo", "labels")


def test_detect_preserves_file_created_during_run(run_command, detector, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    detector.before_image = lambda _: Path("a.json").write_text("notes")
    assert "Its content is in" in run_command("detect", "in", "--json", "a.json", status=1).stderr
    assert Path("a.json").read_text() == "notes"


@pytest.mark.skipif(sys.platform != "linux", reason="other file systems reject such names")
def test_outputs_with_non_utf8_file_name_read_back(run_command):
    image_path = Path("in/3.png").rename(os.fsdecode(b"in/caf\xe9.png"))
    for _ in range(2):
        run_command("detect", "in", *RESULT_OPTIONS, "--draw", "drawn")
    for name in ("coco.json", "labels"):
        dataset = read_dataset(name, images="in")
        assert {example.path.name: len(example.boxes) for example in dataset}[image_path.name] == 3
        assert evaluate_detections("a.json", dataset).classes["cat"].detections == 6
        assert evaluate_detections("coco.json", dataset).classes["cat"].detections == 6
    assert read_totals("a.xlsx") == ["total", "0", "1", "2", "3"]


def test_write_error_saves_temporary_copy_and_continues(run_command, detector, tmp_path, monkeypatch):
    temporary_directory = tmp_path / "temporary"
    temporary_directory.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary_directory))

    def block_output_paths(count):
        for name in ("a.csv", "out/1.detections.jpg"):
            Path(name).mkdir(exist_ok=True)

    detector.before_image = block_output_paths
    output = run_command("detect", "in", "--counts", "a.csv", "--json", "out/a.json", "--draw", "out", status=1)

    [copy_path] = temporary_directory.glob("*/a.csv")
    assert f"Its content is in {copy_path}" in output.stderr
    assert "2 outputs could not be written" in output.stderr
    assert read_totals(copy_path) == ["total", "0", "1", "2", "3"]
    assert count_json_records("out/a.json") == 6
    assert Path("out/3.detections.jpg").is_file()


def test_output_names_are_unique_and_short_enough_on_any_file_system():
    paths = ["a.jpg", "A.jpg", "a.jpg.png", "b/c.jpg", "b_c.jpg", "c.jpg", "é.jpg", "e\u0301.jpg", "혈" * 83 + ".jpg"]
    names = make_output_names(paths, ".detections.jpg")
    assert len({name.lower().replace("e\u0301", "é") for name in names}) == len(paths)
    assert max(len(name.encode()) for name in names) <= 255
