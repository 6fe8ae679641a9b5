import json
import os
import pwd
from pathlib import Path

import numpy as np
import pytest

from jaxdet.cli.compilation_cache import cache_compilations, jit_with_trace_cache
from jaxdet.cli.output.files import OutputFiles, OutputSpec
from jaxdet.cli.output.json_encoding import encode_json
from jaxdet.cli.output.recognition import is_proposal_list


@pytest.fixture(autouse=True, params=["unknown", "unwritable"])
def disable_persistent_cache(request, monkeypatch, tmp_path):
    """Overrides the fixture of conftest.py with a home directory in which nothing can be stored."""

    def raise_key_error(user_id):
        raise KeyError(user_id)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("jaxdet.cli.compilation_cache._evict_unreadable_entries", lambda: None)
    monkeypatch.setattr("jax.config.update", lambda *_: None)
    for name in ("HOME", "XDG_CACHE_HOME", "XDG_STATE_HOME", "JAX_COMPILATION_CACHE_DIR"):
        monkeypatch.delenv(name, raising=False)
    if request.param == "unknown":
        monkeypatch.setattr(pwd, "getpwuid", raise_key_error)
    else:
        monkeypatch.setenv("HOME", os.devnull)


def test_output_files_replace_earlier_output_without_home_directory(tmp_path):
    spec = OutputSpec("propose --json", is_proposal_list)
    path = Path("a.json")
    for image_name in ("a.png", "b.png"):
        outputs = OutputFiles([], overwrite=False)
        outputs.check_paths(spec, [path])
        outputs.write_file(spec, path, encode_json([{"image": image_name, "box": [0, 0, 1, 1]}]))
    assert json.loads(path.read_text())[0]["image"] == "b.png"
    assert list(tmp_path.iterdir()) == [tmp_path / path]


def test_caches_are_skipped_without_home_directory(tmp_path):
    cache_compilations()
    [doubled] = jit_with_trace_cache(lambda x: 2 * x, "double")(np.ones(1, np.float32))
    assert doubled.tolist() == [2]
    assert not list(tmp_path.iterdir())
