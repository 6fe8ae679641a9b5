import pytest

from jaxdet import InputError
from jaxdet.nn import find_classes

CLASSES = [
    "minivan",
    "minibus",
    "crane",
    "cab, hack, taxi",
    "crane",
    "pug, pug-dog",
    "dock",
    "Café",
    "traffic light",
    "1",
]


@pytest.mark.parametrize(
    ("label", "expected"),
    [
        ("MiniVan ", ("minivan", (0,))),
        ("taxi", ("taxi", (3,))),
        ("Cab, hack, taxi", ("cab, hack, taxi", (3,))),
        ("Crane", ("crane", (2, 4))),
        ("traffic_light", ("traffic light", (8,))),
        ("cafe\u0301", ("Café", (7,))),
        ("3", ("cab", (3,))),
        ("1", ("1", (9,))),
    ],
)
def test_find_classes_matches_names_synonyms_and_indices(label, expected):
    assert find_classes(CLASSES, label) == expected


def test_find_classes_prefers_exact_spelling():
    assert find_classes(["a", "A"], "A") == ("A", (1,))


@pytest.mark.parametrize(("label", "suggestions"), [("minivna", "'minivan', 'minibus'"), ("dog", "'pug-dog', 'dock'")])
def test_find_classes_suggests_nearest_names(label, suggestions):
    with pytest.raises(InputError, match=f"nearest names are {suggestions}"):
        find_classes(CLASSES, label)


@pytest.mark.parametrize("label", ["", "10", "-3", "9" * 5000])
def test_find_classes_rejects_empty_label_and_invalid_index(label):
    with pytest.raises(InputError, match="none of the 10 classes"):
        find_classes(CLASSES, label)
