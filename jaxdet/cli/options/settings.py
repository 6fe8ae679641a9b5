"""Parsing and formatting the `NAME=VALUE` arguments of `--set`."""

import json
import re
from collections.abc import Container
from pathlib import Path
from typing import Any

from jaxdet.errors import InputError

_LIST_ITEM = re.compile(r"[^][(),\s]+")


def split_settings(model: str | None, settings: list[str] | None) -> tuple[list[str], list[str]]:
    """Returns the `settings` that describe the torchvision checkpoint `model`, and the remaining ones.

    The first list is empty unless `model` is a file.
    """
    from jaxdet.store.importers.torchvision import IMPORT_KEYWORDS

    is_checkpoint_file = model is not None and Path(model).expanduser().is_file()
    import_settings = []
    other_settings = []
    for setting in settings or ():
        if is_checkpoint_file and parse_setting(setting)[0] in IMPORT_KEYWORDS:
            import_settings.append(setting)
        else:
            other_settings.append(setting)
    return import_settings, other_settings


def parse_setting(text: str, reserved_names: Container[str] = ("source", "like", "classes")) -> tuple[str, Any]:
    """Parses `NAME=VALUE`. The value is a number, a boolean, a flat list of those, or else a string.

    >>> parse_setting("anchor-sizes=((32,), (64,))"), parse_setting("weights=ema")
    (('anchor_sizes', [32, 64]), ('weights', 'ema'))
    """
    name, separator, value = text.partition("=")
    name = name.strip().replace("-", "_")
    if not separator or name in reserved_names:
        raise InputError(f"--set takes NAME=VALUE for a setting that the command prints, not {text!r}")
    try:
        items = [json.loads(item) for item in _LIST_ITEM.findall(value.lower())]
    except (ValueError, RecursionError):
        return name, value.strip()
    return name, items[0] if len(items) == 1 else items


def format_setting(value: object) -> str:
    """Formats `value` in the syntax that `--set` accepts."""
    if isinstance(value, tuple):
        return ",".join(f"{item:g}" for item in value)
    return str(value).lower()
