"""The output files of `jaxdet detect`: an annotated image per input, and the result files when the run ends."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING

from jaxdet.atomic_files import is_stream
from jaxdet.cli.output.console import print_error
from jaxdet.cli.output.files import OutputFiles, OutputSpec, create_output_directory
from jaxdet.cli.output.formatting import build_json_records, get_preview_image
from jaxdet.cli.output.json_encoding import encode_json
from jaxdet.cli.output.naming import make_output_names
from jaxdet.cli.output.recognition import is_detection_list, is_encoded_by_jaxdet
from jaxdet.cli.output.spreadsheet import check_counts_path, encode_counts, is_counts_table
from jaxdet.errors import InputError

if TYPE_CHECKING:
    import numpy as np

    from jaxdet.data.formats.writers import ImageDetections
    from jaxdet.detectors import Detector
    from jaxdet.images.lazy import LazyImage
    from jaxdet.structures import Detections

_ANNOTATED_IMAGE_SUFFIX = ".detections.jpg"
_STOPPED_NOTE = "not searched: the run was stopped"
_PARTIAL_SUFFIX = ".partial"

_JSON_OUTPUT = OutputSpec("detect --json", is_detection_list)
_COUNTS_OUTPUT = OutputSpec("detect --counts", is_counts_table)
_COCO_OUTPUT = OutputSpec("detect --coco")
_YOLO_OUTPUT = OutputSpec("detect --yolo", may_be_empty=True)
_DRAW_OUTPUT = OutputSpec("detect --draw", is_encoded_by_jaxdet)


@dataclass
class DetectionWriter:
    """Collects the results of `jaxdet detect`, and writes the outputs that its options request.

    The results of a stopped run never get the requested names, under which a reader would assume them to be complete.

    Attributes:
        outputs: Checks and writes the files.
        image_names: The name of each input image in annotation files, by path.
        json_path: The value of `--json`.
        counts_path: The value of `--counts`.
        coco_path: The value of `--coco`.
        yolo_directory: The value of `--yolo`.
        draw_directory: The value of `--draw`.
        results: The detections of the images processed so far, by path.
        notes: The reason why an image has no result or an incomplete one, by path.
        failed_paths: The outputs that could not be written. A failure does not prevent the other outputs.
        partial_paths: The files and directories that hold the results of a stopped run.
    """

    outputs: OutputFiles
    image_names: Mapping[Path, str]
    json_path: Path | None
    counts_path: Path | None
    coco_path: Path | None
    yolo_directory: Path | None
    draw_directory: Path | None
    results: dict[Path, ImageDetections] = field(default_factory=dict)
    notes: dict[Path, str] = field(default_factory=dict)
    failed_paths: list[Path] = field(default_factory=list)
    partial_paths: list[Path] = field(default_factory=list)

    @property
    def is_complete(self) -> bool:
        """Whether every image has a result or a read error."""
        return len(self.results.keys() | self.notes.keys()) == len(self.image_names)

    @cached_property
    def annotated_image_paths(self) -> dict[Path, Path]:
        """The output path of each input image's annotated copy. Empty without `--draw`."""
        if self.draw_directory is None:
            return {}
        file_names = make_output_names(list(self.image_names.values()), _ANNOTATED_IMAGE_SUFFIX)
        return {path: self.draw_directory / name for path, name in zip(self.image_names, file_names, strict=True)}

    def prepare_outputs(self) -> None:
        """Creates the output directories, and raises `InputError` for an output that cannot or must not be written."""
        from jaxdet.data.formats.writers import get_yolo_label_paths

        if self.counts_path:
            check_counts_path(self.counts_path, len(self.image_names))
        label_paths = []
        if self.yolo_directory:
            label_paths = get_yolo_label_paths(self.yolo_directory, list(self.image_names.values()))
        label_directories = {path.parent for path in label_paths}
        for directory in (self.draw_directory, *label_directories):
            create_output_directory(directory)
        self.outputs.check_paths(_YOLO_OUTPUT, label_paths)
        self.outputs.check_paths(_DRAW_OUTPUT, self.annotated_image_paths.values())
        self.outputs.check_paths(_JSON_OUTPUT, [self.json_path])
        self.outputs.check_paths(_COUNTS_OUTPUT, [self.counts_path])
        self.outputs.check_paths(_COCO_OUTPUT, [self.coco_path])

    def check_classes(self, classes: Sequence[str]) -> None:
        """Raises `InputError` if `classes` do not fit the spreadsheet, or would rename the classes of other labels."""
        from jaxdet.data.formats.writers import encode_yolo, get_yolo_label_paths

        if self.counts_path:
            check_counts_path(self.counts_path, len(self.image_names), len(classes))
        if self.yolo_directory is None or self.outputs.overwrite:
            return
        [(names_path, content)] = encode_yolo(self.yolo_directory, [], classes).items()
        if not names_path.is_file() or names_path.read_bytes() == content:
            return
        written_paths = get_yolo_label_paths(self.yolo_directory, list(self.image_names.values()))
        if other_paths := set(self.yolo_directory.rglob("*.txt")).difference(written_paths):
            raise InputError(
                f"{names_path} lists other classes than the model's, and labels such as {min(other_paths)} depend on "
                "it; give another --yolo directory, or --overwrite to replace it"
            )

    def write_annotated_image(
        self, image_path: Path, image: np.ndarray | LazyImage, detections: Detections, classes: Sequence[str]
    ) -> None:
        """Draws `detections` on `image`, which was read from `image_path`, if `--draw` was given."""

        def draw_and_save(output_path: Path) -> None:
            from jaxdet.drawing import draw_boxes

            preview, (boxes, scores, labels) = get_preview_image(image, detections)
            self.outputs.write_image(
                _DRAW_OUTPUT, output_path, draw_boxes(preview, boxes, labels, scores, classes=classes)
            )

        self._try_write(self.annotated_image_paths.get(image_path), draw_and_save)

    def write_result_files(self, detector: Detector) -> None:
        """Writes the results collected so far to the counts, JSON, COCO and YOLO outputs."""
        from jaxdet.data.formats.writers import build_coco_annotations, encode_yolo

        classes = detector.classes
        results = list(self.results.values())

        def write_counts(path: Path) -> None:
            self._write_result(_COUNTS_OUTPUT, path, encode_counts(path.suffix, self._iterate_count_rows(), classes))

        def write_json(path: Path) -> None:
            self._write_result(_JSON_OUTPUT, path, self._encode_results(self._collect_json_records(classes)))

        def write_coco(path: Path) -> None:
            annotations = build_coco_annotations(results, classes, detector.category_ids)
            self._write_result(_COCO_OUTPUT, path, self._encode_results(annotations))

        def write_yolo(directory: Path) -> None:
            self._write_labels(directory, encode_yolo(directory, results, classes))

        self._try_write(self.counts_path, write_counts)
        self._try_write(self.json_path, write_json)
        self._try_write(self.coco_path, write_coco)
        self._try_write(self.yolo_directory, write_yolo)

    def _encode_results(self, value: object) -> bytes:
        """Encodes `value` as JSON. Partial results are nested in an object, which no reader of the format accepts."""
        if self.is_complete:
            return encode_json(value)
        reason = f"the run was stopped after {len(self.results):,} of {len(self.image_names):,} images"
        image_paths = [str(path) for path in self.results]
        return encode_json({"incomplete": reason, "finished_images": image_paths, "partial_results": value})

    def _write_result(self, spec: OutputSpec, path: Path, content: bytes) -> None:
        if is_stream(path):
            self.outputs.write_file(spec, path, content)
        elif self.is_complete:
            self.outputs.write_file(spec, path, content)
            self._remove_partial_files(spec, [path])
        else:
            partial_path = self._find_partial_path(spec, path)
            self.outputs.write_file(spec, partial_path, content)
            self.partial_paths.append(partial_path)

    def _write_labels(self, directory: Path, contents: Mapping[Path, bytes]) -> None:
        if self.is_complete:
            self.outputs.write_files(_YOLO_OUTPUT, contents)
            self._remove_partial_files(_YOLO_OUTPUT, contents)
        else:
            partial_contents = {self._find_partial_path(_YOLO_OUTPUT, path): contents[path] for path in contents}
            self.outputs.write_files(_YOLO_OUTPUT, partial_contents)
            self.partial_paths.append(directory / f"*.txt{_PARTIAL_SUFFIX}")

    def _find_partial_path(self, spec: OutputSpec, path: Path) -> Path:
        """Returns the first partial name of `path` that is unused or holds an earlier run's partial results."""
        candidates = (_get_partial_path(spec, path, number) for number in count(1))
        return next(
            path for path in candidates if not os.path.lexists(path) or self.outputs.is_unedited_output(spec, path)
        )

    def _remove_partial_files(self, spec: OutputSpec, paths: Iterable[Path]) -> None:
        """Deletes the partial results of an earlier run, which the complete files `paths` supersede."""
        with suppress(OSError):
            self.outputs.remove_unedited_outputs(spec, (_get_partial_path(spec, path) for path in paths))

    def _collect_json_records(self, classes: Sequence[str]) -> list[dict[str, object]]:
        records = []
        for image_path, (_, _, detections) in self.results.items():
            records += build_json_records(image_path, detections, classes)
        return records

    def _iterate_count_rows(self) -> Iterator[tuple[Path, Detections | None, str]]:
        for image_path in self.image_names:
            if image_path in self.results:
                _, _, detections = self.results[image_path]
                yield image_path, detections, self.notes.get(image_path, "")
            else:
                yield image_path, None, self.notes.get(image_path, _STOPPED_NOTE)

    def _try_write(self, path: Path | None, write: Callable[[Path], None]) -> None:
        """Calls `write(path)` unless `path` is None. An error is printed and recorded instead of raised."""
        if path is None:
            return
        try:
            write(path)
        except (InputError, OSError) as error:
            print_error(error)
            self.failed_paths.append(path)


def _get_partial_path(spec: OutputSpec, path: Path, number: int = 1) -> Path:
    """Returns `a.json.partial` for `a.json`. A spreadsheet, whose rows say what is missing, keeps its suffix."""
    marker = _PARTIAL_SUFFIX if number == 1 else f".{number}{_PARTIAL_SUFFIX}"
    return path.with_name(path.stem + marker + path.suffix if spec is _COUNTS_OUTPUT else path.name + marker)
