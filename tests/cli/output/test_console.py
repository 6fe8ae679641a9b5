from jaxdet.cli.output.console import escape_control_characters


def test_escape_control_characters_keeps_letters():
    assert escape_control_characters("café 개\t\x9b\u202e\udcff") == "café 개\\t\\x9b\\u202e\\udcff"
