"""`jaxdet eval` with a file of detections."""

import json
from pathlib import Path
from typing import NamedTuple

import pytest
from PIL import Image

from jaxdet.cli.commands.evaluate import ProtocolName
from jaxdet.cli.commands.train import Method
from jaxdet.detectors import METHODS
from jaxdet.evaluation import protocols

DATA = Path("data")
SMALL_BOX = [10, 10, 20, 20]  # [x, y, width, height]
LARGE_BOX = [40, 10, 40, 30]
OBJECTS = [(0, SMALL_BOX), (0, LARGE_BOX), (1, LARGE_BOX)]  # (label, box): two cats and a dog in each 100x50 image


class EvalOutput(NamedTuple):
    metrics: dict | None
    stdout: str
    stderr: str


def make_result(image_id, category_id, box, score):
    return {"image_id": image_id, "category_id": category_id, "bbox": box, "score": score}


DEFAULT_RESULTS = [make_result("b", "cat", SMALL_BOX, 0.9)]
LOW_SCORE_RESULTS = [make_result("a", "cat", SMALL_BOX, 0.4), make_result("a", "dog", LARGE_BOX, 0.4), *DEFAULT_RESULTS]


@pytest.fixture
def run_eval(run_command):
    """A function that runs `jaxdet eval` on `results`, and returns its output and, if written, its `--json` file."""

    def run(*args, results=DEFAULT_RESULTS, status=0):
        Path("results.json").write_text(json.dumps(results))
        metrics_path = Path("metrics.json")
        output = run_command("eval", "--detections", "results.json", "--json", metrics_path, *args, status=status)
        metrics = json.loads(metrics_path.read_text()) if metrics_path.exists() else None
        return EvalOutput(metrics, output.stdout, output.stderr)

    return run


def write_text(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def write_coco_split(split, stem, image_id, classes):
    annotations = {
        "images": [{"id": image_id, "file_name": f"{stem}.jpg", "width": 100, "height": 50}],
        "categories": [{"id": 3 * label + 1, "name": name} for label, name in enumerate(classes)],
        "annotations": [{"image_id": image_id, "category_id": 3 * label + 1, "bbox": box} for label, box in OBJECTS],
    }
    write_text(DATA / f"annotations/instances_{split}.json", json.dumps(annotations))


def write_voc_split(split, stem, image_id, classes):
    objects = "".join(
        f"<object><name>{classes[label]}</name><bndbox><xmin>{x + 1}</xmin><ymin>{y + 1}</ymin>"
        f"<xmax>{x + width}</xmax><ymax>{y + height}</ymax></bndbox></object>"
        for label, (x, y, width, height) in OBJECTS
    )
    write_text(DATA / f"Annotations/{stem}.xml", f"<annotation><filename>{stem}.jpg</filename>{objects}</annotation>")
    write_text(DATA / f"ImageSets/Main/{split}.txt", stem)


def write_yolo_split(split, stem, image_id, classes):
    lines = [
        f"{label} {(x + width / 2) / 100} {(y + height / 2) / 50} {width / 100} {height / 50}"
        for label, (x, y, width, height) in OBJECTS
    ]
    write_text(DATA / f"labels/{split}/{stem}.txt", "\n".join(lines))
    write_text(DATA / "data.yaml", f"names: {list(classes)}")
    (DATA / "images" / split).mkdir(parents=True)
    Image.new("RGB", (100, 50)).save(DATA / f"images/{split}/{stem}.jpg")


SPLIT_WRITERS = {"coco": write_coco_split, "voc": write_voc_split, "yolo": write_yolo_split}


def write_dataset(format, splits=(("train", "a"), ("val", "b")), classes=("cat", "dog")):
    """Writes `DATA`, with one image for each (split, file stem). Only the YOLO format includes image files."""
    for image_id, (split, stem) in enumerate(splits):
        SPLIT_WRITERS[format](split, stem, image_id, classes)


def write_edited_coco_split(edit_annotations):
    """Writes a COCO dataset, applies `edit_annotations` to the val split's annotation list, and returns that file."""
    write_dataset("coco")
    path = DATA / "annotations/instances_val.json"
    content = json.loads(path.read_text())
    edit_annotations(content["annotations"])
    path.write_text(json.dumps(content))
    return path


def list_output_images():
    return sorted(path.name for path in DATA.glob("*.jpg"))


@pytest.mark.parametrize("format", SPLIT_WRITERS)
@pytest.mark.parametrize(("protocol", "cat_ap"), [("coco", 51 / 101), ("voc07", 6 / 11), ("voc12", 0.5)])
def test_eval_scores_each_format_and_protocol(run_eval, format, protocol, cat_ap):
    write_dataset(format)
    metrics, stdout, stderr = run_eval(DATA, "--protocol", protocol)
    assert (metrics["protocol"], metrics["split"], metrics["images"]) == (protocol, "val", 1)
    assert [metrics["ap"], metrics["ap50"]] == pytest.approx([cat_ap / 2] * 2)
    assert metrics["per_class"] == pytest.approx({"cat": cat_ap, "dog": 0})
    assert stdout.splitlines()[1].split()[:4] == ["cat", "2", "1", f"{cat_ap:.4f}"]
    assert stderr == "Scoring the val split (splits: train, val)\n"


@pytest.mark.parametrize(
    ("splits", "args", "expected_split", "image_count"),
    [
        ([("train", "a"), ("test", "b")], [], "test", 1),
        ([("train", "b")], [], None, 1),
        ([("train", "b"), ("val", "a")], ["--split", "train"], "train", 1),
        ([("train", "b"), ("val", "a")], ["--split", "all"], None, 2),
    ],
)
def test_eval_selects_split(run_eval, splits, args, expected_split, image_count):
    write_dataset("coco", splits)
    metrics, _, stderr = run_eval(DATA, *args)
    assert (metrics["split"], metrics["images"]) == (expected_split, image_count)
    assert (expected_split or "all images") in stderr


def test_eval_reports_no_ap_for_class_without_objects(run_eval):
    write_dataset("coco", classes=["cat", "dog", "eel"])
    metrics, stdout, _ = run_eval(DATA)
    assert metrics["per_class"]["eel"] is None
    assert stdout.splitlines()[3].split() == ["eel", "0", "0", "n/a", "n/a", "n/a", "0"]


def test_eval_escapes_markup_and_control_characters_in_class_names(run_eval):
    write_dataset("coco", classes=["cat", "[bold]\x1b[2J"])
    assert run_eval(DATA).stdout.splitlines()[2].startswith("[bold]\\x1b[2J ")


def test_eval_applies_max_detections_and_first_category(run_eval):
    write_dataset("voc")
    results = [make_result("b", 1, box, 0.9) for box in (SMALL_BOX, LARGE_BOX)]
    metrics, _, stderr = run_eval(DATA, "--max-detections", 1, "--first-category", 1, results=results)
    assert metrics["per_class"] == pytest.approx({"cat": 51 / 101, "dog": 0})
    assert "warning: the cap of 1 " in stderr


def test_eval_plots_one_panel_per_class_and_mean(run_eval):
    write_dataset("voc")
    run_eval(DATA, "--plot", "curves.PNG")
    with Image.open("curves.PNG") as plot:
        assert plot.width > 2 * plot.height  # three panels in a row


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--split", "train"], "image ids are not in the dataset: 'b'"),
        (["--split", "test"], "no split 'test'"),
        (["--detections", "missing.json"], "missing.json"),
        (["--plot", "curves.txt"], "end the name in"),
        (["--plot", "missing/curves.png"], "no directory missing"),
        (["--json", "results.json"], "would replace an input or another output"),
        (["--json", "data/annotations/instances_val.json"], "would replace an input or another output"),
        (["--json", "same.png", "--plot", "same.png"], "would replace an input or another output"),
    ],
)
def test_eval_reports_invalid_input_in_one_line(run_eval, args, message):
    write_dataset("coco")
    metrics, stdout, stderr = run_eval(DATA, *args, status=1)
    assert (metrics, stdout) == (None, "")
    last_line = stderr.splitlines()[-1]
    assert last_line.startswith("error: ")
    assert message in last_line


def test_eval_matches_reference_metrics_on_real_results(run_eval, shared_data):
    directory = shared_data / "coco_eval"
    metrics, _, stderr = run_eval(directory / "ground_truth.json", "--detections", directory / "detections.json")
    actual = [metrics["ap"], metrics["ap50"], metrics["ar100"]]
    assert actual == pytest.approx([0.503647, 0.696973, 0.595353], abs=1e-6)
    assert stderr == ""


def test_eval_requires_format_option_for_ambiguous_dataset(run_eval):
    write_dataset("voc")
    write_dataset("coco")
    assert "several formats" in run_eval(DATA, status=1).stderr
    assert run_eval(DATA, "--format", "voc").metrics["images"] == 1


@pytest.mark.parametrize(("ids", "expect_warning"), [([0, 1, 2], True), ([1, 2, 2], True), ([1, 2, 3], False)])
def test_eval_warns_about_annotation_ids_that_pycocotools_misreads(run_eval, ids, expect_warning):
    def assign_ids(annotations):
        for annotation, annotation_id in zip(annotations, ids, strict=True):
            annotation["id"] = annotation_id

    metrics, _, stderr = run_eval(write_edited_coco_split(assign_ids))
    assert metrics["per_class"]["cat"] == pytest.approx(51 / 101)
    assert ("pycocotools" in stderr) == expect_warning


@pytest.mark.parametrize(("protocol", "cat_ap"), [("coco", 34 / 101), ("voc12", 0.5)])
def test_eval_counts_dropped_box_only_under_coco_protocol(run_eval, protocol, cat_ap):
    empty_annotation = {"image_id": 1, "category_id": 1, "bbox": [5, 5, 9, 0]}
    path = write_edited_coco_split(lambda annotations: annotations.append(empty_annotation))
    metrics, _, stderr = run_eval(path, "--protocol", protocol)
    assert metrics["per_class"]["cat"] == pytest.approx(cat_ap)
    assert ("still count" in stderr) == (protocol == "coco")


def test_eval_prints_error_counts_and_best_threshold(run_eval):
    write_dataset("yolo")
    stdout = run_eval(DATA, "--split", "all", results=LOW_SCORE_RESULTS).stdout
    assert "At --threshold 0.5: right 1, missed 5, false alarm 0, duplicate 0, wrong class 0" in stdout
    assert "Best for counting: --threshold 0.2 (F1 0.667)" in stdout


def test_eval_counts_detections_at_threshold(run_eval):
    write_dataset("yolo")
    stdout = run_eval(DATA, "--split", "all", "--threshold", 0.2, results=LOW_SCORE_RESULTS).stdout
    cat_row = stdout.splitlines()[1].split()
    assert cat_row[-1] == "2"


def test_eval_draw_ranks_worst_image_first_and_replaces_earlier_output(run_eval):
    write_dataset("yolo")
    args = [DATA, "--split", "all", "--draw", DATA]
    run_eval(*args, results=LOW_SCORE_RESULTS)
    assert list_output_images() == ["1-a.mistakes.jpg", "2-b.mistakes.jpg"]

    (DATA / "unrelated.mistakes.jpg").touch()
    run_eval(*args, "--threshold", 0.2, results=LOW_SCORE_RESULTS)
    assert list_output_images() == ["1-b.mistakes.jpg", "2-a.mistakes.jpg", "unrelated.mistakes.jpg"]


def test_eval_draw_reports_unreadable_image_after_writing_metrics(run_eval):
    write_dataset("yolo")
    image_path = DATA / "images/train/a.jpg"
    image_path.write_bytes(image_path.read_bytes()[:-40])
    metrics, _, stderr = run_eval(DATA, "--split", "all", "--draw", DATA, results=LOW_SCORE_RESULTS, status=1)
    assert "1 of 2 images could not be read" in stderr
    assert metrics["best_threshold"] == 0.2


def test_option_enums_list_every_method_and_protocol():
    assert set(Method) == set(METHODS)
    assert set(ProtocolName) == set(protocols.PROTOCOLS)
