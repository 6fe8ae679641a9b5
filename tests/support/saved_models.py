"""The models saved by earlier releases."""

import shutil
from pathlib import Path

SAVED_MODELS_DIRECTORY = Path(__file__).parents[1] / "store" / "saved"


def copy_saved_model(method, destination):
    """Copies the format 1 model of `method` to the new directory `destination`, and returns that directory."""
    return shutil.copytree(SAVED_MODELS_DIRECTORY / "format-1" / method, destination)
