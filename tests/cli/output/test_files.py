import os
import resource
import tempfile
from pathlib import Path

import pytest

from jaxdet import InputError
from jaxdet.cli.output.files import OutputFiles, OutputSpec

SPEC = OutputSpec("detect --json")


def write_output(path, content, *, spec=SPEC, input_paths=(), overwrite=False):
    outputs = OutputFiles(input_paths, overwrite=overwrite)
    outputs.check_paths(spec, [path])
    outputs.write_file(spec, path, content)


@pytest.mark.parametrize("name", ["input", "directory/../input", "symlink", "hard link", "linked directory/input"])
def test_output_files_never_replace_input(tmp_path, name):
    input_path = tmp_path / "input"
    write_output(input_path, b"old")
    (tmp_path / "directory").mkdir()
    (tmp_path / "symlink").symlink_to(input_path)
    (tmp_path / "hard link").hardlink_to(input_path)
    (tmp_path / "linked directory").symlink_to(tmp_path)
    with pytest.raises(InputError, match="would replace an input"):
        write_output(tmp_path / name, b"new", input_paths=[input_path], overwrite=True)


def test_output_files_never_replace_file_of_zarr_input(tmp_path):
    metadata_path = tmp_path / "a.zarr" / "zarr.json"
    metadata_path.parent.mkdir()
    metadata_path.write_text("{}")
    with pytest.raises(InputError, match="would replace an input"):
        write_output(metadata_path, b"new", input_paths=[metadata_path.parent], overwrite=True)


def test_output_files_reject_output_of_other_option(tmp_path):
    write_output(tmp_path / "a.json", b"labels", spec=OutputSpec("detect --coco"))
    with pytest.raises(InputError, match="--overwrite"):
        write_output(tmp_path / "a.json", b"new")


def test_output_files_replace_empty_file_unless_it_is_a_label(tmp_path):
    path = tmp_path / "a.txt"
    path.touch()
    with pytest.raises(InputError, match="--overwrite"):
        write_output(path, b"new", spec=OutputSpec("detect --yolo", may_be_empty=True))
    write_output(path, b"new")


def test_output_files_work_without_writable_state_directory(tmp_path, monkeypatch):
    monkeypatch.setattr("platformdirs.user_state_path", lambda _: Path(os.devnull))
    write_output(tmp_path / "a.json", b"new")
    assert (tmp_path / "a.json").read_bytes() == b"new"


def test_output_files_append_to_redirected_descriptor(tmp_path):
    log_path = tmp_path / "log"
    log_path.write_bytes(b"old ")
    with log_path.open("ab") as file:
        write_output(Path(f"/dev/fd/{file.fileno()}"), b"new")
    assert log_path.read_bytes() == b"old new"


def test_full_disk_preserves_earlier_file_and_names_it(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    path = tmp_path / "a.json"
    write_output(path, b"old" * 1000)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (512, limits[1]))
    try:
        with pytest.raises(InputError, match=r"cannot write .*a\.json: File too large$"):
            write_output(path, b"new" * 1000)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert path.read_bytes() == b"old" * 1000
    assert list(tmp_path.iterdir()) == [path]
