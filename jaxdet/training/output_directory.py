"""The output directory of a training run: the model, its checkpoint, the metrics and their plot.

A run that replaces an earlier one writes to the subdirectory `unfinished-run`. Once it has finished, it creates a
marker file there and moves its files up. If that is interrupted, the next run in the directory completes it.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import jax
import numpy as np

from jaxdet.atomic_files import replace_atomically
from jaxdet.detectors import Detector
from jaxdet.errors import InputError
from jaxdet.store.detectors import check_model_ownership, contains_model, write_model
from jaxdet.training import checkpoints, distributed
from jaxdet.training.checkpoints import CheckpointMetadata
from jaxdet.training.directory_lock import lock_directory
from jaxdet.training.run_files import RunFiles
from jaxdet.training.step import State

_STAGING_DIRECTORY_NAME = "unfinished-run"
_FINISHED_MARKER_NAME = ".jaxdet-finished"
_FLOAT16_RELATIVE_ERROR = 1e-3
_FLOAT16_ABSOLUTE_ERROR = 1e-7


@contextmanager
def open_output_directory(
    path: str | Path | None, *, resume: bool, overwrite: bool
) -> Iterator["OutputDirectory | None"]:
    """Yields the directory at `path`, locked against other runs, or None if `path` is None. All processes call this."""
    if path is None:
        yield None
        return
    directory = Path(path).expanduser()
    if resume and overwrite:
        raise InputError("resume and overwrite are mutually exclusive")
    if directory.exists() and not directory.is_dir():
        raise InputError(f"{directory} is a file; a model is saved as a directory")
    with ExitStack() as stack:
        with distributed.share_failure(f"process 0 cannot use {directory}; see its error message"):
            if distributed.is_primary_process():
                check_model_ownership(directory)  # Not even the lock file may be created in a foreign model.
                stack.enter_context(lock_directory(directory))
                _publish_finished_run(directory)
                RunFiles(directory).check_ownership()
                RunFiles(directory / _STAGING_DIRECTORY_NAME).check_ownership()
        yield OutputDirectory(directory, resume=resume, overwrite=overwrite)


class OutputDirectory:
    """Reads and writes the files of a run. Of several processes, only the primary one writes the model and metrics.

    The constructor writes nothing. It raises `InputError` if the run would replace a model without `overwrite`.

    Attributes:
        path: The directory that holds the results when the run has finished.
        files: The files of the run in progress, in `path` or in its staging subdirectory.
        resume_metadata: The metadata of the checkpoint to resume from, or None for a new run.
    """

    def __init__(self, path: Path, *, resume: bool = False, overwrite: bool = False) -> None:
        self.path = path
        published_files = RunFiles(path)
        staged_files = RunFiles(path / _STAGING_DIRECTORY_NAME)
        has_staged_run = staged_files.metrics_path.exists() or staged_files.has_results()
        is_occupied = published_files.has_results() or has_staged_run
        if is_occupied and not (resume or overwrite):
            raise InputError(f"{path} already holds a model; choose another directory, or set resume or overwrite")
        self._is_staged = has_staged_run if resume else is_occupied
        self.files = staged_files if self._is_staged else published_files

        self._resume_path = self.files.find_checkpoint() if resume else None
        self.resume_metadata = checkpoints.read_checkpoint_metadata(self._resume_path) if self._resume_path else None
        if resume and is_occupied and not self._resume_path:
            self._check_restart_is_safe()

    def _check_restart_is_safe(self) -> None:
        """Raises `InputError` if a run from step 0 would replace results, although `overwrite` is not set."""
        if self._is_staged:
            raise InputError(
                f"cannot resume: the run that was to replace the model in {self.path} stopped before its first "
                f"checkpoint. Set overwrite to restart it, or delete {self.files.directory} to keep the earlier run"
            )
        if not self.files.first_save_marker.exists() or self.files.has_replaced_model():
            raise InputError(
                f"cannot resume: {self.path} holds a model, but no training-state checkpoint. Set overwrite to replace "
                "the model, or fine-tune it into another directory"
            )

    def prepare_for_run(self) -> None:
        """Drops the metrics after the resumed step, or for a new run, the files of an abandoned one."""
        files = self.files
        if distributed.is_primary_process():
            files.checkpoint_directory.mkdir(parents=True, exist_ok=True)
            files.delete_temporary_weights()
            if self.resume_metadata:
                files.write_metrics(row for row in files.read_metrics() if row["step"] <= self.resume_metadata.step)
            else:
                files.delete_results()
        distributed.wait_for_all_processes()
        if not distributed.is_equal_across_processes(bytes(files.checkpoint_directory.is_dir())):
            raise InputError(f"{self.path} must be one directory that all processes share, as on a network file system")

    def load_state(self, template: State) -> State:
        """Loads the state to resume from, with the tree structure of `template`, which has the saved model's weights.

        Raises:
            InputError: The checkpoint is damaged, or another model has been saved over the run's.
        """
        assert self._resume_path
        if not self.files.has_replaced_model():
            return checkpoints.load_checkpoint(self._resume_path, template)
        with suppress(InputError):  # The checkpoint does not fit a model of another architecture.
            state = checkpoints.load_checkpoint(self._resume_path, template)
            if _have_same_weights(template, state):
                return state
        raise InputError(
            f"cannot resume: the model in {self.files.directory} was saved after the run, and does not match "
            f"{self._resume_path}. Set overwrite to replace the model, or fine-tune it into another directory"
        )

    def save_model_and_state(self, detector: Detector, state: State, metadata: CheckpointMetadata) -> None:
        """Writes the model and then the checkpoint. Each replaces its predecessor only once it is complete."""
        files = self.files
        with self._explain_write_errors():
            if distributed.is_primary_process():
                if not contains_model(files.directory):
                    files.first_save_marker.touch()
                write_model(detector, files.directory, with_checkpoint=True)
            checkpoints.save_checkpoint(files.checkpoint_directory, state, metadata)
            if distributed.is_primary_process():
                files.first_save_marker.unlink(missing_ok=True)

    def append_metrics(self, row: Mapping[str, object]) -> None:
        """Appends `row` to `metrics.jsonl`."""
        if distributed.is_primary_process():
            with self._explain_write_errors():
                self.files.append_metrics(row)

    def plot_metrics(self) -> None:
        """Writes `curves.png`."""
        from jaxdet.drawing import plot_training

        if distributed.is_primary_process():
            figure = plot_training(self.files.read_metrics())
            with self._explain_write_errors(), replace_atomically(self.files.plot_path, follow_symlinks=False) as path:
                figure.savefig(path)

    def finish_run(self) -> None:
        """Replaces the earlier run, if there is one. Returns in every process only when `path` holds the results."""
        with distributed.share_failure(f"process 0 cannot write to {self.path}; see its error message"):
            if self._is_staged and distributed.is_primary_process():
                with self._explain_write_errors():
                    (self.files.directory / _FINISHED_MARKER_NAME).touch()
                    _publish_finished_run(self.path)

    def describe_latest_checkpoint(self) -> str:
        """Returns a sentence for error messages that names the latest complete checkpoint."""
        latest_path = self.files.find_checkpoint()
        if latest_path is None:
            return "No checkpoint was written yet"
        sentence = f"{self.path} holds the checkpoint of step {latest_path.name}"
        if self._is_staged:
            return f"{sentence} in {_STAGING_DIRECTORY_NAME}, which replaces the earlier model when the run finishes"
        return sentence

    @contextmanager
    def _explain_write_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise OSError(
                f"cannot write to {self.path}: {error}. {self.describe_latest_checkpoint()}; free disk space and resume"
            ) from error


def _have_same_weights(first: State, second: State) -> bool:
    """Returns whether the weights are equal, apart from the rounding of a model that was saved as float16."""
    leaf_pairs = zip(jax.tree.leaves(first.weights), jax.tree.leaves(second.weights), strict=True)
    return all(np.allclose(*pair, rtol=_FLOAT16_RELATIVE_ERROR, atol=_FLOAT16_ABSOLUTE_ERROR) for pair in leaf_pairs)


def _publish_finished_run(directory: Path) -> None:
    """Moves the staged run into `directory` if it is marked as finished."""
    staged_files = RunFiles(directory / _STAGING_DIRECTORY_NAME)
    marker_path = staged_files.directory / _FINISHED_MARKER_NAME
    if not marker_path.exists():
        return
    staged_files.move_to(RunFiles(directory))
    marker_path.unlink()
    with suppress(OSError):  # The user may have put other files there.
        staged_files.checkpoint_directory.rmdir()
        staged_files.directory.rmdir()
