"""Training on simulated CPU devices, and in two processes on loopback, compared with one device."""

import ipaddress
import os
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxdet
from jaxdet.training.checkpoints import find_latest_checkpoint
from tests.support.synthetic_data import SETTINGS, make_shapes_dataset, write_yolo_dataset
from tests.support.training_runs import read_metrics

EPOCHS = 8
OVERRIDES = SETTINGS["overfeat"] | {"batch_size": 4}
LOOPBACK = "127.0.0.1"
OUTPUT_NAME = "model[1]"  # With a glob pattern, all processes must agree on a symlink for Orbax.
TCP_LISTEN_STATE = "0A"
MAIN_SCRIPT = "from jaxdet.cli.app import main; main()"


@pytest.fixture(scope="module")
def dataset_directory(tmp_path_factory):
    return write_yolo_dataset(tmp_path_factory.mktemp("data"), make_shapes_dataset())


@pytest.fixture(scope="module")
def single_device_directory(dataset_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("single-device")
    dataset = jaxdet.read_dataset(dataset_directory)
    jaxdet.train(dataset, "overfeat", backbone="small", epochs=EPOCHS, validation=False, out=directory, **OVERRIDES)
    return directory


@pytest.fixture
def start_training(dataset_directory, tmp_path):
    """Returns a function that starts `jaxdet train --out tmp_path/OUTPUT_NAME` in a subprocess."""
    processes = []

    def start_process(*args, device_count, **variables):
        command = [sys.executable, "-c", MAIN_SCRIPT, "train", dataset_directory, "--out", tmp_path / OUTPUT_NAME]
        command += ["--method=overfeat", "--backbone=small", f"--epochs={EPOCHS}", *args]
        command += [f"--set={name}={value}" for name, value in OVERRIDES.items()]
        environment = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path / "cache")} | os.environ | variables
        environment |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(device_count)}
        process = subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True)
        processes.append(process)
        return process

    yield start_process
    for process in processes:
        with process:
            process.kill()


def start_two_processes(start_training, *args):
    with socket.create_server((LOOPBACK, 0)) as server:
        _, free_port = server.getsockname()
    address = f"{LOOPBACK}:{free_port}"
    args = (*args, "--coordinator", address)
    variables = {"no_grpc_proxy": LOOPBACK}
    return [start_training(*args, f"--process={index}/2", device_count=2, **variables) for index in (0, 1)]


def wait_for_exit(process, status=0):
    """Returns the standard error of `process`."""
    _, stderr = process.communicate(timeout=240)
    assert process.returncode == status, stderr
    return stderr


def list_listening_hosts(process):
    """Returns the local address of each TCP socket that `process` listens on, from Linux's `/proc`."""
    process_directory = Path(f"/proc/{process.pid}")
    descriptors = set()
    for path in (process_directory / "fd").iterdir():
        with suppress(FileNotFoundError):
            descriptors.add(str(path.readlink()))
    hosts = []
    for table_path in (process_directory / "net").glob("tcp*"):
        for line in table_path.read_text().splitlines()[1:]:
            fields = line.split()
            if fields[3] == TCP_LISTEN_STATE and f"socket:[{fields[9]}]" in descriptors:
                words = np.frombuffer(bytes.fromhex(fields[1].partition(":")[0]), ">u4")
                host = ipaddress.ip_address(words.astype(np.uint32).tobytes())
                hosts.append(str(getattr(host, "ipv4_mapped", None) or host))
    return hosts


def load_weight_vector(directory):
    return np.concatenate([leaf.ravel() for leaf in jax.tree.leaves(jaxdet.load_detector(directory))])


def assert_four_device_run_matches(directory, expected_directory):
    rows = read_metrics(directory)
    assert [(row["step"], row["devices"]) for row in rows] == [(step + 1, 4) for step in range(EPOCHS)]
    expected_losses = [row["loss"] for row in read_metrics(expected_directory)]
    assert [row["loss"] for row in rows] == pytest.approx(expected_losses, rel=1e-4)
    weight_errors = np.abs(load_weight_vector(directory) - load_weight_vector(expected_directory))
    assert np.quantile(weight_errors, 0.99) < 1e-6  # Adam magnifies the rounding error of a gradient near 0.


def test_train_on_four_devices_matches_and_resumes_on_one_device(
    start_training, dataset_directory, single_device_directory, tmp_path
):
    output_directory = tmp_path / OUTPUT_NAME
    assert "4 CPU devices" in wait_for_exit(start_training(device_count=4))
    assert_four_device_run_matches(output_directory, single_device_directory)

    events = []
    dataset = jaxdet.read_dataset(dataset_directory)
    jaxdet.train(
        dataset, out=output_directory, resume=True, epochs=EPOCHS + 1, validation=False, progress=events.append
    )
    plan = events[0]
    assert plan.step == EPOCHS
    assert plan.devices == jax.device_count()
    assert plan.options.batch_size == 4


def test_train_stops_when_peer_process_is_killed_and_both_resume(start_training, single_device_directory, tmp_path):
    output_directory = tmp_path / OUTPUT_NAME
    primary, secondary = start_two_processes(start_training)
    while not find_latest_checkpoint(output_directory / "training-state"):
        assert primary.poll() is None, primary.stderr.read()
        time.sleep(0.05)
    if sys.platform == "linux":
        assert list_listening_hosts(primary) == [LOOPBACK, LOOPBACK]  # The coordinator and Gloo.
        assert list_listening_hosts(secondary) == [LOOPBACK]
    secondary.kill()
    error_line = wait_for_exit(primary, status=1).splitlines()[-1]
    assert "another process has stopped" in error_line
    assert "holds the checkpoint of step" in error_line

    for process in start_two_processes(start_training, "--resume"):
        assert "from step" in wait_for_exit(process)
    assert_four_device_run_matches(output_directory, single_device_directory)
