"""Result files, and the command-line options that all experiments share.

An experiment calls `create_parser`, adds its options, fills in `Table`s and passes them to `write_result`.
"""

import argparse
import datetime
import importlib.metadata
import os
import platform
import re
import shlex
import sys
from collections.abc import Iterable
from pathlib import Path

import msgspec

from experiments.benchmarks.common.tables import Table, format_table

RESULTS_DIRECTORY = Path(__file__).resolve().parents[2] / "results"

_COMMAND_PREFIX = "python -m "
_BASE_LIBRARIES = ("jax", "flax", "numpy")
_INSTRUCTION_SETS = {"amx_tile": "AMX", "avx512f": "AVX-512", "avx2": "AVX2"}  # by /proc/cpuinfo flag, newest first


class Machine(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The hardware of a measurement.

    Attributes:
        processor: The CPU model, and its newest vector instruction set.
        core_count: The number of CPU cores that the process may use.
        device: The `device_kind` of JAX's first device, which is "cpu" without an accelerator.
    """

    processor: str
    core_count: int
    device: str


class Result(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The content of a result file.

    Attributes:
        command: The command that repeats the measurement, with a placeholder for each path.
        date: The UTC date of the measurement.
        machine: The hardware.
        versions: The versions of Python and of the libraries that affect the measurement, by name.
        tables: The measurements.
    """

    command: str
    date: datetime.date
    machine: Machine
    versions: dict[str, str]
    tables: list[Table]


def create_parser(description: str | None, module_name: str | None = None) -> argparse.ArgumentParser:
    """Returns a parser with `--output-directory` and `--quick`.

    Add only `--options` to it, and give paths `type=Path`, so that `format_command` can omit them.

    Args:
        description: The help text.
        module_name: The name of the experiment's module; by default the one that `python -m` runs.
    """
    if module_name is None:
        main_spec = sys.modules["__main__"].__spec__
        if main_spec is None:
            raise SystemExit("run this script from the checkout as a module: python -m experiments.<package>.<name>")
        module_name = main_spec.name
    parser = argparse.ArgumentParser(
        prog=_COMMAND_PREFIX + module_name,
        description=description,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "--output-directory",
        type=Path,
        help="directory for the result file (default: experiments/results, or no file with --quick)",
    )
    parser.add_argument("--quick", action="store_true", help="run a tiny workload, to test the script")
    return parser


def get_result_name(module_name: str) -> str:
    """Returns the stem of a module's result file, such as "sweep_peers" for `experiments.benchmarks.sweep.peers`."""
    return module_name.removeprefix("experiments.").removeprefix("benchmarks.").replace(".", "_")


def format_command(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> str:
    """Returns the command with all options that differ from their defaults. Each path becomes a placeholder."""
    words = []
    for name, value in vars(arguments).items():
        if name == "output_directory" or value == parser.get_default(name):
            continue
        words.append("--" + name.replace("_", "-"))
        if value is not True:
            items = value if isinstance(value, list) else [value]
            words += [name.upper() if isinstance(item, Path) else shlex.quote(str(item)) for item in items]
    return " ".join([parser.prog, *words])


def write_result(
    tables: Iterable[Table],
    parser: argparse.ArgumentParser,
    arguments: argparse.Namespace,
    libraries: Iterable[str] = (),
    name_suffix: str = "",
) -> None:
    """Prints the non-empty `tables` and writes them to the experiment's result file, which is replaced.

    Args:
        tables: The measurements.
        parser: The parser from `create_parser`.
        arguments: The parsed arguments, unmodified.
        libraries: The distribution names of the peers, whose versions are recorded with those of JAX, Flax and NumPy.
        name_suffix: Appended to the stem of the file, for an experiment that has one result for each dataset.
    """
    versions = {"Python": platform.python_version()}
    versions |= {name: importlib.metadata.version(name) for name in (*_BASE_LIBRARIES, *libraries)}
    result = Result(
        command=format_command(parser, arguments),
        date=datetime.datetime.now(datetime.UTC).date(),
        machine=_describe_machine(),
        versions=versions,
        tables=[table for table in tables if table.rows],
    )
    for table in result.tables:
        print(f"\n{table.title}\n\n{format_table(table)}", flush=True)
    if arguments.quick and arguments.output_directory is None:
        return
    output_directory = arguments.output_directory or RESULTS_DIRECTORY
    output_directory.mkdir(parents=True, exist_ok=True)
    result_name = get_result_name(parser.prog.removeprefix(_COMMAND_PREFIX))
    (output_directory / f"{result_name}{name_suffix}.json").write_bytes(_encode_result(result))


def read_results(directory: Path = RESULTS_DIRECTORY) -> dict[str, Result]:
    """Returns the result files in `directory` by stem, in alphabetical order."""
    results = {}
    for path in sorted(directory.glob("*.json")):
        try:
            results[path.stem] = msgspec.json.decode(path.read_bytes(), type=Result)
        except msgspec.DecodeError as error:
            raise ValueError(f"{path} is not a valid result file: {error}") from None
    return results


def _encode_result(result: Result) -> bytes:
    """Returns indented JSON with each row and each column on one line, so that diffs are readable."""
    text = msgspec.json.format(msgspec.json.encode(result), indent=2)
    # Only the cells of rows and the fields of columns are indented by 10 spaces, and their closing brackets by 8.
    return re.sub(rb"\n {10}|\n {8}(?=[]}])", b" ", text) + b"\n"


def _describe_machine() -> Machine:
    import jax  # Deferred, so that the benchmarks of host code do not load JAX before they measure.

    core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return Machine(_describe_processor(), core_count or 1, jax.devices()[0].device_kind)


def _describe_processor() -> str:
    cpu_info_path = Path("/proc/cpuinfo")
    cpu_info = cpu_info_path.read_text() if cpu_info_path.exists() else ""
    model_match = re.search(r"^model name\s*:\s*(.+)$", cpu_info, re.MULTILINE)
    model = model_match[1].strip() if model_match else platform.processor() or platform.machine()
    flags = set(cpu_info.split())
    instruction_sets = [name for flag, name in _INSTRUCTION_SETS.items() if flag in flags]
    return f"{model} ({instruction_sets[0]})" if instruction_sets else model
