"""Each annotation is paired with its own image, or is reported."""

import json
import os
from pathlib import PureWindowsPath

import pytest

from jaxdet import DataWarning, InputError, read_dataset
from jaxdet.data.formats import paths
from tests.support.dataset_files import (
    BOX,
    JPEG,
    YOLO_ROW,
    get_objects_by_image,
    make_coco,
    make_voc,
    make_voc_object,
    write_files,
)

FORMATS = ["voc", "coco", "yolo"]
NAMES = "names: [cat, dog]"


def make_annotation_files(format, stems):
    """Returns files that annotate one cat in each image `{stem}.jpg`. A stem may start with a directory."""
    if format == "voc":
        return {f"Annotations/{stem}.xml": make_voc(f"{stem.split('/')[-1]}.jpg", make_voc_object()) for stem in stems}
    if format == "coco":
        objects = [(image_id, 1, (10, 20, 40, 40)) for image_id in range(1, len(stems) + 1)]
        return {"result.json": json.dumps(make_coco([f"{stem}.jpg" for stem in stems], objects))}
    return {"classes.txt": "cat"} | {f"labels/{stem}.txt": f"0 {YOLO_ROW}" for stem in stems}


def make_image_files(stems):
    return {f"images/{stem}.jpg": JPEG for stem in stems}


def get_labels_by_path(dataset, root):
    return {example.path.relative_to(root).as_posix(): example.labels.tolist() for example in dataset}


@pytest.fixture
def two_datasets(tmp_path):
    """YOLO datasets `one` and `two`, each with an `a.jpg`, of class 0 and class 1."""
    for class_id, name in enumerate(("one", "two")):
        write_files(tmp_path / name, {"images/train/a.jpg": JPEG, "labels/train/a.txt": f"{class_id} {YOLO_ROW}"})
    return tmp_path


EXPECTED_LABELS = {"one/images/train/a.jpg": [0], "two/images/train/a.jpg": [1]}


@pytest.mark.parametrize("config_directory", ["folds", "one", "."])
@pytest.mark.parametrize("base", ["absolute", "list", "working directory"])
def test_yolo_list_pairs_each_image_by_its_full_path(two_datasets, monkeypatch, config_directory, base):
    directory = two_datasets / config_directory
    prefix = {"absolute": two_datasets, "list": os.path.relpath(two_datasets, directory), "working directory": "."}
    entries = "\n".join(f"{prefix[base]}/{path}" for path in EXPECTED_LABELS)
    write_files(directory, {"data.yaml": f"train: list.txt\n{NAMES}", "list.txt": entries})
    if base == "working directory":
        monkeypatch.chdir(two_datasets)
    assert get_labels_by_path(read_dataset(directory / "data.yaml"), two_datasets) == EXPECTED_LABELS


def test_yolo_list_finds_label_next_to_external_image_and_its_class_names(tmp_path):
    write_files(tmp_path / "obj", {"a.jpg": JPEG, "a.txt": f"0 {YOLO_ROW}", "b.jpg": JPEG, "classes.txt": "dog"})
    write_files(tmp_path, {"folds/train.txt": "../obj/a.jpg\n../obj/b.jpg"})
    assert get_objects_by_image(read_dataset(tmp_path / "folds/train.txt")) == {"a.jpg": [("dog", *BOX)], "b.jpg": []}


def test_yolo_list_ignores_other_dataset_in_working_directory(two_datasets, monkeypatch):
    write_files(two_datasets / "two", {"data.yaml": f"train: list.txt\n{NAMES}", "list.txt": "data/images/train/a.jpg"})
    (two_datasets / "one").rename(two_datasets / "data")
    monkeypatch.chdir(two_datasets)
    assert get_labels_by_path(read_dataset("two/data.yaml"), two_datasets) == {"two/images/train/a.jpg": [1]}


def test_yolo_list_through_symlink_does_not_duplicate_images(two_datasets):
    (two_datasets / "link").symlink_to(two_datasets / "one")
    write_files(two_datasets / "one", {"classes.txt": "cat", "train.txt": f"{two_datasets}/link/images/train/a.jpg"})
    assert get_labels_by_path(read_dataset(two_datasets / "one"), two_datasets) == {"one/images/train/a.jpg": [0]}


def test_yolo_reports_list_without_any_label_file(tmp_path):
    files = {"set/data.yaml": f"train: list.txt\n{NAMES}", "set/list.txt": "../photos/a.jpg", "photos/a.jpg": JPEG}
    write_files(tmp_path, files)
    with pytest.warns(DataWarning, match="No image has a label file.*photos"):
        read_dataset(tmp_path / "set/data.yaml")


@pytest.mark.parametrize(
    ("config_path", "config"),
    [
        ("configs/data.yaml", "path: two\ntrain: [images/train, ../one/images/train]"),
        ("one/data.yaml", "train: [one/images/train, two/images/train]"),
    ],
)
def test_yolo_config_resolves_paths_from_working_directory(two_datasets, monkeypatch, config_path, config):
    write_files(two_datasets, {config_path: f"{config}\n{NAMES}"})
    monkeypatch.chdir(two_datasets)
    assert get_labels_by_path(read_dataset(config_path), two_datasets) == EXPECTED_LABELS


def test_yolo_pairs_splits_whose_directories_differ_only_in_year(tmp_path):
    for class_id, name in enumerate(("train2014", "train2017")):
        write_files(tmp_path, {f"images/{name}/a.jpg": JPEG, f"labels/{name}/a.txt": f"{class_id} {YOLO_ROW}"})
    write_files(tmp_path, {"data.yaml": NAMES})
    expected = {"images/train2014/a.jpg": [0], "images/train2017/a.jpg": [1]}
    assert get_labels_by_path(read_dataset(tmp_path), tmp_path) == expected


def test_find_common_directory_accepts_different_windows_drives(monkeypatch):
    monkeypatch.setattr(paths, "Path", PureWindowsPath)
    assert paths.find_common_directory([r"C:\configs", r"D:\data"]) == ""
    assert paths.find_common_directory([r"D:\data\one", r"D:\data\only"]) == r"D:\data"


def test_yolo_reads_data_without_common_directory(two_datasets, monkeypatch):
    def find_common_directory(directories):
        return "" if str(two_datasets / "configs") in directories else paths.find_common_directory(directories)

    monkeypatch.setattr("jaxdet.data.formats.yolo.find_common_directory", find_common_directory)
    config = f"train: {two_datasets}/one/images/train\nval: {two_datasets}/two/images/train\n{NAMES}"
    write_files(two_datasets, {"configs/data.yaml": config})
    dataset = read_dataset(two_datasets / "configs/data.yaml")
    assert get_labels_by_path(dataset, two_datasets) == EXPECTED_LABELS
    assert dataset.splits == {"train": (0,), "val": (1,)}


def test_coco_prefers_existing_path_to_image_of_same_name(two_datasets):
    write_files(two_datasets, {"one/a.json": make_coco([str(two_datasets / "two/images/train/a.jpg")])})
    assert read_dataset(two_datasets / "one/a.json")[0].path == two_datasets / "two/images/train/a.jpg"
    dataset = read_dataset(two_datasets / "one/a.json", images=two_datasets / "one")
    assert dataset[0].path == two_datasets / "one/images/train/a.jpg"


@pytest.mark.parametrize("format", FORMATS)
def test_read_dataset_skips_and_reports_minority_of_missing_images(tmp_path, format):
    write_files(tmp_path, make_annotation_files(format, ["a", "x", "b", "y", "c"]) | make_image_files("abc"))
    with pytest.warns(DataWarning, match=r"image is missing, skipped \(2\): .*: x.*: y"):
        dataset = read_dataset(tmp_path)
    assert get_objects_by_image(dataset) == {f"{stem}.jpg": [("cat", *BOX)] for stem in "abc"}


@pytest.mark.parametrize("format", FORMATS)
def test_read_dataset_rejects_majority_of_missing_images(tmp_path, format):
    write_files(tmp_path, make_annotation_files(format, "axy") | make_image_files("abcde"))
    with pytest.raises(InputError, match=r"Missing images.*\(2\)"):
        read_dataset(tmp_path)


@pytest.mark.parametrize("format", FORMATS)
def test_read_dataset_does_not_substitute_frame_of_another_sequence(tmp_path, format):
    files = make_annotation_files(format, ["day/1", "day/2", "night/1", "night/3"])
    write_files(tmp_path, files | make_image_files(["day/2", "night/1", "night/3"]))
    with pytest.warns(DataWarning, match=r"^Annotations whose image is missing, skipped \(1\): .*day.1"):
        dataset = read_dataset(tmp_path)
    assert list(get_labels_by_path(dataset, tmp_path / "images")) == ["day/2.jpg", "night/1.jpg", "night/3.jpg"]
    assert len(dataset) == 3


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    ("stem", "image_stem"),
    [("3fa9c21b-pond", "pond"), ("3fa9c21b-my_pond_2", "my pond (2)"), ("3fa9c21b__my%20pond.v2", "my pond.v2")],
)
def test_read_dataset_pairs_label_studio_uploads_with_originals(tmp_path, format, stem, image_stem):
    export = write_files(tmp_path / "export", make_annotation_files(format, [stem]))
    images = write_files(tmp_path / "photos", {f"{image_stem}.jpg": JPEG})
    assert get_objects_by_image(read_dataset(export, images=images)) == {f"{image_stem}.jpg": [("cat", *BOX)]}


@pytest.mark.parametrize("format", FORMATS)
def test_read_dataset_does_not_strip_prefix_to_match_annotated_image(tmp_path, format):
    write_files(tmp_path, make_annotation_files(format, ["pond", "20240101-pond"]) | make_image_files(["pond"]))
    with pytest.warns(DataWarning, match="missing, skipped.*20240101-pond"):
        assert len(read_dataset(tmp_path)) == 1


@pytest.mark.parametrize("format", ["coco", "yolo"])
def test_read_dataset_distinguishes_file_names_that_are_not_utf8(tmp_path, format):
    stems = [os.fsdecode(b"caf\xe8"), os.fsdecode(b"caf\xe9"), "\U0001f400"]
    try:
        write_files(tmp_path, make_annotation_files(format, stems) | make_image_files(stems))
    except (OSError, UnicodeError):
        pytest.skip("the file system requires Unicode names")
    assert [(example.path.stem, len(example.boxes)) for example in read_dataset(tmp_path)] == [
        (stem, 1) for stem in stems
    ]


@pytest.mark.parametrize("path", ["folds", "folds/train.txt"])
def test_yolo_fold_directory_next_to_images_finds_labels(tmp_path, path):
    write_files(tmp_path, make_annotation_files("yolo", "ab") | make_image_files("abc"))
    write_files(tmp_path / "folds", {"data.yaml": "train: train.txt", "train.txt": "../images/a.jpg\n../images/c.jpg"})
    dataset = read_dataset(tmp_path / path, format="yolo")
    assert get_objects_by_image(dataset) == {"a.jpg": [("cat", *BOX)], "c.jpg": []}


def test_yolo_background_does_not_take_labels_of_another_dataset(tmp_path):
    write_files(tmp_path / "original", make_annotation_files("yolo", "ab") | make_image_files("ab"))
    write_files(tmp_path / "revised", make_annotation_files("yolo", "a"))
    dataset = read_dataset(tmp_path / "revised", images=tmp_path / "original/images")
    assert get_objects_by_image(dataset) == {"a.jpg": [("cat", *BOX)], "b.jpg": []}


def test_voc_pairs_nested_annotations_and_stale_paths_with_flat_images(tmp_path):
    files = make_annotation_files("voc", ["a", "batch/b"]) | {"Annotations/c.xml": make_voc("old/c.jpg")}
    write_files(tmp_path, files | make_image_files("abc"))
    assert sorted(example.path.stem for example in read_dataset(tmp_path)) == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("format", "list_path", "entry"),
    [("yolo", "train.txt", b"./images/caf\xe9.jpg"), ("voc", "ImageSets/Main/train.txt", b"caf\xe9")],
)
def test_split_list_matches_file_name_that_is_not_utf8(tmp_path, format, list_path, entry):
    stem = os.fsdecode(b"caf\xe9")
    files = make_annotation_files(format, [stem]) | make_image_files([stem])
    files = {name: text.replace(stem, "caf%e9") if name.endswith(".xml") else text for name, text in files.items()}
    try:
        write_files(tmp_path, files | {list_path: entry})
    except (OSError, UnicodeError):
        pytest.skip("the file system requires Unicode names")
    [example] = read_dataset(tmp_path, "train")
    assert (example.path.stem, len(example.boxes)) == (stem, 1)
