"""Recognizes, normalizes and sorts split names."""

import re
from collections.abc import Collection, Iterable

from jaxdet.errors import InputError

_CANONICAL_NAMES = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
    "trainval": "trainval",
}
_SORT_RANKS = {"train": 0, "val": 1, "test": 2, None: 4}
_CUSTOM_SPLIT_RANK = 3


def infer_split(name: str) -> str | None:
    """Returns the canonical split that a file or directory name contains as a word, if that split is unique.

    >>> infer_split("instances_val2017.json"), infer_split("train_val"), infer_split("train_test")
    ('val', 'trainval', None)
    """
    words = re.findall("[a-z]+", name.lower())
    splits = {_CANONICAL_NAMES[word] for word in words if word in _CANONICAL_NAMES}
    if splits == {"train", "val"}:
        return "trainval"
    return splits.pop() if len(splits) == 1 else None


def normalize_split_name(name: str) -> str:
    """Returns the canonical form of a standard split name with optional trailing digits, or else `name` unchanged.

    >>> [normalize_split_name(name) for name in ("Validation", "val2017", "val_night")]
    ['val', 'val', 'val_night']
    """
    return _CANONICAL_NAMES.get(name.lower().rstrip("0123456789"), name)


def is_split_name(name: str) -> bool:
    """Returns whether `name` is a standard split name with optional trailing digits."""
    return normalize_split_name(name) in _CANONICAL_NAMES


def get_split_sort_key(name: str | None) -> tuple[int, str]:
    """Returns a key that sorts train, val and test first, then other splits by name, then None."""
    return _SORT_RANKS.get(name, _CUSTOM_SPLIT_RANK), name or ""


def sort_splits(names: Iterable[str]) -> tuple[str, ...]:
    """Returns the distinct `names`, sorted by `get_split_sort_key`."""
    return tuple(sorted(set(names), key=get_split_sort_key))


def resolve_split(name: str, available: Collection[str]) -> str:
    """Returns the split in `available` that equals `name` or its canonical form, or raises `InputError`."""
    for candidate in (name, normalize_split_name(name)):
        if candidate in available:
            return candidate
    hint = f"its splits are {', '.join(sort_splits(available))}" if available else "the dataset defines no splits"
    raise InputError(f"the dataset has no split {name!r}; {hint}")
