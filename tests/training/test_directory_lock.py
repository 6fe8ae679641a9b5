import subprocess
import sys

import pytest

from jaxdet import InputError
from jaxdet.training.directory_lock import lock_directory

HOLDER_SCRIPT = """
import pathlib, sys
from jaxdet.training.directory_lock import lock_directory

with lock_directory(pathlib.Path(sys.argv[1])):
    print("locked", flush=True)
    sys.stdin.read()
"""


def test_lock_directory_excludes_other_process_until_it_is_killed(tmp_path):
    command = [sys.executable, "-c", HOLDER_SCRIPT, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as holder:
        assert holder.stdout.readline() == "locked\n"
        with pytest.raises(InputError, match="another training run"), lock_directory(tmp_path):
            pass
        holder.kill()
    with lock_directory(tmp_path):
        pass
    assert list(tmp_path.iterdir()) == []


def test_lock_directory_deletes_only_empty_directories_that_it_created(tmp_path):
    with lock_directory(tmp_path / "runs" / "first"):
        pass
    assert list(tmp_path.iterdir()) == []
