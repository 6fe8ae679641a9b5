"""Seeded mutation of small valid files. A reader must return a valid result or raise an `InputError` with the path."""

import random
import re
import warnings
from typing import NamedTuple

from jaxdet import DataWarning, InputError

NUMBERS = b"0 -1 1 3 0.5 1e-320 1e9 1e39 1e308 -1e308 1e999 nan inf 4294967296 16777216 1_0 0x10".split()
NUMBERS += [b"9" * 30, b"9" * 5000, "\u0663".encode(), "\u00b2".encode()]
VALUES = [*b'null true [] {} [[]] "" "nan" "-inf" "1e999" "\\u0000" "\\ud800" {"a":1} ["a"] ~ *a &a'.split(), b""]
VALUES += [b"x" * 5000, b'"%b"' % (b"x" * 5000), b"[" * 2000 + b"]" * 2000]
DELIMITERS = [bytes([byte]) for byte in b"\0\n\r\t ,;:#<>&\"'\\/[]{}-.\xff"]
BOUNDARY_INTEGERS = [0, 1, 2, 3, 5, 8, 16, 32, 64, 255, 256, 2**14, 2**15, 2**16 - 1, 2**24, 2**31 - 1, 2**32 - 1]

_MAX_COUNT_FACTOR = 20
_DUPLICATE_MATCH = None
_NUMBER_PATTERN = rb"-?\d+(\.\d+)?"
# A JSON string value, XML text, an innermost array or object, or a YAML scalar.
_VALUE_PATTERN = rb'"[^"]*"(?!:)|(?<=>)[^<>\n]+|\[[^][]*\]|\{[^{}]*\}|(?<=: )[^\s"\[{,]+'
_TEXT_MUTATIONS = [
    (_NUMBER_PATTERN, NUMBERS),
    (_NUMBER_PATTERN, VALUES),
    (_VALUE_PATTERN, NUMBERS + VALUES),
    (rb"[\w.]+", VALUES),
    (rb"\W", DELIMITERS),
    (rb".*\n", [b"", _DUPLICATE_MATCH]),
]


class FuzzCounts(NamedTuple):
    """The number of mutants that a reader accepted and rejected."""

    accepted: int
    rejected: int


def mutate_text(content, rng):
    """Replaces one number, value or delimiter in `content`, or deletes or duplicates one line."""
    pattern, replacements = rng.choice(_TEXT_MUTATIONS)
    matches = list(re.finditer(pattern, content))
    if not matches:
        return mutate_bytes(content, rng)
    match = rng.choice(matches)
    replacement = rng.choice(replacements)
    if replacement is _DUPLICATE_MATCH:
        replacement = match[0] * 2
    return content[: match.start()] + replacement + content[match.end() :]


def mutate_bytes(content, rng):
    """Overwrites, inserts or deletes bytes in `content`, or truncates it. Offsets are biased toward the header."""
    max_offset = min(len(content), rng.choice([64, 320, len(content)]))
    offset = rng.randrange(max_offset or 1)
    width = rng.choice([1, 2, 4])
    integer = rng.choice(BOUNDARY_INTEGERS) % 256**width
    encoded_integer = integer.to_bytes(width, rng.choice(["little", "big"]))

    # Each edit is the bytes to insert and the number of bytes to delete.
    overwrite_integer = (encoded_integer, width)
    overwrite_byte = (rng.randbytes(1), 1)
    insert = (encoded_integer, 0)
    delete = (b"", width)
    truncate = (b"", len(content))
    inserted, deleted_count = rng.choice([overwrite_integer] * 5 + [overwrite_byte] * 3 + [insert, delete, truncate])
    return content[:offset] + inserted + content[offset + deleted_count :]


def generate_mutants(content, mutate, count):
    """Yields `count` reproducible results of `mutate(content, rng)`. About 30% are mutated twice."""
    rng = random.Random(0)
    for _ in range(count):
        base = content if rng.random() < 0.7 else mutate(content, rng)
        yield mutate(base, rng)


def is_file_accepted(path, read):
    """Returns whether `read()` succeeds. Asserts that an `InputError` names `path` or its directory."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DataWarning)
        try:
            read()
        except InputError as error:
            message = str(error)
        else:
            return True
    assert path.name in message or str(path.parent) in message, message
    assert "more memory than there is" not in message
    return False


def fuzz_reader(path, read, mutate, count):
    """Asserts that a reader loads a valid file, accepts at least one of its mutants and rejects at least one.

    Without an accepted mutant, the assertions in `read` would check only the original. A mutant that fails the test
    remains at `path`.

    Args:
        path: The valid file, which is overwritten.
        read: Reads `path` and asserts that the result is valid.
        mutate: The mutation function, which maps `(content, rng)` to new content.
        count: The minimum number of mutants. Up to 20 times as many are generated until both outcomes have occurred.
            Mutants that equal the original are skipped.

    Returns:
        The `FuzzCounts`.
    """
    original = path.read_bytes()
    assert is_file_accepted(path, read), f"the reader rejected the unmutated {path}"
    outcomes = []
    for mutant_count, mutant in enumerate(generate_mutants(original, mutate, _MAX_COUNT_FACTOR * count), 1):
        if mutant != original:
            path.write_bytes(mutant)
            outcomes.append(is_file_accepted(path, read))
        if mutant_count >= count and any(outcomes) and not all(outcomes):
            break
    counts = FuzzCounts(accepted=outcomes.count(True), rejected=outcomes.count(False))
    assert counts.accepted, f"the reader rejected all {counts.rejected} mutants of {path}"
    assert counts.rejected, f"the reader accepted all {counts.accepted} mutants of {path}"
    return counts
