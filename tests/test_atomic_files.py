import errno
import os
import stat
from pathlib import Path

import pytest

from jaxdet.atomic_files import replace_atomically, write_atomically
from tests.support.interruption import assert_old_or_new, iterate_failures, iterate_interruptions, iterate_kills

OLD_CONTENT = b"old content " * 10
NEW_CONTENT = b"new content " * 10


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "result.json"
    path.write_bytes(OLD_CONTENT)
    return path


def test_write_atomically_leaves_old_or_new_file_after_any_interruption(path):
    for interruption in iterate_interruptions(lambda: write_atomically(path, NEW_CONTENT), path.parent):
        assert_old_or_new(path.parent, {path.name: OLD_CONTENT}, {path.name: NEW_CONTENT}, interruption)
    assert path.read_bytes() == NEW_CONTENT


def test_write_atomically_removes_temporary_file_after_any_failure(path):
    for failure in iterate_failures(lambda: write_atomically(path, NEW_CONTENT), path.parent):
        assert list(path.parent.iterdir()) == [path], failure


@pytest.mark.parametrize("iterate", [iterate_failures, iterate_kills])
def test_interruption_detects_write_in_place(path, iterate):
    contents = {path.read_bytes() for _ in iterate(lambda: path.write_bytes(NEW_CONTENT), path.parent)}
    assert contents - {OLD_CONTENT, NEW_CONTENT}


def test_write_atomically_keeps_permissions_and_follows_symlink(path):
    path.chmod(0o640)
    link_path = path.with_name("link.json")
    link_path.symlink_to(path.name)
    write_atomically(link_path, NEW_CONTENT)
    assert link_path.is_symlink()
    assert path.read_bytes() == NEW_CONTENT
    assert stat.S_IMODE(path.stat().st_mode) == 0o640


def test_write_atomically_needs_no_chmod_for_equal_permissions(path, monkeypatch):
    path.chmod(0o600)
    monkeypatch.delattr(os, "chmod")
    write_atomically(path, NEW_CONTENT)
    assert path.read_bytes() == NEW_CONTENT


def test_write_atomically_creates_file_with_default_permissions_and_longest_name(path):
    new_path = path.with_name("n" * 250 + ".json")
    write_atomically(new_path, NEW_CONTENT)
    assert new_path.stat().st_mode == path.stat().st_mode


@pytest.mark.skipif(os.geteuid() == 0, reason="root can write to any file")
def test_write_atomically_refuses_read_only_file(path):
    path.chmod(0o444)
    with pytest.raises(PermissionError, match=path.name):
        write_atomically(path, NEW_CONTENT)


def test_replace_atomically_passes_streams_through(tmp_path, capfd):
    fifo_path = tmp_path / "fifo"
    os.mkfifo(fifo_path)
    with replace_atomically(fifo_path) as written_path:
        assert written_path == fifo_path
    write_atomically(Path("/dev/stdout"), b"text")  # capfd redirects it to a regular file.
    assert capfd.readouterr().out == "text"


def test_replace_atomically_names_target_in_errors(path):
    with pytest.raises(OSError, match=r"No space.*result\.json"), replace_atomically(path):
        raise OSError(errno.ENOSPC, "No space")
    with pytest.raises(FileNotFoundError, match=r"missing/new\.json"):
        write_atomically(path.parent / "missing" / "new.json", NEW_CONTENT)
    with pytest.raises(FileNotFoundError, match=r"input\.jpg"), replace_atomically(path):
        path.with_name("input.jpg").read_bytes()
