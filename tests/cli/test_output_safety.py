"""The contract of all commands that write files, except `train`, with stub models."""

import itertools
import json
import shutil
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from matplotlib.figure import Figure
from PIL import Image

import jaxdet
from jaxdet.cli.app import main
from jaxdet.drawing.precision_recall import DOTS_PER_INCH, get_figure_inches
from tests.support.dataset_files import make_coco
from tests.support.interruption import assert_old_or_new, iterate_interruptions, read_files

CLASSES = ("cat", "dog")
COMMANDS = {
    "check": "check data --json out/a.json --draw out",
    "demo": "demo data/images/a.png --out out",
    "detect": "detect data/images --json out/a.json --counts out/a.csv --draw out",
    "detect labels": "detect data/images --coco out/a.json --yolo out",
    "eval": "eval data --detections results.json --json out/a.json --plot out/a.png --draw out",
    "propose": "propose data/images/a.png --json out/a.json --out out/a.png",
    "sweep": "sweep data/images/a.png --label cat --json out/a.json --out out/a.jpg",
}
OUTPUT_DIRECTORY = Path("out")


class StubModel:
    """Acts as a detector and as a classifier. Every result depends on `version`."""

    classes = CLASSES
    category_ids = None
    settings = SimpleNamespace(max_detections=100)
    window = (16, 16)
    version = 0

    def get_boxes(self, *_args, **_kwargs):
        return np.float32([[8, 8, 24, 24 + 8 * self.version]] * (self.version + 1))

    def detect(self, *_args, **_kwargs):
        boxes = self.get_boxes()
        return jaxdet.Detections(boxes, np.full(len(boxes), 0.9, np.float32), np.zeros(len(boxes), int))

    def detect_many(self, images, _threshold):
        return map(self.detect, images)

    def score_windows(self, *_args):
        return self.get_boxes(), np.full((self.version + 1, 1), 0.9, np.float32)

    def plot_curves(self, _metrics):
        return Figure(get_figure_inches(1), DOTS_PER_INCH, facecolor=str(self.version))

    def set_version(self, version):
        """Also writes the inputs of `check` and `eval`, in which the worst image depends on `version`."""
        self.version = version
        for stem in "ab":
            Path(f"data/labels/{stem}.txt").write_text(f"0 0.5 0.5 0.5 0.{5 + version}")
        result = {"image": "ab"[version] + ".png", "label": "cat", "score": 0.9, "box": [32, 24, 96, 72]}
        Path("results.json").write_text(json.dumps([result]))


def make_photograph(seed):
    pixels = np.random.default_rng(seed).integers(256, size=(24, 32, 3), dtype=np.uint8)
    return Image.fromarray(pixels).resize((128, 96))


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    """Writes a dataset of two images, and replaces every model and slow computation by a `StubModel`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    for name in ("data/images", "data/labels", "out"):
        Path(name).mkdir(parents=True)
    for seed, stem in enumerate("ab"):
        make_photograph(seed).save(f"data/images/{stem}.png")
    Path("data/classes.txt").write_text("\n".join(CLASSES))

    model = StubModel()
    model.set_version(0)
    stubs = {
        "jaxdet.load_detector": lambda: model,
        "jaxdet.load_classifier": lambda _: model,
        "jaxdet.selective_search": model.get_boxes,
        "jaxdet.store.packaged_classifier.load_packaged_classifier": lambda _: model,
        "jaxdet.drawing.precision_recall.plot_curves": model.plot_curves,
        "jaxdet.cli.commands.demo._sweep_classifier": model.score_windows,
        "jaxdet.cli.commands.detect.load_model": lambda *_: model,
        "jaxdet.cli.compilation_cache.create_cached_predictor": lambda _: model,
        "jaxdet.cli.window_search.resolve_labels": lambda *_: (CLASSES[:1], None),
        "jaxdet.cli.window_search.score_windows": model.score_windows,
        "jaxdet.cli.window_search.vote_detections": model.detect,
        "platformdirs.user_state_path": lambda _: tmp_path / "state",
    }
    for target, stub in stubs.items():
        monkeypatch.setattr(target, stub)
    return model


@pytest.mark.parametrize("name", COMMANDS)
def test_interrupted_command_leaves_old_or_new_files(run_command, model, capsys, tmp_path, name):
    args = COMMANDS[name].split()
    output_directory = tmp_path / OUTPUT_DIRECTORY
    run_command(*args)
    old_files = read_files(output_directory)
    shutil.copytree(output_directory, "old")
    model.set_version(1)
    run_command(*args)
    new_files = read_files(output_directory)
    assert not old_files.items() & new_files.items() - {("classes.txt", b"cat\ndog\n")}
    shutil.rmtree(output_directory)
    Path("old").rename(output_directory)

    def run_ignoring_status():
        with pytest.raises(SystemExit):
            main(args)

    for interruption in iterate_interruptions(run_ignoring_status, output_directory, seed=0):
        for path in output_directory.glob("*.partial*"):
            path.unlink()
        assert_old_or_new(output_directory, old_files, new_files, interruption)
    capsys.readouterr()
    run_command(*args)
    assert read_files(output_directory) == new_files


@pytest.mark.parametrize("name", COMMANDS)
def test_command_replaces_edited_output_only_with_overwrite(run_command, name):
    args = COMMANDS[name].split()
    run_command(*args)
    original_files = read_files(OUTPUT_DIRECTORY)
    for file_name, content in original_files.items():
        (OUTPUT_DIRECTORY / file_name).write_bytes(content[:-2] + bytes([content[-2] ^ 1]) + content[-1:])
        edited_files = read_files(OUTPUT_DIRECTORY)
        output = run_command(*args, status=1)
        assert f"{file_name} exists" in output.stderr
        assert output.stdout == ""
        assert read_files(OUTPUT_DIRECTORY) == edited_files
        run_command(*args, "--overwrite")
        assert read_files(OUTPUT_DIRECTORY) == original_files


@pytest.mark.parametrize("name", COMMANDS)
def test_command_recognizes_unrecorded_outputs_except_labels(run_command, model, name):
    args = COMMANDS[name].split()
    run_command(*args)
    shutil.rmtree("state")
    model.set_version(1)
    run_command(*args, status=1 if name == "detect labels" else 0)


@pytest.mark.parametrize("name", COMMANDS)
def test_command_preserves_foreign_files(run_command, name):
    args = COMMANDS[name].split()
    run_command(*args)
    output_paths = sorted(OUTPUT_DIRECTORY.iterdir())
    for path, indent in itertools.product(output_paths, (None, 2)):
        shutil.rmtree("state", ignore_errors=True)
        for output_path in output_paths:
            output_path.unlink(missing_ok=True)
        if path.suffix in (".jpg", ".png"):
            make_photograph(seed=5).save(path)
        else:
            path.write_text(json.dumps(make_coco(), indent=indent) + "\n")
        foreign_files = read_files(OUTPUT_DIRECTORY)
        assert "--overwrite" in run_command(*args, status=1).stderr
        assert read_files(OUTPUT_DIRECTORY) == foreign_files


@pytest.mark.parametrize("file_name", ["a.jpg", "a.png"])
def test_propose_preserves_other_photograph_with_same_encoding(run_command, file_name):
    jaxdet.drawing.save_picture(file_name, np.asarray(make_photograph(seed=5)))
    assert "--overwrite" in run_command("propose", "data/images/a.png", "--out", file_name, status=1).stderr


def test_eval_draw_deletes_only_unedited_stale_images(run_command, model):
    foreign_path = OUTPUT_DIRECTORY / "2024-holiday.mistakes.jpg"
    make_photograph(seed=5).save(foreign_path)
    for version in (0, 1):
        model.set_version(version)
        run_command(*COMMANDS["eval"].split(), "--overwrite")
    names = sorted(path.name for path in OUTPUT_DIRECTORY.glob("*.jpg"))
    assert names == ["1-a.mistakes.jpg", "2-b.mistakes.jpg", foreign_path.name]
