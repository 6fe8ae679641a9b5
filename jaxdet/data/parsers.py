"""Parsers for untrusted text, JSON, XML and YAML files, with limits on size and nesting."""

import json
import os
import re
import stat
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, ParseError, TreeBuilder

import msgspec
import yaml
from defusedxml import DefusedXmlException
from defusedxml.ElementTree import DefusedXMLParser

from jaxdet.errors import InputError
from jaxdet.text import escape_file_name

MAX_JSON_BYTES = 2**31
MAX_TEXT_BYTES = 2**28
MAX_XML_BYTES = 2**25
MAX_YAML_BYTES = 2**20
MAX_DEPTH = 64

_EXCERPT_RADIUS = 20  # The number of bytes quoted on each side of a JSON syntax error.

# Python's `json` writes the undecodable bytes of a file name as lone surrogates, which msgspec rejects. The first two
# alternatives consume an escaped backslash and a valid surrogate pair.
_FILE_NAME_BYTES_PATTERN = re.compile(rb"\\\\|\\ud[89ab]..\\u....|((?:\\udc[89a-f][0-9a-f])+)", re.IGNORECASE)

PathLike = str | os.PathLike[str]
type YamlValue = str | list[YamlValue] | dict[str, YamlValue]


def read_bytes(path: PathLike, max_bytes: int) -> bytes:
    """Returns a file's content. A regular file larger than `max_bytes` is rejected before it is read."""
    try:
        with open(path, "rb") as file:  # noqa: PTH123 (a `Path` costs as much as reading a small file)
            status = os.fstat(file.fileno())
            expected_size = status.st_size if stat.S_ISREG(status.st_mode) else max_bytes  # A pipe has no size.
            data = file.read(expected_size + 1) if expected_size <= max_bytes else b""
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    if max(expected_size, len(data)) > max_bytes:
        raise InputError(f"{path}: larger than the limit of {max_bytes // 2**20:,} MiB for this file type")
    return data


def read_text(path: PathLike, max_bytes: int = MAX_TEXT_BYTES, *, has_file_names: bool = False) -> str:
    """Returns the text of a UTF-8 or UTF-16 file, regardless of the locale.

    With `has_file_names`, bytes that are not UTF-8 are decoded as in a file name, so that they match that file.
    """
    return _decode_text(read_bytes(path, max_bytes), path, "surrogateescape" if has_file_names else "strict")


def read_lines(path: PathLike, *, has_file_names: bool = False) -> list[tuple[int, str]]:
    """Returns the 1-based line number and the stripped text of each non-blank line of `read_text`."""
    lines = (line.strip() for line in re.split("\r\n?|\n", read_text(path, has_file_names=has_file_names)))
    return [(line_number, line) for line_number, line in enumerate(lines, 1) if line]


def read_column(path: PathLike, *, has_file_names: bool = False) -> list[tuple[int, str]]:
    """Returns what `read_lines` does, without the quotes and empty cells that a spreadsheet adds to a single column."""
    lines = read_lines(path, has_file_names=has_file_names)
    lines = [(line_number, line) for line_number, line in lines if not re.fullmatch("sep=.", line)]
    if all(line.endswith((",", ";")) for _, line in lines):  # Otherwise a separator is part of its value.
        lines = [(line_number, line.rstrip(",; \t")) for line_number, line in lines]
    values = ((line_number, _unquote_cell(line)) for line_number, line in lines)
    return [(line_number, value) for line_number, value in values if value]


def read_text_prefix(path: PathLike, byte_count: int = 4096) -> str:
    """Returns the text of the first `byte_count` bytes, without leading whitespace, for format detection.

    Undecodable bytes are replaced, so that the format's reader reports them.
    """
    try:
        with Path(path).open("rb") as file:
            data = file.read(byte_count)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    return data.decode(json.detect_encoding(data), "replace").lstrip()


def read_json(path: PathLike, schema: Any = Any, max_bytes: int = MAX_JSON_BYTES) -> Any:
    """Parses a JSON file into an instance of `schema`.

    Args:
        path: The file to read.
        schema: A type expression that msgspec validates the content against, such as `list[SomeStruct]`. Fields that
            the schema omits are skipped without being constructed, and quoted numbers are accepted as numbers.
        max_bytes: The maximum file size.

    Raises:
        InputError: If the file is invalid. The message names the file, the cause, and the line or JSON path.
    """
    data = read_bytes(path, max_bytes)
    if json.detect_encoding(data) != "utf-8":
        data = _decode_text(data, path).encode()
    if b"\\" in data and b"\\udc" in data:  # A search for one byte is many times faster.
        data = _FILE_NAME_BYTES_PATTERN.sub(_escape_file_name_bytes, data)
    try:
        return msgspec.json.decode(data, type=schema, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(f"{path}: {error}") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        _decode_text(data, path)  # Raises if the cause is the encoding.
        raise InputError(_format_json_error(error, data, path)) from None
    except RecursionError:
        raise InputError(f"{path}: nested past Python's recursion limit") from None


def read_xml(path: PathLike) -> Element:
    """Parses XML in its declared encoding. Tags are converted to lowercase and lose their namespace."""
    data = read_bytes(path, MAX_XML_BYTES)
    # An editor that saves with a byte order mark does not update the declaration, so the mark takes precedence.
    content = data if json.detect_encoding(data) == "utf-8" else _decode_text(data, path)
    parser = DefusedXMLParser(target=_DepthLimitedTreeBuilder())
    try:
        parser.feed(content.lstrip())
        return parser.close()
    except DefusedXmlException:
        raise InputError(f"{path}: declares XML entities, which are never expanded") from None
    except (ParseError, ValueError, LookupError) as error:
        if b"encoding" not in data[:100]:
            _decode_text(data, path)  # Raises if the cause is the encoding.
        raise InputError(f"{path}: unreadable XML: {error}") from None


def read_yaml(path: PathLike) -> YamlValue | None:
    """Parses YAML into dicts, lists and strings only, so that a class named `no` or `007` keeps its name."""
    text = read_text(path, MAX_YAML_BYTES)
    try:
        _check_yaml_limits(text, path)
        return yaml.load(text, _UniqueKeyLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{path}{line}: unreadable YAML: {error.problem}") from None
    except yaml.YAMLError as error:
        raise InputError(f"{path}: unreadable YAML: {str(error).splitlines()[0]}") from None


def _unquote_cell(cell: str) -> str:
    is_quoted = re.fullmatch(r'"(?:[^"]|"")*+"', cell) if cell.startswith('"') else None
    return cell[1:-1].replace('""', '"').strip() if is_quoted else cell


def _decode_text(data: bytes, path: PathLike, errors: str = "strict") -> str:
    try:
        return data.decode(json.detect_encoding(data), errors)
    except UnicodeDecodeError as error:
        line_number = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line_number}: not UTF-8 text; save the file as UTF-8") from None


def _escape_file_name_bytes(match: re.Match[bytes]) -> bytes:
    return escape_file_name(match[1].decode("unicode_escape")).encode() if match[1] else match[0]


def _format_json_error(error: Exception, data: bytes, path: PathLike) -> str:
    """Returns the message for a msgspec syntax error, with a line number and an excerpt if the error has an offset."""
    offset_match = re.search(r" \(byte (\d+)\)", str(error))
    if offset_match is None:
        return f"{path}: the JSON is {'incomplete' if data.strip() else 'empty'} ({error})"
    offset = int(offset_match[1])
    line_number = data.count(b"\n", 0, offset) + 1
    excerpt = data[max(offset - _EXCERPT_RADIUS, 0) : offset + _EXCERPT_RADIUS].decode(errors="ignore")
    return f"{path}, line {line_number}: {error}, near {' '.join(excerpt.split())!r}"


def _check_yaml_limits(text: str, path: PathLike) -> None:
    """Rejects Python tags, excessive nesting, and excessive size. An alias counts with its expanded size."""
    expanded_size = 0
    size_by_anchor: dict[str | None, int] = {}
    open_collections: list[tuple[str | None, int]] = []  # The anchor, and `expanded_size` at the collection's start.
    for event in yaml.parse(text, yaml.BaseLoader):
        if isinstance(event, yaml.AliasEvent):
            expanded_size += size_by_anchor.get(event.anchor, 0)
        elif isinstance(event, yaml.ScalarEvent):
            size_by_anchor[event.anchor] = max(len(event.value), 1)
            expanded_size += size_by_anchor[event.anchor]
        elif isinstance(event, yaml.CollectionStartEvent):
            open_collections.append((event.anchor, expanded_size))
            expanded_size += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start_size = open_collections.pop()
            size_by_anchor[anchor] = expanded_size - start_size

        if len(open_collections) > MAX_DEPTH:
            raise InputError(f"{path}: nested past the limit of {MAX_DEPTH} levels")
        if expanded_size > MAX_YAML_BYTES:
            raise InputError(f"{path}: YAML aliases expand past the limit of {MAX_YAML_BYTES // 2**20} MiB")
        if "python/" in (getattr(event, "tag", None) or ""):
            line = f", line {event.start_mark.line + 1}" if event.start_mark else ""
            raise InputError(f"{path}{line}: Python objects in YAML are never loaded")


class _DepthLimitedTreeBuilder(TreeBuilder):
    """A tree builder that enforces `MAX_DEPTH` and converts tags to lowercase without a namespace."""

    depth = 0

    def start(self, tag: str, attrs: dict[str, str], /) -> Element:
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise ValueError(f"nested past the limit of {MAX_DEPTH} levels")
        return super().start(tag.rpartition("}")[2].lower(), attrs)

    def end(self, tag: str, /) -> Element:
        self.depth -= 1
        return super().end(tag.rpartition("}")[2].lower())


class _UniqueKeyLoader(yaml.BaseLoader):
    """A loader that constructs only dicts, lists and strings, and rejects repeated keys."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict:
        mapping = super().construct_mapping(node, deep)
        seen_keys = set()
        for key, _ in node.value:
            if key.value in seen_keys:
                raise yaml.MarkedYAMLError(problem=f"the key {key.value!r} is repeated", problem_mark=key.start_mark)
            seen_keys.add(key.value)
        return mapping
