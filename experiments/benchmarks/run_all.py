"""Runs the CPU experiments in order of importance, each in a new process, and continues after a failure.

Groups: "timing" needs an idle machine. "accuracy" gives the same results on a busy one. "long" trains the five methods
on VOC, and runs only on request. An experiment is skipped if an option that it needs is not given.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Experiment:
    """One script that `run_all` runs.

    Attributes:
        name: The name of the module, relative to `experiments`.
        minutes: The estimated time on two cores.
        options: The options of the script, in which `{voc}`, `{bccd}` and `{models}` are directories.
        group: One of `GROUPS`.
        needs_sahi: Whether the script needs the interpreter of `--sahi-python`.
    """

    name: str
    minutes: float
    options: str = ""
    group: str = "timing"
    needs_sahi: bool = False

    @property
    def module_name(self) -> str:
        return f"experiments.{self.name}"


GROUPS = ("timing", "accuracy", "long")
EXPERIMENTS = (
    Experiment("benchmarks.sweep.peers", 8),
    Experiment("benchmarks.inference.latency", 1.5),
    Experiment("benchmarks.inference.torchvision_import", 1),
    Experiment("benchmarks.ops.operations", 1),
    Experiment("benchmarks.training.step_time", 1.5),
    Experiment("benchmarks.training.accuracy", 11, "--dataset {bccd} --models {models}/bccd"),
    Experiment("benchmarks.inference.packaged_accuracy", 4, "--voc {voc}", group="accuracy"),
    Experiment("benchmarks.host.commands", 3),
    Experiment("benchmarks.host.selective_search", 1.2, "--voc {voc}"),
    Experiment("benchmarks.host.evaluation", 1.3),
    Experiment("benchmarks.host.dataset_loading", 1.2),
    Experiment("benchmarks.ops.kernels", 0.4),
    Experiment("benchmarks.sweep.tiled_latency", 0.8),
    Experiment("benchmarks.inference.tiled_latency", 1, needs_sahi=True),
    Experiment("benchmarks.sweep.tiled_scaling", 1.2),
    Experiment(
        "benchmarks.inference.tiled_accuracy", 0.5, "--bccd {bccd} --model {models}/bccd/faster-rcnn", group="accuracy"
    ),
    Experiment("benchmarks.training.trunk_time", 0.6),
    Experiment("benchmarks.sweep.crop_baseline", 0.8),
    Experiment("claims.window_counts", 0.3),
    Experiment("claims.textbook_shapes", 0.1, group="accuracy"),
    Experiment("benchmarks.sweep.scaling", 0.6),
    Experiment("benchmarks.host.image_files", 0.2),
    Experiment("benchmarks.inference.memory", 1, group="accuracy"),
    Experiment("claims.stage_timing", 1.3, "--voc {voc}"),
    Experiment("claims.method_comparison", 18, "--voc {voc} --models {models}/voc", group="long"),
    Experiment("claims.grid_iou", 0.8, "--voc {voc} --model {models}/voc/overfeat", group="long"),
    Experiment("claims.proposal_recall", 1.2, "--voc {voc} --model {models}/voc/faster-rcnn", group="long"),
    Experiment("tools.build_packaged_model", 1.5, "--voc {voc} --destination {models}/packaged", group="long"),
)


def build_command(experiment: Experiment, arguments: argparse.Namespace, model_directory: Path) -> list[str]:
    """Returns the command line of `experiment`.

    Raises:
        LookupError: If `arguments` lacks an option that the experiment needs. The message is the name of the option.
    """
    directories = {"voc": arguments.voc, "bccd": arguments.bccd, "models": model_directory}
    for name, directory in directories.items():
        if directory is None and f"{{{name}}}" in experiment.options:
            raise LookupError(f"--{name}")
    if experiment.needs_sahi and arguments.sahi_python is None:
        raise LookupError("--sahi-python")
    interpreter = arguments.sahi_python if experiment.needs_sahi else sys.executable
    command = [str(interpreter), "-m", experiment.module_name]
    command += [word.format(**directories) for word in experiment.options.split()]
    if arguments.output_directory:
        command += ["--output-directory", str(arguments.output_directory)]
    if arguments.quick:
        command.append("--quick")
    return command


def run_experiment(experiment: Experiment, arguments: argparse.Namespace, model_directory: Path) -> str:
    """Runs `experiment`, and returns its status, which starts with "passed", "failed" or "skipped"."""
    try:
        command = build_command(experiment, arguments, model_directory)
    except LookupError as error:
        return f"skipped: needs {error}"
    environment = dict(os.environ)
    if not arguments.quick:
        environment.pop("JAX_COMPILATION_CACHE_DIR", None)  # first calls must compile
    start_time = time.perf_counter()
    try:
        exit_status = subprocess.run(command, env=environment).returncode
    except OSError as error:
        return f"failed: {error}"
    minutes = (time.perf_counter() - start_time) / 60
    outcome = f"failed with exit status {exit_status}" if exit_status else "passed"
    return f"{outcome} in {minutes:.1f} min"


def select_experiments(arguments: argparse.Namespace) -> list[Experiment]:
    if arguments.only:
        return [experiment for experiment in EXPERIMENTS if experiment.name in arguments.only]
    in_groups = [experiment for experiment in EXPERIMENTS if experiment.group in arguments.groups]
    return [experiment for experiment in in_groups if experiment.name not in arguments.skip]


def main(argv: list[str] | None = None) -> int:
    """Returns 1 if an experiment failed, and 0 otherwise."""
    names = [experiment.name for experiment in EXPERIMENTS]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--voc", type=Path, help="directory of PASCAL VOC 2007")
    parser.add_argument("--bccd", type=Path, help="directory of the BCCD dataset")
    parser.add_argument("--models", type=Path, help="directory for trained models (default: a temporary one)")
    parser.add_argument("--sahi-python", type=Path, help="interpreter of an environment with the sahi extra")
    parser.add_argument("--groups", nargs="+", choices=GROUPS, default=["timing", "accuracy"])
    parser.add_argument("--only", nargs="+", choices=names, metavar="NAME", help="run these, whatever their group")
    parser.add_argument("--skip", nargs="+", choices=names, metavar="NAME", default=[], help="omit these")
    parser.add_argument("--output-directory", type=Path, help="directory for results (default: experiments/results)")
    parser.add_argument("--quick", action="store_true", help="run tiny workloads, to test the scripts")
    parser.add_argument("--list", action="store_true", help="print the selected experiments without running them")
    arguments = parser.parse_args(argv)
    experiments = select_experiments(arguments)
    if arguments.list:
        for experiment in experiments:
            print(f"{experiment.name:42}{experiment.group:10}{experiment.minutes:5.1f} min")
        print(f"{'Total':52}{sum(experiment.minutes for experiment in experiments):5.1f} min")
        return 0

    statuses = {}
    with tempfile.TemporaryDirectory() as temporary_directory:
        for experiment in experiments:
            print(f"\n=== {experiment.name} (about {experiment.minutes:g} min)", flush=True)
            model_directory = arguments.models or Path(temporary_directory)
            statuses[experiment.name] = run_experiment(experiment, arguments, model_directory)
            print(f"=== {experiment.name} {statuses[experiment.name]}", flush=True)
    print()
    for name, status in statuses.items():
        print(f"{name:42}{status}")
    return int(any(status.startswith("failed") for status in statuses.values()))


if __name__ == "__main__":
    sys.exit(main())
