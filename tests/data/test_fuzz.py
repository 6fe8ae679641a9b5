"""Fuzzes the annotation and image readers."""

import json
import zlib

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image

import jaxdet
from jaxdet.images.decoding import read_header
from tests.support.dataset_files import JPEG, YOLO_ROW, encode_image, make_coco, make_voc, make_voc_object, write_files
from tests.support.fuzzing import fuzz_reader, mutate_bytes, mutate_text

IMAGES = {"images/a.jpg": JPEG, "images/b.jpg": encode_image((80, 100), orientation=6)}
VOC_ROTATION = "<attributes><attribute><name>rotation</name><value>30</value></attribute></attributes>"
VOC_POLYGON = "<object><name>dog</name><polygon><x1>1</x1><y1>2</y1><x2>30</x2><y2>40</y2></polygon></object>"
VOC_FILES = {
    "Annotations/a.xml": make_voc("a.jpg", make_voc_object(extra=VOC_ROTATION), VOC_POLYGON).replace("><", ">\n<"),
    "Annotations/b.xml": make_voc("b.jpg", make_voc_object(), size=(80, 100)),
    "ImageSets/Main/train.txt": "a\nimages/b.jpg 1\n",
    "labelmap.txt": "# label:color_rgb:parts:actions\nbackground:0,0,0::\ncat:1,2,3::\n",
}
COCO_OBJECTS = [
    (1, 1, (10, 20, 40, 40), {"area": 9.5, "iscrowd": 0, "attributes": {"rotation": 30}}),
    (2, 2, (1, 2, 30, 40)),
    (2, 2, (), {"segmentation": [[1, 2, 30, 4, 5, 60]]}),
]
COCO_CONTENT = make_coco(["a.jpg", "b.jpg"], COCO_OBJECTS, {1: "cat", 2: "dog"}, size=(80, 100))
YOLO_FILES = {
    "labels/a.txt": f"0 {YOLO_ROW}\n1 0.1 0.1 0.5 0.2 0.3 0.6\n1 {YOLO_ROW} 0.9\n",
    "classes.txt": "cat\ndog\n",
    "notes.json": json.dumps({"categories": [{"id": 0, "name": "cat"}, {"id": 1, "name": "dog"}]}),
    "train.txt": "./images/a.jpg\nimages/b.jpg\n",
}
YOLO_CONFIG = "path: .\ntrain: [train.txt]\nval: images\nnc: 2\nkpt_shape: [5, 3]\nnames:\n  0: cat\n  1: dog\n"
DATASET_BY_MUTATED_FILE = {
    "Annotations/a.xml": VOC_FILES,
    "ImageSets/Main/train.txt": VOC_FILES,
    "labelmap.txt": VOC_FILES,
    "train.json": {"train.json": json.dumps(COCO_CONTENT, indent=1)},
    **dict.fromkeys(YOLO_FILES, YOLO_FILES),
    "data.yaml": YOLO_FILES | {"data.yaml": YOLO_CONFIG},
    "obj.data": YOLO_FILES | {"obj.data": "classes = 2\ntrain = data/train.txt\nnames = data/classes.txt\n"},
}

UINT16_PIXELS = np.random.default_rng(0).integers(0, 2**16, (20, 24, 3), np.uint16)
UINT8_PIXELS = (UINT16_PIXELS >> 8).astype(np.uint8)
PALETTE = np.tile(np.arange(256, dtype=np.uint16) << 8, (3, 1))
IMAGE_WRITERS = {
    "rotated.jpg": lambda path: path.write_bytes(encode_image((24, 20), orientation=6)),
    "rotated.png": lambda path: path.write_bytes(encode_image((24, 20), orientation=6, format="PNG")),
    "palette.png": lambda path: Image.fromarray(UINT8_PIXELS).quantize(4).save(path, transparency=0),
    "uint16.png": lambda path: path.write_bytes(imagecodecs.png_encode(UINT16_PIXELS)),
    "uint16.ppm": lambda path: path.write_bytes(b"P6 24 20 65535\n" + UINT16_PIXELS.tobytes()),
    "uint16.jp2": lambda path: path.write_bytes(imagecodecs.jpeg2k_encode(UINT16_PIXELS)),
    "uncompressed.tif": lambda path: tifffile.imwrite(path, UINT8_PIXELS, rowsperstrip=8),
    "palette.tif": lambda path: tifffile.imwrite(path, UINT8_PIXELS[..., 0], colormap=PALETTE, compression="zlib"),
    "strips.tif": lambda path: tifffile.imwrite(path, UINT16_PIXELS, rowsperstrip=8, compression="lzw", predictor=True),
    "tiles.tif": lambda path: tifffile.imwrite(path, UINT8_PIXELS, tile=(16, 16), compression="jpeg", bigtiff=True),
    "floats.tif": lambda path: tifffile.imwrite(
        path, np.float32(UINT16_PIXELS.T / 65535), photometric="rgb", planarconfig="separate", tile=(16, 16)
    ),
    "array.npy": lambda path: np.save(path, UINT16_PIXELS),
}


def mutate_png(content, rng):
    """Mutates a PNG file and recomputes the chunk checksums, so that the mutation reaches the decoder."""
    mutant = bytearray(mutate_bytes(content, rng))
    chunk_start = 8  # The signature comes first. A chunk is a length, a type, data and a checksum.
    while True:
        data_length = int.from_bytes(mutant[chunk_start : chunk_start + 4])
        checksum_start = chunk_start + 8 + data_length
        if checksum_start >= len(mutant):
            return bytes(mutant)
        checksum = zlib.crc32(mutant[chunk_start + 4 : checksum_start])
        mutant[checksum_start : checksum_start + 4] = checksum.to_bytes(4)
        chunk_start = checksum_start + 4


@pytest.mark.parametrize("name", DATASET_BY_MUTATED_FILE)
def test_read_dataset_handles_mutated_annotations(tmp_path, name):
    def read_and_validate():
        dataset = jaxdet.read_dataset(tmp_path)
        assert "" not in dataset.classes
        assert len(set(dataset.classes)) == len(dataset.classes)
        for example in dataset:
            height, width = example.size
            assert (example.boxes >= 0).all()
            assert (example.boxes <= (width, height, width, height)).all()
            assert (example.boxes[:, 2:] > example.boxes[:, :2]).all()
            assert np.isfinite(example.xywh).all()
            assert np.isfinite(example.area).all()
            assert set(example.labels) <= set(range(len(dataset.classes)))

    write_files(tmp_path, IMAGES | DATASET_BY_MUTATED_FILE[name])
    fuzz_reader(tmp_path / name, read_and_validate, mutate_text, 100)


@pytest.mark.parametrize("name", [name for name in IMAGE_WRITERS if not name.endswith(".npy")])
def test_read_image_handles_mutated_files(tmp_path, name):
    path = tmp_path / name
    IMAGE_WRITERS[name](path)

    def read_and_validate():
        pixels = jaxdet.read_image(path, max_pixels=10**6)
        assert pixels.shape == (*read_header(path).size, 3)
        assert pixels.size
        assert pixels.dtype in (np.uint8, np.uint16)

    fuzz_reader(path, read_and_validate, mutate_png if name.endswith(".png") else mutate_bytes, 60)


@pytest.mark.parametrize("name", [name for name in IMAGE_WRITERS if name.endswith((".tif", ".npy"))])
def test_open_image_handles_mutated_files(tmp_path, name):
    path = tmp_path / name
    IMAGE_WRITERS[name](path)

    def read_and_validate():
        image = jaxdet.open_image(path, max_pixels=10**6)
        pixels = image[:40, :40]
        assert pixels.shape == (*np.minimum(image.shape[:2], 40), 3)
        assert pixels.size
        assert pixels.dtype in (np.uint8, np.uint16) or name == "array.npy"

    fuzz_reader(path, read_and_validate, mutate_bytes, 60)


@pytest.mark.parametrize(
    ("should_accept", "message"),
    [
        (lambda content: False, "rejected the unmutated"),
        (lambda content: content == b"1 2 3\n", r"rejected all \d+ mutants"),
        (lambda content: True, r"accepted all \d+ mutants"),
    ],
    ids=["rejects the original", "rejects every mutant", "accepts every mutant"],
)
def test_fuzz_reader_fails_for_degenerate_reader(tmp_path, should_accept, message):
    path = tmp_path / "sample.txt"
    path.write_bytes(b"1 2 3\n")

    def read_sample():
        if not should_accept(path.read_bytes()):
            raise jaxdet.InputError(f"{path}: invalid")

    with pytest.raises(AssertionError, match=message):
        fuzz_reader(path, read_sample, mutate_text, 5)
