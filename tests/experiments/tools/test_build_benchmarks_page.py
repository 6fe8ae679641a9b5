import datetime
import re
import typing

from PIL import Image

from experiments.benchmarks.common.results import Machine, Result, read_results
from experiments.benchmarks.common.tables import RATIO, Column, Plot, Section, Table
from experiments.tools.build_benchmarks_page import DOCS_DIRECTORY, PAGE_NAME, build_page, save_plot

CPU = Machine("Example CPU", 2, "cpu")
GPU = Machine("Host CPU", 16, "Example GPU")


def make_result(section, machine):
    columns = [Column("Case"), Column("Time, ms"), Column("Speedup", RATIO)]
    table = Table(section=section, title="Title", method="Method.", columns=columns, rows=[["a", 1234.5, 2.44]])
    return Result("python -m example", datetime.date(2027, 1, 7), machine, {"jax": "1.2.3"}, [table])


def test_committed_page_equals_generated_page():
    committed = (DOCS_DIRECTORY / PAGE_NAME).read_text(encoding="utf-8")
    assert committed == build_page(read_results()), "run python -m experiments.tools.build_benchmarks_page"


def test_committed_results_are_not_quick_runs():
    assert not [name for name, result in read_results().items() if "--quick" in result.command]


def test_committed_results_have_their_plots():
    for result in read_results().values():
        for table in result.tables:
            assert table.plot is None or (DOCS_DIRECTORY / "images" / table.plot.file_name).is_file()


def test_build_page_has_anchor_for_every_section_without_results():
    headings = re.findall(r"^## (.+)$", build_page({}), re.MULTILINE)
    anchors = [heading.lower().replace(" ", "-") for heading in headings]
    assert anchors == ["method", *typing.get_args(Section)]


def test_build_page_shows_unlisted_result_in_its_section_with_its_machine():
    page = build_page({"accelerator": make_result("gpu", GPU), "sweep_peers": make_result("sweep", CPU)})
    earlier_sections, gpu_section = page.split("## GPU")
    assert "Default machine: 2 cores of Example CPU, 2027-01-07, with jax 1.2.3." in earlier_sections
    assert "`python -m example` on Example GPU with 16 cores of Host CPU" in gpu_section
    assert "| a | 1,200 | 2.4x |" in gpu_section


def test_save_plot_writes_png_for_rows_with_empty_cells(tmp_path):
    columns = [Column("Series"), Column("1"), Column("10")]
    table = Table(section="claims", title="Title", method="Method.", columns=columns, rows=[["a", None, 0.5]])
    save_plot(table, Plot("plot.png", "x", "y", [1, 10]), tmp_path / "plot.png")
    with Image.open(tmp_path / "plot.png") as image:
        assert image.format == "PNG"
