"""`jaxdet.train` from end to end. `DATASET` has 4 images, so an epoch is 2 steps."""

import errno
import json
import shutil
import signal
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import jax
import numpy as np
import pytest
from flax import nnx

import jaxdet
from jaxdet import InputError
from jaxdet.detectors import Detector
from jaxdet.training import Optimiser, Plan
from jaxdet.training.checkpoints import find_latest_checkpoint
from tests.support.signal_handlers import use_sigint_handler
from tests.support.synthetic_data import make_shapes_dataset, make_tiny_detector, write_yolo_dataset
from tests.support.training_runs import (
    DATASET,
    assert_leaves_equal,
    call_after_step,
    read_logged_steps,
    read_metrics,
    share_compiled_steps,
    signal_after_step,
    train_overfeat,
)


class CompletedRun(NamedTuple):
    detector: Detector
    directory: Path


@pytest.fixture(scope="module", autouse=True)
def shared_compiled_steps():
    with share_compiled_steps():
        yield


@pytest.fixture(autouse=True)
def default_sigint_handler():
    with use_sigint_handler():
        yield


@pytest.fixture(scope="module")
def reference_run(tmp_path_factory):
    """An uninterrupted run of 3 epochs."""
    directory = tmp_path_factory.mktemp("reference")
    return CompletedRun(train_overfeat(epochs=3, out=directory, validation=None), directory)


@pytest.fixture
def reference_copy(reference_run, tmp_path):
    return shutil.copytree(reference_run.directory, tmp_path / "run")


def test_train_saves_returned_detector(reference_run):
    assert_leaves_equal(jaxdet.load_detector(reference_run.directory), reference_run.detector)


def test_train_logs_and_plots_metrics(reference_run):
    rows = read_metrics(reference_run.directory)
    assert [(row["step"], row["devices"], row["scored_images"]) for row in rows] == [(2, 1, 4), (4, 1, 4), (6, 1, 4)]
    assert jaxdet.read_image(reference_run.directory / "curves.png").std() > 0


def test_train_keeps_only_latest_checkpoint(reference_run):
    assert [path.name for path in (reference_run.directory / "training-state").iterdir()] == ["6"]


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_train_saves_on_signal_and_resumes_identically(reference_run, tmp_path, signal_number):
    with pytest.raises(KeyboardInterrupt, match="checkpoint of step 3"):
        train_overfeat(epochs=3, out=tmp_path, progress=signal_after_step(3, signal_number))
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert_leaves_equal(jaxdet.train(DATASET, out=tmp_path, resume=True, validation=False), reference_run.detector)


def test_train_continues_after_ignored_sigint(reference_run):
    with use_sigint_handler(signal.SIG_IGN):
        detector = train_overfeat(epochs=3, progress=signal_after_step(3))
        assert signal.getsignal(signal.SIGINT) == signal.SIG_IGN
    assert_leaves_equal(detector, reference_run.detector)


def test_train_without_out_saves_to_temporary_directory_on_sigint(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with pytest.raises(KeyboardInterrupt, match=str(tmp_path)):
        train_overfeat(epochs=3, progress=signal_after_step(1))
    assert jaxdet.load_detector(next(tmp_path.glob("jaxdet-*"))).method == "overfeat"


def test_train_saves_on_exception_and_resumes_identically(reference_run, tmp_path):
    with pytest.raises(ZeroDivisionError, match="checkpoint of step 3"):
        train_overfeat(epochs=3, out=tmp_path, progress=call_after_step(3, lambda: 1 / 0))
    assert_leaves_equal(train_overfeat(out=tmp_path, resume=True), reference_run.detector)


def test_resume_after_kill_continues_from_last_epoch(reference_run, tmp_path):
    running_directory = tmp_path / "running"
    killed_directory = tmp_path / "killed"

    def copy_with_partial_writes():
        shutil.copytree(running_directory, killed_directory)
        (killed_directory / "training-state/4.orbax-checkpoint-tmp").mkdir()
        with (killed_directory / "metrics.jsonl").open("a") as file:
            file.write('{"step": 5, "dev')

    train_overfeat(epochs=3, out=running_directory, progress=call_after_step(4, copy_with_partial_writes))
    events = []
    detector = train_overfeat(epochs=3, out=killed_directory, resume=True, progress=events.append)
    assert_leaves_equal(detector, reference_run.detector)
    assert [event.step for event in events] == [2, 3, 4, 5, 6]
    assert read_logged_steps(killed_directory) == [2, 4, 6]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"learning_rate": 0.1}, "learning_rate 0.1: the run began with"),
        ({"window_sizes": (24, 30)}, "window_sizes"),
        ({"backbone": "timm/resnet18.tv_in1k"}, "backbone"),
        ({"epochs": 2}, "3 are completed"),
        ({"dataset": make_shapes_dataset(seed=1)}, "labels of the training images have changed"),
    ],
)
def test_resume_rejects_changed_argument(reference_copy, changes, message):
    with pytest.raises(InputError, match=message):
        train_overfeat(out=reference_copy, resume=True, **changes)


def test_resume_rejects_detector_with_changed_setting(reference_copy):
    with pytest.raises(InputError, match=r"nms_iou 0\.1"):
        jaxdet.train(DATASET, make_tiny_detector("overfeat", nms_iou=0.1), out=reference_copy, resume=True)


def test_resume_of_completed_run_returns_saved_detector(reference_run, reference_copy):
    detector = train_overfeat(out=reference_copy, resume=True, window_sizes=[24, 36])
    assert_leaves_equal(detector, reference_run.detector)


def test_resume_applies_new_epoch_count(reference_copy):
    train_overfeat(out=reference_copy, resume=True, epochs=np.int64(4))
    assert read_logged_steps(reference_copy)[-1] == 8


def test_resume_names_damaged_checkpoint(reference_copy):
    for path in (reference_copy / "training-state").rglob("*"):
        if path.is_file():
            path.write_bytes(b"")
    with pytest.raises(InputError, match=r"training-state.6 is damaged"):
        train_overfeat(out=reference_copy, resume=True)


def test_resume_rejects_model_without_training_state(reference_copy):
    shutil.rmtree(reference_copy / "training-state")
    with pytest.raises(InputError, match="no training-state"):
        train_overfeat(epochs=1, out=reference_copy, resume=True)


def test_train_replaces_model_only_with_overwrite(reference_copy):
    with pytest.raises(InputError, match="already holds a model"):
        train_overfeat(epochs=1, out=reference_copy)
    train_overfeat(epochs=1, out=reference_copy, overwrite=True)
    assert read_logged_steps(reference_copy) == [2]


@pytest.mark.parametrize("failing_function", ["os.fsync", "jaxdet.training.checkpoints.ocp.save"])
def test_train_keeps_last_checkpoint_on_full_disk(reference_run, tmp_path, monkeypatch, failing_function):
    def raise_no_space(*_args, **_kwargs):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match=r"No space left.*checkpoint of step 2"):
        train_overfeat(
            epochs=3, out=tmp_path, progress=call_after_step(4, patch.setattr, failing_function, raise_no_space)
        )
    assert_leaves_equal(train_overfeat(out=tmp_path, resume=True), reference_run.detector)


def test_train_reports_divergence_and_keeps_earlier_weights(tmp_path, monkeypatch):
    original_step = Optimiser.step

    def step_with_spike(self, state, batch, number, learning_rate):
        return original_step(self, state, batch, number, 1e12 if number == 3 else learning_rate)

    monkeypatch.setattr(Optimiser, "step", step_with_spike)
    with pytest.raises(jaxdet.TrainingError, match=r"step 5: the \w+ loss is .*checkpoint of step 2"):
        train_overfeat(epochs=3, out=tmp_path)
    assert find_latest_checkpoint(tmp_path / "training-state").name == "2"
    saved_weights = jax.tree.leaves(jaxdet.load_detector(tmp_path))
    assert max(np.abs(weight).max() for weight in saved_weights) < 10


def test_train_holds_out_tenth_of_images_and_records_names(tmp_path):
    events = []
    detector = train_overfeat(make_shapes_dataset(30), epochs=1, out=tmp_path, validation=None, progress=events.append)
    assert events[0].images == 27
    assert events[-1].score.images == 3
    config = json.loads((tmp_path / "config.json").read_text())
    assert len(config["held_out"]["names"]) == 3
    assert list(detector.held_out.names) == config["held_out"]["names"]
    assert jaxdet.train(DATASET, detector, epochs=1, validation=False).held_out is None


def test_train_reports_no_score_for_validation_set_without_objects():
    empty_dataset = jaxdet.Dataset.from_arrays([DATASET[0].pixels[::-1]], [[]], [[]], DATASET.classes)
    events = []
    train_overfeat(epochs=1, validation=empty_dataset, progress=events.append)
    assert events[-1].step == 2
    assert events[-1].score is None


def test_train_names_every_damaged_image_before_first_step(tmp_path):
    write_yolo_dataset(tmp_path, DATASET)
    for name in ("1.png", "3.png"):
        path = tmp_path / "images" / name
        path.write_bytes(path.read_bytes()[:2000])
    with pytest.raises(InputError, match=r"1\.png.*3\.png"):
        train_overfeat(jaxdet.read_dataset(tmp_path), epochs=1, progress=pytest.fail)


def test_train_learns_custom_single_class_dataset_with_derived_settings():
    class CustomDataset(list):
        classes = ("thing",)

    dataset = CustomDataset(
        SimpleNamespace(image=example.pixels, boxes=example.boxes.tolist(), labels=[0, 0])
        for example in make_shapes_dataset(classes=["a"])
    )
    settings = {"channels": 16, "hidden": 32, "regions": 32, "proposals": 32, "candidates": 64}
    events = []
    detector = jaxdet.train(
        dataset, backbone="small", epochs=100, learning_rate=5e-3, progress=events.append, **settings
    )
    assert isinstance(events[0], Plan)
    assert detector.settings.image_size == 128
    assert len(detector.settings.anchor_sizes) == 1
    assert events[-1].score.ap50 == jaxdet.evaluate(detector, dataset).ap50 == 1


def test_train_copies_given_detector_and_matches_classes_by_name():
    detector = make_tiny_detector("overfeat", classes=["red", "blue"])
    original_detector = nnx.clone(detector)
    swapped_dataset = jaxdet.Dataset.from_arrays(
        [example.pixels for example in DATASET],
        [example.boxes for example in DATASET],
        [1 - example.labels for example in DATASET],
        ["blue", "red"],
    )
    trained = jaxdet.train(DATASET, detector, epochs=1, validation=False)
    trained_on_swapped = jaxdet.train(swapped_dataset, detector, epochs=1, validation=False)
    assert_leaves_equal(trained_on_swapped, trained)
    assert_leaves_equal(detector, original_detector)
    assert (trained.head.logits.bias[...] != detector.head.logits.bias[...]).all()


def test_fine_tuning_gets_dataset_classes_and_resumes_identically(tmp_path):
    initial_detector = make_tiny_detector("overfeat", classes=["a", "b", "blue"])
    arguments = {"dataset": DATASET, "method": initial_detector, "validation": False, "epochs": 2}
    expected = jaxdet.train(**arguments)
    assert expected.classes == ("red", "blue")
    assert initial_detector.classes == ("a", "b", "blue")
    with pytest.raises(KeyboardInterrupt):
        jaxdet.train(out=tmp_path, progress=signal_after_step(1), **arguments)
    assert_leaves_equal(jaxdet.train(out=tmp_path, resume=True, **arguments), expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"minutes": 1, "epochs": 1}, "not both"),
        ({"minutes": float("nan")}, "minutes must be"),
        ({"epochs": 0}, "epochs must be"),
        ({"batch_size": 0}, "batch_size cannot be 0"),
        ({"learning_rate": -1}, "learning_rate cannot be -1"),
        ({"max_objects": 1}, "has 2 objects"),
        ({"resume": True}, "needs `out`"),
        ({"validation": make_shapes_dataset(classes=["x"])}, "validation set's classes"),
        ({"dataset": jaxdet.Dataset.from_arrays([DATASET[0].pixels], [[]], [[]], ["a"])}, "no object"),
    ],
)
def test_train_rejects_invalid_argument(arguments, message):
    with pytest.raises(InputError, match=message):
        train_overfeat(**arguments)
