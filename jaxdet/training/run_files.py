"""The files of a training run, and moving them from one directory to another. Other files are never modified."""

import json
import shutil
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from jaxdet.atomic_files import TEMPORARY_PREFIX, set_mode, write_atomically
from jaxdet.errors import InputError
from jaxdet.store.detectors import check_model_ownership, contains_model
from jaxdet.store.hub import CONFIG_FILENAME, WEIGHTS_FILENAME
from jaxdet.store.weights import is_saved_without_checkpoint
from jaxdet.training import checkpoints

_REQUIRED_METRICS = {"step", "devices"}


class RunFiles:
    """The paths of a run's files.

    Attributes:
        directory: The directory of the model.
        checkpoint_directory: The directory with a subdirectory for the latest checkpoint.
        metrics_path: The JSON Lines file of the metrics. It exists from the start of the run.
        plot_path: The plot of the metrics.
        first_save_marker: A file that exists from before the first model is saved until its checkpoint is complete.
            It distinguishes that model from a finished one whose checkpoint was deleted.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.checkpoint_directory = directory / "training-state"
        self.metrics_path = directory / "metrics.jsonl"
        self.plot_path = directory / "curves.png"
        self.first_save_marker = self.checkpoint_directory / "first-checkpoint-pending"
        self._config_path = directory / CONFIG_FILENAME
        self._weights_path = directory / WEIGHTS_FILENAME

    def find_checkpoint(self) -> Path | None:
        """Returns the latest complete checkpoint."""
        return checkpoints.find_latest_checkpoint(self.checkpoint_directory)

    def has_results(self) -> bool:
        """Returns whether there is a model, a checkpoint, or the metrics of a run whose checkpoints were deleted."""
        has_archived_metrics = self.metrics_path.exists() and not self.checkpoint_directory.is_dir()
        return contains_model(self.directory) or self.find_checkpoint() is not None or has_archived_metrics

    def has_replaced_model(self) -> bool:
        """Returns whether the model was written by `save_detector`, and not by the run."""
        return is_saved_without_checkpoint(self._weights_path)

    def check_ownership(self) -> None:
        """Raises `InputError` if a run would replace a file that jaxdet did not write."""
        check_model_ownership(self.directory)
        has_checkpoint = self.find_checkpoint() is not None
        has_metrics = self.metrics_path.exists()
        is_empty = self.metrics_path.is_file() and self.metrics_path.stat().st_size == 0
        if has_metrics and not (has_checkpoint or is_empty or self.read_metrics()):
            foreign_path = self.metrics_path
        elif self.plot_path.exists() and not (has_checkpoint or has_metrics):
            foreign_path = self.plot_path
        elif self.checkpoint_directory.is_file():
            foreign_path = self.checkpoint_directory
        else:
            return
        raise InputError(f"{foreign_path} is not from a jaxdet training run; move it, or choose another directory")

    def read_metrics(self) -> list[dict[str, Any]]:
        """Returns the rows of `metrics.jsonl`, skipping any line that is truncated or that a run did not write."""
        if not self.metrics_path.exists():
            return []
        rows = []
        for line in self.metrics_path.read_bytes().splitlines():
            with suppress(msgspec.DecodeError, UnicodeDecodeError):
                rows.append(msgspec.json.decode(line, type=dict[str, Any]))
        return [row for row in rows if row.keys() >= _REQUIRED_METRICS]

    def write_metrics(self, rows: Iterable[Mapping[str, object]]) -> None:
        """Replaces the rows of `metrics.jsonl`."""
        write_atomically(self.metrics_path, b"".join(map(_encode_json_line, rows)), follow_symlinks=False)

    def append_metrics(self, row: Mapping[str, object]) -> None:
        """Appends `row` to `metrics.jsonl`, entirely or not at all. The file is not replaced, so `tail -f` works."""
        with self.metrics_path.open("ab", buffering=0) as file:
            old_size = file.tell()
            remaining_bytes = _encode_json_line(row)
            try:
                while remaining_bytes:  # On a full disk, a short write precedes the error.
                    remaining_bytes = remaining_bytes[file.write(remaining_bytes) :]
            except BaseException:
                file.truncate(old_size)
                raise

    def delete_temporary_weights(self) -> None:
        """Deletes the partial weights that a killed process has left."""
        for path in self.directory.glob(f"{TEMPORARY_PREFIX}*.safetensors"):
            path.unlink()

    def delete_results(self) -> None:
        """Deletes the checkpoints, the model and the plot, and empties the metrics."""
        checkpoints.delete_checkpoints(self.checkpoint_directory)
        for path in (self.plot_path, self._config_path, self._weights_path, self.first_save_marker):
            path.unlink(missing_ok=True)
        self.write_metrics([])

    def move_to(self, target: "RunFiles") -> None:
        """Replaces the files of `target` with those of this run. After an interruption, a second call completes it."""
        checkpoint_path = self.find_checkpoint()
        if checkpoint_path:
            checkpoints.delete_checkpoints(target.checkpoint_directory)
            target.first_save_marker.unlink(missing_ok=True)
        for source_path, target_path in zip(self._list_files(), target._list_files(), strict=True):
            if source_path.exists():
                if target_path.exists() and not target_path.is_symlink():
                    set_mode(source_path, target_path.stat().st_mode)
                source_path.replace(target_path)
        if checkpoint_path:
            target.checkpoint_directory.mkdir(exist_ok=True)
            shutil.move(checkpoint_path, target.checkpoint_directory / checkpoint_path.name)

    def _list_files(self) -> list[Path]:
        """Returns the regular files in the order in which they are written: the weights precede their config."""
        return [self.metrics_path, self._weights_path, self._config_path, self.plot_path]


def _encode_json_line(row: Mapping[str, object]) -> bytes:
    return json.dumps(row).encode() + b"\n"
