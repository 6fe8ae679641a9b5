"""The options that select and configure a detector, for every command that loads one."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from jaxdet.cli.options.settings import format_setting, parse_setting
from jaxdet.cli.output.console import escape_control_characters, stderr
from jaxdet.errors import InputError

if TYPE_CHECKING:
    from jaxdet.detectors import Detector

_COCO_CATEGORY_COUNT = 90  # including the ten unused ids

ModelOption = Annotated[
    str | None,
    typer.Option(
        "--model",
        metavar="MODEL",
        help="A directory from `jaxdet train`, a Hub name, or a torchvision checkpoint. Default: the packaged model.",
    ),
]
SetOption = Annotated[
    list[str] | None,
    typer.Option(
        "--set", metavar="NAME=VALUE", help="Change a setting of the model, such as image_size=600. May be repeated."
    ),
]
ClassesOption = Annotated[
    str | None,
    typer.Option(
        "--classes", metavar="A,B,...|FILE", help="The model's class names, in order. A file has one name per line."
    ),
]


def load_model(model: str | None, settings: list[str] | None = None, classes: str | None = None) -> Detector:
    """Loads `--model` with `--set` and `--classes`, and reports any assumed values on standard error."""
    import jaxdet

    overrides = dict(map(parse_setting, settings or ()))
    class_names = None if classes is None else _parse_classes_option(classes)
    detector = jaxdet.load_detector(model, classes=class_names, **overrides)
    assumed_values = dict(detector.assumed)
    assumed_names = assumed_values.pop("classes", None)
    if assumed_names:
        _report_assumed_classes(model, assumed_names)
    if assumed_values:
        assignments = " ".join(f"{name}={format_setting(value)}" for name, value in assumed_values.items())
        message = f"Assuming torchvision's defaults: {assignments} (change with --set NAME=VALUE)"
        stderr.print(escape_control_characters(message))
    return detector


def get_model_paths(model: str | None, classes: str | None = None) -> list[Path]:
    """Returns the paths that `load_model` may read, which a command's outputs must not replace."""
    paths = []
    if model:
        model_path = Path(model).expanduser()
        paths += [model_path, model_path / "config.json", model_path / "model.safetensors"]
    if classes:
        paths.append(Path(classes))
    return paths


def _report_assumed_classes(model: str | None, names: Sequence[str]) -> None:
    abbreviated_names = names if len(names) < 5 else [*names[:3], "...", names[-1]]
    may_be_coco = len(names) == _COCO_CATEGORY_COUNT and names[0] != "person"
    hint = "--classes coco if they are COCO's" if may_be_coco else "--classes"
    message = f"{model} contains no class names. Assuming {', '.join(abbreviated_names)} (set with {hint})"
    stderr.print(escape_control_characters(message))


def _parse_classes_option(value: str) -> list[str] | str:
    """Returns the names in the file or comma-separated list `value`. "coco" is left for `load_detector` to resolve."""
    from jaxdet.data.formats.class_lists import read_class_list
    from jaxdet.data.problems import raise_or_warn

    if os.path.isfile(value):  # noqa: PTH113 (before Python 3.14, `Path.is_file` raises for a very long list)
        names, problems = read_class_list(value)
        raise_or_warn(problems)
    elif value.lower().endswith((".txt", ".names")):
        raise InputError(f"there is no file {value} for --classes")
    else:
        names = [name.strip() for name in value.split(",")]
    if "" in names:
        raise InputError(f"--classes {value} has an empty name at position {names.index('') + 1}")
    return value if value == "coco" else names
