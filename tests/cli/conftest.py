from typing import NamedTuple

import pytest

from jaxdet.cli.app import main


class CommandOutput(NamedTuple):
    stdout: str
    stderr: str


@pytest.fixture(autouse=True)
def disable_persistent_cache(monkeypatch, tmp_path_factory):
    """Keeps in-process commands from changing the user's cache directory and JAX's configuration."""
    monkeypatch.setattr("jaxdet.cli.compilation_cache.cache_compilations", lambda: None)
    monkeypatch.setattr("platformdirs.user_cache_path", lambda _: tmp_path_factory.getbasetemp() / "cache")


@pytest.fixture
def run_command(tmp_path, monkeypatch, capsys):
    """Returns a function that runs `jaxdet *args` in `tmp_path`, asserts its exit `status` and returns its output."""
    monkeypatch.chdir(tmp_path)

    def run(*args, status=0):
        with pytest.raises(SystemExit) as exit_info:
            main([str(arg) for arg in args])
        output = CommandOutput(*capsys.readouterr())
        assert exit_info.value.code == status, output.stderr
        return output

    return run
