import shutil

import pytest
from huggingface_hub import constants

from tests.support.classifier_files import write_red_classifier


@pytest.fixture
def offline_hub_cache(tmp_path, monkeypatch):
    """Puts huggingface_hub in offline mode with an empty cache, and returns the cache directory."""
    cache_directory = tmp_path / "cache"
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache_directory))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    return cache_directory


@pytest.fixture(scope="session")
def red_classifier_directory(tmp_path_factory):
    """A timm model directory that tests must not modify."""
    return write_red_classifier(tmp_path_factory.mktemp("red"))


@pytest.fixture
def classifier_directory(tmp_path, red_classifier_directory):
    """A modifiable copy of `red_classifier_directory`."""
    return shutil.copytree(red_classifier_directory, tmp_path / "model")
