import importlib.util
import subprocess

import pytest

from experiments.benchmarks import run_all


@pytest.fixture
def commands(monkeypatch):
    """Records the commands that `run_all` starts, without running them. The first one fails."""
    recorded = []

    def record_command(command, **_):
        recorded.append(command)
        return subprocess.CompletedProcess(command, returncode=int(len(recorded) == 1))

    monkeypatch.setattr(subprocess, "run", record_command)
    return recorded


def test_experiments_name_existing_modules():
    for experiment in run_all.EXPERIMENTS:
        assert importlib.util.find_spec(experiment.module_name), experiment.name


def test_main_continues_after_failure_and_returns_1(commands):
    assert run_all.main(["--only", "claims.window_counts", "claims.textbook_shapes"]) == 1
    assert [command[2] for command in commands] == [
        "experiments.claims.window_counts",
        "experiments.claims.textbook_shapes",
    ]


def test_main_skips_experiment_without_its_dataset(commands, capsys):
    assert run_all.main(["--only", "claims.stage_timing"]) == 0
    assert not commands
    assert "skipped: needs --voc" in capsys.readouterr().out


def test_main_passes_directories_with_spaces(commands):
    run_all.main(["--only", "claims.stage_timing", "--voc", "my data", "--output-directory", "my results"])
    assert commands[0][3:] == ["--voc", "my data", "--output-directory", "my results"]
