"""Tests on public datasets that are not part of the repository."""

import imagecodecs
import numpy as np
import pytest

from jaxdet import DataWarning, read_dataset, read_image


def read_voc100_objects(shared_data, export):
    """Returns the `(image name, class name)` pairs and the boxes of an export, in a format-independent order."""
    dataset = read_dataset(shared_data / "voc100/gts" / export, images=shared_data / "voc100/images")
    objects = []
    for example in dataset:
        for label, box in zip(example.labels, example.boxes, strict=True):
            identity = (example.path.name, dataset.classes[label])
            bottom_right = np.rint(box[2:]).tolist()  # Unlike the top left corner, equal in all formats.
            objects.append((identity, bottom_right, box.tolist()))
    identities, _, boxes = zip(*sorted(objects), strict=True)
    return identities, boxes


def test_read_image_applies_exif_orientation(shared_data):
    expected = read_image(shared_data / "exif/Landscape_1.jpg")[::8, ::8].astype(int)
    for orientation in range(9):
        pixels = read_image(shared_data / f"exif/Landscape_{orientation}.jpg")
        assert pixels.shape == (1200, 1800, 3)
        assert np.abs(pixels[::8, ::8] - expected).mean() < 5


def test_read_image_matches_libpng_on_pngsuite(shared_data, caplog):
    paths = sorted((shared_data / "pngsuite/png").glob("*.png"))
    assert len(paths) == 161
    images = [read_image(path) for path in paths]
    assert caplog.text == ""
    for path, pixels in zip(paths, images, strict=True):
        decoded = np.atleast_3d(imagecodecs.png_decode(path.read_bytes()))
        expected = decoded.astype(float)
        if decoded.shape[-1] in (2, 4):
            white = np.iinfo(decoded.dtype).max
            alpha = decoded[..., -1:] / white
            expected = decoded[..., :-1] * alpha + white * (1.0 - alpha)
        assert pixels.dtype == decoded.dtype
        assert pixels.shape[-1] == 3
        assert np.abs(pixels - expected).max() <= 0.501, path.name


@pytest.mark.parametrize("export", ["coco_format_v1", "coco_format_v2", "yolo_format"])
def test_read_dataset_agrees_across_export_formats(shared_data, export):
    expected_identities, expected_boxes = read_voc100_objects(shared_data, "pascalvoc_format")
    identities, boxes = read_voc100_objects(shared_data, export)
    assert len(identities) == 273
    assert identities == expected_identities
    np.testing.assert_allclose(boxes, expected_boxes, atol=1.001)


def test_read_dataset_reads_bccd(shared_data):
    with pytest.warns(DataWarning, match=r"zero area, dropped \(2\).*00338.*00343"):
        dataset = read_dataset(shared_data / "bccd")
    split_sizes = {name: len(indices) for name, indices in dataset.splits.items()}
    assert split_sizes == {"train": 205, "val": 87, "test": 72, "trainval": 292}
    assert sum(len(example.boxes) for example in dataset) == 4886
    assert dataset.classes == ("Platelets", "RBC", "WBC")


def test_read_dataset_reads_tiny_coco(shared_data):
    dataset = read_dataset(shared_data / "tiny_coco")
    crowd = np.concatenate([example.crowd for example in dataset])
    assert len(dataset) == 16
    assert len(crowd) == 197
    assert crowd.sum() == 1
    assert len(dataset.classes) == 80
    assert dataset.category_ids[-1] == 90
