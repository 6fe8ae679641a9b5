"""What `train` leaves in its output directory. `DATASET` has 4 images, so an epoch is 2 steps."""

import json
import logging
import os
import random
import shutil
from contextlib import suppress
from types import SimpleNamespace

import jax
import pytest

import jaxdet
from jaxdet import InputError
from jaxdet.cli.app import main
from jaxdet.store.config import make_config
from jaxdet.training import Optimiser
from jaxdet.training.checkpoints import CheckpointMetadata, find_latest_checkpoint
from jaxdet.training.output_directory import open_output_directory
from tests.support.interruption import iterate_failures, iterate_kills, read_files
from tests.support.signal_handlers import use_sigint_handler
from tests.support.synthetic_data import SETTINGS, make_tiny_detector, write_yolo_dataset
from tests.support.training_runs import (
    DATASET,
    assert_leaves_equal,
    call_after_step,
    read_logged_steps,
    share_compiled_steps,
    signal_after_step,
    train_overfeat,
)

MODEL_FILENAMES = ("config.json", "model.safetensors")
RUN_FILENAMES = (*MODEL_FILENAMES, "metrics.jsonl", "curves.png")
# Set this variable to interrupt and resume at every file operation, which takes minutes, instead of at a seeded sample.
SAMPLE_SIZE = 10_000 if os.environ.get("JAXDET_TEST_EXHAUSTIVE") else 3


@pytest.fixture(scope="module", autouse=True)
def shared_compiled_steps():
    with share_compiled_steps(), use_sigint_handler():
        yield


@pytest.fixture(scope="module")
def finished_directory(tmp_path_factory):
    """The directory of a run of 2 epochs, which tests must not modify."""
    directory = tmp_path_factory.mktemp("finished")
    train_overfeat(epochs=2, out=directory)
    return directory


@pytest.fixture
def directory(finished_directory, tmp_path):
    return shutil.copytree(finished_directory, tmp_path / "run")


@pytest.fixture
def run_train_command(tmp_path, monkeypatch):
    """Returns a function that runs `jaxdet train` for one epoch on classes that differ from those of `DATASET`."""
    monkeypatch.setattr("jaxdet.cli.compilation_cache.cache_compilations", lambda: None)
    monkeypatch.setattr(logging.getLogger("absl"), "disabled", True)
    monkeypatch.setattr("jaxdet.training.validation.Validator.__call__", lambda *_args, **_kwargs: None)
    data_directory = write_yolo_dataset(tmp_path / "data", DATASET)
    (data_directory / "labels" / "classes.txt").write_text("cat\ndog\n")
    args = ["train", data_directory, "--method=overfeat", "--backbone=small", "--epochs=1"]
    args += [f"--set={name}={value}" for name, value in SETTINGS["overfeat"].items()]

    def run_command(*more_args):
        with pytest.raises(SystemExit) as exit_info:
            main([str(arg) for arg in (*args, *more_args)])
        return exit_info.value.code

    return run_command


def read_run_files(directory, filenames=RUN_FILENAMES):
    return {name: (directory / name).read_bytes() for name in filenames if (directory / name).exists()}


def assert_run_files_are_old_or_new(directory, old_files, new_files, interruption):
    """Also asserts that a mix of two models is refused. Metrics contain times, so their steps are compared."""
    files = read_run_files(directory)
    for name in (*MODEL_FILENAMES, "curves.png"):
        assert files.get(name) in (old_files.get(name), new_files[name]), f"{name} after {interruption}"
    if files.get("metrics.jsonl") != old_files.get("metrics.jsonl"):
        assert read_logged_steps(directory) in ([[2]] if old_files else [[], [2]]), interruption
    if not any(all(files.get(name) == run.get(name) for name in MODEL_FILENAMES) for run in (old_files, new_files)):
        with pytest.raises(InputError):
            jaxdet.load_detector(directory)


@pytest.mark.parametrize("has_earlier_run", [False, True])
def test_interrupted_train_command_leaves_old_or_new_files_and_resumes(
    run_train_command, directory, tmp_path, has_earlier_run
):
    if not has_earlier_run:
        shutil.rmtree(directory)
        directory.mkdir()
    old_files = read_run_files(directory)
    assert run_train_command("--out", tmp_path / "expected") == 0
    new_files = read_run_files(tmp_path / "expected")

    def run_with_overwrite():
        run_train_command("--out", directory, "--overwrite")

    for interruption in iterate_failures(run_with_overwrite, directory, count=SAMPLE_SIZE):
        assert_run_files_are_old_or_new(directory, old_files, new_files, interruption)

    resumable_directories = []
    for index, interruption in enumerate(iterate_kills(run_with_overwrite, directory)):
        assert_run_files_are_old_or_new(directory, old_files, new_files, interruption)
        is_unchanged = read_run_files(directory) == old_files
        if has_earlier_run and is_unchanged and not find_latest_checkpoint(directory / "unfinished-run/training-state"):
            assert find_latest_checkpoint(directory / "training-state").name == "4", interruption
            continue
        resumable_directories.append(shutil.copytree(directory, tmp_path / f"killed-{index}"))
        with open_output_directory(directory, resume=True, overwrite=False) as output_directory:
            metadata = output_directory.resume_metadata
            assert metadata.step == 2 if metadata else not has_earlier_run, interruption

    random.Random(0).shuffle(resumable_directories)
    for path in resumable_directories[:SAMPLE_SIZE]:
        assert run_train_command("--out", path, "--resume") == 0, path
        assert read_run_files(path, MODEL_FILENAMES) == read_run_files(tmp_path / "expected", MODEL_FILENAMES), path
        assert [checkpoint.name for checkpoint in (path / "training-state").iterdir()] == ["2"], path


@pytest.mark.parametrize("has_earlier_run", [False, True])
def test_output_directory_keeps_old_or_new_files_after_every_failure(directory, monkeypatch, has_earlier_run):
    """Omits the steps, Orbax and Matplotlib from a run, which makes it fast enough to inject every failure."""

    def save_checkpoint(path, _state, custom_metadata):
        temporary_path = path.with_suffix(".orbax-checkpoint-tmp")
        temporary_path.mkdir()
        (temporary_path / "metadata").write_text(json.dumps(custom_metadata))
        temporary_path.rename(path)

    def read_metadata(path):
        return SimpleNamespace(custom_metadata=json.loads((path / "metadata").read_text()))

    def write_run():
        with open_output_directory(directory, resume=False, overwrite=True) as output_directory:
            output_directory.prepare_for_run()
            output_directory.append_metrics({"step": 2, "devices": 1})
            output_directory.save_model_and_state(detector, None, metadata)
            output_directory.plot_metrics()
            output_directory.finish_run()

    detector = make_tiny_detector("overfeat", classes=("cat", "dog"))
    config = make_config(detector)
    metadata = CheckpointMetadata(choices={}, data="", minutes=None, epochs=1, step=2)
    figure = SimpleNamespace(savefig=lambda path: path.write_bytes(b"new plot " * 10))
    monkeypatch.setattr("jaxdet.store.detectors.make_config", lambda _: config)
    monkeypatch.setattr("jaxdet.drawing.plot_training", lambda _: figure)
    monkeypatch.setattr(
        "jaxdet.training.checkpoints.ocp", SimpleNamespace(save=save_checkpoint, metadata=read_metadata)
    )
    if not has_earlier_run:
        shutil.rmtree(directory)
        directory.mkdir()
    old_files = read_run_files(directory)
    backup_directory = shutil.copytree(directory, directory.with_name("backup"))
    write_run()
    new_files = read_run_files(directory)
    shutil.rmtree(directory)
    backup_directory.rename(directory)

    for failure in iterate_failures(write_run, directory):
        assert_run_files_are_old_or_new(directory, old_files, new_files, failure)
        write_run()
        assert read_run_files(directory) == new_files, failure
        assert find_latest_checkpoint(directory / "training-state").name == "2", failure


def test_train_refuses_directory_of_running_run(tmp_path):
    def start_second_run():
        for arguments in ({}, {"resume": True}, {"overwrite": True}):
            with pytest.raises(InputError, match="another training run is writing"):
                train_overfeat(epochs=1, out=tmp_path, **arguments)

    train_overfeat(epochs=1, out=tmp_path, progress=call_after_step(1, start_second_run))
    assert {path.name for path in tmp_path.iterdir()} == {*RUN_FILENAMES, "training-state"}


def test_resume_refuses_model_with_empty_training_state(directory):
    shutil.rmtree(directory / "training-state" / "4")
    expected = read_files(directory)
    with pytest.raises(InputError, match="no training-state checkpoint"):
        train_overfeat(epochs=1, out=directory, resume=True)
    assert read_files(directory) == expected


@pytest.mark.parametrize("difference", ["weights", "architecture", "no checkpoint"])
def test_resume_refuses_model_saved_over_run(directory, difference):
    detector = jax.tree.map(lambda array: 1.01 * array, jaxdet.load_detector(directory))
    if difference == "architecture":
        detector = make_tiny_detector("overfeat", classes=(*detector.classes, "other"))
    if difference == "no checkpoint":
        shutil.rmtree(directory / "training-state" / "4")
        (directory / "training-state" / "first-checkpoint-pending").touch()
    jaxdet.save_detector(detector, directory, overwrite=True)
    expected = read_files(directory)
    with pytest.raises(InputError, match=r"cannot resume: .*Set overwrite"):
        train_overfeat(epochs=2, out=directory, resume=True)
    assert read_files(directory) == expected


@pytest.mark.parametrize("dtype", [None, "float16"])
def test_resume_accepts_model_of_same_run_saved_again(directory, dtype):
    jaxdet.save_detector(jaxdet.load_detector(directory), directory, overwrite=True, dtype=dtype)
    train_overfeat(epochs=3, out=directory, resume=True)
    assert read_logged_steps(directory) == [2, 4, 6]


def test_train_refuses_checkpoint_without_model(directory):
    for name in MODEL_FILENAMES:
        (directory / name).unlink()
    with pytest.raises(InputError, match="set resume or overwrite"):
        train_overfeat(epochs=1, out=directory)


@pytest.mark.parametrize("step", [1, 2])
def test_overwrite_keeps_earlier_run_until_resumed_run_finishes(directory, step):
    old_files = read_files(directory)
    with pytest.raises(KeyboardInterrupt, match=f"step {step} in unfinished-run"):
        train_overfeat(epochs=1, out=directory, overwrite=True, progress=signal_after_step(step))
    assert read_files(directory).items() >= old_files.items()

    train_overfeat(out=directory, resume=True)
    assert_leaves_equal(jaxdet.load_detector(directory), train_overfeat(epochs=1))
    assert read_logged_steps(directory) == [2]
    assert {path.name for path in directory.iterdir()} == {*RUN_FILENAMES, "training-state"}


def test_overwrite_keeps_earlier_run_after_divergence(directory, monkeypatch):
    old_files = read_files(directory)
    original_step = Optimiser.step
    monkeypatch.setattr(Optimiser, "step", lambda self, *args: original_step(self, *args[:3], 1e12))
    with pytest.raises(jaxdet.TrainingError, match="diverged"):
        train_overfeat(epochs=1, out=directory, overwrite=True)
    with pytest.raises(InputError, match="stopped before its first checkpoint"):
        train_overfeat(out=directory, resume=True)
    assert read_files(directory).items() >= old_files.items()


def test_resume_repairs_model_of_interrupted_save(directory, finished_directory):
    config_path = directory / "config.json"
    config_path.write_text(config_path.read_text().replace('"config_id"', '"unused"'))
    train_overfeat(out=directory, resume=True)
    assert_leaves_equal(jaxdet.load_detector(directory), jaxdet.load_detector(finished_directory))


@pytest.mark.parametrize("filename", [*RUN_FILENAMES, "training-state"])
def test_overwrite_refuses_foreign_file(tmp_path, filename):
    (tmp_path / filename).write_bytes(b'{"step": 1}\n')
    with pytest.raises(InputError, match=f"{filename} is not .*jaxdet"):
        train_overfeat(epochs=1, out=tmp_path, overwrite=True)
    assert read_files(tmp_path) == {filename: b'{"step": 1}\n'}


def test_overwrite_keeps_other_files_in_training_state(directory):
    shutil.copytree(directory / "training-state" / "4", directory / "training-state" / "4.backup")
    train_overfeat(epochs=1, out=directory, overwrite=True)
    assert {path.name for path in (directory / "training-state").iterdir()} == {"2", "4.backup"}


def test_train_resumes_in_directory_with_special_characters(finished_directory, tmp_path):
    directory = tmp_path / "a[1] b\\c **?é"
    with suppress(KeyboardInterrupt):
        train_overfeat(epochs=2, out=directory, progress=signal_after_step(1))
    events = []
    detector = train_overfeat(out=directory, resume=True, progress=events.append)
    assert events[0].step == 1
    assert_leaves_equal(detector, jaxdet.load_detector(finished_directory))
    assert list(tmp_path.iterdir()) == [directory]


def test_append_metrics_leaves_no_partial_line(directory):
    with open_output_directory(directory, resume=True, overwrite=False) as output_directory:
        output_directory.files.write_metrics([])
        row = {"step": 1, "devices": 1}
        for failure in iterate_failures(lambda: output_directory.append_metrics(row), directory):
            assert (directory / "metrics.jsonl").read_bytes() == b"", failure
