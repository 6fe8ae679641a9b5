import pytest

from jaxdet import InputError
from jaxdet.data.formats import file_index
from tests.support.dataset_files import write_files


def test_walk_files_enforces_depth_limit(tmp_path):
    write_files(tmp_path, {"a/" * 40 + "b": ""})
    with pytest.raises(InputError, match="limit of 32 levels"):
        file_index.walk_files(str(tmp_path))


def test_walk_files_enforces_file_count_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(file_index, "MAX_FILES", 2)
    write_files(tmp_path, dict.fromkeys("abc", ""))
    with pytest.raises(InputError, match="limit of 2 files"):
        file_index.walk_files(str(tmp_path))
