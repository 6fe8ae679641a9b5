import numpy as np
import pytest

from jaxdet import DataWarning, read_dataset
from tests.support.dataset_files import encode_image, write_files

BOX_ROW = "0 0.5 0.5 0.2 0.4"
BOX = [40, 30, 60, 70]
IMAGE = encode_image((100, 100))


def read_boxes(directory, rows, config=None):
    names_file = {"classes.txt": "cat"} if config is None else {"data.yaml": f"names: [cat]\n{config}"}
    write_files(directory, names_file | {"a.txt": "\n".join(rows), "a.jpg": IMAGE})
    return np.round(read_dataset(directory)[0].boxes, 2).tolist()


@pytest.mark.parametrize(
    "suffixes",
    [
        ["0.5 0.35 2"],
        ["0.5 0.35 2 0 0 0", "0.5 0.35 1 0 0 0"],
        ["0.5 0.35 2 0.45 0.6 1 0.93"],
        ["0.5 0.35 2 0.45 0.6 1 0.93 7"],
        ["0.93 17"],
        ["0.93 1", "0.8 2"],
    ],
)
@pytest.mark.parametrize("config", [None, ""])
def test_yolo_recognizes_visibility_flags_and_track_ids(tmp_path, suffixes, config):
    assert read_boxes(tmp_path, [f"{BOX_ROW} {suffix}" for suffix in suffixes], config) == [BOX] * len(suffixes)


@pytest.mark.parametrize("suffix", ["0.93 1", "0.5 0.35 1", "0.5 0.35 0.45 0.6", "0.5 0.35 0.98 0.45 0.6 0.07"])
def test_yolo_reports_box_rows_that_may_be_polygons(tmp_path, suffix):
    with pytest.warns(DataWarning, match=r"read as a box with .*\(1\): .*a\.txt"):
        assert read_boxes(tmp_path, [f"{BOX_ROW} {suffix}"]) == [BOX]


def test_yolo_reports_keypoints_that_config_does_not_declare(tmp_path):
    with pytest.warns(DataWarning, match=r"set kpt_shape.*a\.txt"):
        assert read_boxes(tmp_path, [f"{BOX_ROW} 0.5 0.35"], config="") == [[20, 35, 50, 50]]


def test_yolo_ignores_score_and_track_id_after_declared_keypoints(tmp_path):
    assert read_boxes(tmp_path, [f"{BOX_ROW} 0.5 0.35 0.93 1"], config="kpt_shape: [1, 2]") == [BOX]


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        (["0 0.4 0.3 0.6 0.3 0.6 0.7 0.4 0.7"], [BOX]),
        (["0 0.4 0.4 0.5 0.4 0.5 0.5 0.4 0.5"], [[40, 40, 50, 50]]),
        (["0 0 0 1 0 1 1 0 1"], [[0, 0, 100, 100]]),
        (["0 0.4 0.3 0.6 0.3 0.6 0.7 0.9 1", "0 0.4 0.3 0.6 0.3 0.6 0.7 0.4 0.7 0.9 2"], [BOX, BOX]),
    ],
)
def test_yolo_reads_polygons_without_warning(tmp_path, rows, expected):
    assert read_boxes(tmp_path, rows) == expected


def test_yolo_reports_possible_track_id_among_polygons(tmp_path):
    with pytest.warns(DataWarning, match=r"read as triangles.*a\.txt"):
        read_boxes(tmp_path, [f"{BOX_ROW} 0.93 1", "0 0.4 0.3 0.6 0.3 0.6 0.7 0.4 0.7"])


@pytest.mark.parametrize("track_ids", [(1, 1), (0, 1), (1, None)])
def test_yolo_reports_polygons_with_track_ids_below_two(tmp_path, track_ids):
    polygons = ["0 0.4 0.3 0.6 0.3 0.6 0.7 0.9", "0 0.4 0.3 0.6 0.3 0.6 0.7 0.4 0.7 0.8"]
    rows = [row if track_id is None else f"{row} {track_id}" for row, track_id in zip(polygons, track_ids, strict=True)]
    with pytest.warns(DataWarning, match=r"a score and a track id.*a\.txt"):
        assert read_boxes(tmp_path, rows) == [BOX, BOX]


def test_yolo_reads_polygons_that_end_on_image_edge_without_warning(tmp_path):
    rows = ["0 0.4 0.5 0.6 0.5 0.9 1 0.1 1", "0 0.3 1 0.4 0.6 0.5 0.5 0.6 0.6 0.7 1"]
    assert read_boxes(tmp_path, rows) == [[10, 50, 90, 100], [30, 50, 70, 100]]


@pytest.mark.parametrize("keypoints", ["0.5 0.35", "0.4 0.35 0.6 0.35", "0.4 0.3 0.6 0.3 0.5 0.45 0.42 0.65 0.58 0.65"])
def test_yolo_reports_undeclared_keypoints_in_large_centered_box(tmp_path, keypoints):
    with pytest.warns(DataWarning, match=r"set kpt_shape.*a\.txt"):
        read_boxes(tmp_path, [f"0 0.5 0.5 0.6 0.7 {keypoints}"])


def test_yolo_reads_small_centered_concave_polygon_without_warning(tmp_path):
    row = "0 0.4 0.4 0.5 0.4 0.5 0.45 0.45 0.45 0.45 0.5 0.4 0.5 0.4 0.4"
    assert read_boxes(tmp_path, [row]) == [[40, 40, 50, 50]]
