"""The behavior of `read_dataset` that all formats share."""

import json
import os
import subprocess
import sys
import unicodedata

import numpy as np
import pytest
from PIL import ExifTags, Image

from jaxdet import DataWarning, InputError, read_dataset
from tests.support.dataset_files import (
    BOX,
    JPEG,
    YOLO_ROW,
    encode_image,
    get_objects_by_image,
    make_coco,
    make_voc,
    make_voc_object,
    write_files,
)

FORMATS = ["voc", "coco", "yolo"]


def make_annotation_files(format, boxes, *, class_name="cat", reference="a.jpg", size=(100, 80)):
    """Returns the annotation files of one image with the continuous `[x1, y1, x2, y2]` `boxes`."""
    if format == "voc":
        one_based_boxes = [(x1 + (x2 > x1), y1 + (y2 > y1), x2, y2) for x1, y1, x2, y2 in boxes]
        objects = [make_voc_object(class_name, box) for box in one_based_boxes]
        return {"x.xml": make_voc(reference, *objects, size=size)}
    xywh = [(x1, y1, x2 - x1, y2 - y1) for x1, y1, x2, y2 in boxes]
    if format == "coco":
        content = make_coco([reference], [(1, 1, box) for box in xywh], {1: class_name}, size=size)
        return {"x.json": json.dumps(content, ensure_ascii=False, indent=1)}
    rows = [f"0 {(x + w / 2) / 100} {(y + h / 2) / 80} {w / 100} {h / 80}\n" for x, y, w, h in xywh]
    return {reference.replace(".jpg", ".txt"): "".join(rows), "classes.txt": f"{class_name}\n"}


@pytest.mark.parametrize("format", FORMATS)
def test_read_dataset_drops_and_clips_boxes_with_one_warning(tmp_path, format):
    boxes = [BOX, (5, 5, 5, 9), (7, 7, 7, 7), (30, 10, 20, 40), (110, 10, 120, 20), (90, 70, 110, 90)]
    write_files(tmp_path, make_annotation_files(format, boxes) | {"a.jpg": JPEG})
    with pytest.warns(DataWarning) as recorded_warnings:
        dataset = read_dataset(tmp_path)
    assert get_objects_by_image(dataset) == {"a.jpg": [("cat", *BOX), ("cat", 90, 70, 100, 80)]}
    assert len(dataset.problems) == 5
    (warning,) = recorded_warnings
    assert warning.filename == __file__
    for text in ("zero area, dropped (2)", "Inverted boxes, dropped (1)", "image, dropped (1)", "clipped (1)", "a.jpg"):
        assert text in str(warning.message)


@pytest.mark.parametrize("format", FORMATS)
def test_read_dataset_rejects_majority_of_inverted_boxes(tmp_path, format):
    boxes = [BOX, (50, 40, 20, 10), (60, 30, 10, 10)]
    write_files(tmp_path, make_annotation_files(format, boxes) | {"a.jpg": JPEG})
    with pytest.raises(InputError, match="x, y, w, h"):
        read_dataset(tmp_path)


def test_read_dataset_preserves_names_with_bom_and_crlf_in_ascii_locale(tmp_path):
    class_name = "café 고양이"
    image_name = "é고.jpg"
    for format in FORMATS:
        files = {unicodedata.normalize("NFD", image_name): JPEG}
        for name, text in make_annotation_files(format, [BOX], class_name=class_name, reference=image_name).items():
            files[name] = "\ufeff" + text.replace("\n", "\r\n")
        write_files(tmp_path / format, files)
    yaml_files = {"data.yaml": f"\ufeffnames:\r\n- {class_name}\r\n", "a.txt": f"0 {YOLO_ROW}", "a.jpg": JPEG}
    write_files(tmp_path / "yaml", yaml_files)

    script = (
        "import jaxdet, os\n"
        "datasets = map(jaxdet.read_dataset, os.listdir())\n"
        "print(ascii({(dataset.classes, len(dataset[0].boxes)) for dataset in datasets}))"
    )
    environment = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    result = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert result.stderr == ""
    assert result.stdout.strip() == ascii({((class_name,), 1)})


@pytest.mark.parametrize("format", ["voc", "coco"])
@pytest.mark.parametrize(
    "reference", ["C:\\Users\\x\\a b.jpg", "/home/x/images/A B.JPG", "https://example.org/a%20b.jpg?x=1", "a b"]
)
def test_read_dataset_resolves_foreign_path_only_if_name_is_unique(tmp_path, format, reference):
    annotations = write_files(tmp_path / "data", make_annotation_files(format, [BOX], reference=reference))
    images = write_files(tmp_path / "photos", {"one/a b.jpg": JPEG})
    assert read_dataset(annotations, images=images)[0].path == images / "one/a b.jpg"

    write_files(images, {"two/a b.jpg": JPEG})
    with pytest.raises(InputError, match=r"Ambiguous.*one.a b\.jpg or .*two.a b\.jpg"):
        read_dataset(annotations, images=images)


def test_read_dataset_resolves_repeated_name_by_relative_path(tmp_path):
    write_files(tmp_path, {"x.json": make_coco(["two/a.jpg"]), "images/one/a.jpg": JPEG, "images/two/a.jpg": JPEG})
    assert read_dataset(tmp_path)[0].path == tmp_path / "images/two/a.jpg"


@pytest.mark.parametrize("format", FORMATS)
def test_read_dataset_resolves_frame_names_repeated_across_sequences(tmp_path, format):
    names = [f"clip{index:02}/0001" for index in range(12)]
    files = {f"images/{name}.jpg": JPEG for name in names}
    if format == "voc":
        files |= {f"Annotations/{name}.xml": make_voc("0001.jpg", make_voc_object()) for name in names}
        files["ImageSets/Main/train.txt"] = "\n".join(names)
    elif format == "coco":
        files["annotations/train.json"] = make_coco([f"{name}.jpg" for name in names])
    else:
        files |= {f"labels/{name}.txt": f"0 {YOLO_ROW}" for name in names}
        files["classes.txt"] = "cat"
        files["train.txt"] = "\n".join(f"/elsewhere/images/{name}.jpg" for name in names)
    write_files(tmp_path, files)
    dataset = read_dataset(tmp_path, "train")
    assert [example.path for example in dataset] == [tmp_path / f"images/{name}.jpg" for name in names]


def test_read_dataset_lists_all_missing_images(tmp_path):
    missing_names = [f"missing{index}.jpg" for index in range(30)]
    write_files(tmp_path, {"x.json": make_coco(["a.jpg", *missing_names]), "a.jpg": JPEG})
    with pytest.raises(InputError, match=r"--images.*\(30\)") as error:
        read_dataset(tmp_path)
    assert all(name in str(error.value) for name in missing_names)


@pytest.mark.parametrize("format", ["voc", "coco"])
def test_read_dataset_rotates_boxes_if_declared_size_is_stored_size(tmp_path, format):
    files = make_annotation_files(format, [(4, 2, 14, 8)], size=(40, 20))
    write_files(tmp_path, files | {"a.jpg": encode_image((40, 20), orientation=6)})
    with pytest.warns(DataWarning, match=r"stored pixels.*a\.jpg"):
        (example,) = read_dataset(tmp_path)
    assert example.boxes.tolist() == [[12, 4, 18, 14]]
    assert example.size == (40, 20)


@pytest.mark.parametrize("format", ["voc", "coco"])
def test_read_dataset_preserves_boxes_if_declared_size_is_upright_size(tmp_path, format):
    files = make_annotation_files(format, [(4, 2, 14, 8)], size=(20, 40))
    write_files(tmp_path, files | {"a.jpg": encode_image((40, 20), orientation=6)})
    (example,) = read_dataset(tmp_path)
    assert example.boxes.tolist() == [[4, 2, 14, 8]]
    assert example.read_image().shape == (40, 20, 3)


def test_read_dataset_aligns_box_with_object_in_every_orientation(tmp_path):
    pixels = np.zeros((20, 40), np.uint8)
    pixels[2:8, 4:14] = 255
    names = []
    objects = []
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        name = f"{orientation}.png"
        Image.fromarray(pixels).save(tmp_path / name, exif=exif)
        names.append(name)
        objects.append((orientation, 1, (4, 2, 10, 6)))
    write_files(tmp_path, {"x.json": make_coco(names, objects, size=(40, 20))})
    with pytest.warns(DataWarning, match=r"stored pixels.*\(7\)"):
        dataset = read_dataset(tmp_path)
    for example in dataset:
        x1, y1, x2, y2 = example.boxes[0].astype(int)
        assert example.read_image()[y1:y2, x1:x2].sum() == 60 * 3 * 255


def test_read_dataset_warns_about_ambiguous_180_degree_rotation(tmp_path):
    write_files(tmp_path, make_annotation_files("voc", [BOX]) | {"a.jpg": encode_image(orientation=3)})
    with pytest.warns(DataWarning, match="assumed to be upright"):
        dataset = read_dataset(tmp_path)
    assert dataset[0].boxes.tolist() == [BOX]


def test_read_dataset_requires_format_for_mixed_directory(tmp_path):
    write_files(tmp_path, make_annotation_files("voc", [BOX], class_name="dog"))
    write_files(tmp_path, make_annotation_files("yolo", [BOX]) | {"a.jpg": JPEG})
    with pytest.raises(InputError, match=r"several formats: voc in .* yolo in"):
        read_dataset(tmp_path)
    assert read_dataset(tmp_path, format="voc").classes == ("dog",)
    assert read_dataset(tmp_path, format="yolo").classes == ("cat",)


@pytest.mark.parametrize(
    ("path", "options", "message"),
    [
        ("missing", {}, "missing: no such file"),
        ("", {}, "contains no annotations"),
        ("a.zip", {}, "unpack"),
        ("", {"images": "missing"}, "no such image directory"),
        ("", {"format": "kitti"}, "choose from voc, coco, yolo"),
    ],
)
def test_read_dataset_rejects_invalid_arguments(tmp_path, path, options, message):
    write_files(tmp_path, {"a.jpg": JPEG, "a.zip": b"PK", "notes.txt": "To label", "settings.json": {"images": 1}})
    with pytest.raises(InputError, match=message):
        read_dataset(tmp_path / path, **options)


def test_read_dataset_follows_symlinks_without_cycling(tmp_path):
    write_files(tmp_path, {"data/x.json": make_coco(), "store/a.jpg": JPEG})
    (tmp_path / "data/images").symlink_to(tmp_path / "store")
    (tmp_path / "data/loop").symlink_to(tmp_path / "data")
    assert [example.path for example in read_dataset(tmp_path / "data")] == [tmp_path / "data/images/a.jpg"]
