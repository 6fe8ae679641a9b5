import msgspec
import pytest

from jaxdet import InputError
from jaxdet.data import parsers
from tests.support.dataset_files import write_files

NESTED_XML_ENTITIES = '<!DOCTYPE a [<!ENTITY x "ha"><!ENTITY y "&x;&x;&x;">]><annotation>&y;</annotation>'
EXPONENTIAL_YAML_ALIASES = "a0: &a0 [x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(60))


@pytest.mark.parametrize(
    ("parse", "content", "message"),
    [
        (parsers.read_xml, NESTED_XML_ENTITIES, "entities"),
        (parsers.read_xml, NESTED_XML_ENTITIES.encode("utf-16"), "entities"),
        (parsers.read_xml, '<!DOCTYPE a [<!ENTITY x SYSTEM "other.txt">]><a>&x;</a>', "entities"),
        (parsers.read_xml, "<a>" * 100_000, "limit of 64 levels"),
        (parsers.read_xml, b"<a>\ncaf\xe9</a>", "line 2: not UTF-8"),
        (parsers.read_yaml, "names: !!python/object/apply:builtins.list [[a]]", "line 1: .*Python objects"),
        (parsers.read_yaml, "[" * 100_000, "limit of 64 levels"),
        (parsers.read_yaml, "a: &a [*a]", "recursive"),
        (parsers.read_yaml, EXPONENTIAL_YAML_ALIASES, "aliases expand past the limit"),
        (parsers.read_yaml, f"a: &a {'x' * 2000}\nb: [{'*a, ' * 600}]", "aliases expand past the limit"),
        (parsers.read_json, '{"a": 1,\n "b": oops}', "line 2: .*oops"),
        (parsers.read_json, b'{"a":\n"caf\xe9"}', "line 2: not UTF-8"),
        (parsers.read_json, "{}".encode("utf-16")[:-1], "not UTF-8"),
        (parsers.read_json, "", "empty"),
        (parsers.read_text, b"cat\ncaf\xe9", "line 2: not UTF-8"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else None,
)
def test_parsers_reject_unsafe_or_invalid_file_by_name(tmp_path, parse, content, message):
    write_files(tmp_path, {"sample": content})
    with pytest.raises(InputError, match=rf"sample.*{message}"):
        parse(tmp_path / "sample")


class EmptySchema(msgspec.Struct):
    """A schema that makes msgspec skip every field."""


@pytest.mark.parametrize(
    ("opening", "schema"),
    [("[", object), ('{"a":', object), ('{"a":', EmptySchema)],
    ids=["array", "object", "skipped"],
)
def test_read_json_rejects_excessive_nesting(tmp_path, opening, schema):
    # Python 3.14 limits recursion in C by stack size, so msgspec can skip over 100,000 levels.
    write_files(tmp_path, {"sample.json": opening * 1_000_000})
    with pytest.raises(InputError, match=r"sample\.json: nested past Python's recursion limit"):
        parsers.read_json(tmp_path / "sample.json", schema)


@pytest.mark.parametrize(
    ("parse", "mebibytes"),
    [(parsers.read_json, 2048), (parsers.read_text, 256), (parsers.read_xml, 32), (parsers.read_yaml, 1)],
)
def test_parsers_enforce_size_limit(tmp_path, parse, mebibytes):
    path = tmp_path / "sparse"
    with path.open("wb") as file:
        file.truncate(mebibytes * 2**20 + 1)
    with pytest.raises(InputError, match=f"limit of {mebibytes:,} MiB"):
        parse(path)


def test_read_yaml_expands_aliases_within_limit(tmp_path):
    write_files(tmp_path, {"a.yaml": "a: &a [x]\nb: *a"})
    assert parsers.read_yaml(tmp_path / "a.yaml") == {"a": ["x"], "b": ["x"]}


def test_read_json_escapes_only_undecodable_file_name_bytes(tmp_path):
    path = tmp_path / "a.json"
    path.write_text(r'["caf\udce9", "caf\udcc3\udca9", "\ud83d\udc80", "C:\\udc80"]')
    assert parsers.read_json(path) == ["caf%e9", "café", "\U0001f480", r"C:\udc80"]
