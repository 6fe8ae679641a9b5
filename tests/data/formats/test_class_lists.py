import pytest

from jaxdet.data.formats.class_lists import read_class_list


@pytest.mark.parametrize(
    ("text", "expected", "message"),
    [
        ("id,name\n0,cat\n1,dog", ["cat", "dog"], "column of ids"),
        ("2\tdog\n1\tcat", ["cat", "dog"], "column of ids"),
        ('"cat, wild","0"\n"dog","1"', ["cat, wild", "dog"], "column of ids"),
        ("0: cat\n1: dog", ["cat", "dog"], "column of ids"),
        ("cat;0;#f00\ndog;1;#0f0", ["cat", "dog"], "column of ids"),
        ("cat,#f00\ndog,#0f0", ["cat,#f00", "dog,#0f0"], "several columns"),
        ("Class Name\ncat\ndog", ["cat", "dog"], "Headers"),
        ("name\naddress", ["name", "address"], "may be a header"),
        ("// animals\ncat", ["cat"], "Comments"),
    ],
)
def test_read_class_list_reports_headers_and_columns(tmp_path, text, expected, message):
    path = tmp_path / "classes.txt"
    path.write_text(text)
    names, [problem] = read_class_list(path)
    assert names == expected
    assert message in problem.kind
    assert "classes.txt, line 1" in problem.detail


@pytest.mark.parametrize("names", [["vehicle:car", "vehicle:bus"], ["16:9", "4:3"], ["cat, wild", "dog"], ["label"]])
def test_read_class_list_keeps_names_with_separators(tmp_path, names):
    path = tmp_path / "classes.txt"
    path.write_text("\n".join(names))
    assert read_class_list(path) == (names, [])
