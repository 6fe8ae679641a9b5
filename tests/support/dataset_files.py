"""Builds the files of small datasets. Images are 100x80 unless a test specifies otherwise."""

import io
import json

from PIL import ExifTags, Image

BOX = [10, 20, 50, 60]  # The box that `make_voc_object` and `make_coco` annotate by default.
YOLO_ROW = "0.3 0.5 0.4 0.5"  # `BOX` as normalized `cx cy width height`.


def encode_image(size=(100, 80), *, orientation=None, format="JPEG"):
    """Returns an encoded gradient of `size` `(width, height)`, with an optional EXIF orientation."""
    exif = Image.Exif()
    if orientation is not None:
        exif[ExifTags.Base.Orientation] = orientation
    buffer = io.BytesIO()
    Image.linear_gradient("L").resize(size).convert("RGB").save(buffer, format, exif=exif)
    return buffer.getvalue()


JPEG = encode_image()


def write_files(directory, files):
    """Writes `{relative path: text, bytes or JSON value}` below `directory`, and returns that directory."""
    for name, content in files.items():
        if not isinstance(content, str | bytes):
            content = json.dumps(content, ensure_ascii=False)
        path = directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return directory


def make_voc_bndbox(box):
    tags = ("xmin", "ymin", "xmax", "ymax")
    children = "".join(f"<{tag}>{value}</{tag}>" for tag, value in zip(tags, box, strict=True))
    return f"<bndbox>{children}</bndbox>"


def make_voc_object(name="cat", box=(11, 21, 50, 60), extra=""):
    """Returns an `<object>` with a 1-based `box` and the additional child elements in `extra`."""
    return f"<object><name>{name}</name>{extra}{make_voc_bndbox(box)}</object>"


def make_voc(filename="a.jpg", *objects, size=(100, 80)):
    """Returns the XML of a VOC file that declares `size` `(width, height)`, unless that is None."""
    size_element = f"<size><width>{size[0]}</width><height>{size[1]}</height><depth></depth></size>" if size else ""
    return f"<annotation>\n<filename>{filename}</filename>\n{size_element}\n{''.join(objects)}\n</annotation>\n"


def make_coco(names=("a.jpg",), objects=((1, 1, (10, 20, 40, 40)),), categories=None, *, size=(100, 80)):
    """Returns the content of a COCO file.

    Args:
        names: The image file names. The images get the ids 1, 2, ...
        objects: Tuples of image id, category id, bbox and, optionally, a dict of additional fields.
        categories: The name of each category id. The default is one category, "cat".
        size: The declared `(width, height)` of every image.
    """
    width, height = size
    images = [
        {"id": image_id, "file_name": name, "width": width, "height": height} for image_id, name in enumerate(names, 1)
    ]
    annotations = []
    for image_id, category_id, box, *extra_fields in objects:
        annotation = {"id": 0, "image_id": image_id, "category_id": category_id, "bbox": list(box)}
        annotation.update(*extra_fields)
        annotations.append(annotation)
    name_by_id = categories or {1: "cat"}
    return {
        "images": images,
        "annotations": annotations,
        "categories": [{"id": category_id, "name": name} for category_id, name in name_by_id.items()],
    }


def get_objects_by_image(dataset):
    """Returns `{image file name: [(class name, x1, y1, x2, y2), ...]}`, rounded to 0.01 pixels."""
    objects_by_image = {}
    for example in dataset:
        objects = []
        for label, box in zip(example.labels, example.boxes.tolist(), strict=True):
            rounded_box = [round(value, 2) for value in box]
            objects.append((dataset.classes[label], *rounded_box))
        objects_by_image[example.path.name] = objects
    return objects_by_image
