"""The `jaxdet` program: command registration, and the reporting of errors and warnings."""

import gc
import io
import sys
import warnings
from typing import Annotated

import typer

from jaxdet.cli.commands.check import check_dataset
from jaxdet.cli.commands.demo import run_demo
from jaxdet.cli.commands.detect import detect_objects
from jaxdet.cli.commands.evaluate import evaluate_model
from jaxdet.cli.commands.propose import propose_regions
from jaxdet.cli.commands.sweep import sweep_classifier
from jaxdet.cli.commands.train import train_model
from jaxdet.cli.output.console import escape_control_characters, print_error, stderr, stdout
from jaxdet.errors import DataWarning, InputError, TrainingError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command("demo")(run_demo)
app.command("sweep")(sweep_classifier)
app.command("propose")(propose_regions)
app.command("check")(check_dataset)
app.command("train")(train_model)
app.command("detect")(detect_objects)
app.command("eval")(evaluate_model)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        stdout.print(f"jaxdet {version('jaxdet')}")
        raise typer.Exit


@app.callback()
def _declare_global_options(
    _version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Object detection in JAX."""


def _print_warning(message: Warning | str, *_args: object, **_kwargs: object) -> None:
    stderr.print(f"warning: {escape_control_characters(message)}")


def launch() -> None:
    """Runs `main` with less frequent garbage collection. This is the entry point of the `jaxdet` executable."""
    gc.set_threshold(50_000)  # Importing and tracing create about a million long-lived objects.
    try:
        main()
    finally:
        gc.freeze()  # Exclude those objects from the collection at interpreter exit.


def main(args: list[str] | None = None) -> None:
    """Runs one command and exits. Invalid input gives one line on standard error and exit status 1."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # The locale may be unable to encode a class name.
    with warnings.catch_warnings():
        warnings.simplefilter("always", DataWarning)
        warnings.showwarning = _print_warning
        try:
            app(args, prog_name="jaxdet")
        except (InputError, OSError, TrainingError) as error:
            print_error(error)
            sys.exit(1)
