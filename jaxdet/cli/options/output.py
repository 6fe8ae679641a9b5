"""The option that every command with output files shares."""

from typing import Annotated

import typer

OverwriteOption = Annotated[
    bool,
    typer.Option(
        "--overwrite",
        help="Also replace files that this command did not write, or that were edited since. Never replaces an input.",
    ),
]
