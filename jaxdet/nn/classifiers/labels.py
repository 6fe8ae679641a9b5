"""Looking up a classifier's classes by name, synonym or index."""

import difflib
import unicodedata
from collections.abc import Sequence

from jaxdet.errors import InputError

_MAX_SUGGESTIONS = 5
_MAX_LABEL_LENGTH = 100  # Longer labels are truncated for fuzzy matching and in messages.
_MAX_INDEX_DIGITS = 9

type _SynonymIndex = dict[str, dict[int, str]]
"""Maps a normalized synonym to the indices of its classes, each with the synonym's original spelling."""


def find_classes(classes: Sequence[str], label: str) -> tuple[str, tuple[int, ...]]:
    """Finds the classes that match `label`.

    A class matches its full name, each of its comma-separated synonyms, and its index. Case is ignored, and hyphens
    and underscores are treated as spaces. An exact match of a full name takes precedence.

    Returns:
        The name as spelled in `classes`, and the indices of all classes that have this name.

    Raises:
        InputError: No class matches. The message lists the most similar names.

    Example:
        >>> find_classes(["crane", "cab, taxi", "crane"], "Taxi")
        ('taxi', (1,))
        >>> find_classes(["crane", "cab, taxi", "crane"], "crane")
        ('crane', (0, 2))
    """
    exact_indices = tuple(index for index, name in enumerate(classes) if name == label)
    if exact_indices:
        return label, exact_indices

    synonym_index = _build_synonym_index(classes)
    query = _normalize_label(label)
    if query in synonym_index:
        matches = synonym_index[query]
        first_spelling = next(iter(matches.values()))
        return first_spelling, tuple(matches)

    if label.isdecimal() and len(label) <= _MAX_INDEX_DIGITS and int(label) < len(classes):
        first_synonym = classes[int(label)].split(",")[0]
        return first_synonym, (int(label),)

    suggestions = ", ".join(map(repr, _suggest_names(synonym_index, query)))
    raise InputError(
        f"label {label[:_MAX_LABEL_LENGTH]!r} matches none of the {len(classes)} classes; "
        f"the nearest names are {suggestions}"
    )


def _build_synonym_index(classes: Sequence[str]) -> _SynonymIndex:
    synonym_index: _SynonymIndex = {}
    for class_index, name in enumerate(classes):
        for synonym in map(str.strip, [name, *name.split(",")]):
            if synonym:
                matches = synonym_index.setdefault(_normalize_label(synonym), {})
                matches.setdefault(class_index, synonym)
    return synonym_index


def _suggest_names(synonym_index: _SynonymIndex, query: str) -> list[str]:
    """Returns the synonyms that are most similar to `query`, at most one per class."""

    def get_sort_key(synonym: str) -> tuple[bool, float]:
        # Synonyms that contain the query as a word come first: "dog" suggests "pug dog" before "dock".
        contains_query = f" {query} " in f" {synonym} "
        similarity = difflib.SequenceMatcher(None, query[:_MAX_LABEL_LENGTH], synonym).ratio()
        return not contains_query, -similarity

    suggestions: dict[int, str] = {}
    for synonym in sorted(synonym_index, key=get_sort_key):
        class_index, spelling = next(iter(synonym_index[synonym].items()))
        suggestions.setdefault(class_index, spelling)
    return list(suggestions.values())[:_MAX_SUGGESTIONS]


def _normalize_label(label: str) -> str:
    casefolded = unicodedata.normalize("NFKC", label).casefold()
    words = casefolded.replace("_", " ").replace("-", " ").split()
    return " ".join(words)
