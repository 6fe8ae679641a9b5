"""Checks annotations against the headers of their images, and converts boxes to pixels of the upright image."""

from collections.abc import Sequence

from jaxdet.data.annotations import XYWH, Annotations, ImageRecord
from jaxdet.data.formats.paths import get_basename, get_suffix
from jaxdet.errors import InputError
from jaxdet.images.decoding import SUFFIXES_BY_FORMAT, ImageHeader, read_header
from jaxdet.images.orientation import orient_xywh

_MAX_LISTED_CANDIDATES = 5


def skip_missing_images(annotations: Annotations) -> None:
    """Removes and reports the records without an image, unless they are the majority: then the directory is wrong."""
    missing_records = [record for record in annotations.records if not record.image_paths]
    # A YOLO image without a label file is its own annotation, and is no evidence that the labels match the images.
    annotated_count = sum(record.annotation_path not in record.image_paths for record in annotations.records)
    if 2 * len(missing_records) > annotated_count:
        return
    for record in missing_records:
        annotations.add_problem(
            "Annotations whose image is missing, skipped", f"{record.annotation_path}: {record.name}"
        )
    annotations.records = [record for record in annotations.records if record.image_paths]


def read_image_headers(annotations: Annotations, *, require_images: bool) -> list[ImageHeader | None]:
    """Returns each record's image header, or None if the image is missing, ambiguous or unreadable.

    Problems are recorded in `annotations`, not raised.
    """
    return [_read_record_header(record, annotations, is_required=require_images) for record in annotations.records]


def convert_to_upright_pixels(annotations: Annotations, headers: Sequence[ImageHeader | None]) -> None:
    """Converts the boxes in `annotations` to pixels of the upright images. Boxes without a header are unchanged."""
    _apply_exif_orientation(annotations, headers)
    if annotations.format != "yolo":
        return
    for record, header in zip(annotations.records, headers, strict=True):
        if header is not None:
            height, width = header.size
            record.rows[:, XYWH] *= (width, height, width, height)


def _read_record_header(record: ImageRecord, annotations: Annotations, *, is_required: bool) -> ImageHeader | None:
    if len(record.image_paths) != 1:
        if is_required:
            _report_unmatched_image(record, annotations)
        return None

    image_path = record.image_paths[0]
    try:
        header = read_header(image_path)
    except InputError as error:
        annotations.add_problem("Unreadable images", error, fatal=is_required)
        return None

    if get_suffix(image_path) not in SUFFIXES_BY_FORMAT[header.format]:
        annotations.add_problem("Images named as another format, read by content", f"{image_path}: {header.format}")
    if record.declared_size not in (None, header.size, header.stored_size):
        declared = f"{record.declared_size[1]}x{record.declared_size[0]}"
        actual = f"{header.size[1]}x{header.size[0]}"
        detail = f"{record.annotation_path}: declares {declared}, but {record.name} is {actual}"
        annotations.add_problem("Wrong declared sizes; the actual size was used", detail)
    return header


def _report_unmatched_image(record: ImageRecord, annotations: Annotations) -> None:
    if record.image_paths:
        candidates = " or ".join(record.image_paths[:_MAX_LISTED_CANDIDATES])
        summary = "Ambiguous image names; pass the correct directory as --images or images="
        detail = f"{record.annotation_path}: {record.name} may be {candidates}"
    else:
        summary = "Missing images; pass their directory as --images or images="
        detail = f"{record.name} for {get_basename(record.annotation_path)}"
    annotations.add_problem(summary, detail, fatal=True)


def _apply_exif_orientation(annotations: Annotations, headers: Sequence[ImageHeader | None]) -> None:
    """Transforms the boxes of a labeling tool that ignored EXIF orientation and annotated the stored pixels.

    The declared size shows which pixels the tool displayed, unless the orientation preserves the size. Such images
    get the result of the other images, if those agree.
    """
    oriented_images = [
        (record, header)
        for record, header in zip(annotations.records, headers, strict=True)
        if header is not None and header.orientation != 1 and len(record.rows) and not record.is_upright
    ]
    inferences = [_infer_uses_stored_pixels(record, header) for record, header in oriented_images]
    definite_inferences = set(inferences) - {None}
    consensus = definite_inferences.pop() if len(definite_inferences) == 1 else None

    for (record, header), inference in zip(oriented_images, inferences, strict=True):
        uses_stored_pixels = consensus if inference is None else inference
        detail = f"{record.image_paths[0]}: EXIF orientation {header.orientation}"
        if uses_stored_pixels is None:
            summary = "EXIF-rotated images whose boxes were assumed to be upright; verify with `check --draw`"
            annotations.add_problem(summary, detail)
        elif uses_stored_pixels:
            record.rows[:, XYWH] = orient_xywh(record.rows[:, XYWH], header.stored_size, header.orientation)
            annotations.add_problem("Boxes drawn on the stored pixels, rotated upright with the image", detail)


def _infer_uses_stored_pixels(record: ImageRecord, header: ImageHeader) -> bool | None:
    """Returns whether the declared size is the stored size, or None if it matches both sizes or neither."""
    matches_stored = record.declared_size == header.stored_size
    matches_upright = record.declared_size == header.size
    return None if matches_stored == matches_upright else matches_stored
