import json

import numpy as np
import pytest

from jaxdet import DataWarning, InputError, read_dataset
from jaxdet.data import list_splits
from tests.support.dataset_files import BOX, JPEG, encode_image, get_objects_by_image, make_coco, write_files

XYWH = (10, 20, 40, 40)


def read_coco_file(directory, content):
    write_files(directory, {"a.json": content, "a.jpg": JPEG})
    return read_dataset(directory / "a.json")


def make_roboflow_coco(objects, names=("pets", "cat", "dog")):
    """Returns COCO content in which category 0 is the supercategory of the others."""
    content = make_coco(objects=objects, categories=dict(enumerate(names)))
    for category in content["categories"]:
        category["supercategory"] = names[0] if category["id"] else "none"
    return content


@pytest.mark.parametrize("parent_name", ["pets", "cat"])
def test_coco_omits_roboflow_parent_category(tmp_path, parent_name):
    dataset = read_coco_file(tmp_path, make_roboflow_coco([(1, 2, XYWH)], (parent_name, "cat", "dog")))
    assert dataset.classes == ("cat", "dog")
    assert dataset.category_ids == (1, 2)
    assert dataset[0].labels.tolist() == [1]


def test_coco_keeps_parent_category_with_boxes_in_another_split(tmp_path):
    files = {
        "train.json": make_roboflow_coco([(1, 0, XYWH)]),
        "val.json": make_roboflow_coco([(1, 1, XYWH)]),
        "a.jpg": JPEG,
    }
    write_files(tmp_path, files)
    assert read_dataset(tmp_path, "val").classes == ("pets", "cat", "dog")


@pytest.mark.parametrize(
    "categories", [{1: "a", 13: "b", 90: "c"}, {0: "a", 1: "b", 2: "c"}, {90: "c", 1: "a", 13: "b"}]
)
def test_coco_orders_classes_by_category_id(tmp_path, categories):
    content = make_coco(objects=[(1, max(categories), XYWH)], categories=categories)
    dataset = read_coco_file(tmp_path, content)
    assert dataset.classes == ("a", "b", "c")
    assert dataset.category_ids == tuple(sorted(categories))
    assert dataset[0].labels.tolist() == [2]


def test_coco_orders_negative_category_ids_first(tmp_path):
    write_files(tmp_path, {"a.jpg": JPEG, "x.json": make_coco(categories={10: "d", -1: "b", 1: "c", -20: "a"})})
    assert read_dataset(tmp_path).classes == ("a", "b", "c", "d")


def test_coco_joins_classes_by_name_and_keeps_category_ids_per_split(tmp_path):
    files = {
        "train/_annotations.coco.json": make_coco(categories={1: "cat", 2: "dog"}),
        "train/a.jpg": JPEG,
        "valid/_annotations.coco.json": make_coco(categories={1: "dog", 2: "cat"}),
        "valid/a.jpg": JPEG,
    }
    write_files(tmp_path, files)
    dataset = read_dataset(tmp_path)
    validation = read_dataset(tmp_path, "val")
    assert dataset.classes == validation.classes == ("cat", "dog")
    assert [example.path.parent.name for example in dataset] == ["train", "valid"]
    assert [example.labels.tolist() for example in dataset] == [[0], [1]]
    assert dataset.category_ids == (1, 2)
    assert validation.category_ids == (2, 1)


@pytest.mark.parametrize(
    ("annotation_template", "image_template"),
    [("annotations/instances_{}2017.json", "{}2017/a.jpg"), ("annotations/instances_{}.json", "images/{}/a.jpg")],
    ids=["official", "cvat"],
)
@pytest.mark.parametrize("validation_name", ["val", "Validation"])
def test_coco_reads_standard_layouts(tmp_path, annotation_template, image_template, validation_name):
    for split in ("train", validation_name):
        write_files(tmp_path, {annotation_template.format(split): make_coco(), image_template.format(split): JPEG})
    write_files(tmp_path, {"annotations/captions_val2017.json": {"images": [], "annotations": [{"caption": "A cat"}]}})
    assert list_splits(tmp_path) == ("train", "val")
    validation_file = tmp_path / annotation_template.format(validation_name)
    for dataset in (read_dataset(tmp_path, "val"), read_dataset(validation_file)):
        assert [example.path for example in dataset] == [tmp_path / image_template.format(validation_name)]


def test_coco_reads_custom_cvat_subset_names(tmp_path):
    for name in ("day", "night"):
        write_files(tmp_path, {f"annotations/instances_{name}.json": make_coco(), f"images/{name}/a.jpg": JPEG})
    assert read_dataset(tmp_path, "night")[0].path == tmp_path / "images/night/a.jpg"


def test_coco_reads_label_studio_export(tmp_path):
    """Label Studio writes quoted ids, null sizes, server paths, and the stored size of an EXIF-rotated image."""
    names = ["../../data/media/upload/1/ab-a.jpg", "images\\b.jpg"]
    content = make_coco(names, [(1, 5, (2, 4, 10, 30))], {"5": "cat"}, size=(40, 20))
    content["images"][1] |= {"width": None, "height": None}
    content["info"] = {"contributor": "Label Studio"}
    files = {"result.json": content, "images/ab-a.jpg": encode_image((40, 20), orientation=6), "images/b.jpg": JPEG}
    write_files(tmp_path, files)
    assert get_objects_by_image(read_dataset(tmp_path)) == {"ab-a.jpg": [("cat", 2, 4, 12, 34)], "b.jpg": []}


def test_coco_merges_images_of_overlapping_splits(tmp_path):
    files = {"train.json": make_coco(), "trainval.json": make_coco(["a.jpg", "b.jpg"]), "a.jpg": JPEG, "b.jpg": JPEG}
    write_files(tmp_path, files)
    assert read_dataset(tmp_path).splits == {"train": (0,), "trainval": (0, 1)}


def test_coco_accepts_repeated_annotation_ids_and_missing_optional_fields(tmp_path):
    objects = [(1, 1, XYWH), (1, 1, (1, 1, 2, 3), {"iscrowd": True, "area": 2.5})]
    (example,) = read_coco_file(tmp_path, make_coco(objects=objects))
    assert example.area.tolist() == [1600, 2.5]
    assert example.crowd.tolist() == [False, True]


@pytest.mark.parametrize("image_id", [20180000001, 2**70, "frame-7", "007"])
def test_coco_without_images_preserves_file_values(tmp_path, image_id):
    xywh = [-0.1, 20.123456789, 400.7, 0.3]
    content = make_coco(objects=[(image_id, 1, xywh)])
    content["images"][0]["id"] = image_id
    write_files(tmp_path, {"a.json": content})
    (example,) = read_dataset(tmp_path, require_images=False)
    assert example.image_id == image_id
    assert example.path is None
    assert example.size == (80, 100)
    assert example.xywh.tolist() == [xywh]
    with pytest.raises(InputError, match=r"a\.jpg: .*without this image"):
        example.read_image()


def test_coco_encloses_rotated_boxes_and_polygons_and_drops_masks(tmp_path):
    objects = [
        (1, 1, (30, 30, 40, 20), {"attributes": {"occluded": False, "rotation": 270.0}}),
        (1, 1, (), {"segmentation": [[10, 20, 50, 30, 20, 60]]}),
        (1, 1, (), {"segmentation": {"counts": "abc", "size": [80, 100]}}),
    ]
    with pytest.warns(DataWarning, match=r"without a box, dropped \(1\): .*annotations\[2\].*Rotated"):
        (example,) = read_coco_file(tmp_path, make_coco(objects=objects))
    np.testing.assert_allclose(example.boxes, [[40, 20, 60, 60], BOX], atol=1e-4)


def test_coco_warns_about_unnamed_category(tmp_path):
    with pytest.warns(DataWarning, match="without a name"):
        dataset = read_coco_file(tmp_path, make_coco(categories={1: None}))
    assert dataset.classes == ("1",)


def test_coco_disambiguates_repeated_category_names(tmp_path):
    with pytest.warns(DataWarning, match="'crane' has ids 1 and 2"):
        dataset = read_coco_file(tmp_path, make_coco(categories={1: "crane", 2: "crane"}))
    assert dataset.classes == ("crane", "crane (2)")


def test_coco_warns_about_normalized_boxes(tmp_path):
    write_files(tmp_path, {"a.jpg": JPEG, "x.json": make_coco(objects=[(1, 1, (0.1, 0.2, 0.5, 0.8))])})
    with pytest.warns(DataWarning, match=r"fractions of the image.*x\.json"):
        read_dataset(tmp_path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (make_coco() | {"images": [{"id": 1, "file_name": "a.jpg"}] * 2}, r"a\.json: 2 images have the id 1"),
        (make_coco() | {"categories": [{"id": 1, "name": "a"}, {"id": 1, "name": "b"}]}, "1 is both 'a' and 'b'"),
        (make_coco(objects=[(9, 1, XYWH)]), r"annotations\[0\]: image_id 9"),
        (make_coco(objects=[(1, 9, XYWH)]), r"annotations\[0\]: category_id 9"),
        (make_coco(objects=[(1, 1, (1, 2, 3))]), "bbox has 3 values"),
        (make_coco(objects=[(1, 1, (1, 2, 3, None))]), r"annotations\[0\]\.bbox\[3\]"),
        (make_coco(objects=[(1, 1, (1, 2, 3, "nan"))]), "not finite"),
        (make_coco(objects=[(1, 1, (1, 2, 3, 1e300))]), "past any image"),
        (make_coco(objects=[(1, 1, (1, 2, 3, float("nan")))]), r"a\.json, line 1: .*NaN"),
        (json.dumps(make_coco())[:-30], "incomplete"),
        ([{"image_id": 1, "score": 0.5}], "detector's results"),
        ({"shapes": []}, "missing required field `images`"),
    ],
)
def test_coco_errors_name_file_and_position(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read_coco_file(tmp_path, content)


@pytest.mark.parametrize(
    "box_and_fields", [((1e308, 1, 1e308, 1),), (("inf", 1, "-inf", 1),), ((1, 1, 9, 9), {"area": "inf"})]
)
def test_coco_rejects_overflowing_numbers(tmp_path, box_and_fields):
    write_files(tmp_path, {"a.json": make_coco(objects=[(1, 1, *box_and_fields)]), "a.jpg": JPEG})
    with pytest.raises(InputError, match=r"not finite.*annotations\[0\]"):
        read_dataset(tmp_path)


@pytest.mark.parametrize("text", [json.dumps(make_coco())[:60], "", "// Exported\n" + json.dumps(make_coco())])
def test_coco_reports_corrupt_split_file(tmp_path, text):
    write_files(tmp_path, {"train.json": make_coco(), "val.json": text, "a.jpg": JPEG})
    with pytest.raises(InputError, match=r"val\.json.*(incomplete|empty|malformed)"):
        read_dataset(tmp_path)
