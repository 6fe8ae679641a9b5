"""Builds the manual as a site, and checks its references and navigation."""

import importlib
import inspect
import pkgutil
import re
import shutil
import subprocess
import sys
import tomllib

import jax
import pytest
import typer

import jaxdet
from jaxdet.cli.app import app
from tests.support.doc_fixtures import REPOSITORY_ROOT

DOCS_DIRECTORY = REPOSITORY_ROOT / "docs"
PUBLIC_SUBPACKAGES = [
    module.name
    for module in pkgutil.iter_modules(jaxdet.__path__, "jaxdet.")
    if module.ispkg and hasattr(importlib.import_module(module.name), "__all__")
]


@pytest.fixture(scope="module")
def site_directory(tmp_path_factory):
    pytest.importorskip("zensical", reason="requires the docs extra")
    directory = tmp_path_factory.mktemp("site")
    shutil.copy(REPOSITORY_ROOT / "zensical.toml", directory)
    shutil.copytree(DOCS_DIRECTORY, directory / "docs")
    command = [sys.executable, "-m", "zensical", "build", "--strict"]
    result = subprocess.run(command, cwd=directory, capture_output=True, text=True, check=False)
    output = result.stdout + result.stderr
    assert result.returncode == 0, output
    assert "griffe:" not in output, f"a docstring does not match its signature:\n{output}"
    return directory / "build" / "site"


@pytest.mark.parametrize("package_name", ["jaxdet", *PUBLIC_SUBPACKAGES])
def test_api_reference_lists_every_public_name(site_directory, package_name):
    package = importlib.import_module(package_name)
    page_name = package_name.rpartition(".")[2]
    html = (site_directory / "api" / f"{page_name}.html").read_text("utf-8")
    names = [name for name in package.__all__ if not inspect.ismodule(getattr(package, name))]
    assert not [name for name in names if f'id="{package_name}.{name}"' not in html]
    assert "<blockquote>" not in html, "a doctest is not rendered as code"


def test_command_reference_lists_every_option(site_directory):
    html = (site_directory / "commands.html").read_text("utf-8")
    for name, command in typer.main.get_command(app).commands.items():
        section = html.partition(f'id="jaxdet-{name}"')[2].partition("<h2")[0]
        options = [option for parameter in command.params for option in parameter.opts if option.startswith("--")]
        assert not [option for option in ["--help", *options] if option not in section], name


def test_site_loads_no_remote_resources(site_directory):
    html = (site_directory / "commands.html").read_text("utf-8")
    assert not re.search(r'<(script|link|img)[^>]* (src|href)="(https?:)?//', html)


def test_site_index_redirects_to_getting_started(site_directory):
    assert "getting-started.html" in (site_directory / "index.html").read_text("utf-8")


def test_navigation_lists_every_page():
    pages = [path.relative_to(DOCS_DIRECTORY).as_posix() for path in DOCS_DIRECTORY.rglob("*.md")]
    config = tomllib.loads((REPOSITORY_ROOT / "zensical.toml").read_text("utf-8"))
    assert sorted(jax.tree.leaves(config["project"]["nav"])) == sorted(pages)


def test_readme_links_to_every_page():
    links = set(re.findall(r"\]\(([^)#]+)", (REPOSITORY_ROOT / "README.md").read_text("utf-8")))
    assert not [link for link in links if not (REPOSITORY_ROOT / link).exists()]
    assert {f"docs/{path.name}" for path in DOCS_DIRECTORY.glob("*.md")} <= links


def test_every_image_is_used():
    text = "".join(path.read_text("utf-8") for path in DOCS_DIRECTORY.glob("*.md"))
    assert not [path.name for path in (DOCS_DIRECTORY / "images").iterdir() if f"images/{path.name}" not in text]


def test_methods_page_lists_every_setting():
    text = (DOCS_DIRECTORY / "methods.md").read_text("utf-8")
    for detector_class in jaxdet.detectors.METHODS.values():
        names = inspect.signature(detector_class.Settings).parameters
        assert not [name for name in names if f"`{name}`" not in text]
