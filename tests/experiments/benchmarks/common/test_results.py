from pathlib import Path

import jax
import pytest

from experiments.benchmarks.common import results
from experiments.benchmarks.common.tables import Column, Table


@pytest.fixture
def parser():
    parser = results.create_parser("Description.", "experiments.benchmarks.sweep.example")
    parser.add_argument("--voc", type=Path)
    parser.add_argument("--methods", nargs="+", default=["a"])
    parser.add_argument("--rounds", type=int, default=3)
    return parser


@pytest.fixture
def table():
    columns = [Column("Case"), Column("Time, s")]
    return Table(section="sweep", title="Title", method="Method.", columns=columns, rows=[["a", 1.5], ["b", None]])


def test_write_result_round_trips_tables_and_records_environment(parser, table, tmp_path):
    results.write_result([table], parser, parser.parse_args(["--output-directory", str(tmp_path)]), ["pytest"])
    result = results.read_results(tmp_path)["sweep_example"]
    assert result.tables == [table]
    assert result.versions["jax"] == jax.__version__
    assert result.versions["pytest"] == pytest.__version__
    assert result.machine.device == jax.devices()[0].device_kind


def test_format_command_omits_paths_and_defaults(parser):
    arguments = parser.parse_args(["--voc", "/data/voc", "--output-directory", "/results", "--methods", "b", "c"])
    command = results.format_command(parser, arguments)
    assert command == "python -m experiments.benchmarks.sweep.example --voc VOC --methods b c"


def test_write_result_with_quick_does_not_replace_committed_results(parser, table, tmp_path, monkeypatch):
    monkeypatch.setattr(results, "RESULTS_DIRECTORY", tmp_path)
    results.write_result([table], parser, parser.parse_args(["--quick"]))
    assert not list(tmp_path.iterdir())


def test_read_results_names_invalid_file(tmp_path):
    (tmp_path / "invalid.json").write_text("{}")
    with pytest.raises(ValueError, match=r"invalid\.json is not a valid result file"):
        results.read_results(tmp_path)
