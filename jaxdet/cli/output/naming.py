"""Deriving the names of output files from those of input files."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path, PurePath

from jaxdet.text import casefold_name

_MAX_STEM_BYTES = 200  # File systems allow 255 bytes, including prefixes and suffixes.


def make_output_names(paths: Sequence[str | Path], suffix: str) -> list[str]:
    """Returns a unique file name for each of `paths`: its stem, followed by `suffix`.

    Colliding stems are extended by their directories, then by their original suffix, and finally by a counter.

    >>> make_output_names(["x/a.png", "x/b.png", "x/b.jpg", "x/may/c.png", "x/june/c.png"], ".jpg")
    ['a.jpg', 'b.png.jpg', 'b.jpg.jpg', 'may_c.jpg', 'june_c.jpg']
    """
    files = [PurePath(path) for path in paths]
    directories = [file.parent.parts for file in files]
    common_depth = len(os.path.commonprefix(directories))  # noqa: RUF071 (compares path components, not characters)
    stems = [_join_and_truncate([file.stem]) for file in files]
    for include_suffix in (False, True):
        stem_counts = Counter(map(casefold_name, stems))
        for index, file in enumerate(files):
            if stem_counts[casefold_name(stems[index])] > 1:
                last_part = file.name if include_suffix else file.stem
                stems[index] = _join_and_truncate([*directories[index][common_depth:], last_part])
    return [stem + suffix for stem in _number_duplicates(stems)]


def _join_and_truncate(parts: Sequence[str]) -> str:
    """Joins `parts` with underscores, and drops leading characters until the result fits `_MAX_STEM_BYTES`."""
    stem = "_".join(parts)
    while len(os.fsencode(stem)) > _MAX_STEM_BYTES:
        stem = stem[1:]
    return stem


def _number_duplicates(stems: Sequence[str]) -> list[str]:
    """Appends ".2", ".3" and so on to each stem that equals an earlier one, ignoring case."""
    unique_stems = []
    used_keys = set()
    duplicate_counts = Counter[str]()
    for stem in stems:
        unique_stem = stem
        while casefold_name(unique_stem) in used_keys:
            duplicate_counts[stem] += 1
            unique_stem = f"{stem}.{duplicate_counts[stem] + 1}"
        used_keys.add(casefold_name(unique_stem))
        unique_stems.append(unique_stem)
    return unique_stems
