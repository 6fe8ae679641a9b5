"""Runs the examples of README.md and docs/. docs/contributing.md describes the markers that control them."""

import re
import shlex

import pytest
import typer
from sybil import Sybil
from sybil.parsers.markdown import CodeBlockParser, PythonCodeBlockParser, SkipParser

import jaxdet
from jaxdet.cli.app import app, main
from tests.support import doc_fixtures
from tests.support.doc_fixtures import REPOSITORY_ROOT

PAGES = [REPOSITORY_ROOT / "README.md", *sorted((REPOSITORY_ROOT / "docs").glob("*.md"))]
OPTIONAL_MODULES = {"timm", "torch", "torchvision"}
RUN_MARKER = "<!-- run -->"


def find_commands(script):
    """Yields the arguments of each `jaxdet` command in `script`, including those that a launcher starts."""
    for line in script.replace("\\\n", " ").splitlines():
        lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
        lexer.whitespace_split = True
        arguments = None
        for token in [*lexer, ";"]:
            if arguments is None:
                option_value = token.partition("=")[2]
                yield from find_commands(option_value)
                arguments = [] if token == "jaxdet" else None
            elif set(token) <= set(lexer.punctuation_chars):
                yield arguments
                arguments = None
            else:
                arguments.append(token)


def parse_command(arguments):
    """Raises a usage error if the command line rejects `arguments`. Does not run the command."""
    name, *options = arguments
    command = typer.main.get_command(app).commands[name]
    command.make_context(name, options)


def run_marked_commands(block):
    preceding_text = block.document.text[: block.start]
    if not preceding_text.rstrip().endswith(RUN_MARKER):
        return
    commands = list(find_commands(block.parsed))
    assert commands, f"line {block.line}: the block has no jaxdet command"
    for arguments in commands:
        doc_fixtures.create_input_files(shlex.join(arguments))
        with pytest.raises(SystemExit) as exit_info:
            main(arguments)
        assert exit_info.value.code == 0, f"line {block.line}: jaxdet {shlex.join(arguments)}"


def parse_blocks(page, *parsers):
    return list(Sybil(parsers).parse(page).examples())


def parametrize_pages(pattern):
    """Parametrizes a test over the pages that match the regular expression `pattern`."""
    pages = [page for page in PAGES if re.search(pattern, page.read_text("utf-8"))]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@pytest.fixture
def example_environment(tmp_path, monkeypatch):
    """Provides an empty working directory and short training, without downloads or a persistent cache."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("jaxdet.cli.compilation_cache.cache_compilations", lambda: None)
    monkeypatch.setattr("platformdirs.user_cache_path", lambda _: tmp_path / ".cache")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr(jaxdet, "load_classifier", doc_fixtures.substitute_uncached_classifier(jaxdet.load_classifier))
    train = doc_fixtures.shorten_training(jaxdet.train)
    monkeypatch.setattr(jaxdet, "train", train)
    monkeypatch.setattr(jaxdet.training, "train", train)


@parametrize_pages(f"```python\n|{RUN_MARKER}\n")
@pytest.mark.filterwarnings("default::jaxdet.DataWarning")
@pytest.mark.usefixtures("example_environment")
def test_page_examples_run_in_order(page):
    blocks = parse_blocks(page, PythonCodeBlockParser(), SkipParser(), CodeBlockParser("sh", run_marked_commands))
    assert blocks
    skip_reasons = []
    for block in blocks:
        block.namespace.setdefault("__name__", "__main__")
        is_python = isinstance(block.parsed, str) and block.region.evaluator is not run_marked_commands
        if is_python:
            doc_fixtures.create_input_files(block.parsed)
        try:
            block.evaluate()
        except ModuleNotFoundError as error:
            if error.name not in OPTIONAL_MODULES:
                raise
            skip_reasons.append(f"the block at line {block.line} requires {error.name}")
    if skip_reasons:
        pytest.skip(f"{'; '.join(skip_reasons)}; the other blocks passed")


@parametrize_pages("```sh")
def test_page_commands_parse(page):
    for block in parse_blocks(page, CodeBlockParser("sh")):
        for arguments in find_commands(block.parsed):
            parse_command(arguments)


@parametrize_pages(r"-m experiments\.")
def test_page_experiment_modules_exist(page):
    for module_name in re.findall(r"-m (experiments(?:\.\w+)+)", page.read_text("utf-8")):
        assert REPOSITORY_ROOT.joinpath(*module_name.split(".")).with_suffix(".py").is_file()


def test_contributing_page_paths_exist():
    text = (REPOSITORY_ROOT / "docs" / "contributing.md").read_text("utf-8")
    paths = re.findall(r"`([\w/]+\.py)`", text)
    source_files = [path for name in ("jaxdet", "tests") for path in (REPOSITORY_ROOT / name).rglob("*.py")]
    assert paths
    assert not [path for path in paths if not any(source_file.match(path) for source_file in source_files)]
