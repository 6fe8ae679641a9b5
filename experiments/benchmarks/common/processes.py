"""Running the `jaxdet` program and the scripts of peers in new processes."""

import os
import shlex
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import jaxdet

JAXDET_PROGRAM = Path(sys.executable).with_name("jaxdet")


def make_environment(cache_directory: Path | None = None) -> dict[str, str]:
    """Returns the environment for a child process that imports the same jaxdet as this process.

    Args:
        cache_directory: Replaces the user's cache directory on Linux, so that an empty one forces compilation. The
            Hugging Face cache is not replaced.
    """
    environment = dict(os.environ)
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # without cached bytecode, start-up takes twice as long
    search_path = [str(Path(jaxdet.__file__).parents[1]), environment.get("PYTHONPATH")]
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, search_path))
    if cache_directory is not None:
        user_cache = Path(environment.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        environment.setdefault("HF_HOME", str(user_cache / "huggingface"))
        environment["XDG_CACHE_HOME"] = str(cache_directory)
        environment.pop("JAX_COMPILATION_CACHE_DIR", None)
    return environment


def run_command(
    command: Sequence[str | Path], working_directory: Path | None = None, cache_directory: Path | None = None
) -> str:
    """Runs `command` in the environment of `make_environment` and returns its standard output.

    Raises:
        RuntimeError: If the exit status is not 0. The message includes the standard error.
    """
    environment = make_environment(cache_directory)
    process = subprocess.run(command, cwd=working_directory, env=environment, capture_output=True, text=True)
    if process.returncode:
        raise RuntimeError(f"{shlex.join(map(str, command))} exited with {process.returncode}:\n{process.stderr}")
    return process.stdout
