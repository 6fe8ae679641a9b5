from types import SimpleNamespace

import pytest

import jaxdet
from jaxdet import DataWarning
from jaxdet.cli.options.model import load_model


@pytest.mark.parametrize("text", ["# animals\r\ncat\r\ncafé\r\n", "id;name\n1;café\n0;cat\n"])
def test_load_model_reads_classes_file_like_dataset(tmp_path, monkeypatch, text):
    path = tmp_path / "classes.csv"
    path.write_bytes(text.encode("utf-8-sig"))
    monkeypatch.setattr(jaxdet, "load_detector", lambda _, classes: SimpleNamespace(classes=classes, assumed={}))
    with pytest.warns(DataWarning, match=r"classes\.csv, line 1"):
        assert load_model(None, classes=str(path)).classes == ["cat", "café"]
