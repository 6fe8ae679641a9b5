import numpy as np
import pytest

from jaxdet import DataWarning, InputError, read_dataset
from jaxdet.data import list_splits
from tests.support.dataset_files import BOX, JPEG, YOLO_ROW, encode_image, get_objects_by_image, write_files


def read_label_rows(directory, rows, config="names: [cat, dog]"):
    write_files(directory, {"data.yaml": config, "labels/a.txt": rows, "images/a.jpg": JPEG})
    return read_dataset(directory)


def write_ultralytics_dataset(directory, config):
    """Writes a train image of class 0, a val image of class 1, and `config` as `data.yaml` unless it is None."""
    files = {
        "images/train/a.jpg": JPEG,
        "images/val/a.jpg": JPEG,
        "labels/train/a.txt": f"0 {YOLO_ROW}",
        "labels/val/a.txt": f"1 {YOLO_ROW}",
        "labels/train.cache": b"\x80",
    }
    if config is not None:
        files["data.yaml"] = config
    return write_files(directory, files)


def test_yolo_detects_form_of_each_row(tmp_path):
    polygon = "0.1 0.25 0.5 0.3 0.2 0.75"
    rows = [
        f"0 {YOLO_ROW}",
        f"1 {polygon}",
        "",
        f"0\t{YOLO_ROW} 0.93",
        f"1.0 {YOLO_ROW} 17 ",
        f"0 {polygon} 0.3 0.3",
        f"1 {polygon} 0.99 # a comment",
    ]
    (example,) = read_label_rows(tmp_path, "\n".join(rows))
    np.testing.assert_allclose(example.boxes, [BOX] * 6, atol=1e-4)
    assert example.labels.tolist() == [0, 1, 0, 1, 0, 1]


def test_yolo_ignores_keypoints(tmp_path):
    dataset = read_label_rows(tmp_path, f"0 {YOLO_ROW} 0.9 0.9 2 0 0 0", "names: [cat]\nkpt_shape: [2, 3]")
    assert get_objects_by_image(dataset) == {"a.jpg": [("cat", *BOX)]}


def test_yolo_reports_clipping_only_beyond_rounding_error(tmp_path):
    with pytest.warns(DataWarning, match=r"clipped \(1\): .*a\.txt, line 2"):
        (example,) = read_label_rows(tmp_path, "0 0.5 0.5 1.000001 1\n0 0.5 0.5 1.002 0.5")
    assert example.boxes.tolist() == [[0, 0, 100, 80], [0, 20, 100, 60]]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("0 30 40 40 40", "look like pixels"),
        ("0 10 20 50 30 20 60", "look like pixels"),
        ("0 0.5 0.5 0.2", "4 values"),
        (f"cat {YOLO_ROW}", "expected numbers"),
        (f"-1 {YOLO_ROW}", "must be an integer"),
        (f"0.5 {YOLO_ROW}", "must be an integer"),
        (f"1e12 {YOLO_ROW}", "must be an integer"),
        ("0 0.5 nan 0.2 0.2", "not a finite"),
        (f"2 {YOLO_ROW}", "class 2, but there are 2 names"),
    ],
)
def test_yolo_row_errors_name_file_and_line(tmp_path, row, message):
    with pytest.raises(InputError, match=rf"a\.txt, line 3: .*{message}"):
        read_label_rows(tmp_path, f"0 {YOLO_ROW}\n\n{row}\n")


@pytest.mark.parametrize(
    "split_config",
    [
        "train: images/train\nval: images/val\ntest:",
        "path: ../datasets/pets\ntrain: images/train\nval: [images/val]",
        "path: /content/drive/pets\ntrain: ./images/train/\nval: ./images/val/",
        "train: /home/someone/pets/images/train\nval: /home/someone/pets/images/val",
        "train: C:\\Users\\x\\pets\\images\\train\nval: 'C:\\Users\\x\\pets\\images\\val'",
        "",
    ],
)
@pytest.mark.parametrize("relative_path", ["pets", "pets/data.yaml", "pets/labels", "."])
def test_yolo_resolves_foreign_paths_from_any_working_directory(tmp_path, monkeypatch, split_config, relative_path):
    root = write_ultralytics_dataset(tmp_path / "top" / "pets", f"{split_config}\nnames:\n  0: cat\n  1: dog\n")
    monkeypatch.chdir(root / "images")
    path = f"../../{relative_path}"
    assert list_splits(path) == ("train", "val")
    (example,) = read_dataset(path, "val")
    assert example.path == root / "images/val/a.jpg"
    assert example.labels.tolist() == [1]


def test_yolo_reads_config_outside_dataset(tmp_path):
    config = f"path: {tmp_path / 'original'}\ntrain: images/train\nval: images/val\nnames: [cat, dog]"
    write_ultralytics_dataset(tmp_path / "original", config)
    write_files(tmp_path, {"configs/pets.yaml": config})
    dataset = read_dataset(tmp_path / "configs/pets.yaml", "val")
    assert [example.path for example in dataset] == [tmp_path / "original/images/val/a.jpg"]


def test_yolo_prefers_copy_to_original_named_in_config(tmp_path):
    config = f"path: {tmp_path / 'original'}\ntrain: images/train\nval: images/val\nnames: [cat, dog]"
    write_ultralytics_dataset(tmp_path / "original", config)
    copy = write_ultralytics_dataset(tmp_path / "copy", config)
    assert read_dataset(copy, "val")[0].path == copy / "images/val/a.jpg"


def test_yolo_reads_roboflow_export(tmp_path):
    config = "train: ../train/images\nval: ../valid/images\ntest: ../test/images\n\nnc: 3\nnames: ['cat', no, 007]\n"
    config += "roboflow:\n  workspace: w\n  version: 1\n"
    files = {"data.yaml": config, "README.dataset.txt": "# Pets", "README.roboflow.txt": "Pets - v1 2024-01-01"}
    for split, class_id in (("train", 0), ("valid", 2)):
        files[f"{split}/images/a_jpg.rf.01.jpg"] = JPEG
        files[f"{split}/labels/a_jpg.rf.01.txt"] = f"{class_id} {YOLO_ROW}"
    write_files(tmp_path, files)
    with pytest.warns(DataWarning, match=r"not found.*test: \.\./test/images"):
        dataset = read_dataset(tmp_path)
    assert dataset.classes == ("cat", "no", "007")
    assert dataset.splits == {"train": (0,), "val": (1,)}
    for path in ("valid", "valid/labels"):
        assert get_objects_by_image(read_dataset(tmp_path / path)) == {"a_jpg.rf.01.jpg": [("007", *BOX)]}


def test_yolo_joins_roboflow_darknet_classes_by_name(tmp_path):
    for split, names in (("train", "cat\ndog"), ("valid", "dog\ncat")):
        write_files(tmp_path / split, {"_darknet.labels": names, "a.jpg": JPEG, "a.txt": f"0 {YOLO_ROW}"})
    assert [example.labels.tolist() for example in read_dataset(tmp_path)] == [[0], [1]]


@pytest.mark.parametrize(
    "files",
    [
        {
            "obj.data": "classes = 1\ntrain = data/train.txt\nvalid = data/valid.txt\nnames = data/obj.names",
            "obj.names": "cat\n",
            "train.txt": "data/obj_train_data/a.jpg\n",
            "valid.txt": "data/obj_valid_data/a.jpg\n",
            "obj_train_data/a.jpg": JPEG,
            "obj_train_data/a.txt": "",
            "obj_valid_data/a.jpg": JPEG,
            "obj_valid_data/a.txt": f"0 {YOLO_ROW}",
        },
        {
            "data.yaml": "Train: Train.txt\nValidation: Validation.txt\nnames:\n  0: cat\npath: .\n",
            "Train.txt": "data/images/Train/a.jpg\n",
            "Validation.txt": "data/images/Validation/a.jpg\n",
            "images/Train/a.jpg": JPEG,
            "images/Validation/a.jpg": JPEG,
            "labels/Validation/a.txt": f"0 {YOLO_ROW}",
        },
    ],
    ids=["darknet", "ultralytics"],
)
def test_yolo_reads_cvat_export(tmp_path, files):
    write_files(tmp_path, files)
    dataset = read_dataset(tmp_path)
    assert get_objects_by_image(dataset.split("train")) == {"a.jpg": []}
    assert get_objects_by_image(dataset.split("valid")) == {"a.jpg": [("cat", *BOX)]}


@pytest.mark.parametrize(("image_directory", "label_directory"), [("", ""), ("images", "labels"), ("photos", "boxes")])
def test_yolo_reads_labelimg_layout_with_unusual_names_and_backgrounds(tmp_path, image_directory, label_directory):
    image_names = ("a.v2.JPG", "a.jpg", "empty.jpg", "none.jpg", "._a.jpg", "test.jpg")
    label_files = {
        "classes.txt": "cat\ndog\n",
        "a.v2.txt": f"1 {YOLO_ROW}",
        "a.txt": f"0 {YOLO_ROW}",
        "empty.txt": "\n",
        "test.txt": "\n",
    }
    images = write_files(tmp_path / image_directory, dict.fromkeys(image_names, JPEG))
    labels = write_files(tmp_path / label_directory, label_files)
    write_files(tmp_path, {"__MACOSX/a.txt": b"\0\5"})
    expected = {"a.v2.JPG": [("dog", *BOX)], "a.jpg": [("cat", *BOX)], "empty.jpg": [], "none.jpg": [], "test.jpg": []}
    assert get_objects_by_image(read_dataset(tmp_path)) == expected
    assert get_objects_by_image(read_dataset(labels, images=images)) == expected


def test_yolo_uses_label_studio_category_ids(tmp_path):
    files = {
        "classes.txt": "dog\ncat\n",
        "notes.json": {"categories": [{"id": "3", "name": "dog"}, {"id": 0, "name": "cat"}]},
        "images/a.jpg": JPEG,
        "labels/a.txt": f"3 {YOLO_ROW}\n0 {YOLO_ROW}",
    }
    write_files(tmp_path, files)
    assert get_objects_by_image(read_dataset(tmp_path)) == {"a.jpg": [("dog", *BOX), ("cat", *BOX)]}


def test_yolo_without_names_numbers_classes_across_splits(tmp_path):
    write_ultralytics_dataset(tmp_path, config=None)
    with pytest.warns(DataWarning, match="named by number"):
        dataset = read_dataset(tmp_path, "train")
    assert dataset.classes == ("0", "1")


def test_yolo_scales_coordinates_by_upright_size(tmp_path):
    files = {"classes.txt": "cat", "a.txt": f"0 {YOLO_ROW}", "a.jpg": encode_image((80, 100), orientation=6)}
    write_files(tmp_path, files)
    assert get_objects_by_image(read_dataset(tmp_path)) == {"a.jpg": [("cat", *BOX)]}


def test_yolo_ignores_ultralytics_runs(tmp_path):
    write_ultralytics_dataset(tmp_path, "train: images/train\nval: images/val\nnames: [cat, dog]")
    run_files = {
        "predict/labels/a.txt": f"0 {YOLO_ROW}",
        "predict/a.jpg": JPEG,
        "train/args.yaml": "name: train\nval: true",
    }
    write_files(tmp_path / "runs" / "detect", run_files)
    assert len(read_dataset(tmp_path)) == 2


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("nc: 3\nnames: [cat]", "`nc` is 3, but `names` has 1"),
        ("names:\n  0: cat\n  0: dog", "line 3: .*'0' is repeated"),
        ("names: [[cat]]", "must be a list of names"),
        ("names: cat", "neither a list nor a file"),
        ("names: [cat\ntrain: x", "line 2: unreadable YAML"),
    ],
)
def test_yolo_config_errors_name_file(tmp_path, config, message):
    with pytest.raises(InputError, match=rf"data\.yaml.*{message}"):
        read_label_rows(tmp_path, f"0 {YOLO_ROW}", config)


def test_yolo_config_enforces_path_count_limit(tmp_path):
    anchor = f"a: &a [{'x, ' * 200}]\n"
    splits = "".join(f"train{index}: *a\n" for index in range(200))
    write_ultralytics_dataset(tmp_path, f"names: [cat]\n{anchor}{splits}")
    with pytest.raises(InputError, match=r"data\.yaml: has more than the limit of 10,000 paths"):
        read_dataset(tmp_path)


def test_yolo_image_list_as_path_selects_its_images(tmp_path):
    write_ultralytics_dataset(tmp_path, "names: [cat, dog]")
    write_files(tmp_path, {"fold1.txt": "./images/val/a.jpg\n"})
    assert get_objects_by_image(read_dataset(tmp_path / "fold1.txt")) == {"a.jpg": [("dog", *BOX)]}


def test_yolo_rejects_label_file_as_path(tmp_path):
    write_ultralytics_dataset(tmp_path, "names: [cat, dog]")
    with pytest.raises(InputError, match="one image's labels"):
        read_dataset(tmp_path / "labels/val/a.txt")


def test_yolo_applies_single_names_file_to_all_splits(tmp_path):
    write_ultralytics_dataset(tmp_path, config=None)
    write_files(tmp_path, {"labels/train/classes.txt": "cat\ndog"})
    dataset = read_dataset(tmp_path, "val")
    assert dataset.classes == ("cat", "dog")
    assert dataset[0].labels.tolist() == [1]


def test_yolo_infers_moved_split_from_directory_name(tmp_path):
    write_ultralytics_dataset(tmp_path, "train: images/train\nval: /old/valid/images\nnames: [cat, dog]")
    assert read_dataset(tmp_path / "data.yaml").splits == {"train": (0,), "val": (1,)}


def test_yolo_numbers_classes_from_nc_without_names(tmp_path):
    assert read_label_rows(tmp_path, f"1 {YOLO_ROW}", "nc: 3").classes == ("0", "1", "2")
    with pytest.raises(InputError, match="class 3, but there are 3 names"):
        read_label_rows(tmp_path, f"3 {YOLO_ROW}", "nc: 3")


@pytest.mark.parametrize(
    ("text", "expected", "message"),
    [
        ("# comment\ncat\n#\n#1", ("cat", "#", "#1"), "Comments among class names"),
        ("cat\n#the other animals\ndog", ("cat", "dog"), "Comments among class names"),
        ("#hashtag\ncat", ("#hashtag", "cat"), "start with #"),
    ],
)
def test_yolo_reports_comments_in_names_file(tmp_path, text, expected, message):
    write_files(tmp_path, {"classes.txt": text, "a.txt": f"0 {YOLO_ROW}", "a.jpg": JPEG})
    with pytest.warns(DataWarning, match=rf"{message}.*classes\.txt, line \d"):
        assert read_dataset(tmp_path).classes == expected
