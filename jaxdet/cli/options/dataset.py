"""The argument and options that select a dataset."""

from collections.abc import Collection
from pathlib import Path
from typing import Annotated

import typer

DataArgument = Annotated[
    Path, typer.Argument(metavar="DATA", help="A VOC, COCO or YOLO directory, a .json file or a data.yaml.")
]
ImagesOption = Annotated[
    Path | None, typer.Option(metavar="DIR", help="The image directory, if the images are not in DATA.")
]
FormatOption = Annotated[
    str | None, typer.Option(metavar="voc|coco|yolo", help="The annotation format to read, if DATA has several.")
]


def resolve_split_option(split: str, splits: Collection[str]) -> str | None:
    """Returns the member of `splits` that the value of `--split` refers to, or None for "all"."""
    from jaxdet.data.splits import resolve_split

    if split == "all" and split not in splits:
        return None
    return resolve_split(split, splits)
