import json

import pytest

import jaxdet
from jaxdet import DataWarning, Detections, InputError
from jaxdet.evaluation import coco_results, evaluate_detections
from tests.support.evaluation_inputs import ListDataset, make_example

FORMATS = ["coco", "voc", "yolo"]
CLASSES = ["cat", "dog", "eel"]
FILE_NAMES = ("000012.jpg", "val/a.v2.JPG", "2007_000027.jpg")
IMAGE_IDS = (5, 0, 20180000001)
CATEGORY_IDS = (1, 13, 90)


def make_dataset(dataset_format, names=FILE_NAMES, image_ids=IMAGE_IDS, classes=CLASSES):
    """Returns three images, of which image `i` has one object of class `i`. Only COCO datasets have ids."""
    is_coco = dataset_format == "coco"
    dataset = ListDataset(classes=classes)
    for label, (name, image_id) in enumerate(zip(names, image_ids, strict=True)):
        dataset.append(
            make_example([10, 10, 30, 30], labels=[label], name=name, image_id=image_id if is_coco else None)
        )
    dataset.format = dataset_format
    dataset.category_ids = CATEGORY_IDS if is_coco else None
    return dataset


def make_rows(images=(12, "a.v2", "2007_000027"), categories=CLASSES, **columns):
    """Returns COCO results that detect the objects of `make_dataset`. `columns` give further values for each row."""
    rows = []
    for index, (image_id, category_id) in enumerate(zip(images, categories, strict=False)):
        row = {"image_id": image_id, "category_id": category_id, "bbox": [10, 10, 20, 20], "score": 0.9}
        rows.append(row | {key: values[index] for key, values in columns.items()})
    return rows


@pytest.fixture
def evaluate_file(tmp_path):
    """A function that writes bytes or a JSON value to results.json, and returns the AP of each class."""

    def write_and_evaluate(content, dataset, **options):
        path = tmp_path / "results.json"
        path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
        return list(evaluate_detections(path, dataset, **options).per_class.values())

    return write_and_evaluate


@pytest.mark.parametrize(
    ("dataset_format", "rows"),
    [
        ("coco", make_rows(IMAGE_IDS, CATEGORY_IDS)),
        ("coco", make_rows(map(str, IMAGE_IDS), map(str, CATEGORY_IDS))),
        ("coco", make_rows(map(float, IMAGE_IDS), map(float, CATEGORY_IDS))),
        ("coco", make_rows(IMAGE_IDS, (1, "13", 90), score=["0.9", 1, 0], segmentation=[[], {"counts": "x"}, None])),
        ("coco", make_rows()),
        ("coco", make_rows(IMAGE_IDS, CATEGORY_IDS, category_name=[None, "dog", "eel"])),
        ("coco", make_rows(IMAGE_IDS, (13, 90, 1), category_name=CLASSES)),
        ("voc", make_rows()),
        ("voc", make_rows(["000012", "a.v2.JPG", 2007000027])),
        ("voc", make_rows(["12", "C:\\data\\val\\a.v2.JPG", "/data/2007_000027.jpg"])),
        ("voc", make_rows(categories=(7, 3, 0), category_name=CLASSES)),
        ("yolo", make_rows(categories=(0, 1, 2))),
    ],
)
def test_read_results_resolves_image_and_category_ids(evaluate_file, dataset_format, rows):
    assert evaluate_file(rows, make_dataset(dataset_format)) == [1, 1, 1]


@pytest.mark.parametrize("dataset_format", FORMATS)
def test_read_results_resolves_coco_document_by_names(evaluate_file, dataset_format):
    image_ids = (0, 5, 6)
    category_ids = (90, 1, 13)
    document = {
        "images": [{"id": id_, "file_name": name} for id_, name in zip(image_ids, FILE_NAMES, strict=True)],
        "categories": [{"id": id_, "name": name} for id_, name in zip(category_ids, CLASSES, strict=True)],
        "annotations": make_rows(image_ids, category_ids),
    }
    assert evaluate_file(document, make_dataset(dataset_format)) == [1, 1, 1]


@pytest.mark.parametrize("dataset_format", FORMATS)
def test_read_results_accepts_output_of_coco_results(evaluate_file, dataset_format):
    dataset = make_dataset(dataset_format)
    detections = [Detections([[10, 10, 30, 30]], [0.5], [label]) for label in range(3)]
    assert evaluate_file(coco_results(detections, dataset), dataset) == [1, 1, 1]


@pytest.mark.parametrize("dataset_format", FORMATS)
def test_read_results_accepts_empty_list(evaluate_file, dataset_format):
    assert evaluate_file([], make_dataset(dataset_format)) == [0, 0, 0]


@pytest.mark.parametrize("dataset_format", FORMATS)
def test_read_results_accepts_and_validates_detect_command_output(evaluate_file, dataset_format):
    dataset = make_dataset(dataset_format, names=["one/a.jpg", "two/a.jpg", "caf\xe9.JPG"])
    paths = ["/data/one/a.jpg", "C:\\data\\two\\a.jpg", "photos/cafe\u0301.jpg"]
    rows = [
        {"image": path, "label": label, "score": 0.9, "box": [10, 10, 30, 30]}
        for path, label in zip(paths, CLASSES, strict=True)
    ]
    assert evaluate_file(rows, dataset) == [1, 1, 1]
    with pytest.raises(InputError, match=r"missing required field `score` - at `\$\[3\]`"):
        evaluate_file([*rows, {"image": "a", "label": "cat", "box": [1, 1, 2, 2]}], dataset)


@pytest.mark.parametrize("overrides", [{"bbox": [1, 1, 1e308, 1e308]}, {"bbox": [1, 1, "inf", 2]}, {"score": "nan"}])
def test_read_results_names_row_with_value_out_of_range(evaluate_file, overrides):
    rows = make_rows()
    with pytest.raises(InputError, match=r"results\.json: .* not finite.* at index 3"):
        evaluate_file([*rows, rows[0] | overrides], make_dataset("voc"))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_read_results_accepts_byte_order_mark_and_crlf(evaluate_file, encoding):
    text = json.dumps(make_rows(), indent=2).replace("\n", "\r\n")
    assert evaluate_file(text.encode(encoding), make_dataset("voc")) == [1, 1, 1]


def test_read_results_accepts_ids_of_zero(tmp_path, evaluate_file):
    document = {
        "images": [{"id": 0, "file_name": "a.jpg", "width": 50, "height": 50}],
        "categories": [{"id": 0, "name": "cat"}],
        "annotations": [{"id": 0, "image_id": 0, "category_id": 0, "bbox": [10, 10, 20, 20]}],
    }
    (tmp_path / "annotations.json").write_text(json.dumps(document))
    dataset = jaxdet.read_dataset(tmp_path / "annotations.json", require_images=False)
    assert evaluate_file(make_rows([0], [0]), dataset) == [1]


@pytest.mark.parametrize(
    ("dataset_format", "image_ids", "message"),
    [
        ("coco", (777, 0, 888), r"results\.json: 2 of 3 image ids are not in the dataset: 777, 888\."),
        ("voc", (0, 12, "b"), r"not in the dataset: 0, 'b'\. .* names such as '000012\.jpg'"),
    ],
)
def test_read_results_lists_unknown_image_ids(evaluate_file, dataset_format, image_ids, message):
    with pytest.raises(InputError, match=message):
        evaluate_file(make_rows(image_ids), make_dataset(dataset_format))


def test_read_results_rejects_mixture_of_image_ids_and_names(evaluate_file):
    with pytest.raises(InputError, match=r"not in the dataset: 12\."):
        evaluate_file(make_rows((12, 0)), make_dataset("coco"))


def test_read_results_requires_directory_for_ambiguous_file_name(evaluate_file):
    dataset = make_dataset("yolo", names=["train/a.jpg", "val/a.jpg", "b.jpg"])
    with pytest.raises(InputError, match=r"'a' matches several images: train/a\.jpg, val/a\.jpg"):
        evaluate_file(make_rows(["a"]), dataset)
    assert evaluate_file(make_rows(["train/a.jpg", "val/a.jpg", "b"]), dataset) == [1, 1, 1]


def test_read_results_rejects_image_id_that_dataset_repeats(evaluate_file):
    with pytest.raises(InputError, match="5 matches several images"):
        evaluate_file(make_rows([5]), make_dataset("coco", image_ids=(5, 5, 6)))


@pytest.mark.parametrize("categories", [("2", "1", "0"), (2, 1, 0)])
def test_read_results_treats_numeric_voc_class_names_as_names(evaluate_file, categories):
    assert evaluate_file(make_rows(categories=categories), make_dataset("voc", classes=["2", "1", "0"])) == [1, 1, 1]


def test_read_results_uses_category_ids_if_no_name_matches(evaluate_file):
    rows = make_rows(IMAGE_IDS, CATEGORY_IDS, category_name=["chat", "chien", "anguille"])
    with pytest.warns(DataWarning, match="'chat'.*matched by id"):
        assert evaluate_file(rows, make_dataset("coco")) == [1, 1, 1]


def test_read_results_distinguishes_categories_with_same_name(evaluate_file):
    rows = make_rows(IMAGE_IDS, CATEGORY_IDS, category_name=["cat", "cat", "eel"])
    assert evaluate_file(rows, make_dataset("coco", classes=["cat", "cat (13)", "eel"])) == [1, 1, 1]


def test_read_results_normalizes_unicode_and_whitespace_in_names(evaluate_file):
    dataset = make_dataset(
        "voc", names=["e\u0301te\u0301.jpg", "b.jpg", "c.jpg"], classes=["caf\xe9", "고양이", "eel "]
    )
    rows = make_rows(["\xe9t\xe9", "b", "c"], ["cafe\u0301", " 고양이", "eel"])
    assert evaluate_file(rows, dataset) == [1, 1, 1]


@pytest.mark.parametrize(("dataset_format", "first_id"), [("voc", 0), ("voc", 1), ("yolo", 1)])
def test_read_results_warns_about_inferred_first_category(evaluate_file, dataset_format, first_id):
    rows = make_rows(categories=range(first_id, first_id + 3))
    with pytest.warns(DataWarning, match=f"{first_id} = cat, {first_id + 1} = dog"):
        assert evaluate_file(rows, make_dataset(dataset_format)) == [1, 1, 1]
    assert evaluate_file(rows, make_dataset(dataset_format), first_category=first_id) == [1, 1, 1]


def test_read_results_requires_first_category_for_ambiguous_voc_ids(evaluate_file):
    rows = make_rows(categories=(1, 2))
    with pytest.raises(InputError, match=r"from 0 or from 1 .*--first-category"):
        evaluate_file(rows, make_dataset("voc"))
    assert evaluate_file(rows, make_dataset("voc"), first_category=1) == [1, 1, 0]


def test_read_results_counts_ambiguous_yolo_ids_from_zero(evaluate_file):
    assert evaluate_file(make_rows(("a.v2", "2007_000027"), (1, 2)), make_dataset("yolo")) == [0, 1, 1]


def test_read_results_rejects_category_ids_beyond_class_count(evaluate_file):
    with pytest.raises(InputError, match="from 1 to 90 do not fit the dataset's 3 classes"):
        evaluate_file(make_rows(categories=CATEGORY_IDS), make_dataset("yolo"))


@pytest.mark.parametrize("first_id", [0, 1])
def test_read_results_requires_first_category_for_labels_as_coco_ids(evaluate_file, first_id):
    rows = make_rows(IMAGE_IDS, range(first_id, first_id + 3))
    with pytest.raises(InputError, match=f"--first-category {first_id}"):
        evaluate_file(rows, make_dataset("coco"))
    assert evaluate_file(rows, make_dataset("coco"), first_category=first_id) == [1, 1, 1]


def test_read_results_excludes_unknown_category_with_warning(evaluate_file):
    with pytest.warns(DataWarning, match="excluded.*category id 44"):
        assert evaluate_file(make_rows(IMAGE_IDS, (1, 13, 44)), make_dataset("coco")) == [1, 1, 0]


def test_read_results_warns_about_boxes_in_corner_format(evaluate_file):
    dataset = make_dataset("voc")
    dataset[0].boxes = [[100, 100, 130, 130]]
    with pytest.warns(DataWarning, match=r"\[x1, y1, x2, y2\]"):
        evaluate_file(make_rows(bbox=[[100, 100, 130, 130]] * 3) * 7, dataset)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "results.json"),
        (json.dumps(make_rows()).encode()[:-9], "truncated"),
        (b"[" * 100_000, "results.json"),
        ([{"image_id": 12, "category_id": "cat", "bbox": [1, 1, 2, 2]}], r"`score`.*\[0\]"),
        (make_rows(bbox=[[1, 1, 2, 2], [1, 1, 2], []]), r"length 4.*\[1\]\.bbox"),
        (make_rows(score=[1, 1, None]), r"\[2\]\.score"),
        (make_rows(score=[1, 1, "nan"]), r"not finite, in 2007_000027\.jpg"),
        ({"results": make_rows()}, "annotations"),
        (make_rows(categories=["ant"]), "'ant'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_read_results_rejects_invalid_file(evaluate_file, content, message):
    with pytest.raises(InputError, match=message):
        evaluate_file(content, make_dataset("voc"))


def test_read_results_preserves_row_indices_across_chunks(evaluate_file):
    rows = make_rows()[:2] * 2500 + make_rows()[2:]
    assert evaluate_file(rows, make_dataset("voc"), protocol="voc12") == [1, 1, 1]
    rows[-1]["bbox"] = None
    with pytest.raises(InputError, match=r"\$\[5000\]\.bbox"):
        evaluate_file(rows, make_dataset("voc"))


def test_read_results_counts_ambiguous_yolo_ids_from_one_if_only_that_matches(evaluate_file):
    with pytest.warns(DataWarning, match="are read from 1.*--first-category 1"):
        assert evaluate_file(make_rows(categories=(1, 2)), make_dataset("yolo")) == [1, 1, 0]
    assert evaluate_file(make_rows(categories=(1, 2)), make_dataset("yolo"), first_category=0) == [0, 0, 0]


@pytest.mark.parametrize(
    ("category_ids", "image_ids", "first_id"), [((0, 1, 2), (5, 0), 1), ((1, 2, 3), IMAGE_IDS[1:], 0)]
)
def test_read_results_warns_if_coco_ids_appear_shifted(evaluate_file, category_ids, image_ids, first_id):
    dataset = make_dataset("coco")
    dataset.category_ids = category_ids
    with pytest.warns(DataWarning, match=f"--first-category {first_id}"):
        assert evaluate_file(make_rows(image_ids, (1, 2)), dataset) == [0, 0, 0]
